"""The job of `gguf coreml`: open, calibrate, palettize, and write the folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ggufkit.coreml import layout, mac
from ggufkit.coreml.decoder import decoder_network, from_gguf
from ggufkit.coreml.description import oldest_system, size_of
from ggufkit.coreml.folder import size_remark
from ggufkit.coreml.layout import COMPILED_FOLDER, META, PACKAGE, Meta
from ggufkit.coreml.options import CoreMLOptions
from ggufkit.coreml.overflow import find_scaling
from ggufkit.coreml.packages import Package, chunk_count, head_slices, plan_packages, save_packages
from ggufkit.coreml.results import CoreMLFolder, CoreMLPackage
from ggufkit.coreml.rounding import Palettes
from ggufkit.coreml.schedule import probed_chunks, schedule_export
from ggufkit.coreml.source import open_source
from ggufkit.engine.machine import Machine
from ggufkit.format.model import FLOAT_TYPES, Floats, Model, TensorType
from ggufkit.imatrix.collect import collect
from ggufkit.imatrix.priors import regularised
from ggufkit.pipeline.calibration import CalibrationData, open_corpus, tokenize_corpus
from ggufkit.pipeline.scheduler import Schedule, Scheduler
from ggufkit.pipeline.specs import Calibration, Compute, Source, model_stem
from ggufkit.pipeline.working_data import resumable_data
from ggufkit.quantize.gptq.sequential import report_thin_text, run_gptq
from ggufkit.quantize.sensitivity import Measurements, measure_sensitivities, sample_and_rest
from ggufkit.runtime.errors import GgufkitError, UsageError, file_errors, listing
from ggufkit.runtime.progress import Reporter
from ggufkit.storage.staging import Staging, clear_abandoned
from ggufkit.storage.store import Store

_IOS = 18  # the first with states and several functions
_LEAST_HEAD_BITS = 6  # as in ANEMLL's recipe
_RANGE_TEXT = Calibration(chunks=2)  # without calibration, for float16's range alone
_PREFIXES = {"llama": "llama", "qwen2": "qwen25", "qwen3": "qwen"}
_FINE_TYPES = (*FLOAT_TYPES, TensorType.Q8_0)
_ALWAYS_WRITTEN = (META, *layout.TOKENIZER_FILES)


@dataclass(frozen=True)
class ExportPlan:
    options: CoreMLOptions
    folder: Path
    source: Model
    data: CalibrationData
    meta: Meta
    packages: Sequence[Package]
    texts: dict[str, str]  # the other files, by name
    schedule: Schedule


def plan_export(
    source: Source, folder: Path, options: CoreMLOptions, compute: Compute, reporter: Reporter
) -> ExportPlan:
    scheduler, is_best = Scheduler(compute, reporter), options.effort == "best"
    corpus = open_corpus(options.calibration or _RANGE_TEXT, reporter)
    model, texts = open_source(source, reporter)
    hparams = (network := decoder_network(from_gguf(model))).hparams
    if options.context > hparams.context:
        raise UsageError(
            f"--ctx is {options.context:,}, and this model is right for {hparams.context:,} tokens."
        )
    if rounded := sorted({t.type.name for t in model.tensors.values() if t.type not in _FINE_TYPES}):
        reporter.warn(
            f"The model is already quantized to {listing(rounded)}, and palettes add their error to that. "
            "Its checkpoint would give a better folder."
        )
    told = reporter if options.calibration else Reporter()
    data = replace(
        tokenize_corpus(corpus, model, told, best_effort=is_best, measures=is_best), network=network
    )
    meta = Meta(
        context_length=options.context,
        batch_size=options.batch,
        num_chunks=chunk_count(hparams, options.lut, options.context, options.max_chunk_size),
        lut_embeddings=None,
        lut_ffn=options.lut,
        lut_lmhead=max(options.lut, _LEAST_HEAD_BITS),
        model_prefix=_PREFIXES[model.architecture],
        split_lm_head=head_slices(hparams),
        name=f"{model_stem(model)}-ctx{options.context}",
    )
    packages = plan_packages(hparams, meta)
    for remark in filter(None, (size_remark(package.stem, package.size) for package in packages)):
        reporter.warn(remark)
    schedule = schedule_export(data, packages, options, scheduler, folder / META)
    texts[META] = meta.as_yaml(model.architecture)
    return ExportPlan(options, folder, model, data, meta, packages, texts, schedule)


def preview(plan: ExportPlan) -> CoreMLFolder:
    return replace(_described(plan, written=False), estimate=plan.schedule.estimate)


def execute(plan: ExportPlan, reporter: Reporter) -> CoreMLFolder:
    network, machine, folder = plan.data.network, plan.schedule.machine, plan.folder
    bits = {name: package.bits for package in plan.packages for name in package.matrices if package.bits}
    sizes = [package.size for package in plan.packages]
    identity = "coreml", plan.data.chunks, plan.options.effort, plan.options.lut
    with resumable_data(plan.schedule, plan.source, identity, sum(sizes) + 3 * max(sizes), reporter) as store:
        unsaved = replace(store.part("range"), save=lambda: None)  # a resumed run must see every layer again
        unsaved.clear()
        scaling = find_scaling(network.model, probed_chunks(plan.data), machine, unsaved, reporter)
        palettes = Palettes(network.model, bits, store.part("palettes"))
        palettes.round_rest(_calibrate(plan, palettes, machine, store, reporter), machine.ahead, reporter)
        with file_errors("write in", folder), Staging(folder) as staging:
            (new := staging.path / "new").mkdir()
            advance = reporter.task("Writing packages", sum(sizes))
            save_packages(plan.packages, network.hparams, plan.meta, scaling, palettes.matrix, new, advance)
            for name, text in plan.texts.items():
                (new / name).write_text(text, "utf-8")
            is_compiled = mac.is_mac() and mac.compile_folder(new, new / COMPILED_FOLDER, reporter)
            names = {
                path.replace(staging.path / path.name): path.name
                for path in sorted(new.iterdir(), key=lambda path: path.name != META)
            }
            staging.publish(names, partial(_stale, folder, plan.options.force, list(names.values())))
    return replace(_described(plan, written=True), compiled=folder / COMPILED_FOLDER if is_compiled else None)


def _calibrate(
    plan: ExportPlan, palettes: Palettes, machine: Machine, store: Store, reporter: Reporter
) -> dict[str, Floats]:
    """Each matrix's importances. At best effort, GPTQ leaves no matrix that needs them."""
    network, chunks = plan.data.network, plan.data.chunks
    if plan.options.effort == "best":
        report_thin_text(network, sum(map(len, chunks)), reporter)
        sample, work = sample_and_rest(chunks)[0], store.part("measuring")
        arrays = measure_sensitivities(
            network, sample, machine, work, reporter, hessians=True, for_allocation=False
        )
        run_gptq(network, chunks, palettes, Measurements(arrays), machine, store.part("gptq"), reporter)
    elif plan.options.calibration:
        bits = machine.device.calibration_bits
        entries = collect(network, chunks, machine, store.part("imatrix"), True, reporter, bits=bits)
        return {name: regularised(entry.means())[0] for name, entry in entries.items()}
    return {}


