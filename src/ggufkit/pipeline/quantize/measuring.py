"""The passes over the text that all outputs of a measured run share. Each is made once, when it is needed."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from ggufkit.engine.batch import Chunks
from ggufkit.engine.components import stored_components
from ggufkit.engine.machine import Machine
from ggufkit.engine.network import head_name
from ggufkit.format.digest import ContentDigest
from ggufkit.format.model import Tensor
from ggufkit.imatrix.collect import collect
from ggufkit.imatrix.coverage import report_coverage, report_idle_layers
from ggufkit.imatrix.priors import regularised
from ggufkit.imatrix.statistics import Entry
from ggufkit.pipeline.calibration import CalibrationData
from ggufkit.pipeline.quantize.job import QuantizePlan
from ggufkit.pipeline.quantize.quality_check import Checker, HeldOut, hold_out
from ggufkit.pipeline.scheduler import existing_folder
from ggufkit.pipeline.working_data import numerics_of
from ggufkit.quantize.importance import Importance, Importances
from ggufkit.quantize.plan.allocation import Option, measure_options
from ggufkit.quantize.sensitivity import Measurements, measure_sensitivities, sample_and_rest
from ggufkit.quantize.writing import JOB_WEIGHTS
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.cache import cache_key, read_cache, write_cache
from ggufkit.storage.store import Store


@dataclass(frozen=True)
class Passes:
    """What a run measures, and on which of the text."""

    all_data: CalibrationData
    held_out: HeldOut
    data: CalibrationData  # what is not held out
    sample: Chunks  # of `data`, for the backward pass
    rest: Chunks
    uses_gptq: bool
    chooses_types: bool
    cache: Path | None

    @classmethod
    def of(cls, plan: QuantizePlan) -> Self:
        assert plan.data, "a target that measures implies calibration"
        (held_out, data), target = hold_out(plan.data), plan.outputs[0].target
        sample, rest = sample_and_rest(data.chunks)
        cache = existing_folder(folder) if (folder := plan.job.options.cache_dir) else None
        return cls(plan.data, held_out, data, sample, rest, target.uses_gptq, target.has_size, cache)

    @property
    def needs_hessians(self) -> bool:
        return self.uses_gptq or bool(self.cache)  # a cache serves any effort and size


@dataclass
class Shared:
    """The results of those passes."""

    passes: Passes
    machine: Machine
    store: Store
    reporter: Reporter
    _options: dict[tuple[str, ...], list[list[Option]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.network = self.passes.data.network
        # A saved step could be taken up for another model, so a resumed run starts the check again.
        self._unsaved = replace(self.store.part("check"), save=lambda: None)
        self._unsaved.clear()
        self.checker = Checker(self.passes.held_out, self.machine.alone, self._unsaved, self.reporter)
        self.measurements = self._measure()
        report_idle_layers(self.network, self.reporter)

    def _measure(self) -> Measurements:
        """The backward pass, or its results from the cache."""
        network, passes, machine, reporter = self.network, self.passes, self.machine, self.reporter
        sample, cached = passes.sample, None
        if passes.cache:
            content = ContentDigest(network.model, JOB_WEIGHTS).digest(machine.threads)
            key = cache_key([repr((sample, numerics_of(machine))).encode(), content])
            arrays = read_cache(cached := passes.cache / f"sensitivities-{key}")
            if all(machine.group.all_gather(bool(arrays))) and arrays:
                reporter.note(f"The model's sensitivities are read from {cached}, which shortens that.")
                return Measurements(arrays)
        allocates = passes.chooses_types or bool(cached)
        work = self.store.part(f"measuring {allocates}")
        arrays = measure_sensitivities(
            network, sample, machine, work, reporter, hessians=passes.needs_hessians, for_allocation=allocates
        )
        if cached:
            write_cache(arrays, cached)
        return Measurements(arrays)

    def options_for(self, tensors: list[Tensor]) -> list[list[Option]]:
        """What each type would cost each of the tensors."""
        if (names := tuple(tensor.name for tensor in tensors)) not in self._options:
            share_left = self._shares_left()
            with self.machine.workers(self.machine.threads) as pool:
                self._options[names] = measure_options(
                    tensors,
                    self.measurements.sensitivities,
                    share_left,
                    pool,
                    self.machine.group,
                    self.reporter,
                )
        return self._options[names]

    def _shares_left(self) -> Callable[[str], float]:
        if self.passes.uses_gptq:
            return self.measurements.hessians.share_left
        importance = self.importance  # which may run the model, and so cannot wait for a worker
        return lambda name: importance[name].share_left() if name in importance else 1

    @cached_property
    def importance(self) -> Importances:
        """For the plain encoders, which at best effort take only the tensors that GPTQ leaves."""
        sensitivities, rest = self.measurements.sensitivities, self.passes.rest
        importance = {name: Importance(found.importance()) for name, found in sensitivities.items()}
        if self.passes.uses_gptq:
            return importance
        # Gradients know which tokens matter, and the imatrix has seen all of the text.
        entries = self._sample_entries()
        if rest:
            more = self._collect(rest, self.store.part("rest"), with_components=False)
            entries |= {name: entries[name].plus(more[name]) for name in more.keys() & entries.keys()}
        report_coverage({name: entry.counts for name, entry in entries.items()}, self.reporter)
        for name in (name for name, entry in entries.items() if entry.counts.any()):
            importance[name] = _from_entry(entries[name]).blended(importance[name].columns)
        return importance

    @property
    def sample_imatrix(self) -> Importances:
        """What `--calibrate` gives the encoders, from the backward pass's chunks. No gradient enters it."""
        names = {*self.network.layer_matrices, head_name(self.network.model)}
        entries = self._sample_entries().items()
        return {name: _from_entry(entry) for name, entry in entries if name in names and entry.counts.any()}

    @cached_property
    def whole_imatrix(self) -> Importances:
        """The same from all of the text, for a preset that replaces a measured file."""
        entries = self._collect(
            self.passes.all_data.chunks, self._unsaved.part("preset"), with_components=True
        )
        return {name: _from_entry(entry) for name, entry in entries.items()}

    def _collect(self, chunks: Chunks, store: Store, with_components: bool) -> dict[str, Entry]:
        bits = self.machine.device.calibration_bits
        return collect(
            self.network, chunks, self.machine, store, False, self.reporter, None, with_components, bits
        )

    def _sample_entries(self) -> dict[str, Entry]:
        return {
            name: Entry(found.squares, found.counts, stored_components(self.measurements.arrays, name))
            for name, found in self.measurements.sensitivities.items()
        }


def _from_entry(entry: Entry) -> Importance:
    return Importance(regularised(entry.means()), entry.components)
