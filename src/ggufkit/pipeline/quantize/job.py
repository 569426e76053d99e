"""What a quantization is asked for, and its plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ggufkit.format.digest import ContentDigest
from ggufkit.format.metadata import Metadata
from ggufkit.format.model import Model
from ggufkit.imatrix.matching import CALIBRATED, provenance_keys
from ggufkit.imatrix.statistics import Imatrix
from ggufkit.pipeline.calibration import CalibrationData
from ggufkit.pipeline.outputs import OutputJob
from ggufkit.pipeline.quantize_spec import Quantization
from ggufkit.pipeline.scheduler import Scheduler
from ggufkit.pipeline.specs import Compute, Destination, Source
from ggufkit.pipeline.target import Target
from ggufkit.quantize.plan.file_plan import FilePlan
from ggufkit.quantize.plan.presets import COPY, missing_imatrix
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.output import Output, OutputSet

# Gives finished outputs their names. The working data is still there, for another try if it fails.
Publish = Callable[[Sequence[OutputJob]], None]


@dataclass(frozen=True)
class QuantizeJob:
    source: Source
    targets: Sequence[Target]
    options: Quantization
    compute: Compute
    destination: Destination
    is_batch: bool = False

    @property
    def calibrates(self) -> bool:
        return self.options.calibrates or self.targets[0].measures

    def require_imatrix(self) -> None:
        """For the presets that cannot be written without one. Their types can still be planned."""
        for target in self.targets:
            if target.preset.needs_imatrix and not (self.options.imatrix or self.calibrates):
                raise missing_imatrix(target.preset.name)


@dataclass(frozen=True)
class QuantizePlan:
    job: QuantizeJob
    part: Model
    content: ContentDigest | None  # of `part`, in a batch
    outputs: Sequence[OutputJob]
    user_keys: Metadata  # from --override-kv, which stand over any that calibration adds
    imatrix: Imatrix | None  # at most one of this and `data`
    data: CalibrationData | None
    measures: bool
    scheduler: Scheduler
    rules_output: Output | None  # for --save-plan
    imatrix_output: Output | None = None  # to keep the imatrix of `data`
    others: Sequence["QuantizePlan"] = ()  # of the projector and the drafts
    shares_imatrix: bool = False  # drafts that are written once their text model's imatrix is there
    finished: Sequence[OutputJob] = ()  # the outputs that an earlier run of a batch has written

    @property
    def parts(self) -> list["QuantizePlan"]:
        """In the order of the work. The others are quick, and an earlier file may be in their way."""
        return [*self.others, self]

    @property
    def groups(self) -> list["QuantizePlan"]:
        """The outputs that need no calibration are written as a run of their own would write them."""
        if not (plain := [job for job in self.outputs if job.target.skips_calibration]):
            return [self]
        rest = [job for job in self.outputs if not job.target.skips_calibration]
        uncalibrated = replace(self, outputs=plain, data=None, measures=False)
        return [uncalibrated, replace(self, outputs=rest)] if rest else [uncalibrated]

    @property
    def has_work(self) -> bool:
        return bool(self.outputs or self.imatrix_output or self.sharing)

    @property
    def sharing(self) -> list["QuantizePlan"]:
        return [other for other in self.others if other.shares_imatrix and other.outputs]

    @property
    def first_path(self) -> Path:
        """Working data goes beside it."""
        outputs = [self.imatrix_output, *(job.output for job in self.outputs)]
        return next((output.path for output in outputs if output), self.job.destination.path)

    def is_weighted(self, name: str) -> bool:
        return bool(self.imatrix or self.data or self.shares_imatrix) and self.job.options.selects(name)

    def joining(self, together: OutputSet) -> "QuantizePlan":
        outputs = [job.joining(together) for job in self.outputs]
        return replace(self, outputs=outputs, others=[other.joining(together) for other in self.others])

    def reporting_to(self, reporter: Reporter) -> Reporter:
        """A draft's work is like its text model's, so its notes must say what they are about."""
        return reporter.about("Draft") if self.part.purpose == "draft" else reporter

    def with_provenance(self, file: FilePlan, imatrix: Imatrix, entries: int) -> FilePlan:
        """The keys take the same room whatever is counted, so sizes are known before any work."""
        keys = provenance_keys(imatrix, str(self.job.options.imatrix or CALIBRATED), entries)
        return file if file.preset is COPY else file.with_keys(keys | self.user_keys)
