"""sentence-transformers' Dense modules, which follow the pooling and have weight files of their own."""

from pathlib import Path

from ggufkit.format.model import Tensor
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.pooling import module_config, module_folder, read_modules
from ggufkit.sources.weights.state_dict import read_weights

_FILES = ("model.safetensors", "pytorch_model.bin")
DENSE_FILES = tuple(f"*Dense/{name}" for name in _FILES)
_EMBEDDING = "sentence_embedding"


def dense_sizes(folder: Path) -> list[tuple[int, int]]:
    """Each one's inputs and outputs. llama.cpp only multiplies, so a module that does more is refused."""
    sizes = []
    for config in (module_config(folder, module) for kind, module in read_modules(folder) if kind == "Dense"):
        if (activation := config.text("activation_function", "Tanh").rpartition(".")[2]) != "Identity":
            raise config.unsupported(f"the activation {activation!r}")
        if config.flag("bias", True):
            raise config.unsupported("a bias")
        if config.flag("use_residual", False):
            raise config.unsupported("a residual connection")
        for field in ("module_input_name", "module_output_name"):
            if (name := config.text(field, _EMBEDDING)) != _EMBEDDING:
                raise config.unsupported(f"the {field} {name!r}")
        sizes.append((config.count("in_features"), config.count("out_features")))
    return sizes


def dense_matrices(folder: Path, reporter: Reporter) -> list[Tensor]:
    matrices = []
    for place in (module_folder(folder, module) for kind, module in read_modules(folder) if kind == "Dense"):
        if not (path := next((place / name for name in _FILES if (place / name).is_file()), None)):
            raise GgufkitError(f"{place} has no {_FILES[0]}.", "Download or copy the Dense module's weights.")
        if list(tensors := read_weights([path], reporter)) != ["linear.weight"]:
            raise GgufkitError(f"{path} does not hold linear.weight alone, as its config says.")
        matrices.append(tensors["linear.weight"])
    return matrices
