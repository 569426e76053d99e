"""The names of a Hub checkpoint's tensors, without downloading its weights."""

from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.text import read_json_object
from ggufkit.sources.hub.tensors import HubTensors
from ggufkit.sources.location import Repository
from ggufkit.sources.weights.quantization import is_scale
from ggufkit.sources.weights.remote import remote_header
from ggufkit.sources.weights.state_dict import without_wrappers

Shapes = dict[str, tuple[int, ...] | None]  # in GGUF order
_SINGLE, _INDEXES = "model.safetensors", ("model.safetensors.index.json", "pytorch_model.bin.index.json")


def preview_tensors(repository: Repository) -> Shapes:
    """One safetensors file tells shapes too, an index only names, and one pickle nothing."""
    shapes: Shapes = {}
    try:
        if repository.has(_SINGLE):
            entries, _ = remote_header(HubTensors(repository, _SINGLE))
            shapes = {name: tuple(map(int, entry["shape"][::-1])) for name, entry in entries.items()}
        elif index := next(filter(repository.has, _INDEXES), None):
            shapes = dict.fromkeys(read_json_object(repository.fetch_named(index)[0])["weight_map"])
        return {without_wrappers(name): shape for name, shape in shapes.items() if not is_scale(name)}
    except (GgufkitError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return {}  # a conversion reports what is wrong with the file
