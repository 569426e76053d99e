"""Trainers' records as conversations and documents: messages, ShareGPT, Alpaca, TRL's and `text`."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ggufkit.corpus.options import COLUMNS_HINT, IMAGE_COLUMNS, Columns, normalize
from ggufkit.corpus.samples import Conversation, ImageRecord, Message, RawSample, plain_text, without_images
from ggufkit.runtime.errors import GgufkitError, listing

Records = Iterable[tuple[str, object]]  # each with its location, such as "line 7"

_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "function_call"),
    "tool": ("tool", "function", "observation", "ipython"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
_MESSAGES_START = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""", re.I)
_BETWEEN_ITEMS = re.compile(r"(?<=[}\]])\n\s*(?=[{\[])")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("bytes", "image", "image_url", "url", "path", "base64", "source", "data")
_MAY_BE_NULL = ("default", "const")  # in a JSON schema


class _ShapeError(ValueError):
    """The record has none of the shapes that are known."""


def read_samples(records: Records, name: str, columns: Columns) -> Iterator[RawSample]:
    """The records that hold any text. `name` is their source's, for errors."""
    for location, record in records:
        where = f"{name}, {location},"
        try:
            raw = _with_images(_sample(record, location, columns), record, where, columns)
            sample = without_images(raw)
            whole = [sample.messages, sample.tools] if isinstance(sample, Conversation) else sample
            json.dumps(whole, ensure_ascii=False).encode()
        except UnicodeError as error:
            raise GgufkitError(f"{where} has half of a \\u surrogate pair.") from error
        except (TypeError, RecursionError) as error:
            raise GgufkitError(f"{where} holds what no template can be given: {error}.") from error
        except ValueError as error:
            hint = COLUMNS_HINT if isinstance(error, _ShapeError) else ""
            raise GgufkitError(f"{where} {error}.", hint) from error
        if plain_text(sample).strip():
            yield raw


def image_of(part: Mapping[str, Any]) -> Any:
    """What a content part or an Image feature has for its image. None if it only marks a place."""
    return next((part[key] for key in _IMAGE_KEYS if part.get(key) not in (None, "", b"", {})), None)


def _with_images(sample: str | Conversation, record: object, where: str, columns: Columns) -> RawSample:
    values = normalized_fields(record) if isinstance(record, Mapping) else {}
    column = next((values[name] for name in IMAGE_COLUMNS if values.get(name, "") not in ("", [])), None)
    has_parts = False
    for number, message in enumerate(sample.messages if isinstance(sample, Conversation) else (), 1):
        if isinstance(parts := message["content"], list):
            has_parts = True
            needs_column = any(image_of(part) is None for part in parts if not isinstance(part, str))
            if needs_column and column is None and not columns.skipped_images:
                raise ValueError(f"has something other than text in message {number}, and no image for it")
    return ImageRecord(sample, column, where) if has_parts or column is not None else sample


def is_message(value: object) -> bool:
    return isinstance(value, Mapping) and bool({"role", "from"} & normalized_fields(value).keys())


def without_nulls(value: Any, but: tuple[str, ...] = ()) -> Any:
    """Arrow gives each object in a column the fields of all the others, as nulls."""
    if isinstance(value, Mapping):
        return {k: without_nulls(v, but) for k, v in value.items() if v is not None or k in but}
    return [without_nulls(item, but) for item in value] if isinstance(value, list) else value


