"""An ANEMLL folder: its `meta.yaml`, and the names by which its runners find the models."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.text import read_bytes

META, COMPILED_FOLDER = "meta.yaml", "compiled"
PACKAGE, COMPILED = ".mlpackage", ".mlmodelc"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "config.json")
INFER, PREFILL = "infer", "prefill"
KEY_PREFIX = "com.anemll."  # of each model's metadata
IOS_LIMIT = 10**9  # bytes in one model, roughly
LONGEST_AXIS = 16384  # of a tensor on the Neural Engine
MOST_CHUNKS = 99  # their names have two digits
CHUNK_NUMBER = re.compile(r"_chunk_(\d+)of(\d+)$")
_NAMED_MODEL = re.compile(r"_(embeddings|lm_head|FFN_PF|monolithic)")
_ANEMLL_VERSION = "0.3.4"  # whose layout this is


def models_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix in (PACKAGE, COMPILED))


def anemll_models_in(folder: Path) -> list[Path]:
    return [path for path in models_in(folder) if _NAMED_MODEL.search(path.name)]


def is_anemll_folder(path: Path) -> bool:
    """Also one that has lost its `meta.yaml`. A checkpoint may have a file of that name."""
    try:
        if anemll_models_in(path):
            return True
        return (
            (path / META).is_file() and not any(path.glob("*.safetensors")) and not any(path.glob("*.gguf"))
        )
    except (OSError, ValueError):
        return False


@dataclass(frozen=True)
class Meta:
    """The fields are those of `model_info.parameters`. A LUT of None is float16."""

    context_length: int
    batch_size: int
    num_chunks: int
    lut_embeddings: int | None
    lut_ffn: int | None
    lut_lmhead: int | None
    model_prefix: str = "llama"
    split_lm_head: int = 8
    name: str = ""
    named: dict[str, str] = field(default_factory=dict)  # models that it names outright, without a suffix

    @property
    def embeddings(self) -> str:
        return self._stem("embeddings", "embeddings", self.lut_embeddings)

    @property
    def head(self) -> str:
        return self._stem("lm_head", "lm_head", self.lut_lmhead)

    @property
    def chunk_stem(self) -> str:
        return CHUNK_NUMBER.sub("", self._stem("ffn", "FFN_PF", self.lut_ffn))

    @property
    def monolithic(self) -> str | None:
        """ANEMLL can also put a whole model into one package."""
        return self.named.get("monolithic_model")

    @property
    def chunks(self) -> list[str]:
        if self.monolithic:
            return [self.monolithic]
        return [
            f"{self.chunk_stem}_chunk_{n:02}of{self.num_chunks:02}" for n in range(1, self.num_chunks + 1)
        ]

    @property
    def models(self) -> list[str]:
        """In the order that they run."""
        return self.chunks if self.monolithic else [self.embeddings, *self.chunks, self.head]

    def _stem(self, key: str, part: str, bits: int | None) -> str:
        return self.named.get(key) or f"{self.model_prefix}_{part}" + (f"_lut{bits}" if bits else "")

    def as_yaml(self, architecture: str) -> str:
        import yaml

        parameters = {
            key: value or "none" for key, value in vars(self).items() if key not in ("name", "named")
        }
        info = {
            "name": self.name,
            "version": _ANEMLL_VERSION,
            "framework": "Core ML",
            "architecture": architecture,
        }
        return yaml.safe_dump({"model_info": info | {"parameters": parameters}}, sort_keys=False)

    @classmethod
    def read(cls, folder: Path) -> Self:
        info = _model_info(folder / META)
        given: dict[str, Any] = {"model_prefix": "llama", "split_lm_head": 8} | info["parameters"]
        keys = ("embeddings", "lm_head", "ffn", "monolithic_model")
        named = {
            key: re.sub(r"\.ml(package|modelc)$", "", Path(str(given[key])).name)
            for key in keys
            if given.get(key)
        }
        luts = ("lut_embeddings", "lut_ffn", "lut_lmhead")
        if "monolithic_model" in named:
            given = {"num_chunks": 1} | dict.fromkeys(luts, "none") | given
        counts = ("context_length", "batch_size", "num_chunks", "split_lm_head")
        if missing := [key for key in (*counts, *luts) if key not in given]:
            raise GgufkitError(f"{META} lacks {', '.join(missing)} under model_info.parameters.")
        fields: dict[str, Any] = {key: _number(key, given[key]) for key in counts}
        fields |= {
            key: None if given[key] == "none" else _number(key, given[key], ", or none") for key in luts
        }
        if fields["num_chunks"] > MOST_CHUNKS:
            raise GgufkitError(
                f"{META} has {fields['num_chunks']:,} chunks, and their names allow {MOST_CHUNKS}."
            )
        return cls(
            **fields, model_prefix=str(given["model_prefix"]), name=str(info.get("name") or ""), named=named
        )


def _model_info(path: Path) -> dict[str, Any]:
    import yaml

    if not path.exists():
        raise GgufkitError(
            f"There is no {META}, from which ANEMLL's runners take the models' names and sizes."
        )
    try:
        document = yaml.safe_load(read_bytes(path))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise GgufkitError(f"{META} is not valid YAML: {' '.join(str(error).split())}") from error
    info = document.get("model_info") if isinstance(document, dict) else None
    if not isinstance(info, dict) or not isinstance(info.get("parameters"), dict):
        raise GgufkitError(f"{META} has no model_info.parameters.")
    return info


def _number(key: str, value: object, or_else: str = "") -> int:
    """ANEMLL's Swift runner takes its own default in place of anything but a plain number."""
    if type(value) is not int or value < 1:
        raise GgufkitError(
            f"In {META}, {key} is {value!r:.40}. It must be a positive number without quotes{or_else}."
        )
    return value
