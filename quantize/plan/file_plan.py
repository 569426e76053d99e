"""Fixing every tensor's type, and so the file's exact size, before anything is encoded."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gguf import GGML_QUANT_VERSION

from ggufkit.format.layout import Layout
from ggufkit.format.metadata import EFFORT_KEY, IMATRIX_PREFIX, MEASURED_TYPES_KEY, Metadata, Value, u32
from ggufkit.format.model import (
    FLOAT_TYPES,
    Model,
    Tensor,
    TensorInfo,
    TensorType,
    bits_per_weight,
    can_decode,
)
from ggufkit.format.rules import is_half_norm, is_language_model, model_problems
from ggufkit.format.shards import Split
from ggufkit.quantize.codecs.registry import CODECS
from ggufkit.quantize.plan.mixes import Category, Mix, fitting_type, is_quantizable, layer_of
from ggufkit.quantize.plan.overrides import Overrides
from ggufkit.quantize.plan.presets import COPY, Preset, missing_imatrix
from ggufkit.runtime.errors import GgufkitError, listing, problems_error
from ggufkit.runtime.progress import Reporter

_EXPERTS_OF_OLDER_BUILDS = 512
_PROVENANCE_KEYS = (IMATRIX_PREFIX, EFFORT_KEY, MEASURED_TYPES_KEY)
_UNDECODABLE = "cannot be decoded"


@dataclass(frozen=True)
class Choice:
    """The type that one tensor gets, and why."""

    source: Tensor
    type: TensorType
    reason: str
    wanted: TensorType | None = None  # the type whose blocks its rows do not fit, if `type` is a fallback
    is_free: bool = False  # neither the user nor llama.cpp insists on this type

    @property
    def is_quantized(self) -> bool:
        return self.type not in (*FLOAT_TYPES, self.source.type)

    @property
    def target(self) -> TensorInfo:
        return TensorInfo(self.source.name, self.source.shape, self.type)


@dataclass(frozen=True)
class FilePlan:
    """All that a file's header will say."""

    preset: Preset
    metadata: Metadata
    choices: tuple[Choice, ...]
    split: Split | None = None

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.metadata, (choice.target for choice in self.choices), self.split)

    @property
    def tensor_bytes(self) -> int:
        return sum(choice.target.byte_count for choice in self.choices)

    @property
    def free_tensors(self) -> list[Tensor]:
        return [choice.source for choice in self.choices if choice.is_free]

    def with_keys(self, keys: Mapping[str, Value]) -> "FilePlan":
        return replace(self, metadata=Metadata({**self.metadata, **keys}))

    def without_key(self, key: str) -> "FilePlan":
        return replace(self, metadata=Metadata(item for item in self.metadata.items() if item[0] != key))

    def labelled(self, preset: Preset) -> "FilePlan":
        """With the same types, under another preset's name."""
        return replace(self, preset=preset).with_keys({"general.file_type": u32(preset.number)})

    def as_rules(self) -> str:
        """The types, as llama-quantize's --tensor-type-file takes them."""
        return "".join(
            f"^{re.escape(choice.source.name)}$={choice.type.name.lower()}\n"
            for choice in self.choices
            if is_quantizable(choice.source) and choice.type in CODECS
        )


def plan_file(
    model: Model, preset: Preset, overrides: Overrides, has_imatrix: bool, reporter: Reporter
) -> FilePlan:
    _check_rules(model, preset, overrides, reporter)
    mix = Mix(preset, replace(model, metadata=Metadata({**model.metadata, **overrides.keys})), has_imatrix)
    by_layer = sorted(model.tensors, key=lambda name: (layer_of(name), name))
    chosen = {name: _choose(model.tensors[name], model, mix, overrides) for name in by_layer}
    choices = tuple(chosen[name] for name in model.tensors)
    _check_undecodable(choices, preset, reporter)
    refuse_requantizing([choice.source for choice in choices if choice.is_quantized], overrides)
    metadata = Metadata({**_labelled(model.metadata, preset), **overrides.keys})
    if problems := model_problems(metadata, (choice.target for choice in choices)):
        raise problems_error("llama.cpp would not load the result", problems)
    if mix.experts > _EXPERTS_OF_OLDER_BUILDS:
        reporter.note(
            f"With {mix.experts:,} experts the file needs a recent llama.cpp: "
            f"build 9222 and older load at most {_EXPERTS_OF_OLDER_BUILDS}."
        )
    return FilePlan(preset, metadata, choices)


def refuse_requantizing(tensors: Sequence[Tensor], overrides: Overrides) -> None:
    lossy = [tensor for tensor in tensors if tensor.type not in FLOAT_TYPES]
    if lossy and not overrides.allow_requantize:
        raise GgufkitError(
            f"The model is already quantized ({lossy[0].name} is {lossy[0].type.name}), "
            "and quantizing again adds to its loss.",
            "Start from the 16-bit model, or pass --allow-requantize.",
        )


def _check_undecodable(choices: Sequence[Choice], preset: Preset, reporter: Reporter) -> None:
    """Such tensors are copied, unless they are so many that the preset's name would be untrue."""
    if not (kept := [choice.source for choice in choices if choice.reason == _UNDECODABLE]):
        return
    types = listing(sorted({tensor.type.name for tensor in kept}))
    if 2 * sum(tensor.weight_count for tensor in kept) > sum(c.source.weight_count for c in choices):
        raise GgufkitError(
            f"Most of the model is stored as {types}, which the gguf package cannot decode, "
            f"so it cannot be made {preset.name}.",
            "Start from the 16-bit model, or use a llama-quantize that knows the type.",
        )
    reporter.warn(
        f"The gguf package cannot decode {types}, so these tensors are copied as they are: "
        f"{listing([tensor.name for tensor in kept])}."
    )


