"""A text's samples as one stream of token ids, which is tokenized only as far as it is read."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice

from ggufkit.corpus.chats import ChatTemplate, control_tokens, with_one_bos
from ggufkit.corpus.long_text import encode_long
from ggufkit.corpus.samples import Conversation, Sample, TextBlock, plain_text
from ggufkit.corpus.texts import Text
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import plural
from ggufkit.vocab.chat.template import TEMPLATE_KEY
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer

_GAP = "\n\n"


class TokenStream:
    """Each conversation, and each run of plain samples, begins with BOS if the tokenizer adds it."""

    def __init__(self, text: Text, tokenizer: Tokenizer, parse_special: bool) -> None:
        self._text, self._tokenizer, self._parse_special = text, tokenizer, parse_special
        has_template = tokenizer.metadata.optional(TEMPLATE_KEY, str)
        self._template = ChatTemplate(tokenizer, parse_special) if has_template else None
        self._control_tokens = [] if text.shipped else control_tokens(tokenizer)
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
            return with_one_bos(encode_long(self._tokenizer, [text], parse_special=True), self._tokenizer)
        assert self._template and isinstance(sample, Conversation)
        try:
            return self._template.encode(sample)
        except GgufkitError as error:
            self._refusals.append((sample.location, error.message))
            transcript = encode_long(self._tokenizer, [sample.transcript(), _GAP], self._parse_special)
            return chain(self._tokenizer.prefix_ids(), transcript)
