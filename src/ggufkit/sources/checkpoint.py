"""Any saved form of a model, as a config and, only when asked, tensors as transformers names them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ggufkit.format.model import Tensor
from ggufkit.runtime.errors import GgufkitError, UsageError, listing
from ggufkit.sources.config import Config
from ggufkit.sources.location import Repository
from ggufkit.sources.lora.adapter import ADAPTER_CONFIG, Adapter, read_adapter
from ggufkit.sources.lora.base import locate_base, warn_of_own_config
from ggufkit.sources.lora.merge import merge_adapter, saved_vocab_size
from ggufkit.sources.lora.mlx import MLX_WEIGHTS
from ggufkit.sources.lora.other_layouts import has_other_layout
from ggufkit.sources.lora.tokenizer import combined_tokenizer
from ggufkit.sources.weights.experts import in_transformers_layout
from ggufkit.sources.weights.files import has_model_weights, other_weight_files, weight_names
from ggufkit.sources.weights.mlx import from_mlx, has_mlx_layout
from ggufkit.sources.weights.quantization import Quantization
from ggufkit.sources.weights.remote import first_pickle, read_remote_weights
from ggufkit.sources.weights.state_dict import read_weights
from ggufkit.storage.cache import file_stamps

_OUTPUT_SUFFIXES = (".gguf", ".dat", ".imatrix", ".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Checkpoint:
    """`repository` is what the user named, and `base` holds the weights. They differ for an adapter."""

    repository: Repository
    base: Repository
    config: Config
    adapter: Adapter | None = None
    headers_only: bool = False  # weights that are on the Hub stay there, and hardly any will be read
    streams: bool = False  # they stay there, and all will be read
    in_memory: Mapping[str, Tensor] | None = field(default=None, compare=False, repr=False)  # the base's
    _weight_files: list[Path] = field(default_factory=list, compare=False, repr=False)

    @property
    def files(self) -> tuple[Path, ...]:
        """The input files that are on disk so far, which an output must not replace."""
        folders = dict.fromkeys((self.repository.folder, self.base.folder))
        first = self._weight_files or [self.config.path]  # which must be a file, and not a folder
        return (*first, *(path for folder in folders for path in checkpoint_files(folder)))

    @cached_property
    def remote_names(self) -> list[str]:
        """The weight files, if they are read from the Hub."""
        if self.base.remote is None or not (self.headers_only or self.streams):
            return []
        self._quantization()
        names = weight_names(self.base, self.config)
        if not self.base.lacks(names):
            return []
        if not (pickle := first_pickle(names)):
            return names
        if self.streams:
            raise GgufkitError(
                f"{self.base} keeps its weights in {pickle}, and only safetensors can be streamed.",
                f"Download it with `hf download {self.base}`, and run this again.",
            )
        self.base.reporter.warn(f"{pickle} has no header that tells its shapes, so it is downloaded.")
        return []

    @property
    def origin(self) -> str:
        """What fixes the weights, if they are read from the Hub."""
        if not self.remote_names:
            return ""
        origin = self.base.origin
        if not (adapter := self.adapter):
            return origin
        if self.repository.hub_id:
            return f"{origin}\n{self.repository.origin}"
        return f"{origin}\n{file_stamps([adapter.path, adapter.config.path]).decode()}"

    def fetch(self, patterns: Sequence[str]) -> None:
        """Download the files that match, where the checkpoint or its base is on the Hub."""
        for repository in dict.fromkeys((self.repository, self.base)):
            repository.fetch(patterns)

    def folder_with(self, name: str) -> Path:
        """Where to read a file such as modules.json: in the adapter's folder if there, else the base's."""
        self.fetch([name])
        return self.repository.folder if (self.repository.folder / name).exists() else self.base.folder

    @contextmanager
    def tokenizer_folder(self, patterns: Sequence[str]) -> Iterator[Path]:
        """A folder with those tokenizer files, config.json and generation_config.json, for this block."""
        self.fetch(patterns)
        if not self.adapter:
            yield _pipeline_tokenizer(self.base.folder, patterns) or self.base.folder
            return
        with combined_tokenizer(self.repository, self.base, patterns) as folder:
            yield folder

    def vocab_size(self) -> int | None:
        """The rows of the embedding, without reading the base's weights."""
        sections = (self.config.section("text_config"), self.config)
        size = next((config.count("vocab_size") for config in sections if "vocab_size" in config), None)
        return saved_vocab_size(self.adapter, size) if self.adapter else size

    def weights(self) -> dict[str, Tensor]:
        """Download and open the weights. Shapes are in GGUF order, and rows are read on demand."""
        return dict(self._weights)

    @property
    def is_mlx(self) -> bool:
        return has_mlx_layout(self._stored)

    @cached_property
    def _stored(self) -> dict[str, Tensor]:
        quantization = self._quantization()
        if self.adapter:
            _ = self.adapter.weights  # it is small, so its faults are found before the base is downloaded
        if self.in_memory is not None:
            return quantization.dequantize(dict(self.in_memory))
        if names := self.remote_names:
            return quantization.dequantize(read_remote_weights(self.base, names, not self.headers_only))
        return quantization.dequantize(read_weights(self._fetch_weights(), self.base.reporter))

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        tensors = from_mlx(self._stored, self.config) if self.is_mlx else self._stored
        tensors = in_transformers_layout(tensors, self.config)
        return merge_adapter(self.adapter, tensors, self.config) if self.adapter else tensors

    @property
    def is_foreign_adapter(self) -> bool:
        """PEFT would refuse it, or silently leave some of it out, so it is no reference for the merge."""
        if not self.adapter:
            return False
        weights = self.adapter.weights
        return self.adapter.is_mlx or bool(weights.trained_as) or any(map(has_other_layout, weights.modules))

    def reference_folders(self) -> tuple[Path, Path | None]:
        """The base's folder and the adapter's, with their weights, for transformers and PEFT to load."""
        self._quantization()
        adapter_folder = self.adapter.path.parent if self.adapter else None
        self._fetch_weights()
        return self.base.folder, adapter_folder

    def _quantization(self) -> Quantization:
        return Quantization(self.config, str(self.base), is_base=self.adapter is not None)

    def _fetch_weights(self) -> list[Path]:
        if not self._weight_files:
            self._weight_files.extend(self.base.fetch_named(*weight_names(self.base, self.config)))
        return self._weight_files


