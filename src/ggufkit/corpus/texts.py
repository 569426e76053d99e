"""Users' files, folders and datasets, or a shipped text, as samples that are read when they are needed."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ggufkit.corpus import shipped
from ggufkit.corpus.files import folder_files, local_samples
from ggufkit.corpus.hub import hub_dataset_name, hub_samples
from ggufkit.corpus.in_memory import memory_samples
from ggufkit.corpus.options import Columns, ReadOptions
from ggufkit.corpus.replay import Replay
from ggufkit.corpus.samples import RawSample, Sample, in_folder, plain_text, without_images
from ggufkit.runtime.errors import GgufkitError, UsageError, file_errors
from ggufkit.runtime.paths import base_name, user_path
from ggufkit.runtime.progress import Reporter

_IN_MEMORY = "strings"
_MIN_READ_AHEAD, MAX_READ_AHEAD = 1 << 17, 1 << 24  # characters
_CHARACTERS_PER_TOKEN = 5  # more than most texts have


@dataclass(frozen=True)
class Text:
    name: str  # without folders: it is recorded in files that get published
    samples: Iterable[Sample]
    shipped: bool = False
    # Reads the samples again with their images, which `samples` would otherwise keep in memory.
    records: Callable[[], Iterator[RawSample]] | None = None


def shipped_text() -> Text:
    return Text(shipped.NAME, shipped.calibration_samples(), shipped=True)


def read_texts(
    files: Sequence[Any],
    strings: Any,
    reporter: Reporter,
    encoding: str | None,
    *,
    columns: Mapping[str, str] | str | None = None,
    tokens: int | None = None,
    for_evaluation: bool = False,
) -> list[Text]:
    """The given files and strings, or a shipped text if there are none.

    About the `tokens` that will be used are read at once, so that an error in them is found now.
    """
    options = ReadOptions(reporter, encoding, Columns(columns), for_evaluation)
    sources = [*files] if isinstance(strings, tuple) and not strings else [*files, strings]
    if not sources and options.columns.named:
        raise UsageError("--columns applies to records that are given with -f.")
    if not sources and for_evaluation:
        return [Text(shipped.EVALUATION_NAME, [shipped.evaluation_text()], shipped=True)]
    if not sources:
        return [shipped_text()]
    wanted = MAX_READ_AHEAD if tokens is None else tokens * _CHARACTERS_PER_TOKEN
    ahead = min(max(wanted, _MIN_READ_AHEAD), MAX_READ_AHEAD)
    texts = []
    for source in sources:
        texts.append(text := _text(source, options))
        size = 0
        for sample in text.samples:
            if (size := size + len(plain_text(sample))) >= ahead:
                break
        if not size and not isinstance(source, str | os.PathLike):
            raise GgufkitError("The given strings are all empty.")
        if not size:
            raise GgufkitError(
                f"The {'evaluation' if for_evaluation else 'calibration'} text {source} is empty.",
                "Leave out -f to use the shipped text.",
            )
        if tokens is None and size >= ahead:
            reporter.warn(
                f"{text.name} has over {ahead // 10**6} million characters, and all of it will be used. "
                "--chunks N uses only its start."
            )
    options.columns.require_found()
    return texts


def _text(source: Any, options: ReadOptions) -> Text:
    name, raw = _open(source, options)
    is_pipe = isinstance(source, str | os.PathLike) and _is_pipe(user_path(source))
    if is_pipe or isinstance(source, Iterator):
        kept = Replay(raw)
        return Text(name, Replay(map(without_images, kept)), records=kept.__iter__)
    again = replace(options, reporter=Reporter(), columns=options.columns.with_images())
    return Text(name, Replay(map(without_images, raw)), records=lambda: _open(source, again)[1])


def _is_pipe(path: Path) -> bool:
    return path.exists() and not (path.is_file() or path.is_dir())


def _open(source: Any, options: ReadOptions) -> tuple[str, Iterator[RawSample]]:
    if not isinstance(source, str | os.PathLike):
        samples = memory_samples(source, _IN_MEMORY, options)
        return _IN_MEMORY, (in_folder(sample, Path()) for sample in samples)
    path, split = user_path(source), None
    with file_errors("read", path):
        folder, _, part = str(path).rpartition(":")
        if not path.exists() and folder and Path(folder).is_dir():
            path, split = Path(folder), part
        is_folder, exists = path.is_dir(), path.exists()
    if is_folder:
        name = base_name(os.path.abspath(path)) + (f":{split}" if split else "")  # noqa: PTH100
        files = folder_files(path, split, options)
        return name, (sample for file in files for sample in local_samples(file, options))
    if exists:
        return base_name(path.name), local_samples(path, options)
    if isinstance(source, str) and (dataset := hub_dataset_name(source)):
        return dataset, hub_samples(dataset, options)
    raise GgufkitError(
        f"Cannot read {path}: No such file or directory.",
        "If a dataset on the Hub is meant, give it as hf://datasets/OWNER/NAME." if not path.suffix else "",
    )
