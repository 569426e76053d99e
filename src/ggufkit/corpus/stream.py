"""A text's samples as one stream of token ids, which is tokenized only as far as it is read."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import cached_property
from itertools import chain, dropwhile, groupby, islice
from typing import Any

from gguf import TokenType

from ggufkit.corpus.long_text import encode_long
from ggufkit.corpus.samples import Conversation, Message, Sample, TextBlock, plain_text
from ggufkit.corpus.texts import Text
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import plural
from ggufkit.vocab.chat.template import TEMPLATE_KEY, render_chat, with_fixed_clock
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer

_BREAK = "\ufdd0"  # a noncharacter: inside a special token's text, it keeps the token from matching
_PROBE = "Words4Probe"

# Some templates write today's date. With a fixed one, the same inputs give the same bytes on any day.
_DATE = {f"%{code}": datetime(2025, 1, 15, 12).strftime(f"%{code}") for code in "YymdHIMS"}
_DATE |= {"%B": "January", "%b": "Jan", "%A": "Wednesday", "%a": "Wed", "%-d": "15", "%p": "PM"}
_GAP = "\n\n"


class ChatTemplate:
    """A conversation as the token ids that a model reads when it chats.

    With `parse_special`, the text of a special token counts as that token inside a message too.
    """

    def __init__(self, tokenizer: Tokenizer, parse_special: bool = False) -> None:
        self._tokenizer, self._metadata = tokenizer, with_fixed_clock(tokenizer.metadata, _DATE)
        self._escaped = [] if parse_special else _control_tokens(tokenizer)

    def encode(self, conversation: Conversation) -> Iterator[int]:
        """It is rendered at once, and tokenized only as far as the ids are read."""
        if not self._writes_contents:
            raise GgufkitError("The chat template leaves out the messages' text.")
        messages, tools = self.escape(list(conversation.messages)), self.escape(conversation.tools)
        try:
            text = render_chat(self._metadata, messages, tools=tools)
        except GgufkitError:
            text = render_chat(self._metadata, _alternating(messages), tools=tools)
        return _with_one_bos(encode_rendered(text, self._tokenizer), self._tokenizer)

    def render_with_images(self, conversation: Conversation, marker: str) -> str:
        """Each `marker` in the messages is in the result too. After a user's turn, the reply is opened."""
        messages, tools = self.escape(list(conversation.messages)), self.escape(conversation.tools)
        count, is_open = conversation.transcript().count(marker), messages[-1]["role"] != "assistant"
        failure = GgufkitError("The chat template leaves out the images.")
        for turns in (messages, _alternating(messages)):
            # The second is for a template that takes only lists of parts.
            for shaped in (turns, [t | {"content": [{"type": "text", "text": t["content"]}]} for t in turns]):
                try:
                    if (text := render_chat(self._metadata, shaped, is_open, tools)).count(marker) == count:
                        return text
                except GgufkitError as error:
                    failure = error
        raise failure

    def escape(self, value: Any) -> Any:
        """A message that quotes the end-of-turn token must not end its turn."""
        if isinstance(value, dict):
            return {key: self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, str):
            for token in self._escaped:
                value = value.replace(token, token[0] + _BREAK + token[1:])
        return value

    @cached_property
    def _writes_contents(self) -> bool:
        """A template made for other shapes of message can render without an error, and without them."""
        turns = [{"role": role, "content": _PROBE} for role in ("user", "assistant")]
        try:
            return _PROBE in render_chat(self._metadata, turns)
        except GgufkitError:
            return True  # the real conversation will give the cause


def encode_rendered(text: str, tokenizer: Tokenizer) -> Iterator[int]:
    """What a `ChatTemplate` rendered: its own special tokens are parsed, and those in messages are not."""
    for part in tokenizer.partition(text, parse_special=True):
        if isinstance(part, int):
            yield part
        else:
            yield from encode_long(tokenizer, [part.replace(_BREAK, "")], parse_special=False)


def _control_tokens(tokenizer: Tokenizer) -> list[str]:
    """The special tokens but the user-defined ones, such as <think>, which are matched in any text."""
    tokens, types = tokenizer.tokens, tokenizer.types
    return [tokens[n] for n in tokenizer.special_ids if types[n] != TokenType.USER_DEFINED]


