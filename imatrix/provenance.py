"""The four keys in which a quantized model records its importance matrix."""

from pathlib import PureWindowsPath

from ggufkit.format.metadata import Metadata, string, u32
from ggufkit.imatrix.matrix import Imatrix

PREFIX = "quantize.imatrix."
CALIBRATED = "computed by ggufkit"  # stands where a matrix's file name would


def provenance_keys(matrix: Imatrix, file: str, entries: int) -> Metadata:
    """Only base names are recorded, because the model gets published and local folders should not."""
    keys = Metadata({"file": string(PureWindowsPath(file).name)})  # this path type parts at both slashes
    if matrix.datasets:
        keys["dataset"] = string(PureWindowsPath(matrix.datasets[0]).name)
    keys["entries_count"] = u32(entries)
    if matrix.chunk_count:
        keys["chunks_count"] = u32(matrix.chunk_count)
    return Metadata((PREFIX + key, value) for key, value in keys.items())
