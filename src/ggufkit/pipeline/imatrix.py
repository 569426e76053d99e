"""Computing an imatrix, for `gguf imatrix` and `gguf quantize` alike, and adding earlier ones to it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ggufkit.convert.options import MMPROJ, MTP, TEXT, Parts
from ggufkit.engine.network import head_name
from ggufkit.imatrix.coverage import report_coverage
from ggufkit.imatrix.formats import read_imatrix, write_imatrix
from ggufkit.imatrix.matching import check_belongs, check_same_model, fingerprint
from ggufkit.imatrix.statistics import Imatrix, merge
from ggufkit.pipeline.agreement import require_same_inputs
from ggufkit.pipeline.calibration import CalibrationData, open_corpus
from ggufkit.pipeline.drafts import with_draft
from ggufkit.pipeline.images import calibration_data, parts_for
from ggufkit.pipeline.other_files import imatrix_output
from ggufkit.pipeline.results import ImatrixFile
from ggufkit.pipeline.scheduler import Schedule, Scheduler
from ggufkit.pipeline.source import open_parts
from ggufkit.pipeline.specs import Calibration, Compute, Destination, Source
from ggufkit.pipeline.upstream import inputs_of
from ggufkit.runtime.budget import Footprint
from ggufkit.runtime.forecast import Tasks
from ggufkit.runtime.group import current_group
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.output import Output

if TYPE_CHECKING:
    from ggufkit.engine.device import Bits, Device
    from ggufkit.engine.machine import Machine


@dataclass(frozen=True)
class ImatrixJob:
    source: Source  # its model may be None if the job only merges
    calibration: Calibration
    compute: Compute
    destination: Destination
    in_files: Sequence[Path]
    output_format: str
    process_output: bool
    allow_other_imatrix: bool

    @property
    def calibrates(self) -> bool:
        options = self.calibration
        return not self.in_files or bool(
            options.has_text or options.images or options.chunks or options.from_chunk
        )


@dataclass(frozen=True)
class ImatrixPlan:
    job: ImatrixJob
    earlier: Sequence[Imatrix]
    data: CalibrationData | None
    output: Output
    scheduler: Scheduler


def plan_imatrix(job: ImatrixJob, reporter: Reporter) -> ImatrixPlan:
    scheduler = Scheduler(job.compute, reporter)
    in_files = job.in_files if current_group().is_first else ()
    earlier = [(path, read_imatrix(path, job.calibration.chunk_size)) for path in in_files]
    corpus = open_corpus(job.calibration, reporter) if job.calibrates else None
    wanted = parts_for(corpus, job.source.parts) if corpus else Parts()
    if not (wanted.may_have_images or wanted.required):  # a projector gets no entries
        wanted = replace(wanted, names=tuple(name for name in wanted.names if name != MMPROJ))
    parts = {} if job.source.model is None else open_parts(replace(job.source, parts=wanted), reporter)
    model = parts.get(TEXT)
    output = imatrix_output(model, job.destination, f".{job.output_format}")
    if job.output_format == "gguf" and output.path.suffix.lower() == ".dat":
        reporter.note(
            f"{output.path} gets the GGUF format, as from llama-imatrix. For the legacy one, "
            "add --output-format dat."
        )
    if not job.allow_other_imatrix:
        check_same_model(earlier)
    if model:
        for path, imatrix in earlier:
            check_belongs(imatrix, path, model, job.allow_other_imatrix)
        if job.process_output and "output.weight" not in model.tensors:
            reporter.note("--process-output adds nothing: this model's output head is its embedding.")
    data = calibration_data(corpus, model, parts.get(MMPROJ), scheduler) if corpus and model else None
    data = data and with_draft(data, parts.get(MTP))
    require_same_inputs(list(parts.values()), data, job.compute.threads)
    return ImatrixPlan(job, [imatrix for _, imatrix in earlier], data, output, scheduler)


def preview(plan: ImatrixPlan) -> ImatrixFile:
    if not (data := plan.data):
        return current_group().on_first(lambda: _describe(plan, merge(plan.earlier), None))
    estimate = schedule_collection(data, plan.scheduler, plan.output.path).estimate
    if data.upstream:
        estimate = estimate.then(data.upstream.schedule(plan.scheduler, plan.output.path).estimate)
    return replace(_describe(plan, merge([*plan.earlier, data.empty_imatrix]), None), estimate=estimate)


def execute(plan: ImatrixPlan, reporter: Reporter) -> ImatrixFile:
    on_first = current_group().on_first
    on_first(plan.output.check)
    if not plan.data:
        return on_first(lambda: _write(plan, merge(plan.earlier), reporter))
    with inputs_of(plan.data, plan.scheduler, plan.output.path, reporter):
        schedule = schedule_collection(plan.data, plan.scheduler, plan.output.path)
        with collected(plan.data, schedule, reporter, process_output=plan.job.process_output) as imatrix:
            return on_first(lambda: _write(plan, merge([*plan.earlier, imatrix]), reporter))


def _write(plan: ImatrixPlan, imatrix: Imatrix, reporter: Reporter) -> ImatrixFile:
    report_coverage(imatrix.token_counts, reporter)
    write_imatrix(imatrix, plan.output, legacy=plan.job.output_format == "dat")
    return _describe(plan, imatrix, len(imatrix.entries))


def _describe(plan: ImatrixPlan, imatrix: Imatrix, entries: int | None) -> ImatrixFile:
    """`entries` is None if nothing was written."""
    text = imatrix.chunk_count, imatrix.chunk_size, imatrix.datasets
    return ImatrixFile(plan.output.path, entries is not None, plan.job.output_format, entries, *text)


def schedule_collection(
    data: CalibrationData,
    scheduler: Scheduler,
    output: Path,
    then: Sequence[Footprint] = (),
    encoding: Callable[[], float] | None = None,
) -> Schedule:
    """`then` is done while the imatrix is in memory, and `encoding` gives its seconds on one thread."""
    from ggufkit.engine import footprint, timing  # imports torch

    networks, chunks = [data.network, *filter(None, [data.draft])], data.chunks
    bits = _bits(scheduler.device, for_quantizing=encoding is not None)
    forward = [
        footprint.forward_footprint(network, chunks, scheduler.device, bits, for_imatrix=True)
        for network in networks
    ]
    size = sum(map(footprint.imatrix_bytes, networks))
    passes = [*forward, *(replace(later, fixed=later.fixed + size) for later in (Footprint(0), *then))]
    disk = sum(each.disk for each in forward) + size // 2
    if data.draft:  # the hidden states that it takes, and their copy beside its embeddings
        disk += 2 * footprint.hidden_state_bytes(data.draft, chunks)

    def tasks(machine: "Machine") -> Tasks:
        own = chunks[:: machine.group.size]
        seconds = sum(
            timing.forward_seconds(network, chunks, machine, bits)
            + timing.component_seconds(network, own, machine)
            for network in networks
        )
        return [("Calibrating", seconds), ("Quantizing", encoding() / machine.ahead if encoding else 0)]

    return scheduler.schedule(f"Calibration on {data.description}", passes, tasks, disk, output)


def _bits(device: "Device", for_quantizing: bool) -> "Bits":
    from ggufkit.engine.footprint import IMATRIX_BITS

    return device.calibration_bits if for_quantizing else IMATRIX_BITS


@contextmanager
def collected(
    data: CalibrationData,
    schedule: Schedule,
    reporter: Reporter,
    *,
    process_output: bool = False,
    output_size: int = 0,
    for_quantizing: bool = False,
) -> Iterator[Imatrix]:
    """A run can be resumed, and components read, until the block ends. That writes `output_size` bytes."""
    from ggufkit.imatrix.collect import collect
    from ggufkit.pipeline.working_data import resumable_data

    network, machine, model = data.network, schedule.machine, data.network.model
    bits = _bits(machine.device, for_quantizing)
    options = "imatrix", data.chunks, process_output, bool(data.draft), bits
    with resumable_data(schedule, model, options, output_size, reporter) as store:
        entries = collect(
            network,
            data.chunks,
            machine,
            store,
            process_output,
            reporter,
            data.draft,
            with_components=True,
            bits=bits,
        )
        name = head_name(model)
        is_listed = process_output and name in [tensor.name for tensor in network.head.matrices]
        head = {name: entries.pop(name)} if name in entries and not is_listed else {}
        yield replace(data.empty_imatrix, entries=entries, fingerprint=fingerprint(model), head=head)
