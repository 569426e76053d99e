"""The samples that a text is made of: documents, conversations, and blocks of plain text files."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """Each message has a `role` and a string `content`, and keeps other fields for the template.

    `joined` is a prompt and its completion end to end, for when they have been through a template already.
    """

    messages: tuple[Message, ...]
    location: str  # such as "line 7"
    tools: list[Any] | None = None
    joined: str = ""
    image_part: str = ""  # if an image was taken out of a message, the error for a model that takes none

    def transcript(self) -> str:
        return "\n".join(f"{turn['role'].capitalize()}: {content_with_calls(turn)}" for turn in self.messages)


def content_with_calls(message: Message) -> str:
    """Any tool calls follow it as JSON."""
    calls = json.dumps(message["tool_calls"], ensure_ascii=False) if message.get("tool_calls") else ""
    return "\n".join(filter(None, (message["content"], calls)))


@dataclass(frozen=True)
class TextBlock:
    """Part of a plain text file, which is never held whole."""

    text: str
    continues: bool  # whether it goes on from the block before it


Sample = str | Conversation | TextBlock


@dataclass(frozen=True)
class ImageRecord:
    """A record that may hold images. A message's `content` may be a list of strings and image parts."""

    sample: str | Conversation
    column: Any  # the value of its column of images, if it has one and that was read
    where: str  # such as "chat.jsonl, line 7,"
    folder: Path | None = None  # where its paths start. Without one, it may not name files.


RawSample = Sample | ImageRecord


def in_folder(sample: RawSample, folder: Path) -> RawSample:
    return replace(sample, folder=folder) if isinstance(sample, ImageRecord) else sample


def without_images(raw: RawSample) -> Sample:
    if not isinstance(raw, ImageRecord):
        return raw
    if isinstance(raw.sample, str):
        return raw.sample
    messages, error = [], ""
    for number, message in enumerate(raw.sample.messages, 1):
        if isinstance(parts := message["content"], list):
            error = error or f"{raw.where} has something other than text in message {number}."
            message = message | {"content": "\n".join(part for part in parts if isinstance(part, str))}
        messages.append(message)
    return replace(raw.sample, messages=tuple(messages), image_part=error)


def plain_text(sample: Sample) -> str:
    if isinstance(sample, Conversation):
        return sample.transcript()
    return sample if isinstance(sample, str) else sample.text
