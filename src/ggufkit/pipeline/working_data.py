"""The working data of a stage, under a key that only the same model, text and options can give."""

import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch

from ggufkit.engine.machine import Machine
from ggufkit.format.layout import Layout
from ggufkit.format.model import Model
from ggufkit.pipeline.scheduler import Schedule, existing_folder
from ggufkit.runtime.errors import GgufkitError
from ggufkit.runtime.forecast import Forecast
from ggufkit.runtime.memory import frugal_allocation
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.units import human_size
from ggufkit.sources.weights.files import WEIGHT_SUFFIXES
from ggufkit.storage.cache import cache_key, file_stamps
from ggufkit.storage.store import Store
from ggufkit.storage.work_folder import resumable_store, temporary_store

# Logs and outputs may come and go among a checkpoint's `files`. The header shows what its configs say.
_MODEL_SUFFIXES = (*WEIGHT_SUFFIXES, ".gguf", ".index.json", "config.json")


def numerics_of(machine: Machine) -> tuple[object, ...]:
    """All of the machine that can change a result. Main memory cannot, but a GPU's sets the batch size."""
    device = machine.device
    libraries = torch.__version__, np.__version__, torch.backends.cpu.get_cpu_capability()
    types = device.low_precision, device.has_int8, device.uses_our_kernels, device.calibration_bits
    return machine.threads, machine.group.size, device.name, device.memory, types, libraries


def temporary_data(schedule: Schedule, reporter: Reporter) -> AbstractContextManager[Store]:
    store = temporary_store(existing_folder(schedule.folder), schedule.machine.group)
    return _opened(store, schedule, schedule.estimate.disk, reporter)


def resumable_data(
    schedule: Schedule, model: Model, options: object, output_size: int, reporter: Reporter
) -> AbstractContextManager[Store]:
    """Holds what an interrupted run for this output had saved. The output is written while it is open."""
    folder, size, output = existing_folder(schedule.folder), schedule.estimate.disk, schedule.output
    assert output, "only a stage that writes a file is resumed"
    group = schedule.machine.group
    if not group.is_first or folder.stat().st_dev == output.resolve().parent.stat().st_dev:
        size += output_size
    # Hashing all weights would mean reading them twice, so their files' sizes and times stand in.
    files = [*model.files[:1], *sorted(f for f in model.files if f.name.lower().endswith(_MODEL_SUFFIXES))]
    header = Layout(model.metadata, model.tensors.values()).unsplit.header
    weights = model.origin.encode() or file_stamps(files)
    key = cache_key([repr((options, numerics_of(schedule.machine))).encode(), header, weights])
    return _opened(resumable_store(folder, output, key, reporter, group), schedule, size, reporter)


@contextmanager
def _opened(
    opening: AbstractContextManager[Store], schedule: Schedule, size: int, reporter: Reporter
) -> Iterator[Store]:
    with opening as store, frugal_allocation() if schedule.is_tight else nullcontext():
        if not store and (free := shutil.disk_usage(folder := schedule.folder).free) < size:
            raise GgufkitError(
                f"The work needs about {human_size(size)} in {folder}, which has {human_size(free)} free.",
                "Give another folder with --work-dir.",
            )
        with reporter.watched_by(Forecast(schedule.tasks, reporter.note).see):
            yield store
