"""The size of the largest file that runs wholly on a GPU, by the estimate of `gguf inspect`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ggufkit.convert.options import MMPROJ
from ggufkit.fit.buffers import Decoder, buffers_for, decoder_of
from ggufkit.fit.offload import longest_context, only_on_cpu, place_weights, vram_reserve
from ggufkit.format.model import Model, TensorType
from ggufkit.pipeline.fitting import FitQuestion, planned_model
from ggufkit.pipeline.other_files import plan_part
from ggufkit.pipeline.quantize.job import QuantizeJob
from ggufkit.pipeline.quantize.other_parts import planned_projector
from ggufkit.pipeline.siblings import Sibling, parts_beside
from ggufkit.pipeline.source import is_from_gguf
from ggufkit.quantize.plan.file_plan import Choice, FilePlan
from ggufkit.quantize.plan.overrides import Overrides
from ggufkit.quantize.plan.presets import COPY
from ggufkit.quantize.plan.target import TargetSize, possible_sizes
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import human_size, plural


@dataclass(frozen=True)
class GpuBudget:
    """What the VRAM holds beside the text model's weights, in bytes."""

    gpu: FitQuestion  # with the trained context in place of 0
    decoder: Decoder
    vram: int
    context: int
    projector: int

    @classmethod
    def of(
        cls, gpu: FitQuestion, part: Model, overrides: Overrides, projector: int, reporter: Reporter
    ) -> Self:
        assert gpu.vram, "a target has both"
        unchanged = plan_part(part, COPY, Overrides(keys=overrides.keys), False, Reporter())
        try:
            decoder = decoder_of(planned_model(unchanged))
        except GgufkitError as error:
            message = f"--vram needs an estimate of the model's memory. {error.message}"
            raise GgufkitError(message, "Give the file's size with --target-size.") from None
        context = gpu.context_for(decoder, reporter)
        return cls(replace(gpu, context=context), decoder, gpu.vram, context, projector)

    @property
    def _uses(self) -> dict[str, int]:
        buffers = buffers_for(self.decoder, self.context, self.gpu.options)
        return {
            "the KV cache": buffers.kv_cache,
            "the recurrent state": buffers.recurrent_state,
            "the compute buffer": buffers.compute_buffer,
            "the projector": self.projector,
            "the driver": vram_reserve(self.vram),
        }

    @property
    def room(self) -> int:
        return self.vram - sum(self._uses.values())

    def __str__(self) -> str:
        uses = ", ".join(f"{human_size(size)} for {use}" for use, size in self._uses.items() if size)
        left = human_size(self.room) if self.room > 0 else "nothing"
        where = f"At {plural(self.context, 'token')}, {human_size(self.vram)} of VRAM"
        return f"{where} leaves {left} for the weights, after {uses}."

    def fits(self, plan: FilePlan) -> bool:
        return place_weights(planned_model(plan)).on_gpu <= self.room

    def sized(self, plan: FilePlan) -> tuple[FilePlan, int]:
        """Fixes the types of the tensors that take no VRAM, so that the file's size bounds the others."""
        on_cpu = only_on_cpu(planned_model(plan))
        choices = (_on_cpu(c) if c.is_free and c.source.name in on_cpu else c for c in plan.choices)
        plan = replace(plan, choices=tuple(choices))
        weights = place_weights(planned_model(plan))
        # Later keys only lengthen the header, which leaves the weights less.
        size = self.room + weights.total - weights.on_gpu + len(plan.layout.unsplit.header)
        if (spare := TargetSize(size).spare_bytes(plan)) < 0:
            raise self._refusal(self.room - spare)
        return plan, size

    def _refusal(self, smallest: int) -> GgufkitError:
        left = self.vram - vram_reserve(self.vram) - self.projector - smallest
        hint = f"{self} The smallest possible weights take {human_size(smallest)}"
        if longest := longest_context(self.decoder, left, self.gpu.options):
            hint += f", and fit with up to {plural(longest, 'token')}. Give a shorter context with --ctx"
            hint += ", or q8_0 with --cache-type" * (self.gpu.options.cache_type == "f16")
        else:
            hint += ", which is too much at any context"
        hint += ". With --no-mmproj the projector is not counted." if self.projector else "."
        return GgufkitError(f"No file of this model runs wholly in {human_size(self.vram)} of VRAM.", hint)


def _on_cpu(choice: Choice) -> Choice:
    """Sixteen bits would add to the download and gain next to nothing."""
    kind = TensorType.Q8_0 if TensorType.Q8_0 in possible_sizes(choice.source) else choice.source.type
    return Choice(choice.source, kind, "stays on the CPU")


def projector_bytes(job: QuantizeJob, part: Model, written: Mapping[str, Model], reporter: Reporter) -> int:
    """The most VRAM that a projector may take: this run's, the source's, or one that is beside the output."""
    if not (gpu := job.targets[0].gpu):
        return 0

    def beside(path: Path) -> list[Sibling]:
        return [each for each in parts_beside(path, part, MMPROJ) if not each.problems][:1]

    found = beside(job.destination.output_for(part, "").path)
    if MMPROJ in job.source.parts.declined:
        for each in found:
            reporter.warn(f"--no-mmproj leaves no VRAM for {each.path}, which `gguf inspect` will count.")
        return 0
    projectors = [each.model for each in found]
    if MMPROJ in written:
        projectors.append(planned_projector(written[MMPROJ], job.options))
    elif is_from_gguf(part):
        projectors += [each.model for each in beside(part.files[0])]
    return max((gpu.projector_memory(each).total for each in projectors), default=0)
