"""Choosing a checkpoint's weight files by name, so that nothing else is downloaded."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath

from ggufkit.runtime.errors import GgufkitError, listing
from ggufkit.runtime.text import read_json_object
from ggufkit.sources.config import Config
from ggufkit.sources.location import Repository

# In the order in which transformers tries them.
_STANDARD_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_STANDARD_STEMS = ("model", "pytorch_model")
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_NATIVE = "consolidated"  # Meta's and Mistral's own format, whose tensors have other names and orders
_UNRELATED = re.compile(
    rf"\.|{_NATIVE}|adapter|training_args|trainer|optimizer|scheduler|scaler|rng_state|random_states|"
    r"tokenizer|openvino|ggml|mmproj|value_head|.*_optim_states|\d+_adapters"
)
_SHARD = re.compile(r"(?P<before>.*\D)(?P<number>\d{1,6})(?P<after>-of-(?P<count>\d{1,6})\D.*)")
_PART_NUMBER = re.compile(r"(?<=[-_.])\d+(?=\.\w+$)")


def has_model_weights(repository: Repository) -> bool:
    return any(name.startswith(_STANDARD_STEMS) for name in _candidates(repository))


def other_weight_files(repository: Repository) -> list[str]:
    return [name for name in _candidates(repository) if not name.startswith(_STANDARD_STEMS)]


def weight_names(repository: Repository, config: Config) -> list[str]:
    """The files that transformers would load, or else the one set that can be meant."""
    if named := config.text("transformers_weights", ""):
        refuse_outside(config.path, [named])
        _refuse_missing(repository, [named], f"the weights that {config.path.name} names")
    stale_index = None
    for name in [named] if named else filter(repository.has, _STANDARD_NAMES):
        names = _listed_shards(repository, name) if name.endswith(".index.json") else [name]
        if any(map(repository.has, names)) or named or not _candidates(repository):
            _refuse_missing(repository, names, f"shards that {name} lists")
            break
        stale_index = name
    else:
        names = _only_set(repository)
    if stale_index:
        repository.reporter.note(f"{stale_index} lists no file that is there. Using {listing(names, 2)}.")
    return names


def _listed_shards(repository: Repository, index_name: str) -> list[str]:
    [index] = repository.fetch_named(index_name)
    places = read_json_object(index).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(name and isinstance(name, str) for name in names):
        raise GgufkitError(
            f"{index} has no weight_map from tensor names to file names.",
            "Download it again, or delete it: numbered shards are found without it.",
        )
    refuse_outside(index, names)
    return sorted({PurePosixPath(name).as_posix() for name in names})


def refuse_outside(source: Path, names: Sequence[str]) -> None:
    # This goes by the name, not by where links lead: the Hub's cache is made of links.
    for name in set(names):
        if any(path.anchor or ".." in path.parts for path in (PurePosixPath(name), PureWindowsPath(name))):
            raise GgufkitError(f"{source} names {name}, which is outside its folder.")


def _refuse_missing(repository: Repository, names: Sequence[str], what: str) -> None:
    if missing := [name for name in names if not repository.has(name)]:
        raise GgufkitError(
            f"{repository} lacks {what}: {listing(missing, len(missing))}.",
            repository.offline_hint or "Download or copy what is missing.",
        )


def _candidates(repository: Repository) -> list[str]:
    names = repository.names()
    return [name for name in names if name.endswith(WEIGHT_SUFFIXES) and not _UNRELATED.match(name)]


def _only_set(repository: Repository) -> list[str]:
    sets: defaultdict[str, list[str]] = defaultdict(list)
    for name in _candidates(repository):
        shard = _SHARD.fullmatch(name)
        sets[f"{shard['before']}*{shard['after']}" if shard else _PART_NUMBER.sub("*", name)].append(name)
    if not sets:
        raise _no_weights(repository)

    def rank(label: str) -> tuple[bool, bool]:
        return label.startswith(_STANDARD_STEMS), label.endswith(".safetensors")

    best = [label for label in sets if rank(label) == max(map(rank, sets))]
    if len(best) > 1:
        raise GgufkitError(
            f"{repository} has several sets of weights, and nothing says which is meant: {listing(best)}.",
            "Keep one of them in the folder, or name the file as transformers_weights in config.json.",
        )
    names = sets[best[0]]
    if shard := _SHARD.fullmatch(names[0]):
        first = min(int(shard["number"]), 1)  # some sets are numbered from zero
        numbers = range(first, first + int(shard["count"]))
        expected = [f"{shard['before']}{n:0{len(shard['number'])}}{shard['after']}" for n in numbers]
        _refuse_missing(repository, expected, "shards of its weights")
    if len(sets) > 1:
        repository.reporter.note(f"Of the weight files in {repository}, using {best[0]}.")
    return names


def _no_weights(repository: Repository) -> GgufkitError:
    names = repository.names()
    if native := [name for name in names if name.startswith(_NATIVE)]:
        return GgufkitError(
            f"{repository} has weights only in Meta's or Mistral's own format: {listing(native)}.",
            "Use the model's transformers checkpoint, which has model.safetensors or its shards.",
        )
    others = [name for name in names if name.endswith((".gguf", ".h5", ".msgpack", ".onnx"))]
    return GgufkitError(
        f"{repository} has no weights: there is no model.safetensors, pytorch_model.bin or set of shards"
        + (f", only {listing(others)}." if others else "."),
        repository.offline_hint
        or "Save the model with `save_pretrained`, or pass --vocab-only for the vocabulary alone.",
    )
