"""The time, memory and disk that an export takes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ggufkit.coreml.decoder import decoder_network
from ggufkit.coreml.options import CoreMLOptions
from ggufkit.coreml.packages import Package
from ggufkit.engine.batch import Chunks
from ggufkit.engine.footprint import forward_footprint
from ggufkit.engine.machine import Machine
from ggufkit.engine.timing import cpu_seconds, forward_seconds
from ggufkit.pipeline.calibration import CalibrationData
from ggufkit.pipeline.scheduler import Schedule, Scheduler
from ggufkit.quantize.codecs.encoding import ENCODING
from ggufkit.quantize.gptq.footprint import backward_footprints, gptq_footprints
from ggufkit.quantize.gptq.timing import backward_seconds, gptq_seconds
from ggufkit.quantize.sensitivity import sample_and_rest
from ggufkit.runtime.budget import Footprint
from ggufkit.runtime.forecast import Tasks

_PROBED_TOKENS = 4096  # the largest activations are those of the first token, which every chunk has
_COREMLTOOLS = 300 << 20  # bytes, with the frameworks that it imports
_PACKAGE_COPIES = 4  # of a byte for each weight, while two functions are joined
_FITTING, _PACKING, _LAYER = (
    6000,
    6000,
    6e10,
)  # operations that take as long as a weight, and a layer's program


def probed_chunks(data: CalibrationData) -> Chunks:
    """Those that show float16's range, from all over the text."""
    return data.chunks[:: -(-sum(map(len, data.chunks)) // _PROBED_TOKENS)]


def schedule_export(
    data: CalibrationData,
    packages: Sequence[Package],
    options: CoreMLOptions,
    scheduler: Scheduler,
    output: Path,
) -> Schedule:
    network, device, is_best = data.network, scheduler.device, options.effort == "best"
    probed, sample = probed_chunks(data), sample_and_rest(data.chunks)[0]
    counts = [sum(network.model.tensors[name].weight_count for name in each.matrices) for each in packages]
    passes = [forward_footprint(decoder_network(network.model, lambda name, m, x: x), probed, device)]
    if is_best:
        passes += [
            *backward_footprints(network, sample, device, True),
            *gptq_footprints(network, data.chunks, device),
        ]
    elif options.calibration:
        passes.append(
            forward_footprint(network, data.chunks, device, device.calibration_bits, for_imatrix=True)
        )
    passes += [
        replace(ENCODING, each_job=4 * ENCODING.each_job),
        Footprint(_COREMLTOOLS + _PACKAGE_COPIES * max(counts)),
    ]

    def tasks(machine: Machine) -> Tasks:
        fitting, bits = cpu_seconds(machine, _FITTING * sum(counts[1:])), machine.device.calibration_bits
        found = [("Checking", forward_seconds(network, probed, machine, 16))]
        if is_best:
            found.append(("Measuring", backward_seconds(network, sample, machine, hessians=True)))
            found.append(("Running GPTQ", gptq_seconds(network, data.chunks, machine, options.lut) + fitting))
        else:
            calibrating = forward_seconds(network, data.chunks, machine, bits) if options.calibration else 0
            found += [("Calibrating", calibrating), ("Palettizing", fitting)]
        writing = _PACKING * sum(counts) + _LAYER * network.hparams.layers
        return [*found, ("Writing", machine.ahead * cpu_seconds(machine, writing))]

    work = (
        f"{'Best effort' if is_best else 'Calibration'} on {data.description}"
        if options.calibration
        else "The export"
    )
    disk = sum(each.disk for each in passes) + sum(counts[1:]) * (1 + is_best)
    return scheduler.schedule(work, passes, tasks, disk, output)
