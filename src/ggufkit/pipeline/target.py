"""What one output should be: a preset or a size, and the effort to spend on it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ggufkit.format.model import FLOAT_TYPES, Model, TensorType
from ggufkit.pipeline.fitting import FitQuestion
from ggufkit.quantize.plan.file_plan import FilePlan, plan_file
from ggufkit.quantize.plan.mixes import is_quantizable
from ggufkit.quantize.plan.overrides import Overrides
from ggufkit.quantize.plan.presets import COPY, PRESETS, Preset
from ggufkit.quantize.plan.target import TargetSize, as_preset, best_preset_within, preset_size
from ggufkit.runtime.progress import Reporter

_UNITS = ((10**9, "GB"), (10**6, "MB"), (10**3, "kB"))
_BINARY_UNITS = ((2**30, "GiB"), (2**20, "MiB"))


@dataclass(frozen=True)
class Target:
    named: Preset | None
    effort: str = "fast"
    size: int | None = None
    bpw: float | None = None
    size_of: Preset | None = None  # which gives `size` once the model is open
    gpu: FitQuestion | None = None  # and so does this, with a context
    skips_calibration: bool = False  # though the run's other outputs need it

    @property
    def has_size(self) -> bool:
        return any(limit is not None for limit in (self.size, self.bpw, self.size_of, self.gpu))

    @property
    def uses_gptq(self) -> bool:
        return self.effort == "best"

    @property
    def measures(self) -> bool:
        """Whether it needs each tensor's sensitivity, from a backward pass."""
        return self.uses_gptq or self.has_size

    @property
    def preset(self) -> Preset:
        """With a size, any quantized preset will do to start from."""
        if self.named and (self.named.is_quantized or not self.has_size):
            return self.named
        return PRESETS["Q8_0"]

    def size_for(self, model: Model) -> TargetSize | None:
        weights = sum(tensor.weight_count for tensor in model.tensors.values())
        size = self.size if self.bpw is None else self.bpw * weights / 8
        return None if size is None else TargetSize(int(size))

    def sized(self, model: Model, overrides: Overrides) -> "Target":
        """With its size in bytes. Overrides must find room within a preset's."""
        if self.size_of:
            return replace(self, size=preset_size(model, self.size_of, overrides.allow_requantize))
        limit = self.size_for(model)
        return replace(self, size=limit.size if limit else None, bpw=None)

    def as_plain_preset(self, model: Model, overrides: Overrides) -> "Target | None":
        """At Q8_0's size or above, no block type is larger than the preset's, so measuring gains nothing."""
        if not (preset := self.size_of) or (preset.is_quantized and preset.name != "Q8_0"):
            return None
        if preset.is_quantized:
            free, pinned = (
                plan_file(model, preset, replace(each, allow_requantize=True), True, Reporter(lambda _: None))
                for each in (Overrides(), overrides)
            )
            if [choice.type for choice in free.choices] != [choice.type for choice in pinned.choices]:
                return None
        return Target(preset, skips_calibration=True)

    def met_as_stored(
        self, model: Model, overrides: Overrides, fits: Callable[[FilePlan], bool]
    ) -> "Target | None":
        """A model that `fits` as it is needs no measuring: the target is then its own type."""
        plan = plan_file(model, self.preset, replace(overrides, allow_requantize=True), True, Reporter())
        choices = tuple(replace(c, type=c.source.type) if c.is_free else c for c in plan.choices)
        matrices = [choice for choice in choices if is_quantizable(choice.source)]
        if any(choice.type is not choice.source.type for choice in matrices):
            return None
        if not fits(replace(plan, choices=choices)):
            return None
        # MXFP4 stays in any preset. F32 matrices beside 16-bit ones would change size in either float preset.
        types = {choice.type for choice in matrices} - {TensorType.MXFP4}
        only = types.pop() if len(types) == 1 else None
        return Target(PRESETS[only.name] if only in FLOAT_TYPES else COPY, skips_calibration=True)

    def baseline(self, model: Model, plan: FilePlan) -> FilePlan | None:
        """The plain preset that the file has to beat, if any is small enough."""
        if not (limit := self.size_for(model)):
            return plan
        return (self.size_of and as_preset(plan, self.size_of)) or best_preset_within(plan, limit.size)

    def labelled(self, model: Model, plan: FilePlan, digits: int) -> tuple[FilePlan, str]:
        """The plan with its file type, and how a default file name ends. `digits` are those of its size.

        The Hub and llama.cpp's -hf find a file by its preset. So where the user named none, the file takes
        the name of the best one that fits in its size.
        """
        if not (limit := self.size_for(model)) or self.named is self.preset:
            return plan, plan.preset.name
        nearest = best_preset_within(plan, limit.size)
        preset = nearest.preset if nearest else PRESETS["IQ1_S"]
        size = _size_label(limit.size, _UNITS, digits)
        if self.gpu and (vram := self.gpu.vram) and (context := self.gpu.context):
            tokens = context if context % 1024 else f"{context // 1024}k"
            size = f"{_size_label(vram, _UNITS if vram % 2**20 else _BINARY_UNITS, digits)}-{tokens}"
        return plan.labelled(preset), f"{size}-{preset.name}"


def _size_label(size: int, units: tuple[tuple[int, str], ...], digits: int) -> str:
    scale, unit = next((pair for pair in units if size >= pair[0]), units[-1])
    return f"{size / scale:.{digits}g}{unit}"
