"""Finding a checkpoint's weight files, and reading them as one set of tensors."""

from pathlib import Path, PurePosixPath, PureWindowsPath

from ggufkit.format.model import Tensor
from ggufkit.runtime.errors import GgufkitError, listing
from ggufkit.runtime.text import read_json_object
from ggufkit.sources.location import Repository
from ggufkit.sources.safetensors_file import read_safetensors

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def weight_files(repository: Repository) -> list[Path]:
    """The files that transformers would load, downloaded if need be."""
    repository.fetch_named([_SINGLE, _INDEX])
    folder = repository.folder
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if (folder / _INDEX).exists():
        return _shards(repository, folder / _INDEX)
    repository.fetch(["model-*.safetensors"])
    if shards := sorted(folder.glob("model-*.safetensors")):
        return shards
    raise GgufkitError(
        f"{repository} has no weights: neither {_SINGLE} nor {_INDEX} is there.",
        "Save the model with `save_pretrained`, or pass --vocab-only for the vocabulary alone.",
    )


def _shards(repository: Repository, index: Path) -> list[Path]:
    places = read_json_object(index).get("weight_map")
    if (
        not places
        or not isinstance(places, dict)
        or not all(isinstance(name, str) for name in places.values())
    ):
        raise GgufkitError(f"{index} has no weight_map from tensor names to file names.")
    names = sorted(set(places.values()))
    # Judged by name, not by where links lead: the Hub's cache is made of links.
    for name in names:
        if any(path.anchor or ".." in path.parts for path in (PurePosixPath(name), PureWindowsPath(name))):
            raise GgufkitError(f"{index} names {name}, which is outside its folder.")
    repository.fetch_named(names)
    if missing := [name for name in names if not (repository.folder / name).exists()]:
        raise GgufkitError(
            f"{repository} lacks shards that {index.name} lists: {listing(missing, len(missing))}."
        )
    return [repository.folder / name for name in names]


def read_weights(files: list[Path]) -> dict[str, Tensor]:
    """Tensors under their checkpoint names, with shapes in GGUF order."""
    tensors: dict[str, Tensor] = {}
    for path in files:
        found = read_safetensors(path)
        if repeated := sorted(found.keys() & tensors.keys()):
            raise GgufkitError(f"{path} repeats tensors of another weight file: {listing(repeated)}.")
        tensors |= found
    return tensors
