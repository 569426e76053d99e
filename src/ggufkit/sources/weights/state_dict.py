"""Reading weight files as one set of tensors, under the names that a plain `save_pretrained` gives."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ggufkit.format.metadata import LENGTH
from ggufkit.format.model import Tensor, file_tensor
from ggufkit.runtime.errors import GgufkitError, file_errors, listing
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.text import refuse_lfs_pointer
from ggufkit.sources.weights.dtypes import stored_tensor

# torch.compile, FSDP, activation checkpointing and Lightning wrap modules at any depth.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module|_forward_module)\."
)
# DataParallel and DeepSpeed, PEFT and TRL wrap the whole model.
_OUTER_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.|pretrained_model\.)+")
# A trainer that keeps the model in its attribute `model` doubles that prefix.
_DOUBLED_PREFIX = re.compile(r"model\.(model|transformer|bert|roberta|lm_head)\.")
_OLD_NORM_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def read_file(path: Path, reporter: Reporter) -> dict[str, Tensor]:
    with file_errors("read", path), path.open("rb") as file:
        start = file.read(64)
    refuse_lfs_pointer(path, start)
    is_pickle = start.startswith((b"PK\x03\x04", b"\x80\x02\x8a"))
    if not is_pickle and (path.suffix == ".safetensors" or start[8:9] == b"{"):
        return _read_safetensors(path)
    from ggufkit.sources.weights.pickle_file import read_pickle

    return read_pickle(path, reporter)


def without_wrappers(name: str) -> str:
    return _OUTER_WRAPPERS.sub("", _WRAPPERS.sub("", name))


def read_weights(
    files: Sequence[Path], reporter: Reporter, read: Callable[[Path, Reporter], dict[str, Tensor]] = read_file
) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    origins: dict[str, str] = {}
    for path in files:
        for stored_name, tensor in read(path, reporter).items():
            name = _plain_name(path, stored_name)
            if name in tensors:
                raise GgufkitError(
                    f"{path} holds {stored_name}, which repeats {origins[name]}.",
                    "Keep one set of weights in the folder.",
                )
            tensors[name], origins[name] = tensor, f"{stored_name} of {path.name}"
    if not tensors:
        raise GgufkitError(f"There are no tensors in {listing(list(map(str, files)))}.")
    if all(name.startswith("model.") for name in tensors) and any(map(_DOUBLED_PREFIX.match, tensors)):
        tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    return {name: replace(tensor, name=name) for name, tensor in tensors.items()}


def _plain_name(path: Path, stored_name: str) -> str:
    if ".lora_" in stored_name:
        raise GgufkitError(
            f"{path} holds LoRA tensors that were never merged, such as {stored_name}.",
            "Pass the adapter as PEFT's `save_pretrained` writes it, or save after `merge_and_unload`.",
        )
    name = without_wrappers(stored_name).replace(".base_layer.", ".")
    return re.sub(r"LayerNorm\.(gamma|beta)$", lambda old: _OLD_NORM_NAMES[old[0]], name)


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    with file_errors("read", path), path.open("rb") as file:
        try:
            # The library checks the header against the file, but cannot give bfloat16 to numpy.
            safe_open(path, framework="numpy")
        except SafetensorError as error:
            raise GgufkitError(
                f"{path} is cut short, damaged or not a safetensors file ({error}).",
                "Download or copy it again.",
            ) from error
        entries = json.loads(file.read(LENGTH.unpack(file.read(LENGTH.size))[0]))
        data_start = file.tell()
    entries.pop("__metadata__", None)
    tensors = {}
    for name, entry in entries.items():
        open_rows = partial(file_tensor, path=path, offset=data_start + entry["data_offsets"][0])
        tensors[name] = stored_tensor(path, name, tuple(entry["shape"]), entry["dtype"], open_rows)
    return tensors
