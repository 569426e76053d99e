"""Where a record's images are, in the ways that trainers write them, and their places in its messages."""

import base64
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

from ggufkit.corpus.images import SUFFIXES, Picture, Source, read_picture
from ggufkit.corpus.records import image_of, normalized_fields, parse_cell
from ggufkit.corpus.samples import Conversation, ImageRecord, Message
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.paths import user_path
from ggufkit.runtime.units import plural

MARKER = "\ufdd1"  # a noncharacter, which stands for an image as llama-server's media marker does
IMAGE_TAG = re.compile(r"\n?<image>\n?")  # LLaVA's and LLaMA-Factory's

_REMOTE = re.compile(
    r"(?!file:)[a-z][a-z0-9+.-]+://|file://(?!/(?![/\\])|localhost/(?![/\\]))|[/\\]{2}", re.I
)
# How JPEG, PNG, GIF and WebP begin.
_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[\w+/=\s-]{30,}", re.ASCII)


class NotLocalError(Exception):
    """An image is not to be read, for the reason given. The record's text can still be used."""


def marked_sample(record: ImageRecord) -> tuple[str | Conversation, list[Any]]:
    """A caption, or a conversation with a marker for each image, and what stands for the images in order."""
    listed = _items(record.column)
    if isinstance(record.sample, str):
        return IMAGE_TAG.sub("", record.sample), [item for item in listed if _names_image(item)]
    turns = [(message, _parts(message)) for message in record.sample.messages]
    images = [part for _, parts in turns for part in parts if not isinstance(part, str)]
    if listed and not images:
        turns = [(message, _split_at_tags(parts)) for message, parts in turns]
        images = [part for _, parts in turns for part in parts if not isinstance(part, str)]
    if not images:
        # As in TRL, they open the first user message. A column of this name may hold something else.
        images = [{"image": item} for item in listed if _names_image(item)]
        for _, parts in sorted(turns, key=lambda turn: turn[0]["role"] != "user")[:1]:
            parts[:0] = images
        listed = []
    given = [image_of(part) for part in images]
    places = sum(item is None for item in given)
    if places and places != len(listed):
        raise GgufkitError(
            f"{record.where} has {plural(len(listed), 'image')}, and its messages have places for {places}."
        )
    rest = iter(listed)
    messages = tuple(_marked(message, parts) for message, parts in turns)
    return replace(record.sample, messages=messages), [next(rest) if item is None else item for item in given]


def record_pictures(record: ImageRecord, images: Sequence[Any], roots: Sequence[Path]) -> list[Picture]:
    """A relative path starts from the data file's folder, or else from `roots` or the current one."""
    sources = [_source(image, record, roots) for image in images]
    return [
        read_picture(source, f"{source} ({record.where.rstrip(',')})")
        if isinstance(source, Path)
        else read_picture(source, f"{record.where} image {number},")
        for number, source in enumerate(sources, 1)
    ]


def _items(column: Any) -> list[Any]:
    if isinstance(column, str) and column.lstrip().startswith(("[", "{")):
        column = parse_cell(column)
    if isinstance(column, Mapping) and any(isinstance(value, list) for value in column.values()):
        # The Sequence type of `datasets` keeps a list for each field.
        column = [dict(zip(column, row, strict=False)) for row in zip(*column.values(), strict=False)]
    items = column if isinstance(column, list) else [column]
    return [item for item in items if item is not None and item not in ("", {})]


def _names_image(item: Any) -> bool:
    if isinstance(item, Mapping):
        return _names_image(image_of(item))
    if isinstance(item, str | os.PathLike):
        text = str(item).strip().lower()
        is_address = text.startswith(("data:image/", "file:", "http://", "https://"))
        return is_address or text.endswith(SUFFIXES) or bool(_BASE64.fullmatch(str(item)))
    return isinstance(item, bytes | bytearray) or hasattr(item, "getexif")


def _parts(message: Message) -> list[Any]:
    return list(message["content"]) if isinstance(message["content"], list) else [message["content"]]


def _split_at_tags(parts: list[Any]) -> list[Any]:
    def pieces(text: str) -> Iterator[Any]:
        for index, piece in enumerate(IMAGE_TAG.split(text)):
            yield from [{}, piece] if index else [piece]

    return [piece for part in parts for piece in pieces(part)]


def _marked(message: Message, parts: list[Any]) -> Message:
    """llama-server puts a line break between two texts, and none beside an image."""
    content = ""
    for part in parts:
        if not isinstance(part, str):
            content += MARKER
        elif text := part.replace(MARKER, ""):
            content += f"\n{text}" if content and not content.endswith(MARKER) else text
    return message | {"content": content}


def _source(image: Any, record: ImageRecord, roots: Sequence[Path]) -> Source:
    from PIL.Image import Image

    if isinstance(image, Mapping):
        return _source(image_of(normalized_fields(image)), record, roots)
    if isinstance(image, Image):
        return image
    if isinstance(image, bytes | bytearray):
        return bytes(image)
    if not isinstance(image, str | os.PathLike):
        raise GgufkitError(f"{record.where} has an image that is no path, URL, bytes or PIL image.")
    text = str(image).strip()
    if text[:5].lower() == "data:" or _BASE64.fullmatch(text):
        return _decoded(text, record.where)
    if _REMOTE.match(text):
        raise NotLocalError("remote images are never fetched")
    if record.folder is None:
        raise NotLocalError("data from the Hub may not name files on this machine")
    return _found(text, [record.folder, *roots, Path()], record.where)


def _decoded(text: str, where: str) -> bytes:
    header, _, data = text.partition(",") if "," in text else (";base64", "", text)
    try:
        raw = unquote_to_bytes(data)
        return base64.b64decode(raw + b"==", b"-_") if header.lower().endswith(";base64") else raw
    except ValueError as error:
        raise GgufkitError(f"{where} has an image whose base64 is damaged or cut short.") from error


def _found(text: str, roots: Sequence[Path], where: str) -> Path:
    names = [text, text.replace("\\", "/")]
    if text[:5].lower() == "file:":
        from urllib.request import url2pathname

        # Qwen's examples put a path after file:// as it is, and others quote it.
        quoted = re.sub(r"^file:(//(localhost)?)?", "", text, flags=re.I)
        names = [quoted, url2pathname(quoted)]
    for path in (root / user_path(name) for root in roots for name in names):
        if os.path.exists(path):  # noqa: PTH110 - unlike Path's, it takes any name
            return path
    raise GgufkitError(
        f"{where} names the image {text[:200]!r}, which is not found.",
        f"A relative path starts from {roots[0].absolute()}, from a folder given with --images, "
        "or from the current folder. --no-mmproj calibrates without the images.",
    )
