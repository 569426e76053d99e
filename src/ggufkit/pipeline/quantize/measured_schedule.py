"""The time, memory and disk that a measured run takes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ggufkit.engine.footprint import forward_footprint, imatrix_bytes
from ggufkit.engine.machine import Machine
from ggufkit.engine.timing import forward_seconds, loading_seconds
from ggufkit.pipeline.quantize.measuring import Passes
from ggufkit.pipeline.scheduler import Schedule, Scheduler
from ggufkit.quantize.codecs.timing import encoding_seconds
from ggufkit.quantize.gptq.footprint import backward_footprints, gptq_footprints
from ggufkit.quantize.gptq.timing import backward_seconds, gptq_seconds
from ggufkit.quantize.plan.costs import trial_seconds
from ggufkit.quantize.plan.file_plan import FilePlan
from ggufkit.quantize.plan.mixes import is_quantizable
from ggufkit.quantize.writing import writing_footprint
from ggufkit.runtime.forecast import Tasks
from ggufkit.runtime.units import plural


def schedule_run(
    run: Passes, baselines: Sequence[FilePlan | None], size: int, output: Path, scheduler: Scheduler
) -> Schedule:
    """For a file with each of those baselines, of which the largest has `size` bytes."""
    network, chunks, device = run.data.network, run.data.chunks, scheduler.device
    head, layers = backward_footprints(network, run.sample, device, run.needs_hessians)
    later = gptq_footprints(network, chunks, device, size) if run.uses_gptq else []
    later += [
        forward_footprint(network, chunks, device, device.calibration_bits, for_imatrix=True),
        writing_footprint(network.model),
    ]
    checking = run.held_out.footprints(device)
    held = 3 * imatrix_bytes(network)
    passes = [head, layers, *(replace(each, fixed=each.fixed + held) for each in later + checking)]
    work = f"{'Best effort' if run.uses_gptq else 'Calibration'} on {run.data.description}"
    if len(baselines) > 1:
        work += f", for {plural(len(baselines), 'file')},"
    disk = layers.disk + later[0].disk + sum(each.disk for each in checking[:1])
    return scheduler.schedule(work, passes, partial(_tasks, run, baselines, size), disk, output)


def _tasks(run: Passes, baselines: Sequence[FilePlan | None], size: int, machine: Machine) -> Tasks:
    """A file with measured types is taken to encode as slowly as its baseline."""
    network, tensors = run.data.network, run.data.network.model.tensors.values()
    tasks = [("Measuring", backward_seconds(network, run.sample, machine, run.needs_hessians))]
    if not run.uses_gptq and run.rest:
        tasks.append(
            ("Calibrating", forward_seconds(network, run.rest, machine, machine.device.calibration_bits))
        )
    if run.chooses_types:
        trials = sum(map(trial_seconds, filter(is_quantizable, tensors))) / machine.ahead
        tasks.append(("Choosing types", (trials + loading_seconds(tensors, machine)) / machine.group.size))
    for index, plain in enumerate(baselines):
        bits = (
            8 * (plain.layout.file_size if plain else size) / sum(tensor.weight_count for tensor in tensors)
        )
        if run.uses_gptq:
            tasks.append(("Running GPTQ", gptq_seconds(network, run.data.chunks, machine, bits)))
        elif plain:
            encoding = sum(encoding_seconds(choice.target, has_components=True) for choice in plain.choices)
            tasks.append(("Writing", encoding / machine.ahead))
        tasks += run.held_out.tasks(plain, not index, machine)
    return tasks