def _pipeline_tokenizer(folder: Path, patterns: Sequence[str]) -> Path | None:
    """A diffusers pipeline keeps the tokenizer of text_encoder_2 beside it, in tokenizer_2."""
    folder = folder.resolve()
    beside = folder.parent / folder.name.replace("text_encoder", "tokenizer")
    if not folder.name.startswith("text_encoder") or not beside.is_dir():
        return None
    return None if any(path for pattern in patterns for path in folder.glob(pattern)) else beside


def checkpoint_files(folder: Path) -> list[Path]:
    """The files in a checkpoint's folder, but for the kinds that ggufkit writes."""
    paths = (
        path for pattern in ("*", "*/*.jinja", "*/config.json", "*Dense/*") for path in folder.glob(pattern)
    )
    return [path for path in paths if path.suffix.lower() not in _OUTPUT_SUFFIXES]


def read_checkpoint(repository: Repository, base: str | Path | None = None, merge: bool = True) -> Checkpoint:
    """Reads configuration only. `base` replaces the base model that an adapter names.

    Without `merge`, the repository must hold an adapter, which is wanted apart from its base.
    """
    if not repository.has(ADAPTER_CONFIG):
        if not merge:
            raise UsageError(f"--adapter takes a LoRA adapter, and {repository} has no {ADAPTER_CONFIG}.")
        if base is not None:
            raise UsageError(f"--base applies to LoRA adapters, and {repository} has no {ADAPTER_CONFIG}.")
        return Checkpoint(repository, repository, _read_config(repository))
    if merge and base is None and _is_whole_model(repository):
        repository.reporter.warn(
            f"{repository} holds a whole model and an adapter. The model is taken as already merged, and the "
            "adapter is left out. To apply it, name the model that it was trained on with --base."
        )
        return Checkpoint(repository, repository, _read_config(repository))
    adapter = read_adapter(repository)
    if extra := other_weight_files(repository):
        repository.reporter.warn(
            f"{repository} also holds {listing(extra)}. PEFT does not load that, and it is left out here too."
        )
    located = locate_base(adapter, base, merge)
    if located.has(ADAPTER_CONFIG) and not _is_whole_model(located):
        raise GgufkitError(
            f"{located}, the base of {repository}, is itself an adapter.",
            "Merge that one with PEFT, and name the result with --base.",
        )
    config = replace(_read_config(located), family=repository.family)
    warn_of_own_config(repository, config)
    return Checkpoint(repository, located, config, adapter)


def _is_whole_model(repository: Repository) -> bool:
    return repository.has("config.json") and has_model_weights(repository)


def _read_config(repository: Repository) -> Config:
    if not repository.has("config.json"):
        raise GgufkitError(
            f"{repository} has no config.json, so it is not a Hugging Face checkpoint.",
            repository.offline_hint or _hint_without_config(repository),
        )
    return replace(Config.read(repository.folder / "config.json"), family=repository.family)


def _hint_without_config(repository: Repository) -> str:
    names = repository.remote or repository.names()
    if ggufs := [name for name in names if name.lower().endswith(".gguf")]:
        if repository.hub_id:
            return f"For a GGUF file of that repository, add its type: {repository}:Q4_K_M"
        return f"To use a GGUF file, name it: {repository.folder / ggufs[0]}"
    if any(name.startswith("adapter_model.") for name in names):
        return f"It has an adapter's weights, but not the {ADAPTER_CONFIG} that PEFT saves beside them."
    if MLX_WEIGHTS in names:
        return f"It has an adapter's weights, but not the {ADAPTER_CONFIG} that MLX saves beside them."
    if "params.json" in names:
        return "It is in Meta's or Mistral's own format. Use the model's transformers checkpoint."
    inner = [path for name in ("config.json", ADAPTER_CONFIG) for path in repository.folder.glob(f"*/{name}")]
    inner += repository.folder.glob("snapshots/*/config.json")
    return f"There is one in {max(inner).parent}." if inner else ""
