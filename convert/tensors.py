"""Mapping a checkpoint's tensors through its family's table. None is dropped in silence."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ggufkit.engine.hparams import Hparams
from ggufkit.engine.network import Role
from ggufkit.families.layers import prediction
from ggufkit.families.spec import Family, ModelSpec, Weight
from ggufkit.format.model import FLOAT_TYPES, Tensor, TensorType
from ggufkit.format.views import cast, same_values
from ggufkit.runtime.errors import GgufkitError, listing, problems_error
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import human_count, plural
from ggufkit.sources.config import Config

# A multimodal model nests its text model, in transformers 4's way or in 5's, which can repeat the prefix.
# Trainers also save a tower under it.
_NESTING = re.compile(r"^(model\.|language_model\.|text_model\.|nomic_bert\.)+")
_INNER_TOWER = re.compile(r"^vision_tower\.vision_model\.")  # transformers 5 drops the second name
# The top-level modules of towers, known or not.
TOWER_MODULES = {
    "vision": re.compile(
        r".*(vision|visual|image).*|multi_modal_projector|mm_projector|connector|mlp1|vit|vpm|resampler"
    ),
    "audio": re.compile(r".*(audio|speech).*"),
}
_BUFFERS = (r"rotary_(pos_)?emb\w*\.(original_)?inv_freq$",)
PREDICTION = "the multi-token prediction layers"
_LEFT_OUT = {r"^mtp(_layers)?\.": PREDICTION}
_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_SHOWN_FAULTS = 5
_PREDICTION_FIELDS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
_MOST_PREDICTION_LAYERS = 64


class _MissingTensorError(Exception):
    """Ends the assembly of one tensor. Its argument is the name that was not there."""


def module_name(name: str) -> str:
    """The top-level module that holds a tensor."""
    return _NESTING.sub("", name).partition(".")[0]


def is_in_tower(name: str) -> bool:
    return any(pattern.fullmatch(module_name(name)) for pattern in TOWER_MODULES.values())


def is_in_draft(family: Family, name: str) -> bool:
    return bool(family.draft) and module_name(name) == prediction.MODULE


class StoredTensors:
    def __init__(self, spec: ModelSpec, tensors: Mapping[str, Tensor]) -> None:
        self.layer = 0
        self._spec = spec
        self._tensors: dict[str, Tensor] = {}
        self._used: set[str] = set()
        for name, tensor in tensors.items():
            if (key := self._key(name)) in self._tensors:
                raise GgufkitError(
                    f"The checkpoint holds one tensor twice, as {self._tensors[key].name} and {name}."
                )
            self._tensors[key] = tensor

    def _key(self, name: str) -> str:
        name = _NESTING.sub("", name.replace("{n}", str(self.layer)))
        return _INNER_TOWER.sub("vision_tower.", name).removeprefix(self._spec.body_prefix)

    def __contains__(self, name: str) -> bool:
        return self._key(name) in self._tensors

    def take(self, name: str) -> Tensor:
        if name not in self:
            raise _MissingTensorError(name.replace("{n}", str(self.layer)))
        self._used.add(self._key(name))
        return self._tensors[self._key(name)]

    def unused(self, more_left_out: Mapping[str, str] | None = None) -> dict[str | None, list[Tensor]]:
        """Weights that nothing took, by what they are. Under None are those that nobody knows."""
        groups: dict[str | None, list[Tensor]] = {}
        buffers = (*_BUFFERS, *self._spec.buffers)
        left_out = {**(more_left_out or {}), **_LEFT_OUT, **self._spec.left_out}
        for key, tensor in self._tensors.items():
            if key not in self._used and not any(re.search(pattern, tensor.name) for pattern in buffers):
                known = (left_out[p] for p in left_out if re.search(p, tensor.name) or re.search(p, key))
                groups.setdefault(next(known, None), []).append(tensor)
        return groups


def _assemble(weight: Weight, stored: StoredTensors, hparams: Hparams) -> Tensor:
    stored.layer = hparams.layer
    return weight.assemble(stored, hparams)


def embedding_rows(family: Family, stored: StoredTensors, hparams: Hparams) -> int | None:
    try:
        return _assemble(family.weights[_EMBEDDING], stored, hparams).row_count
    except _MissingTensorError:
        return None


@dataclass(frozen=True)
class Mapped:
    """A table's tensors by their GGUF names, and what was wrong with the stored ones."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def checked(
        self, unused: dict[str | None, list[Tensor]], config: Config, kind: str
    ) -> dict[str, list[Tensor]]:
        """Raises unless the weights fit. Gives those of `unused` that are left out on purpose."""
        problems = self.faults[:_SHOWN_FAULTS]
        if len(self.faults) > _SHOWN_FAULTS:
            problems.append(f"and {len(self.faults) - _SHOWN_FAULTS:,} more like these")
        if self.missing:
            problems.append(f"missing tensors: {listing(list(dict.fromkeys(self.missing)))}")
        if unknown := unused.get(None):
            problems.append(f"tensors that {kind} does not have: {listing(sorted(t.name for t in unknown))}")
        if problems:
            raise problems_error(f"The weights do not fit {config.path}", problems)
        return {what: tensors for what, tensors in unused.items() if what}


