"""A conversation through the model's chat template, in a form that the template takes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import chain, dropwhile, groupby, product
from typing import Any

from gguf import TokenType

from ggufkit.corpus.long_text import encode_long
from ggufkit.corpus.samples import Conversation, Message, content_with_calls
from ggufkit.runtime.errors import GgufkitError
from ggufkit.vocab.chat.template import render_chat, with_fixed_clock
from ggufkit.vocab.llama_cpp.tokenizer import Tokenizer

_BREAK = "\ufdd0"  # a noncharacter: inside a special token's text, it keeps the token from matching
_PROBE = "Words4Probe"

# Some templates write today's date. With a fixed one, the same inputs give the same bytes on any day.
_DATE = {f"%{code}": datetime(2025, 1, 15, 12).strftime(f"%{code}") for code in "YymdHIMS"}
_DATE |= {"%B": "January", "%b": "Jan", "%A": "Wednesday", "%a": "Wed", "%-d": "15", "%p": "PM"}

Shape = Callable[[list[Message]], list[Message]]


class ChatTemplate:
    """A conversation as the token ids that a model reads when it chats.

    With `parse_special`, the text of a special token counts as that token inside a message too.
    """

    def __init__(self, tokenizer: Tokenizer, parse_special: bool = False) -> None:
        self._tokenizer, self._metadata = tokenizer, with_fixed_clock(tokenizer.metadata, _DATE)
        self._escaped = [] if parse_special else control_tokens(tokenizer)

    def encode(self, conversation: Conversation) -> Iterator[int]:
        """It is rendered at once, and tokenized only as far as the ids are read."""
        failures = []
        for turns, shape in product(self._forms(conversation), self._shapes):
            try:
                text = self._render(turns, shape, conversation)
            except GgufkitError as error:
                failures.append(error)
            else:
                return with_one_bos(encode_rendered(text, self._tokenizer), self._tokenizer)
        raise failures[0] if failures else GgufkitError("The chat template leaves out the messages' text.")

    def render_with_images(self, conversation: Conversation, marker: str) -> str:
        """Each `marker` in the messages is in the result too. After a user's turn, the reply is opened."""
        count = conversation.transcript().count(marker)
        is_open = conversation.messages[-1]["role"] != "assistant"
        failure = GgufkitError("The chat template leaves out the images.")
        for turns, shape in product(self._forms(conversation), _SHAPES):
            try:
                if (text := self._render(turns, shape, conversation, is_open)).count(marker) == count:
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

    def _forms(self, conversation: Conversation) -> tuple[list[Message], list[Message]]:
        messages = self.escape(list(conversation.messages))
        return messages, _alternating(messages)

    def _render(
        self, turns: list[Message], shape: Shape, conversation: Conversation, is_open: bool = False
    ) -> str:
        """Tool calls that make no difference to the template go into the messages' text."""

        def render(messages: list[Message]) -> str:
            return render_chat(self._metadata, shape(messages), is_open, self.escape(conversation.tools))

        text = render(turns)
        if any(turn.get("tool_calls") for turn in turns):
            bare = [{key: value for key, value in turn.items() if key != "tool_calls"} for turn in turns]
            with suppress(GgufkitError):  # a template that fails without the calls reads them
                if render(bare) == text:
                    return render([turn | {"content": content_with_calls(turn)} for turn in turns])
        return text

    @cached_property
    def _shapes(self) -> list[Shape]:
        """A template made for another shape of message can render without an error, and without its text."""
        turns = [{"role": role, "content": _PROBE} for role in ("user", "assistant")]
        refused: list[Shape] = []  # the real conversation will give the cause
        for shape in _SHAPES:
            try:
                if _PROBE in render_chat(self._metadata, shape(turns)):
                    return [*refused, shape]
            except GgufkitError:
                refused.append(shape)
        return refused


def encode_rendered(text: str, tokenizer: Tokenizer) -> Iterator[int]:
    """What a `ChatTemplate` rendered: its own special tokens are parsed, and those in messages are not."""
    for part in tokenizer.partition(text, parse_special=True):
        if isinstance(part, int):
            yield part
        else:
            yield from encode_long(tokenizer, [part.replace(_BREAK, "")], parse_special=False)


def control_tokens(tokenizer: Tokenizer) -> list[str]:
    """The special tokens but the user-defined ones, such as <think>, which are matched in any text."""
    tokens, types = tokenizer.tokens, tokenizer.types
    return [tokens[n] for n in tokenizer.special_ids if types[n] != TokenType.USER_DEFINED]


def with_one_bos(ids: Iterator[int], tokenizer: Tokenizer) -> Iterator[int]:
    """Exactly one if the model takes one, whether or not the template writes it."""
    bos = tokenizer.prefix_ids()
    return chain(bos, dropwhile(lambda token_id: token_id in bos, ids))


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """For strict templates: all but the assistant speak as the user, and one speaker's turns are joined."""
    runs = groupby(messages, key=lambda message: "assistant" if message["role"] == "assistant" else "user")
    return [{"role": role, "content": "\n\n".join(map(content_with_calls, turns))} for role, turns in runs]


def _as_parts(messages: list[Message]) -> list[Message]:
    """For a template that takes only lists of parts."""
    return [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]


_SHAPES: tuple[Shape, ...] = (list, _as_parts)
