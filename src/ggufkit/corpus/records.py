"""Conversations and documents, from JSON Lines or a JSON array."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ggufkit.runtime.errors import GgufkitError, listing

Message = dict[str, Any]

_SHAPES = (
    'A record is {"messages": [{"role": "user", "content": "..."}, ...]} or {"text": "..."}. '
    "To use the file as plain text, name it .txt."
)
_TURN_LISTS = ("messages", "conversations", "conversation")
_OPENS_CONVERSATION = re.compile(rf'\s*\[?\s*\{{[^\n]*?\s*"({"|".join(_TURN_LISTS)})"\s*:\s*\[', re.I)
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # files joined by `cat` have byte order marks inside
_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "function_call"),
    "tool": ("tool", "function", "observation", "ipython"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}


@dataclass(frozen=True)
class Conversation:
    """Each message has a `role` and a string `content`, and keeps other fields for the template."""

    messages: tuple[Message, ...]
    place: str  # such as "line 7"

    def transcript(self) -> str:
        return "\n".join(
            f"{message['role'].capitalize()}: {message['content']}"
            + (json.dumps(message["tool_calls"], ensure_ascii=False) if message.get("tool_calls") else "")
            for message in self.messages
        )


Passage = str | Conversation


def plain(passage: Passage) -> str:
    return passage if isinstance(passage, str) else passage.transcript()


def looks_like_conversations(content: str) -> bool:
    return bool(_OPENS_CONVERSATION.match(content[:1000]))


def read_records(content: str, name: str) -> list[Passage]:
    """The records that hold any text. `name` is the file's, for errors."""
    passages = []
    for place, record in _records(content, name):
        try:
            passage = _passage(record, place)
            json.dumps(record, ensure_ascii=False).encode()
        except UnicodeError as error:
            raise GgufkitError(f"{name}, {place}, has half of a \\u surrogate pair.") from error
        except ValueError as error:
            raise GgufkitError(f"{name}, {place}, {error}.", _SHAPES) from error
        if plain(passage).strip():
            passages.append(passage)
    return passages


def _records(content: str, name: str) -> Iterator[tuple[str, object]]:
    """JSON values one after another, which covers JSON Lines, an array, and indented records."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while found := _NOT_SPACE.search(content, end):
        line += content.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(content, start)
        except json.JSONDecodeError as error:
            # The parser notices that a one-line record was cut short only on the next line.
            one_line = content.startswith('{"', start)
            raise GgufkitError(
                f"{name}, line {line if one_line else error.lineno}, is not valid JSON: "
                f"{error.msg.removesuffix(' at').removesuffix(' starting')}.",
                _SHAPES,
            ) from error
        except (ValueError, RecursionError) as error:
            raise GgufkitError(f"{name}, line {line}, cannot be read as JSON: {error}.", _SHAPES) from error
        if isinstance(value, list) and not _is_turn_list(value):
            yield from ((f"record {number}", record) for number, record in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    """Tables exported as JSON give every record every column, with null for those it lacks."""
    return {key.strip().lower(): value for key, value in record.items() if value is not None}


def _is_turn_list(value: list[Any]) -> bool:
    return bool(value and isinstance(value[0], dict) and {"role", "from"} & _fields(value[0]).keys())


def _passage(record: object, place: str) -> Passage:
    if isinstance(record, str):
        return record
    if isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, dict):
        raise ValueError(f"holds {json.dumps(record)}, not a record")
    fields = _fields(record)
    key = next((key for key in _TURN_LISTS if key in fields), None)
    if key is None:
        if isinstance(text := fields.get("text"), str):
            return text
        raise ValueError(
            f"has neither messages nor a string of text (its keys: {listing([*record]) or 'none'})"
        )
    if not isinstance(fields[key], list):
        raise ValueError(f'should have a list as "{key}"')
    messages = [_message(turn, number) for number, turn in enumerate(fields[key], 1)]
    if messages and messages[0]["role"] != "system" and fields.get("system"):
        messages.insert(0, {"role": "system", "content": _content(fields["system"], "its system prompt")})
    return Conversation(tuple(messages), place)


def _message(turn: object, number: int) -> Message:
    fields = _fields(turn) if isinstance(turn, dict) else {}
    speaker = fields.pop("role", fields.pop("from", None))
    content = fields.pop("content", fields.pop("value", "" if fields.get("tool_calls") else None))
    if speaker is None or content is None:
        raise ValueError(f"has no {'role' if speaker is None else 'content'} in message {number}")
    if (role := _ROLES.get(str(speaker).strip().lower())) is None:
        raise ValueError(f"has the role {speaker!r} in message {number}, not one of {', '.join(_ROLE_NAMES)}")
    return {"role": role, "content": _content(content, f"message {number}"), **fields}


def _content(content: object, where: str) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = [_fields(part).get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"has something other than text in {where}")
    return "\n".join(map(str, texts))
