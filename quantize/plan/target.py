"""A size that a file or its shards must not exceed, the types to choose from, and the preset to beat."""

import math
from dataclasses import dataclass, replace

from ggufkit.format.header import aligned
from ggufkit.format.model import Model, TensorInfo, TensorType, block_length
from ggufkit.quantize.codecs.registry import BLOCK_CODECS
from ggufkit.quantize.plan.file_plan import Choice, FilePlan, plan_file
from ggufkit.quantize.plan.mixes import AFTER_POOLING, fitting_type
from ggufkit.quantize.plan.overrides import Overrides
from ggufkit.quantize.plan.presets import PRESETS, Preset
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import human_size

# By rising KL divergence. Each preset that is missing loses to one of these that is no larger.
BEST_FIRST = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M"),
    *("IQ3_M", "IQ3_S", "IQ3_XS", "IQ3_XXS", "Q2_K", "IQ2_M", "Q2_K_S", "IQ2_S", "IQ2_XS", "IQ2_XXS"),
    *("IQ1_M", "IQ1_S"),
)


def possible_sizes(tensor: TensorInfo) -> dict[TensorType, int]:
    """Smallest first. None is larger than the source's own type."""
    half = TensorType.F16 if tensor.type is TensorType.F32 else tensor.type
    sizes = {
        kind: aligned(TensorInfo(tensor.name, tensor.shape, kind).byte_count)
        for kind in (*BLOCK_CODECS, half, tensor.type)
        if tensor.row_length % block_length(kind) == 0
    }
    kinds = sorted(sizes, key=sizes.__getitem__)
    return {kind: sizes[kind] for kind in kinds if sizes[kind] <= sizes[tensor.type]}


@dataclass(frozen=True)
class TargetSize:
    size: int

    def spare_bytes(self, plan: FilePlan) -> int:
        """What is left when every free tensor has its smallest type."""
        saved = sum(
            aligned(choice.target.byte_count) - min(possible_sizes(choice.source).values())
            for choice in plan.choices
            if choice.is_free
        )
        return self.size - (plan.layout.size_bound - saved)

    def require_reachable(self, plan: FilePlan) -> None:
        if (spare := self.spare_bytes(plan)) < 0:
            smallest, weights = self.size - spare, sum(choice.source.weight_count for choice in plan.choices)
            raise GgufkitError(
                f"The model does not fit in {human_size(self.size)} ({self.size:,} bytes).",
                f"The smallest possible file is {human_size(smallest)} ({smallest:,} bytes), "
                f"or {math.ceil(800 * smallest / weights) / 100:.2f} bits per weight with its header.",
            )


def preset_size(model: Model, preset: Preset, allow_requantize: bool) -> int:
    """Of llama-quantize's file with an imatrix, less the keys that record it, whose length is not known."""
    plan = _mix_of(model, preset)

    def as_theirs(choice: Choice) -> Choice:
        source = choice.source
        if source.name in AFTER_POOLING and source.row_count > 1:
            return replace(choice, type=fitting_type(preset.base, source.row_length))
        # Tensors that we keep in MXFP4 must not leave their saving to the others.
        if source.type is TensorType.MXFP4 and not allow_requantize:
            return min(choice, replace(choice, type=source.type), key=lambda each: each.target.byte_count)
        return choice

    return replace(plan, choices=tuple(map(as_theirs, plan.choices))).layout.file_size


def best_preset_within(plan: FilePlan, size: int) -> FilePlan | None:
    """`plan` with the types of the best preset that fits. Its keys and the types that are not free stay."""
    for preset in map(PRESETS.__getitem__, BEST_FIRST):
        baseline = _with_types_of(_mix_of(_source_of(plan), preset), plan)
        # The first test spares encoding a header, which holds the whole vocabulary.
        if baseline.tensor_bytes <= size and baseline.layout.file_size <= size:
            return baseline
    return None


def as_preset(plan: FilePlan, preset: Preset) -> FilePlan | None:
    """`plan` with the preset's types, or None if those that are not free make it larger than the preset."""
    mix = _mix_of(_source_of(plan), preset)
    baseline = _with_types_of(mix, plan)
    return baseline if baseline.tensor_bytes <= mix.tensor_bytes else None


def _source_of(plan: FilePlan) -> Model:
    return Model(plan.metadata, {choice.source.name: choice.source for choice in plan.choices})


def _mix_of(model: Model, preset: Preset) -> FilePlan:
    return plan_file(model, preset, Overrides(allow_requantize=True), True, Reporter(lambda _: None))


def _with_types_of(mix: FilePlan, plan: FilePlan) -> FilePlan:
    pairs = zip(plan.choices, mix.choices, strict=True)
    choices = tuple(mixed if given.is_free else given for given, mixed in pairs)
    return replace(plan, preset=mix.preset, choices=choices)
