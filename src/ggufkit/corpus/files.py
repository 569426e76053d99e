"""A file's samples, by the format that its name gives, and the files to read in a folder."""

import bz2
import gzip
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path, PurePath
from typing import IO, Any

from ggufkit.corpus.arrow_records import arrow_records, optional_module
from ggufkit.corpus.csv_records import csv_records
from ggufkit.corpus.images import SUFFIXES as IMAGE_SUFFIXES
from ggufkit.corpus.json_records import json_records, looks_like_conversations
from ggufkit.corpus.options import ReadOptions
from ggufkit.corpus.records import read_samples
from ggufkit.corpus.samples import RawSample, TextBlock, in_folder
from ggufkit.runtime.errors import GgufkitError, file_errors, listing
from ggufkit.runtime.text import read_json_object, refuse_lfs_pointer, text_pieces

_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
}
_DECOMPRESSORS: dict[str, Callable[[IO[bytes], str], Any]] = {
    ".gz": lambda file, name: gzip.open(file),  # noqa: SIM115
    ".bz2": lambda file, name: bz2.open(file),  # noqa: SIM115
    ".xz": lambda file, name: lzma.open(file),  # noqa: SIM115
    ".zst": lambda file, name: optional_module("pyarrow", name).input_stream(file, compression="zstd"),
}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|dataset_infos?\.json|_success", re.I)
_SPLIT = re.compile(r"(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:id|idation)?|dev|eval)(?![a-z])", re.I)
_SPLIT_BY_START = {"tra": "train", "tes": "test", "eva": "test", "val": "validation", "dev": "validation"}


def _suffixes(name: str) -> tuple[str, str]:
    """That of the format, and that of the compression if there is one."""
    path = PurePath(name.lower())
    return (PurePath(path.stem).suffix, path.suffix) if path.suffix in _DECOMPRESSORS else (path.suffix, "")


def format_of(name: str) -> str | None:
    return _FORMATS.get(_suffixes(name)[0])


def local_samples(path: Path, options: ReadOptions) -> Iterator[RawSample]:
    if path.suffix.lower() in IMAGE_SUFFIXES:
        raise GgufkitError(f"{path} is an image, and not text.", "To calibrate on images, use --images.")
    with file_errors("read", path), path.open("rb") as file:
        refuse_lfs_pointer(path, file.peek(100))
        yield from (in_folder(sample, path.parent) for sample in file_samples(file, str(path), options))


def file_samples(file: IO[bytes], name: str, options: ReadOptions) -> Iterator[RawSample]:
    kind, (suffix, compression), columns = format_of(name), _suffixes(name), options.columns
    try:
        with ExitStack() as stack:
            if compression:
                file = stack.enter_context(_DECOMPRESSORS[compression](file, name))
            if kind in ("parquet", "arrow"):
                records = arrow_records(file, name, columns, parquet=kind == "parquet")
                yield from read_samples(records, name, columns)
                return
            pieces = text_pieces(file, name, options.reporter, options.encoding, may_be_cut=True)
            start = next(pieces, "")
            pieces, conversations = chain([start] if start else [], pieces), looks_like_conversations(start)
            if kind == "csv":
                yield from read_samples(csv_records(pieces, name, columns), name, columns)
            elif kind == "json" or (conversations and suffix != ".txt"):
                yield from read_samples(json_records(pieces, name), name, columns)
            else:
                if conversations:
                    options.reporter.note(
                        f"{name} is read as plain text. To use its conversations as such, name it .jsonl."
                    )
                yield from _text_blocks(pieces)
    except (EOFError, zlib.error, lzma.LZMAError) as error:
        raise GgufkitError(f"{name} is damaged or cut short: {error}.") from error


def _text_blocks(pieces: Iterable[str]) -> Iterator[TextBlock]:
    """Nothing for a blank file, and without the line breaks at a file's end."""
    held: list[str] = []
    continues = False
    for piece in pieces:
        if (text := piece.rstrip("\n")) and (continues or not text.isspace()):
            yield TextBlock("".join([*held, text]), continues)
            held, continues = [piece[len(text) :]], True
        else:
            held.append(piece)


def folder_files(folder: Path, split: str | None, options: ReadOptions) -> list[Path]:
    """The folder holds text files or shards, or is from `save_to_disk`."""
    if (folder / "dataset_dict.json").is_file():
        splits = _listed(folder / "dataset_dict.json", "splits")
        folder, split = folder / options.choose_split(splits, split, str(folder)), None
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        # The folder may also hold the cache files of `map`, which are other data.
        files = [folder / name for name in _listed(folder / "state.json", "_data_files")]
    else:
        files = _data_files(folder, options)
    found = {path: _SPLIT.search(str(path.relative_to(folder))) for path in files}
    # Among documents, such a word as "test" in one name means nothing.
    is_split = all(found.values()) or all(format_of(path.name) not in ("text", None) for path in files)
    groups: dict[str, list[Path]] = {}
    for path, word in found.items():
        name = _SPLIT_BY_START[word[0][:3].lower()] if word and is_split else "train"
        groups.setdefault(name, []).append(path)
    return groups[options.choose_split(groups, split, str(folder))] if groups else []


def _listed(path: Path, field: str) -> list[str]:
    items = read_json_object(path).get(field)
    items = items if isinstance(items, list) else []
    names = [item.get("filename") if isinstance(item, dict) else item for item in items]
    if not names or not all(isinstance(name, str) and name == Path(name).name != ".." for name in names):
        raise GgufkitError(f"{path} does not list what its folder holds in {field}, as `save_to_disk` does.")
    return list(map(str, names))


def _data_files(folder: Path, options: ReadOptions) -> list[Path]:
    """Those of the known formats or, if there are none, such as in a folder of source code, all."""

    def refuse(error: OSError) -> None:
        raise GgufkitError(f"Cannot read {error.filename}: {error.strerror}.") from error

    files = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    files = [path for path in files if not _ABOUT_THE_DATA.fullmatch(path.name)] or files
    files = sorted(filter(Path.is_file, files))
    known = [path for path in files if format_of(path.name)]
    if known and (others := [path.name for path in files if not format_of(path.name)]):
        options.reporter.note(f"In {folder}, files of other formats are left out: {listing(others)}.")
    return known or files
