"""The time, memory and disk that a measured run takes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ggufkit.engine.batch import Chunks
from ggufkit.engine.footprint import IMATRIX_BITS, estimate_seconds, forward_footprint, imatrix_bytes
from ggufkit.engine.machine import Machine
from ggufkit.pipeline.quantize.measuring import Passes
from ggufkit.pipeline.scheduler import Schedule, Scheduler
from ggufkit.quantize.gptq.footprint import backward_footprints, gptq_footprint
from ggufkit.quantize.plan.file_plan import FilePlan
from ggufkit.quantize.writing import writing_footprint
from ggufkit.runtime.units import plural

# The time of each pass, in forward passes over its chunks: some in float32, and some in low precision.
_BACKWARD_COST = (1.0, 5.0)
_GPTQ_COST = (2.2, 2.0)


def schedule_run(
    run: Passes, baselines: Sequence[FilePlan | None], size: int, output: Path, scheduler: Scheduler
) -> Schedule:
    """For a file with each of those baselines, of which the largest has `size` bytes."""
    network, chunks, device = run.data.network, run.data.chunks, scheduler.device
    head, layers = backward_footprints(network, run.sample, device, run.needs_hessians)
    later = [gptq_footprint(network, chunks, device, size)] if run.uses_gptq else []
    later += [
        forward_footprint(network, chunks, device, for_imatrix=True),
        writing_footprint(network.model),
    ]
    checking = run.held_out.footprints(device)
    held = 3 * imatrix_bytes(network)
    passes = [head, layers, *(replace(each, fixed=each.fixed + held) for each in later + checking)]
    work = f"{'Best effort' if run.uses_gptq else 'Calibration'} on {run.data.description}"
    if len(baselines) > 1:
        work += f", for {plural(len(baselines), 'file')},"
    disk = layers.disk + later[0].disk + sum(each.disk for each in checking[:1])
    return scheduler.schedule(work, passes, partial(_seconds, run, baselines), disk, output)


def _seconds(run: Passes, baselines: Sequence[FilePlan | None], machine: Machine) -> float:
    def passes_over(chunks: Chunks, cost: tuple[float, float]) -> float:
        one = partial(estimate_seconds, run.data.network, chunks, machine)
        return cost[0] * one() + cost[1] * one(bits=16)

    seconds = passes_over(run.sample, _BACKWARD_COST) + run.held_out.seconds(baselines, machine)
    if run.uses_gptq:
        return seconds + len(baselines) * passes_over(run.data.chunks, _GPTQ_COST)
    return seconds + estimate_seconds(run.data.network, run.rest, machine, IMATRIX_BITS)
