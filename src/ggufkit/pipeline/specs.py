"""The options of every job, in a few frozen groups. Their fields are named as the public keywords are."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeAlias

from ggufkit.convert.options import ConfigOptions, Parts
from ggufkit.corpus.options import Columns
from ggufkit.corpus.replay import Replay
from ggufkit.format.model import Model, Tensor
from ggufkit.format.shards import Split
from ggufkit.imatrix.formats import DEFAULT_CHUNK_SIZE
from ggufkit.runtime.errors import UsageError
from ggufkit.runtime.paths import user_path
from ggufkit.runtime.threads import thread_count
from ggufkit.runtime.units import parse_size
from ggufkit.storage.output import Output, created_folder
from ggufkit.vocab.options import VocabOptions

StrPath = str | Path
ModelSource: TypeAlias = str | Path | Any  # transformers is optional, so its types cannot be named
_LONGEST_STEM = 60  # characters, which stay under the file systems' 255 bytes in any script


def in_bytes(size: int | str | None) -> int | None:
    return parse_size(size) if isinstance(size, str) else size


@dataclass(frozen=True)
class Source:
    """The model to read, and how to read it if it is a checkpoint."""

    model: ModelSource
    tokenizer: object = None  # goes with a model in memory
    revision: str | None = None
    base: StrPath | None = None
    vocabulary: VocabOptions | None = None
    config: ConfigOptions | None = None
    model_name: str | None = None
    vocab_only: bool = False
    parts: Parts = field(default_factory=Parts)
    adapter: bool = False  # a LoRA adapter stays apart from its base
    headers_only: bool = False  # for a plan that is not carried out, weights on the Hub are not downloaded
    stream: bool = False  # nor are they for one that is
    weights: Mapping[str, Tensor] | None = field(default=None, repr=False)  # of a model in memory


@dataclass(frozen=True)
class Compute:
    """What a job may use of the machine."""

    threads: int
    max_memory: int | None
    device: str
    work_dir: StrPath | None

    @classmethod
    def of(
        cls,
        threads: int | None = None,
        max_memory: int | str | None = None,
        device: str = "auto",
        work_dir: StrPath | None = None,
    ) -> Self:
        return cls(thread_count(threads), in_bytes(max_memory), _device_name(device), work_dir)


def _device_name(given: str) -> str:
    """llama.cpp's spellings, `none` and `CUDA0`, are read too."""
    name = re.sub(r"^cuda(?=\d)", "cuda:", given.strip().lower())
    if not re.fullmatch(r"auto|cpu|none|mps|cuda(:[0-9]{1,2})?", name):
        raise UsageError(f"Unknown device {given!r}.", "Choose auto, cpu, cuda, cuda:N or mps.")
    return "cpu" if name == "none" else name


@dataclass(frozen=True)
class Destination:
    """Where a job's outputs go, and how they are split. No output may replace one of `inputs`."""

    path: Path
    is_folder: bool
    inputs: tuple[Path, ...]
    force: bool
    split: Split | None
    keep_split: bool

    @classmethod
    def of(
        cls,
        output: StrPath | None,
        inputs: Iterable[StrPath | None],
        force: bool = False,
        split_max_size: int | str | None = None,
        split_max_tensors: int | None = None,
        no_tensor_first_split: bool = False,
        keep_split: bool = False,
    ) -> Self:
        """`output` is a file, a folder, or None for the current folder. A limit of 0 is no limit."""
        if keep_split and split_max_size:
            raise UsageError("--keep-split and --split-max-size cannot be used together.")
        split = Split(in_bytes(split_max_size) or 0, split_max_tensors or 0, no_tensor_first_split)
        if (least := min(split.max_size, split.max_tensors)) < 0:
            raise UsageError(f"A shard's limit cannot be {least}.")
        path = user_path(name := os.fspath(output or "."))
        is_folder = name.endswith(("/", os.sep)) or os.path.isdir(path)  # noqa: PTH112 (never raises)
        paths = tuple(user_path(given) for given in inputs if given)
        return cls(path, is_folder, paths, force, None if split == Split() else split, keep_split)

    def created(self) -> AbstractContextManager[None]:
        """Creates the folder, if one was named. A block that fails before it writes leaves no new one."""
        return created_folder(self.path) if self.is_folder else nullcontext()

    @contextmanager
    def checked(self) -> Iterator[None]:
        """As `created`, and a named file that cannot be written is refused before any model is downloaded."""
        if not self.is_folder and "{" not in str(self.path):
            Output(self.path, self.inputs, self.force).check()
        with self.created():
            yield

    def output_for(self, model: Model | None, label: str, suffix: str = ".gguf") -> Output:
        """`label` ends a default name, and fills convert_hf_to_gguf.py's {ftype} in a given one."""
        if self.is_folder:
            path = self.path / (f"{model_stem(model)}-{label}{suffix}" if model else f"{label}{suffix}")
        else:
            name = re.sub(r"\{(ftype|outtype|)\}", label.lower(), self.path.name)
            path = self.path.with_name(re.sub(r"\{(FTYPE|OUTTYPE)\}", label.upper(), name))
        return Output(path, [*self.inputs, *(model.files if model else ())], self.force)


