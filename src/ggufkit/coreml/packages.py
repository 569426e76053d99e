"""Deciding which layers each package holds, and saving the programs as packages."""

import gc
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ggufkit.coreml.decoder import EMBEDDING, HEAD, LAYER_MATRICES
from ggufkit.coreml.layout import INFER, KEY_PREFIX, LONGEST_AXIS, MOST_CHUNKS, PACKAGE, PREFILL, Meta
from ggufkit.coreml.overflow import Scaling
from ggufkit.coreml.palette import GROUP, Palettized
from ggufkit.coreml.programs import Programs
from ggufkit.coreml.tools import coremltools
from ggufkit.engine.hparams import Hparams
from ggufkit.format.model import TensorInfo
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.memory import return_freed_memory
from ggufkit.runtime.units import human_size
from ggufkit.runtime.version import VERSION

SCALES_KEY = "ggufkit.scales"  # JSON: the factor of each matrix that was scaled for float16
_LAYER_OVERHEAD = 100_000  # bytes of operations in the two functions


@dataclass(frozen=True)
class Package:
    """As it is planned. `layers` is None for the embeddings and the head."""

    stem: str
    matrices: tuple[str, ...]
    bits: int | None
    size: int
    layers: range | None = None


def _matrices(layers: Iterable[int]) -> tuple[str, ...]:
    return tuple(f"blk.{layer}.{name}.weight" for layer in layers for name in LAYER_MATRICES)


def _stored_bytes(tensor: TensorInfo, bits: int | None) -> int:
    if bits is None:
        return 2 * tensor.weight_count
    return tensor.weight_count * bits // 8 + (2 << bits) * -(-tensor.row_count // GROUP)


def _chunk_bytes(hparams: Hparams, layers: int, bits: int, context: int) -> int:
    each = sum(_stored_bytes(hparams.model.tensors[name], bits) for name in _matrices([0]))
    vectors = 2 * (4 * hparams.hidden_size + hparams.qkv_dim + 2 * hparams.intermediate_size)
    return layers * (each + vectors + _LAYER_OVERHEAD) + 2 * context * hparams.head_dim


def chunk_count(hparams: Hparams, bits: int, context: int, limit: int) -> int:
    for count in range(1, min(hparams.layers, MOST_CHUNKS) + 1):
        if (size := _chunk_bytes(hparams, -(-hparams.layers // count), bits, context)) <= limit:
            return count
    raise GgufkitError(
        f"The smallest chunk takes {human_size(size)}, and the limit is {human_size(limit)}.",
        "Raise --max-chunk-size, or lower --lut.",
    )


def head_slices(hparams: Hparams) -> int:
    """ANEMLL's 8, or 16 for Qwen, unless the vocabulary needs more."""
    usual, rows = 8 if hparams.model.architecture == "llama" else 16, hparams.model.tensors[HEAD].row_count
    return max(usual, 8 * -(-rows // (8 * LONGEST_AXIS)))


def plan_packages(hparams: Hparams, meta: Meta) -> list[Package]:
    def end(stem: str, name: str, bits: int | None) -> Package:
        return Package(stem, (name,), bits, _stored_bytes(hparams.model.tensors[name], bits))

    assert meta.lut_ffn
    bits, edges = meta.lut_ffn, (hparams.layers * n // meta.num_chunks for n in range(meta.num_chunks + 1))
    chunks = [
        Package(
            stem,
            _matrices(layers),
            bits,
            _chunk_bytes(hparams, len(layers), bits, meta.context_length),
            layers,
        )
        for stem, layers in zip(meta.chunks, (range(*pair) for pair in pairwise(edges)), strict=True)
    ]
    return [end(meta.embeddings, EMBEDDING, None), *chunks, end(meta.head, HEAD, meta.lut_lmhead)]


def save_packages(
    packages: Sequence[Package],
    hparams: Hparams,
    meta: Meta,
    scaling: Scaling,
    palette: Callable[[str], Palettized],
    folder: Path,
    advance: Callable[[int], None],
) -> None:
    for package in packages:
        path = folder / f"{package.stem}{PACKAGE}"
        with coremltools() as ct, TemporaryDirectory(dir=folder) as scratch:
            _save(Programs(ct, hparams, meta, scaling, palette), package, path, Path(scratch))
            _describe(ct, path, _metadata(package, meta, scaling, hparams))
        _free()
        advance(package.size)


def _free() -> None:
    gc.collect()  # a program is full of cycles
    return_freed_memory()


def _save(programs: Programs, package: Package, path: Path, scratch: Path) -> None:
    ct, batch = programs.ct, programs.meta.batch_size

    def convert(program: Any, to: Path, **options: Any) -> None:
        # No pass runs: the programs are final, and the default passes can lose a write to a state.
        ct.convert(
            program,
            minimum_deployment_target=ct.target.iOS18,
            pass_pipeline=ct.PassPipeline.EMPTY,
            skip_model_load=True,
            package_dir=str(to),
            **options,
        )

    if package.matrices == (EMBEDDING,):
        shapes = ct.EnumeratedShapes([(1, 1), (1, batch)], default=(1, 1))
        convert(programs.embeddings(), path, inputs=[ct.TensorType("input_ids", shapes, np.int32)])
    elif package.layers is None:
        convert(programs.head(), path)
    else:
        functions = ct.utils.MultiFunctionDescriptor()
        for name, tokens in ((INFER, 1), (PREFILL, batch)):
            convert(programs.chunk(package.layers, tokens), alone := scratch / f"{name}{PACKAGE}")
            functions.add_function(str(alone), "main", name)
            _free()
        functions.default_function_name = INFER
        ct.utils.save_multifunction(functions, str(path))


def _metadata(package: Package, meta: Meta, scaling: Scaling, hparams: Hparams) -> dict[str, str]:
    values: dict[str, object] = {"info": f"Converted with ggufkit {VERSION}", "lut_bits": package.bits or 0}
    values |= {key: getattr(meta, key) for key in ("context_length", "batch_size", "num_chunks")}
    if package.layers is not None:
        values |= {"chunk_no": meta.chunks.index(package.stem) + 1, "functions": f"{INFER},{PREFILL}"}
    scales = {name: scaling.of(name) for name in package.matrices if scaling.of(name) != 1}
    return {KEY_PREFIX + key: str(value) for key, value in values.items()} | {SCALES_KEY: json.dumps(scales)}


def _describe(ct: Any, path: Path, metadata: dict[str, str]) -> None:
    """In place, since saving an `MLModel` would copy its weights."""
    [file] = path.rglob("*.mlmodel")
    spec = ct.utils.load_spec(str(file))
    spec.description.metadata.userDefined.update(metadata)
    file.write_bytes(spec.SerializeToString(deterministic=True))
