"""Reading and writing an imatrix. The content says which format a file has, never its suffix."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ggufkit.format.header import is_gguf, read_header
from ggufkit.format.local_paths import dataset_name
from ggufkit.format.model import Model
from ggufkit.format.reader import join_shards, read_shards
from ggufkit.format.writer import write_unchanged
from ggufkit.imatrix.formats.gguf import from_gguf, to_gguf
from ggufkit.imatrix.formats.legacy import legacy_bytes, parse_legacy
from ggufkit.imatrix.statistics import Imatrix
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.text import read_bytes
from ggufkit.storage.output import Output, write_whole

DEFAULT_CHUNK_SIZE = 512


def holds_imatrix(model: Model) -> bool:
    return (
        "imatrix.chunk_count" in model.metadata or model.metadata.optional("general.type", str) == "imatrix"
    )


def read_imatrix(path: Path, legacy_chunk_size: int = DEFAULT_CHUNK_SIZE) -> Imatrix:
    """The imatrix, with its texts named without their folders: all that is made from it may be published."""
    imatrix = read_as_stored(path, legacy_chunk_size)
    names = (dataset_name(name, is_ours=bool(imatrix.fingerprint)) for name in imatrix.datasets)
    return replace(imatrix, datasets=tuple(filter(None, names)))


def read_as_stored(path: Path, legacy_chunk_size: int = DEFAULT_CHUNK_SIZE) -> Imatrix:
    if not is_gguf(path):
        imatrix = parse_legacy(read_bytes(path), path, legacy_chunk_size)
    elif holds_imatrix(model := join_shards(read_shards(read_header(path)))):
        imatrix = from_gguf(model, path, DEFAULT_CHUNK_SIZE)
    else:
        raise GgufkitError(
            f"{path} is a GGUF file, but not an importance matrix.", "Make one with `gguf imatrix`."
        )
    for name, entry in (imatrix.head | imatrix.entries).items():
        if not np.isfinite(entry.sums).all() or (entry.sums < 0).any():
            raise GgufkitError(
                f"{path} is damaged: its entry for {name} has negative, infinite or NaN values.",
                "Compute it again.",
            )
    return imatrix


def write_imatrix(imatrix: Imatrix, output: Output, legacy: bool) -> None:
    def check_legacy(written: Path) -> None:
        if problems := _differences(imatrix, read_imatrix(written, imatrix.chunk_size)):
            raise GgufkitError(f"{output.path} was not written: {problems[0]}.")

    def check_gguf(written: Model) -> list[str]:
        return _differences(imatrix, from_gguf(written, output.path, imatrix.chunk_size))

    if legacy:
        write_whole(output, legacy_bytes(imatrix), check_legacy)
    else:
        write_unchanged(to_gguf(imatrix), output, check_gguf)


def _differences(intended: Imatrix, written: Imatrix) -> list[str]:
    return [
        f"{name} does not read back as it was computed"
        for name, entry in intended.entries.items()
        if entry.counts.any()
        and not np.allclose(
            written.entries[name].means().ravel(), entry.means().ravel(), rtol=1e-5, atol=1e-35
        )
    ]
