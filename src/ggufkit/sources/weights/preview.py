"""The names of a Hub checkpoint's tensors, without downloading its weights."""

import json

from ggufkit.format.metadata import LENGTH
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.text import read_json_object
from ggufkit.sources.location import Repository
from ggufkit.sources.weights.quantization import is_scale
from ggufkit.sources.weights.state_dict import without_wrappers

Shapes = dict[str, tuple[int, ...] | None]  # in GGUF order
_SINGLE, _INDEXES = "model.safetensors", ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_LONGEST_HEADER = 100_000_000  # safetensors' own limit


def preview_tensors(repository: Repository) -> Shapes:
    """One safetensors file tells shapes too, an index only names, and one pickle nothing."""
    shapes: Shapes = {}
    try:
        if repository.has(_SINGLE):
            shapes = _header_shapes(repository)
        elif index := next(filter(repository.has, _INDEXES), None):
            shapes = dict.fromkeys(read_json_object(repository.fetch_named(index)[0])["weight_map"])
        return {without_wrappers(name): shape for name, shape in shapes.items() if not is_scale(name)}
    except (GgufkitError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return {}  # a conversion reports what is wrong with the file


def _header_shapes(repository: Repository) -> Shapes:
    from ggufkit.sources.hub import client

    def read(start: int, count: int) -> bytes:
        place = str(repository), _SINGLE, repository.folder.name
        return client.read_range(*place, start, start + count, repository.reporter)[0]

    if not 0 < (length := int.from_bytes(read(0, LENGTH.size), "little")) <= _LONGEST_HEADER:
        return {}
    entries = json.loads(read(LENGTH.size, length))
    entries.pop("__metadata__", None)
    return {name: tuple(map(int, entry["shape"][::-1])) for name, entry in entries.items()}
