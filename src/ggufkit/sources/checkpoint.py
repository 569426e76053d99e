"""Any saved form of a model, as a config and, only when asked, tensors under their plain names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ggufkit.format.model import Tensor
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.text import read_json_object
from ggufkit.sources.config import Config
from ggufkit.sources.location import Repository
from ggufkit.sources.weights import read_weights, weight_files


@dataclass(frozen=True)
class Checkpoint:
    """`repository` is what the user named, and `base` holds the weights. They differ for an adapter."""

    repository: Repository
    base: Repository
    config: Config

    @property
    def name(self) -> str:
        return self.repository.name

    @property
    def hub_id(self) -> str | None:
        return self.repository.hub_id

    @property
    def files(self) -> tuple[Path, ...]:
        """The inputs at hand so far, which an output must not replace."""
        folders = dict.fromkeys((self.repository.folder, self.base.folder))
        beside = [path for folder in folders for path in folder.iterdir() if path.suffix.lower() != ".gguf"]
        return (*self.__dict__.get("_weight_files", ()), *beside)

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
        yield self.base.folder

    def vocab_size(self) -> int | None:
        """The rows of the embedding, without reading the base's weights."""
        sections = (self.config.section("text_config"), self.config)
        return next((config.count("vocab_size") for config in sections if "vocab_size" in config), None)

    def weights(self) -> dict[str, Tensor]:
        """Download and open the weights. Shapes are in GGUF order, and rows are read on demand."""
        if "quantization_config" in self.config:
            method = self.config.section("quantization_config").text("quant_method", "an unnamed method")
            raise GgufkitError(
                f"{self.base} is already quantized, with {method}.", "Use the model's 16-bit checkpoint."
            )
        return read_weights(self._weight_files)

    def reference_folders(self) -> tuple[Path, Path | None]:
        """The base's folder and the adapter's, with their weights, for transformers and PEFT to load."""
        self.weights()
        return self.base.folder, None

    @cached_property
    def _weight_files(self) -> list[Path]:
        return weight_files(self.base)


def read_checkpoint(repository: Repository, base: str | Path | None = None) -> Checkpoint:
    """Reads configuration only. `base` replaces the base model that an adapter names."""
    if base is not None:
        raise GgufkitError(f"--base applies to LoRA adapters, and {repository} is not one.", usage=True)
    return Checkpoint(repository, repository, _read_config(repository))


def _read_config(repository: Repository) -> Config:
    path = repository.folder / "config.json"
    if not path.exists():
        ggufs = sorted(repository.folder.glob("*.gguf"))
        hint = f"To use a GGUF file, name it: {ggufs[0]}" if ggufs else ""
        if repository.hub_id:
            hint = f"For a GGUF file of that repository, add its type: {repository}:Q4_K_M"
        raise GgufkitError(f"{repository} has no config.json, so it is not a Hugging Face checkpoint.", hint)
    return Config(path, read_json_object(path))
