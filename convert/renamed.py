"""A checkpoint of an unknown class may be one of the families under another name."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from ggufkit.convert.custom_code import own_settings, unread_settings
from ggufkit.convert.tensors import StoredTensors, embedding_rows, is_in_tower, map_table, unused_tensors
from ggufkit.families import UnknownClassError, all_families, family_of_config, name_of
from ggufkit.families.spec import Family
from ggufkit.format.metadata import Metadata, string, u32
from ggufkit.format.model import Model, Tensor, TensorType
from ggufkit.runtime.errors import GgufkitError, listing
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.checkpoint import Checkpoint
from ggufkit.sources.config import WITH_LLAMA_CPP, Config
from ggufkit.sources.weights.preview import preview_tensors

_CLASSIFIER = re.compile(r"^(classifier|score)\.")
_USUAL = "llama"  # of several that fit equally well
_MOST_NAMED = 20


@dataclass(frozen=True)
class Match:
    family: Family
    config: Config  # the text model's, with the family's defaults
    unread: list[str]
    compared: str = ""  # what is known to fit, beyond the settings


def closest_family(checkpoint: Checkpoint, architecture: str | None = None) -> Match | None:
    """Of those that fit, the one that best explains the config. No weights are downloaded."""
    config = checkpoint.config
    matches = [match for match in _accepting(config) if architecture in (None, match.family.architecture)]
    if not matches:
        return None
    matches.sort(key=lambda match: _rank(config, match))
    tensors, has_shapes = _tensors(checkpoint)
    if not tensors:  # as with one pickle on the Hub. Then the settings must leave no doubt.
        is_clear = checkpoint.base.remote and not matches[0].unread and "num_hidden_layers" in config
        return matches[0] if is_clear else None
    for match in matches:
        with suppress(GgufkitError):
            if _fits(match, tensors, has_shapes):
                return replace(match, compared="tensors" if has_shapes else "tensor names")
    return None


def _accepting(whole: Config) -> list[Match]:
    matches = []
    for name in dict.fromkeys(map(name_of, all_families())):
        with suppress(GgufkitError):
            family, text = family_of_config(replace(whole, family=name))
            family.describe(text, Reporter())
            matches.append(Match(family, text, unread_settings(whole, text, family)))
    return matches


def _rank(whole: Config, match: Match) -> tuple[int, ...]:
    """Several families have Llama's tensors. One whose own settings are absent would run on its defaults."""
    text = whole.section("text_config") if "text_config" in whole else whole
    sections = (text, text.section("rope_parameters"), text.section("rope_scaling"))
    stated, own = {key for part in sections for key in part.fields if key in part}, own_settings(match.family)
    kind, name = (re.sub("[^a-z0-9]", "", word.lower()) for word in (match.family.model_type, _name(whole)))
    is_usual = match.family.model_type == _USUAL
    return len(match.unread), -len(kind) * (kind in name), not is_usual, -len(own & stated), len(own - stated)


def _name(config: Config) -> str:
    return " ".join([*config.texts("architectures"), config.text("model_type", "")])


def _tensors(checkpoint: Checkpoint) -> tuple[dict[str, Tensor], bool]:
    """Also whether their shapes are known."""
    if checkpoint.base.remote is None:
        with suppress(GgufkitError):
            return checkpoint.weights(), True
        return {}, False
    shapes = preview_tensors(checkpoint.base)

    def unread(start: int, stop: int) -> np.ndarray:
        raise GgufkitError("The weights are not downloaded.")

    tensors = {name: Tensor(name, shape or (1, 1), TensorType.F32, unread) for name, shape in shapes.items()}
    return tensors, None not in shapes.values()


def _fits(match: Match, tensors: Mapping[str, Tensor], has_shapes: bool) -> bool:
    family, config = match.family, match.config
    if not has_shapes:
        plain = {name: replace(weight, transform=None) for name, weight in family.weights.items()}
        family = replace(family, weights=plain)
    own = {name: t for name, t in tensors.items() if not (is_in_tower(name) or _CLASSIFIER.match(name))}
    stored = StoredTensors(family, own)
    description = family.describe(config, Reporter())
    metadata = Metadata({"general.architecture": string(family.architecture), **description.other_keys})
    metadata |= {f"{family.architecture}.{key}": value for key, value in description.hparams.items()}
    hparams = family.hparams(Model(metadata, {tensor.name: tensor for tensor in description.tensors}))
    metadata[hparams.key("vocab_size")] = u32(embedding_rows(family, stored, hparams) or 1)
    mapped = map_table(family, hparams, stored, tied=True)
    return not (
        mapped.missing or (has_shapes and mapped.faults) or None in unused_tensors(config, hparams, stored)
    )


def with_advice(error: UnknownClassError, checkpoint: Checkpoint) -> GgufkitError:
    """The refusal, with the family that fits if there is one."""
    if not (match := closest_family(checkpoint)):
        return error
    name = name_of(match.family)
    if match.compared:
        found = f"Its {match.compared} and settings fit the family {name}"
    else:
        found = f"Its settings fit the family {name}, and its tensors can be compared only once downloaded"
    option = f"--family {name}"
    if match.unread:
        found += f", which does not read {listing(match.unread, _MOST_NAMED)}"
        option += " --ignore-custom-code"
    return GgufkitError(
        f"{error.message}\n{found}.",
        f"{'If those settings do not change the model' if match.unread else 'To convert it as that'}, "
        f"pass {option}. The class's own code is never run and may compute something else, so check the "
        f"file with `gguf verify FILE --source MODEL`.\nThere is another way. {WITH_LLAMA_CPP}",
    )