def normalized_fields(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Tables exported as JSON give every record every column, with null for those it lacks."""
    return {normalize(name): value for name, value in record.items() if value is not None}


def _sample(record: object, location: str, columns: Columns) -> str | Conversation:
    """Messages come first, then a text, then a prompt with its completion."""
    if isinstance(record, str):
        return record
    if isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, Mapping):
        raise ValueError(f"holds {json.dumps(record, default=repr)[:80]}, not a record")
    values, found = normalized_fields(record), columns.of(map(normalize, record))
    fields = {
        field: filled[0]
        for field, names in found.items()
        if (filled := [values[name] for name in names if values.get(name, "") != ""])
    }
    if _is_messages(fields.get("text")) and "text" in columns.named:
        fields["messages"], found["messages"] = fields["text"], found["text"]
    joined = ""
    if "messages" in fields:
        messages = _messages(fields["messages"], next(name for name in found["messages"] if name in values))
        if messages and messages[-1]["role"] != "assistant" and is_message(values.get("chosen")):
            messages += _messages([values["chosen"]], "chosen")
    elif isinstance(fields.get("text"), str | int | float):
        return str(fields["text"])
    elif not found and isinstance(values.get("caption"), str) and values.keys() & IMAGE_COLUMNS:
        return str(values["caption"])
    elif not _has_pair(found, values, columns):
        if "text" not in fields and found.keys() & {"messages", "text"}:
            return ""  # an empty row
        raise _ShapeError(
            "has neither messages, a string of text, nor a prompt and a completion "
            f"(its keys: {listing([*map(str, record)], 12) or 'none'})"
        )
    elif fields.keys() == {"completion"} and not _is_messages(fields["completion"]):
        return _content(fields["completion"], "its completion")  # TRL's implicit prompt
    else:
        messages = _history(fields.get("history")) + _prompt_and_completion(fields)
        if isinstance(fields.get("prompt"), str) and isinstance(fields.get("completion", ""), str):
            joined = fields["prompt"] + fields.get("completion", "")
    if messages and messages[0]["role"] != "system" and fields.get("system"):
        messages.insert(0, {"role": "system", "content": _content(fields["system"], "its system prompt")})
    return Conversation(tuple(messages), location, _tools(fields.get("tools")), joined)


def _has_pair(found: dict[str, list[str]], values: dict[str, Any], columns: Columns) -> bool:
    """Half of a pair counts only if no column of an unknown name could be the other half."""
    asks = found.keys() & {"prompt", "input"}
    if not asks and "completion" not in found:
        return False
    half = [name for field in ("prompt", "completion") for name in found.get(field, ())]
    known = {name for names in found.values() for name in names} | {"rejected", "id", *IMAGE_COLUMNS}
    return (
        bool(asks and "completion" in found)
        or any(name in columns.named.values() or _is_messages(values.get(name)) for name in half)
        or not any(isinstance(value, str | list) for name, value in values.items() if name not in known)
    )


def _prompt_and_completion(fields: dict[str, Any]) -> list[Message]:
    """A prompt and a completion, each a string or messages."""
    prompt, completion = fields.get("prompt"), fields.get("completion")
    if _is_messages(prompt):
        asked = _messages(prompt, "prompt")
    else:
        parts = [_content(fields[field], f"its {field}") for field in ("prompt", "input") if field in fields]
        asked = [{"role": "user", "content": "\n".join(parts)}] if parts else []
    if completion is None:
        return asked
    if not _is_messages(completion):
        return [*asked, {"role": "assistant", "content": _content(completion, "its completion")}]
    answered = _messages(completion, "completion")
    # In many preference sets, `chosen` is the whole conversation and `prompt` repeats its start.
    return answered if answered[0]["role"] in ("system", "user") else asked + answered


def _history(history: object) -> list[Message]:
    pairs = parse_cell(history) or []
    if _is_messages(pairs):
        return _messages(pairs, "history")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError('should have a list of [prompt, completion] pairs as "history"')
    return [
        {"role": role, "content": _content(content, "its history")}
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _tools(given: object) -> list[Any] | None:
    tools = parse_cell(given) if isinstance(given, str) else without_nulls(given, but=_MAY_BE_NULL)
    if not tools:
        return None
    tools = [parse_cell(tool) for tool in tools] if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise ValueError('should have a list of JSON objects as "tools"')
    return tools


def parse_cell(value: Any) -> Any:
    """A table's cell holds a list as JSON or, if pandas wrote it, as Python or numpy prints it."""
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value.strip() or "null")
        with suppress(ValueError, SyntaxError, MemoryError):
            return ast.literal_eval(_BETWEEN_ITEMS.sub(", ", value.strip()))
    return value


def _is_messages(value: object) -> bool:
    if isinstance(value, str):
        value = parse_cell(value) if _MESSAGES_START.match(value) else None
    return is_message(value[0] if isinstance(value, list) and value else value)


def _messages(value: object, column: str) -> list[Message]:
    turns = parse_cell(value)
    if isinstance(turns, dict) and turns and all(isinstance(item, list) for item in turns.values()):
        # The Sequence type of `datasets` keeps a list for each field.
        turns = [dict(zip(turns, row, strict=False)) for row in zip(*turns.values(), strict=False)]
    elif is_message(turns):
        turns = [turns]
    if not isinstance(turns, list):
        raise ValueError(f'should have a list as "{column}"')
    return [_message(parse_cell(turn), number) for number, turn in enumerate(turns, 1)]


def _message(turn: object, number: int) -> Message:
    fields = normalized_fields(turn) if isinstance(turn, Mapping) else {}
    speaker = fields.pop("role", fields.pop("from", None))
    content = fields.pop("content", fields.pop("value", "" if fields.get("tool_calls") else None))
    if speaker is None or content is None:
        raise ValueError(f"has no {'role' if speaker is None else 'content'} in message {number}")
    if (role := _ROLES.get(normalize(speaker))) is None:
        raise ValueError(f"has the role {speaker!r} in message {number}, not one of {', '.join(_ROLE_NAMES)}")
    if "tool_calls" in fields:
        fields["tool_calls"] = parse_cell(fields["tool_calls"])
    return {"role": role, "content": _parts(content, f"message {number}"), **fields}


def _parts(content: object, where: str) -> str | list[Any]:
    """A string, or with images a list of strings and image parts."""
    given = content if isinstance(content, list) else []
    parts = [normalized_fields(part) if isinstance(part, Mapping) else part for part in given]
    if not any(map(_is_image, parts)):
        return _content(content, where)
    return [part if _is_image(part) else _content([part], where) for part in parts]


def _is_image(part: object) -> bool:
    if not isinstance(part, dict):
        return False
    return part["type"] in _IMAGE_TYPES if "type" in part else "image" in part and "text" not in part


def _content(content: object, where: str) -> str:
    if isinstance(content, int | float):
        return str(content)
    parts = content if isinstance(content, list) else [content]
    texts = [normalized_fields(part).get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"has something other than text in {where}")
    return "\n".join(map(str, texts))