def map_table(spec: ModelSpec, hparams: Hparams, stored: StoredTensors, tied: bool = False) -> Mapped:
    mapped = Mapped()
    tensors, faults = mapped.tensors, mapped.faults
    for name, weight, layer in spec.table(hparams):
        if weight.source is None:
            continue
        try:
            tensor = _assemble(weight, stored, layer)
        except _MissingTensorError as absent:
            if weight.role is Role.HEAD and not tied:
                faults.append(f"the output head {absent} is missing, and tie_word_embeddings is not true")
            elif weight.role is Role.HEAD and not weight.optional and _EMBEDDING in tensors:
                tensors[name] = replace(tensors[_EMBEDDING], name=name)  # llama.cpp cannot tie this family's
            elif not weight.optional:
                mapped.missing.append(str(absent))
            continue
        if tensor.type not in (*FLOAT_TYPES, TensorType.MXFP4):
            faults.append(f"{tensor.name} is {tensor.type.name}, not a 16-bit or 32-bit float")
        elif fault := weight.shape_problem(tensor, layer):
            faults.append(fault)
        # llama.cpp computes with these as they are stored, and aborts on 16-bit ones. One row is a vector.
        needs_float32 = (
            weight.float32 or not (weight.role.is_quantized or weight.any_float) or tensor.row_count == 1
        )
        tensors[name] = replace(cast(tensor, TensorType.F32) if needs_float32 else tensor, name=name)
    return mapped


def report_left_out(left_out: Mapping[str, list[Tensor]], reporter: Reporter) -> None:
    for what, dropped in left_out.items():
        size = human_count(sum(tensor.weight_count for tensor in dropped))
        reporter.note(f"Left out: {what} ({plural(len(dropped), 'tensor')}, {size} parameters).")


def map_tensors(
    family: Family,
    config: Config,
    hparams: Hparams,
    stored: StoredTensors,
    reporter: Reporter,
    samples_only: bool = False,
) -> dict[str, Tensor]:
    """The text model's. With `samples_only`, a few rows tell whether a stored head is the embedding."""
    tied = config.flag("tie_word_embeddings", False)
    mapped = map_table(family, hparams, stored, tied)
    unused = unused_tensors(config, hparams, stored)
    for what, dropped in mapped.checked(unused, config, family.model_type).items():
        if dropped := [tensor for tensor in dropped if not is_in_draft(family, tensor.name)]:
            report_left_out({what: dropped}, reporter)
    tensors = mapped.tensors
    if _promised_layers(config) and PREDICTION not in unused:
        reporter.note(
            "The config promises multi-token prediction layers that the weights lack. They are left out."
        )
    if tied and _HEAD in tensors and family.weights[_HEAD].optional:
        if (_same_samples if samples_only else same_values)(tensors[_HEAD], tensors[_EMBEDDING]):
            del tensors[_HEAD]
        else:
            reporter.note(
                "The config ties the output head to the embedding, but the stored head differs. It is kept."
            )
    return tensors


def _same_samples(first: Tensor, second: Tensor) -> bool:
    """The last row is among them, because added tokens are there."""
    rows = 0, first.row_count // 2, first.row_count - 1
    return first.shape == second.shape and all(
        same_values(first.rows(row, row + 1), second.rows(row, row + 1)) for row in rows
    )


def unused_tensors(config: Config, hparams: Hparams, stored: StoredTensors) -> dict[str | None, list[Tensor]]:
    predicting = _prediction_layers(stored, hparams.layers, _promised_layers(config))
    return stored.unused({rf"layers\.{layer}\.": PREDICTION for layer in predicting})


def _promised_layers(config: Config) -> int:
    return max(int(config.real(name, 0)) for name in _PREDICTION_FIELDS)


def _prediction_layers(stored: StoredTensors, first: int, promised: int) -> list[int]:
    """Those after the model's own that the config promises, or that hold a prediction layer's projection."""
    return [
        layer
        for layer in range(first, first + _MOST_PREDICTION_LAYERS)
        if layer < first + promised or f"layers.{layer}.eh_proj.weight" in stored
    ]