def _with_one_bos(ids: Iterator[int], tokenizer: Tokenizer) -> Iterator[int]:
    """Exactly one if the model takes one, whether or not the template writes it."""
    bos = tokenizer.prefix_ids()
    return chain(bos, dropwhile(lambda token_id: token_id in bos, ids))


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """For strict templates: all but the assistant speak as the user, and one speaker's turns are joined."""
    runs = groupby(messages, key=lambda message: "assistant" if message["role"] == "assistant" else "user")
    return [{"role": role, "content": "\n\n".join(turn["content"] for turn in turns)} for role, turns in runs]


class TokenStream:
    """Each conversation, and each run of plain samples, begins with BOS if the tokenizer adds it."""

    def __init__(self, text: Text, tokenizer: Tokenizer, parse_special: bool) -> None:
        self._text, self._tokenizer, self._parse_special = text, tokenizer, parse_special
        has_template = tokenizer.metadata.optional(TEMPLATE_KEY, str)
        self._template = ChatTemplate(tokenizer, parse_special) if has_template else None
        self._control_tokens = [] if text.shipped else _control_tokens(tokenizer)
        self._has_chats = self._has_transcripts = False  # so far
        self._refusals: list[tuple[str, str]] = []

    def chunks(self, size: int) -> Iterator[list[int]]:
        """BOS replaces a chunk's first token, so a chunk whose second one begins a chat starts there."""
        ids = self._ids()
        chunk = list(islice(ids, size))
        if len(chunk) < size:  # a short text is used as it is, rather than dropped
            yield chunk
        while len(chunk) == size:
            if self._has_chats and chunk[1] in self._tokenizer.prefix_ids():
                chunk = [*chunk[1:], *islice(ids, 1)]
            else:
                yield chunk
                chunk = list(islice(ids, size))

    def report(self, reporter: Reporter) -> None:
        """On the part that was read."""
        text = self._text
        if self._has_transcripts and not text.shipped:
            reporter.note(f"The model has no chat template, so {text.name} is read as plain transcripts.")
        if self._refusals:
            location, cause = self._refusals[0]
            source = "the shipped text" if text.shipped else f"{text.name}, first at {location}"
            count = plural(len(self._refusals), "conversation")
            reporter.warn(f"Plain transcripts stand in for {count} of {source}. {cause}")

    def _ids(self) -> Iterator[int]:
        bos, eos = self._tokenizer.prefix_ids(), self._tokenizer.suffix_ids()
        for is_chat, run in groupby(self._text.samples, key=self._is_chat):
            if is_chat:
                yield from chain.from_iterable(map(self._chat_ids, run))
            else:
                yield from bos
                yield from encode_long(self._tokenizer, self._joined(run), self._parse_special)
        if not self._has_chats:
            yield from eos

    def _is_chat(self, sample: Sample) -> bool:
        if isinstance(sample, Conversation) and sample.image_part:
            raise GgufkitError(
                sample.image_part, "Images are used only to calibrate a model with its projector."
            )
        needs_template = self._template and isinstance(sample, Conversation)
        is_chat = bool(needs_template or self._already_templated(sample))
        self._has_chats |= is_chat  # which the plain run before it must know, to end with a gap
        return is_chat

    def _already_templated(self, sample: Sample) -> str | None:
        """Its text, if control tokens start or end its lines. A text that quotes one seldom has it there."""
        text = sample.joined if isinstance(sample, Conversation) else sample
        if isinstance(text, TextBlock):
            return None
        found = "|".join(re.escape(token) for token in self._control_tokens if token in text)
        # A prompt with its completion counts only if it begins with one.
        pattern = rf"(?m)^ ?({found})|({found}) ?$" if isinstance(sample, str) else rf"\A\s*({found})"
        return text if found and re.search(pattern, text) else None

    def _joined(self, run: Iterable[Sample]) -> Iterator[str]:
        for index, sample in enumerate(run):
            if index and not (isinstance(sample, TextBlock) and sample.continues):
                yield _GAP
            self._has_transcripts |= isinstance(sample, Conversation)
            yield plain_text(sample)
        if self._has_chats:
            yield _GAP

    def _chat_ids(self, sample: Sample) -> Iterator[int]:
        if text := self._already_templated(sample):
            return _with_one_bos(encode_long(self._tokenizer, [text], parse_special=True), self._tokenizer)
        assert self._template and isinstance(sample, Conversation)
        try:
            return self._template.encode(sample)
        except GgufkitError as error:
            self._refusals.append((sample.location, error.message))
            transcript = encode_long(self._tokenizer, [sample.transcript(), _GAP], self._parse_special)
            return chain(self._tokenizer.prefix_ids(), transcript)
