"""Planning the text model's file for each target: its size, its types so far, and its name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from ggufkit.format.metadata import EFFORT_KEY, MEASURED_TYPES_KEY, boolean, string
from ggufkit.format.model import FLOAT_TYPES, INTEGER_TYPES, Model, TensorType
from ggufkit.pipeline.other_files import output_of, plan_part
from ggufkit.pipeline.outputs import OutputJob
from ggufkit.pipeline.quantize.vram import GpuBudget
from ggufkit.pipeline.shards import report_split, require_room_for_keys
from ggufkit.pipeline.specs import Destination
from ggufkit.pipeline.target import Target
from ggufkit.quantize.plan.file_plan import FilePlan, refuse_requantizing, report_fallbacks
from ggufkit.quantize.plan.overrides import Overrides
from ggufkit.runtime.progress import Reporter

_DIGITS, _ALL_DIGITS = 4, 15  # of a size in a name


@dataclass(frozen=True)
class ModelPlanner:
    part: Model
    overrides: Overrides
    weighted: bool  # by an imatrix or by calibration
    where: Destination
    projector: int  # the VRAM that it takes
    reporter: Reporter

    def outputs(self, targets: Sequence[Target]) -> list[OutputJob]:
        """Targets that come to the same file are one output."""
        settled = dict(self._settled(target, len(targets) > 1) for target in targets)
        outputs = [self._output(*each, _DIGITS) for each in settled.items()]
        paths = [job.output.path for job in outputs]
        outputs = [
            self._output(*each, _ALL_DIGITS) if paths.count(job.output.path) > 1 else job
            for each, job in zip(settled.items(), outputs, strict=True)
        ]
        report_fallbacks([job.plan for job in outputs if not job.target.has_size], self.reporter)
        return outputs

    def _settled(self, target: Target, is_list: bool) -> tuple[Target, Overrides]:
        """The target, or else the plain type that meets it, and the overrides that apply to that."""
        part, overrides = self.part, self.overrides
        if not target.has_size:
            return target, overrides
        if (plain := target.as_plain_preset(part, overrides)) and not _is_quantized(part):
            self.reporter.note(
                f"At the size of {plain.preset.name}, choosing types gains nothing. "
                f"That file is plain {plain.preset.name}, without calibration."
            )
            return plain, overrides
        target = target.sized(part, overrides)
        if target.gpu:
            budget = GpuBudget.of(target.gpu, part, overrides, self.projector, self.reporter)
            target, fits = replace(target, gpu=budget.gpu), budget.fits
        else:
            fits = partial(self._is_within, target.size or 0)
        if own_type := target.met_as_stored(part, overrides, fits):
            which, what = ("some of the targets", "their one file") if is_list else ("the target", "it")
            self.reporter.note(
                f"The model meets {which} as it is, so {what} is neither calibrated nor quantized."
            )
            return own_type, Overrides(keys=overrides.keys)
        return target, overrides

    def _is_within(self, size: int, plan: FilePlan) -> bool:
        return replace(plan, split=self.where.split).layout.file_size <= size

    def _output(self, target: Target, overrides: Overrides, digits: int) -> OutputJob:
        part, reporter = self.part, self.reporter
        has_imatrix = (self.weighted and not target.skips_calibration) or target.preset.needs_imatrix
        plan = plan_part(part, target.preset, overrides, has_imatrix, reporter)
        plan = replace(plan, split=self.where.split)
        if target.has_size:
            refuse_requantizing(plan.free_tensors, overrides)
        if target.preset.is_quantized:
            plan = plan.with_keys({EFFORT_KEY: string(target.effort)} | overrides.keys)
        if target.gpu:
            budget = GpuBudget.of(target.gpu, part, overrides, self.projector, Reporter())
            plan, size = budget.sized(plan)
            target = replace(target, size=size)
            reporter.note(str(budget))
        plan, label = target.labelled(part, plan, digits)
        if target.has_size:
            plan = plan.with_keys({MEASURED_TYPES_KEY: boolean(True)})
        plan = plan.with_keys(overrides.keys)
        require_room_for_keys(plan.layout)
        output = output_of(part, label, self.where)
        if not target.has_size:  # else the shards are not known yet
            report_split(plan.layout, output, reporter)
        return OutputJob(part, target, plan, output)


def _is_quantized(part: Model) -> bool:
    """MXFP4 stays as it is in any preset."""
    unquantized = (*FLOAT_TYPES, *INTEGER_TYPES, TensorType.MXFP4)
    return any(tensor.type not in unquantized for tensor in part.tensors.values())
