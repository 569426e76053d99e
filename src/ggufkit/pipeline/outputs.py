"""The models that a job will write: their names, their shards, and writing them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ggufkit.format.metadata import MEASURED_TYPES_KEY
from ggufkit.format.model import Model, bits_per_weight
from ggufkit.format.shards import check_output
from ggufkit.pipeline.results import ModelFile, PlannedTensor, QualityCheck
from ggufkit.pipeline.shards import describe_shards
from ggufkit.pipeline.target import Target
from ggufkit.quantize.importance import Importances
from ggufkit.quantize.plan.file_plan import FilePlan
from ggufkit.quantize.writing import write_plans
from ggufkit.runtime.errors import listing
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.output import Output, OutputSet


@dataclass(frozen=True)
class OutputJob:
    """One part, written for one target. Calibration adds keys to `plan`, and a size changes its types."""

    part: Model
    target: Target
    plan: FilePlan
    output: Output
    check: QualityCheck | None = None  # once a measured run has written it

    @property
    def max_size(self) -> int:
        if not (limit := self.target.size_for(self.part)):
            return self.plan.layout.file_size
        unchanged = sum(tensor.byte_count for tensor in self.part.tensors.values())
        return min(limit.size, len(self.plan.layout.unsplit.header) + unchanged)

    def require_writable(self) -> None:
        check_output(self.output, self.plan.split, self.max_size)

    def joining(self, together: OutputSet) -> "OutputJob":
        return replace(self, output=replace(self.output, member_of=together))

    def describe(self, *, written: bool) -> ModelFile:
        plan, shards = self.plan, describe_shards(self.plan.layout, self.output.path)
        tensors = [choice.target for choice in plan.choices]
        return ModelFile(
            path=shards[0].path,
            written=written,
            file_type=plan.preset.name,
            size=plan.layout.file_size,
            parameters=sum(tensor.weight_count for tensor in tensors),
            bits_per_weight=bits_per_weight(tensors),
            purpose=Model(plan.metadata, self.part.tensors).purpose,
            has_chat_template="tokenizer.chat_template" in plan.metadata,
            tensors=tuple(
                PlannedTensor(t.name, t.shape, c.source.type.name, t.type.name, t.byte_count, c.reason)
                for c, t in zip(plan.choices, tensors, strict=True)
            ),
            shards=shards,
            check=self.check,
            measured_types=MEASURED_TYPES_KEY in plan.metadata,
        )


def describe_set(
    job: OutputJob, others: Sequence[OutputJob], *, written: bool, kept: Collection[Path] = ()
) -> ModelFile:
    """A model with the files beside it. Those in `kept` were there already."""
    first, *rest = (
        each.describe(written=written and each.output.path not in kept) for each in (job, *others)
    )
    return replace(first, other_files=tuple(rest))


def write_outputs(
    jobs: Sequence[OutputJob], importance: Importances, threads: int, reporter: Reporter, verb: str
) -> None:
    """Outputs of one part, in one pass over its tensors."""
    task = f"{verb} to {listing([job.plan.preset.name for job in jobs])}"
    write_plans([(job.plan, job.output) for job in jobs], importance, threads, reporter, task)
