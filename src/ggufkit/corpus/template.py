"""A conversation as the token ids that a model reads when it chats."""

from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import Any

from gguf import TokenType

from ggufkit.corpus.records import Conversation, Message
from ggufkit.format.metadata import Metadata, string
from ggufkit.runtime.errors import GgufkitError
from ggufkit.vocab.chat import TEMPLATE_KEY, render_chat
from ggufkit.vocab.stored import StoredVocabulary
from ggufkit.vocab.tokenizer import Tokenizer

_BREAK = "\ufdd0"  # a noncharacter: inside a special token's text, it keeps the token from matching
_PROBE = "Words4Probe"

# Some templates write today's date. With a fixed one, the same inputs give the same bytes on any day.
_DATE = {f"%{code}": datetime(2025, 1, 15, 12).strftime(f"%{code}") for code in "YymdHIMS"} | {
    "%B": "January",
    "%b": "Jan",
    "%A": "Wednesday",
    "%a": "Wed",
    "%-d": "15",
    "%p": "PM",
}
_FIXED_CLOCK = (
    "{% macro strftime_now(form) %}{{ form"
    + "".join(f" | replace('{code}', '{text}')" for code, text in _DATE.items())
    + " }}{% endmacro %}\n"
)


class ChatTemplate:
    """With `parse_special`, the text of a special token counts as that token inside a message too."""

    def __init__(self, metadata: Metadata, tokenizer: Tokenizer, parse_special: bool = False) -> None:
        template = string(_FIXED_CLOCK + metadata.scalar(TEMPLATE_KEY, str))
        self._metadata = Metadata(metadata | {TEMPLATE_KEY: template})
        self._tokenizer, self._parse_special = tokenizer, parse_special

    def encode(self, conversation: Conversation) -> list[int]:
        """Begins with exactly one BOS if the model takes one, whether or not the template writes it."""
        ids = []
        for part in self._vocabulary.partition(self._render(conversation), parse_special=True):
            if isinstance(part, int):
                ids.append(part)
            else:
                ids += self._tokenizer.encode(part.replace(_BREAK, ""), add_special=False)
        bos = self._tokenizer.bos_id
        if not self._tokenizer.adds_bos or bos is None:
            return ids
        while ids[:1] == [bos]:
            del ids[0]
        return [bos, *ids]

    def _render(self, conversation: Conversation) -> str:
        if not self._writes_contents:
            raise GgufkitError("The chat template leaves out the messages' text.")
        messages = [self._hide_markers(message) for message in conversation.messages]
        try:
            return render_chat(self._metadata, messages)
        except GgufkitError:
            return render_chat(self._metadata, _alternating(messages))

    def _hide_markers(self, value: Any) -> Any:
        """A message that quotes the end-of-turn marker must not end its turn."""
        if isinstance(value, dict):
            return {key: self._hide_markers(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._hide_markers(item) for item in value]
        if isinstance(value, str):
            for marker in self._markers:
                value = value.replace(marker, marker[0] + _BREAK + marker[1:])
        return value

    @cached_property
    def _vocabulary(self) -> StoredVocabulary:
        return StoredVocabulary(self._metadata)

    @cached_property
    def _markers(self) -> list[str]:
        """User-defined tokens, such as <think>, are matched in any text."""
        stored = self._vocabulary
        control = (n for n in stored.special_ids if stored.types[n] != TokenType.USER_DEFINED)
        return [] if self._parse_special else [stored.tokens[n] for n in control]

    @cached_property
    def _writes_contents(self) -> bool:
        """A template made for other shapes of message can render without an error, and without them."""
        turns = [{"role": role, "content": _PROBE} for role in ("user", "assistant")]
        try:
            return _PROBE in render_chat(self._metadata, turns)
        except GgufkitError:
            return True  # the real conversation will give the cause


def template_of(metadata: Metadata, tokenizer: Tokenizer, parse_special: bool = False) -> ChatTemplate | None:
    return ChatTemplate(metadata, tokenizer, parse_special) if metadata.optional(TEMPLATE_KEY, str) else None


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """For strict templates: all but the assistant speak as the user, and one speaker's turns are joined."""
    return [
        {
            "role": "assistant" if is_assistant else "user",
            "content": "\n\n".join(turn["content"] for turn in turns),
        }
        for is_assistant, turns in groupby(messages, key=lambda message: message["role"] == "assistant")
    ]