def model_stem(model: Model) -> str:
    """The model's name and size, by the GGUF naming convention. Metadata cannot add a folder or an option."""
    name = model.metadata.scalar("general.name", str, "") or (model.files[0].stem if model.files else "")
    size = model.metadata.scalar("general.size_label", str, "")
    if size.lower() not in name.lower():
        name += f"-{size}"
    return re.sub(r"[^\w.+]+", "-", name).strip("-.")[:_LONGEST_STEM] or "model"


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """Which text to calibrate on. Without `files` or `strings`, it is the start of the shipped text.

    Each of `files` is a file, a folder or a Hub id. `strings` is one more text: a list of strings, of
    records or of lists of messages, or a `Dataset` or `IterableDataset`. `columns` names the records'
    columns, as in {"prompt": "query", "completion": "reply"}.
    `chunks` limits the chunks used, and -1 means all. `parse_special` reads the text of special tokens
    as those tokens. `encoding` names the files' encoding, which is otherwise detected.
    `images` are folders of images, or single ones, for a model with a vision tower.
    At best effort or with a target, the shipped text is mixed into a short or narrow one, unless
    `only_my_text` is set.
    """

    files: Sequence[StrPath | Iterable[Any]] = ()
    strings: Iterable[Any] = ()
    chunks: int | None = None
    from_chunk: int = 0
    chunk_size: int = DEFAULT_CHUNK_SIZE
    parse_special: bool = False
    encoding: str | None = None
    columns: Mapping[str, str] | str | None = None
    images: Sequence[StrPath] = ()
    only_my_text: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.files, str | os.PathLike) or isinstance(self.strings, str | bytes):
            raise UsageError("Calibration's `files` and `strings` are lists, not one string.")
        object.__setattr__(self, "files", _sources(self.files))
        object.__setattr__(self, "strings", _repeatable(self.strings))
        is_one = isinstance(self.images, str | os.PathLike)
        object.__setattr__(self, "images", (self.images,) if is_one else tuple(self.images))
        Columns(self.columns)
        if self.chunks is not None and self.chunks < 1 and self.chunks != -1:
            raise UsageError(f"--chunks must be at least 1, or -1 for all, not {self.chunks}.")
        if self.only_my_text and not self.has_text:
            raise UsageError("--only-my-text needs a text of your own.", "Give one with -f.")
        if self.from_chunk < 0:
            raise UsageError(f"--from-chunk cannot be {self.from_chunk}.")
        if self.chunk_size < 2:
            raise UsageError(f"The chunk size must be at least 2 tokens, not {self.chunk_size}.")

    @classmethod
    def of(cls, given: object) -> "Calibration":
        """What `calibrate=` means when it is given a flag, a path or the data itself."""
        if isinstance(given, cls):
            return given
        if given is None or isinstance(given, int):
            return cls()
        if isinstance(given, list | tuple) and given and all(isinstance(i, os.PathLike) for i in given):
            return cls(files=given)
        return cls(files=[given])  # type: ignore[list-item]

    @property
    def paths(self) -> list[Path]:
        """Those of `files` and `images` that an output must not replace."""
        return [
            user_path(file) for file in (*self.files, *self.images) if isinstance(file, str | os.PathLike)
        ]

    @property
    def has_text(self) -> bool:
        return bool(self.files) or not isinstance(self.strings, tuple) or bool(self.strings)


def _sources(files: Any) -> tuple[Any, ...]:
    """A dataset, a list of records or a list of conversations is one source, not a list of them."""
    from ggufkit.corpus.in_memory import is_record, is_table

    if is_table(files) or isinstance(files, Mapping):
        return (files,)
    items = _repeatable(files)
    if is_record(next(iter(items), None)):
        return (items,)
    return tuple(item if isinstance(item, str | os.PathLike) else _repeatable(item) for item in items)


def _repeatable(data: Any) -> Any:
    """A generator gives its items only once, and may never end."""
    if isinstance(data, Iterator):
        return Replay(data)
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise UsageError(
            f"Calibration's `files` and `strings` are lists or datasets, not {type(data).__name__}."
        )
    return tuple(data) if isinstance(data, list) else data
