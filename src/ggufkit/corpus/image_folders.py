"""The images in a folder, with their captions."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from itertools import chain, zip_longest
from pathlib import Path

from ggufkit.corpus.arrow_records import arrow_records
from ggufkit.corpus.csv_records import csv_records
from ggufkit.corpus.images import SUFFIXES
from ggufkit.corpus.json_records import json_records
from ggufkit.corpus.options import CAPTION_COLUMNS, Columns
from ggufkit.corpus.records import Records, normalized_fields
from ggufkit.runtime.errors import GgufkitError, file_errors, listing
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.text import text_pieces

_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_UNREAD = (".heic", ".heif", ".jxl", ".jp2", ".svg", ".psd", ".dng", ".cr2", ".cr3", ".nef", ".arw")
_LONGEST_CAPTION = 4000  # characters


def captioned_images(given: Path, limit: int, reporter: Reporter) -> list[tuple[Path, str]]:
    """Up to `limit` of a folder's images, or the one file, each with its caption or with ""."""
    with file_errors("read", given):
        given.stat()
        is_folder = given.is_dir()
    if is_folder:
        files = list(_files(given, set()))
        images = _spread([path for path in files if path.suffix.lower() in SUFFIXES], given)[:limit]
        if unread := [path.name for path in files if path.suffix.lower() in _UNREAD]:
            reporter.warn(f"In {given}, images of other formats are left out: {listing(unread)}.")
    else:
        files, images = [given.with_suffix(".txt")], [given]
    if not images:
        raise GgufkitError(
            f"{given} holds no images.",
            f"Their names end in {', '.join(SUFFIXES)}. Give a dataset that holds images with -f.",
        )
    sidecars = {path.with_suffix(""): path for path in files if path.suffix.lower() == ".txt"}
    captions: dict[Path, str] = {}
    for table in files:
        if table.name.lower() in _METADATA:
            captions |= _listed_captions(table, {*images}, reporter)
    for image in images:
        if (sidecar := sidecars.get(image.with_suffix("")) or sidecars.get(image)) and sidecar.is_file():
            with file_errors("read", sidecar), sidecar.open("rb") as file:
                captions.setdefault(image, next(text_pieces(file, str(sidecar), reporter), ""))
    return [(image, captions.get(image, "").strip()[:_LONGEST_CAPTION]) for image in images]


def _files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Links are followed, but into each folder only once."""
    seen.add(folder.resolve())
    with file_errors("read", folder), os.scandir(folder) as found:
        entries = sorted((entry.name, os.path.isdir(entry)) for entry in found)  # noqa: PTH112
    for name, is_folder in entries:
        if name.startswith(".") or name == "__MACOSX":
            continue
        if not is_folder:
            yield folder / name
        elif (folder / name).resolve() not in seen:
            yield from _files(folder / name, seen)


def _spread(images: list[Path], root: Path) -> list[Path]:
    """Subfolders take turns, and each is shuffled by its names, because neighbours are often alike."""
    groups: dict[Path, list[Path]] = {}
    for path in sorted(
        images, key=lambda p: hashlib.sha256(os.fsencode(p.relative_to(root).as_posix())).digest()
    ):
        groups.setdefault(path.parent, []).append(path)
    return [path for turn in zip_longest(*groups.values()) for path in turn if path]


def _listed_captions(table: Path, images: set[Path], reporter: Reporter) -> dict[Path, str]:
    """From the metadata of what `datasets` calls an imagefolder."""
    captions = {}
    for _, record in _rows(table, reporter):
        fields = normalized_fields(record) if isinstance(record, Mapping) else {}
        image = table.parent / str(fields.get("file_name", "")).replace("\\", "/")
        caption = next(filter(None, map(fields.get, CAPTION_COLUMNS)), None)
        caption = caption[0] if isinstance(caption, list) else caption
        if image in images and isinstance(caption, str):
            captions[image] = caption
    return captions


def _rows(table: Path, reporter: Reporter) -> Records:
    name, kind = str(table), table.suffix.lower()
    if not table.is_file():
        return
    with file_errors("read", table), table.open("rb") as file:
        if kind == ".parquet":
            yield from arrow_records(file, name, Columns().with_images(), parquet=True)
        elif kind == ".jsonl":
            yield from json_records(text_pieces(file, name, reporter), name)
        else:
            pieces = text_pieces(file, name, reporter)
            # Another program's table may have this name.
            if "file_name" in (start := next(pieces, "")).lower():
                yield from csv_records(chain([start], pieces), name, Columns({"text": "file_name"}))