def _labelled(metadata: Metadata, preset: Preset) -> Mapping[str, Value]:
    if preset is COPY:
        return metadata
    # The record of an earlier quantization would no longer be true.
    return {key: value for key, value in metadata.items() if not key.startswith(_PROVENANCE_KEYS)} | {
        "general.quantization_version": u32(GGML_QUANT_VERSION),
        "general.file_type": u32(preset.number),
    }


def require_imatrix_where_needed(plan: FilePlan, is_weighted: Callable[[str], bool]) -> None:
    lacking = [
        f"{choice.source.name} as {choice.type.name}"
        for choice in plan.choices
        if choice.is_quantized
        and CODECS[choice.type].needs_imatrix
        and not is_weighted(choice.source.name)
        and Category.of(choice.source.name) not in (Category.EMBEDDING, Category.OUTPUT)
    ]
    if lacking:
        raise missing_imatrix(lacking[0])


def _choose(tensor: Tensor, model: Model, mix: Mix, overrides: Overrides) -> Choice:
    if is_half_norm(tensor) and is_language_model(model.metadata):
        return Choice(tensor, TensorType.F32, "llama.cpp needs F32 norms")
    if reason := _reason_to_keep(tensor, mix.preset, overrides):
        return Choice(tensor, tensor.type, reason)
    if given := _given_type(tensor.name, mix, overrides):
        wanted, reason = given
    else:
        wanted = mix.next_type(tensor)
        reason = "base type" if wanted is mix.preset.base else f"{mix.preset.name} mix"
    if (fitting := fitting_type(wanted, tensor.row_length)) is wanted:
        return Choice(tensor, wanted, reason, is_free=not given)
    reason = f"rows of {tensor.row_length} do not fit {wanted.name}"
    return Choice(tensor, fitting, reason, wanted, is_free=not given)


def _reason_to_keep(tensor: Tensor, preset: Preset, overrides: Overrides) -> str | None:
    if preset is COPY:
        return "copied"
    if not is_quantizable(tensor) or tensor.name in overrides.kept:
        return "never quantized"
    if not can_decode(tensor.type):
        return _UNDECODABLE
    if tensor.type is TensorType.MXFP4 and not overrides.allow_requantize:
        return "trained in MXFP4"
    if overrides.leave_output and Category.of(tensor.name) is Category.OUTPUT:
        return "--leave-output-tensor"
    return None


def _given_type(name: str, mix: Mix, overrides: Overrides) -> tuple[TensorType, str] | None:
    """The type that the user's options fix, in llama-quantize's order of precedence, and the reason."""
    category = Category.of(name)
    if category is Category.EMBEDDING and overrides.embedding_type is not None:
        return overrides.embedding_type, "--token-embedding-type"
    if category is Category.OUTPUT and overrides.output_type is not None:
        return overrides.output_type, "--output-tensor-type"
    if overrides.pure or not mix.preset.is_quantized:
        return mix.preset.base, "base type"
    for pattern, kind in overrides.rules:
        if pattern.search(name):
            return kind, f"--tensor-type {pattern.pattern}"
    if category is Category.EMBEDDING and mix.is_tied and overrides.output_type is not None:
        return overrides.output_type, "--output-tensor-type"
    return None


def _check_rules(model: Model, preset: Preset, overrides: Overrides, reporter: Reporter) -> None:
    if not overrides.rules:
        return
    if overrides.pure or not preset.is_quantized:
        cause = "--pure" if overrides.pure else preset.name
        reporter.warn(f"--tensor-type has no effect with {cause}, as in llama-quantize.")
        return
    names = [name for name, tensor in model.tensors.items() if is_quantizable(tensor)]
    idle = [pattern.pattern for pattern, _ in overrides.rules if not any(map(pattern.search, names))]
    if len(idle) == len(overrides.rules):
        raise GgufkitError(
            f"No --tensor-type pattern matches a tensor that can be quantized: {listing(idle)}.",
            "`gguf quantize --dry-run` lists the names.",
        )
    if idle:
        reporter.warn(
            f"These --tensor-type patterns match no tensor that can be quantized: {listing(idle, 50)}."
        )


def report_fallbacks(plans: Sequence[FilePlan], reporter: Reporter) -> None:
    """Rows that do not fit a type's blocks make a file larger. One note serves all the plans of a run."""
    plans = [plan for plan in plans if any(choice.wanted is not None for choice in plan.choices)]
    if not plans:
        return
    unfit = [(c, c.wanted) for plan in plans for c in plan.choices if c.wanted is not None]
    lengths = sorted({choice.source.row_length for choice, _ in unfit})
    swaps = sorted({f"{choice.type.name} for {wanted.name}" for choice, wanted in unfit})
    sizes = [(plan.preset.name, bits_per_weight(choice.target for choice in plan.choices)) for plan in plans]
    (first, first_bpw), *rest = sizes
    others = f" ({', '.join(f'{name} {bpw:.2f}' for name, bpw in rest)})" if rest else ""
    count = len({choice.source.name for choice, _ in unfit})
    block = 32 if all(length % 32 for length in lengths) else 256
    reporter.note(
        f"The {first} file will take {first_bpw:.2f} bits per weight{others}: "
        f"rows of {listing(list(map(str, lengths)))} are not a multiple of {block}, so "
        f"{count:,} tensors use a fallback type ({', '.join(swaps)})."
    )
