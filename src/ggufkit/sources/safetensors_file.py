"""One safetensors file, as tensors whose rows are read by offset."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ggufkit.format.metadata import LENGTH
from ggufkit.format.model import Tensor, TensorInfo, TensorType, file_tensor
from ggufkit.runtime.errors import GgufkitError, file_errors
from ggufkit.runtime.text import refuse_lfs_pointer

# Integers and flags are only ever buffers to skip, so all that matters of them is their size.
_TYPES = {name: TensorType[name] for name in ("F32", "F16", "BF16", "F64", "I8", "I16", "I32", "I64")} | {
    "BOOL": TensorType.I8,
    "U8": TensorType.I8,
}


def read_safetensors(path: Path) -> dict[str, Tensor]:
    with file_errors("read", path), path.open("rb") as file:
        refuse_lfs_pointer(path, file.read(64))
        try:
            # The library checks the header against the file, but cannot give bfloat16 to numpy.
            safe_open(path, framework="numpy")
        except SafetensorError as error:
            raise GgufkitError(
                f"{path} is cut short, damaged or not a safetensors file ({error}).",
                "Download or copy it again.",
            ) from error
        file.seek(0)
        entries = json.loads(file.read(LENGTH.unpack(file.read(LENGTH.size))[0]))
        data_start = file.tell()
    entries.pop("__metadata__", None)
    tensors = {}
    for name, entry in entries.items():
        if entry["dtype"] not in _TYPES:
            raise GgufkitError(
                f"{path} stores {name} as {entry['dtype']}, which cannot be converted.",
                "Use the model's 16-bit or 32-bit checkpoint.",
            )
        info = TensorInfo(name, tuple(entry["shape"][::-1]), _TYPES[entry["dtype"]])
        tensors[name] = file_tensor(info, path, data_start + entry["data_offsets"][0])
    return tensors