def earlier_outputs(folder: Path, force: bool) -> list[Path]:
    """What a new export replaces. Refuses a folder in which that would be somebody's other work."""
    if not os.path.lexists(folder):
        return []
    if not folder.is_dir():
        raise GgufkitError(f"{folder} is not a folder.", "Choose another name with -o.")
    with file_errors("write in", folder):
        clear_abandoned(folder)
        named = [folder / name for name in (*_ALWAYS_WRITTEN, COMPILED_FOLDER)]
        found = [*filter(os.path.lexists, named), *layout.anemll_models_in(folder)]
    names = listing([path.name for path in found], 3)
    if found and (not layout.is_anemll_folder(folder) or any(folder.glob("*.safetensors"))):
        raise GgufkitError(
            f"{folder} has {names}, which are not a Core ML model's.", "Choose another folder with -o."
        )
    if found and not force:
        raise GgufkitError(
            f"{folder} already has {names}.", "Pass --force to replace them, or -o for another folder."
        )
    return found


def _stale(folder: Path, force: bool, new: Sequence[str]) -> list[Path]:
    return [path for path in earlier_outputs(folder, force) if path.name not in new]


def _described(plan: ExportPlan, written: bool) -> CoreMLFolder:
    def package(planned: Package) -> CoreMLPackage:
        path, layers = plan.folder / f"{planned.stem}{PACKAGE}", planned.layers
        size = size_of(path) if written else planned.size
        return CoreMLPackage(path, size, planned.bits, (layers[0], layers[-1]) if layers else None)

    packages, options = tuple(map(package, plan.packages)), plan.options
    size = sum(each.size for each in packages)
    return CoreMLFolder(
        plan.folder, written, size, options.context, options.batch, packages, oldest_system(_IOS)
    )
