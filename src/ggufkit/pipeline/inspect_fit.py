"""Which of several files, or of a checkpoint's presets, fit on a GPU, and which one to take."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from ggufkit.convert.options import MMPROJ, TEXT, Parts
from ggufkit.format.header import aligned
from ggufkit.format.metadata import MEASURED_TYPES_KEY
from ggufkit.format.model import DEPENDENT, Model, bits_per_weight, file_type_name
from ggufkit.format.reader import join_shards
from ggufkit.format.shards import prefix_of
from ggufkit.imatrix.formats import holds_imatrix
from ggufkit.pipeline.fitting import FALLBACK_CONTEXT, FileFit, FitComparison, FitQuestion, planned_model
from ggufkit.pipeline.inspect import read_headers
from ggufkit.pipeline.inspect_parts import describe_parts
from ggufkit.pipeline.other_files import sixteen_bit
from ggufkit.pipeline.quantize.other_parts import planned_projector
from ggufkit.pipeline.quantize_spec import Quantization
from ggufkit.pipeline.source import open_checkpoint
from ggufkit.pipeline.specs import Source, StrPath
from ggufkit.quantize.plan.file_plan import plan_file
from ggufkit.quantize.plan.overrides import Overrides
from ggufkit.quantize.plan.presets import PRESETS
from ggufkit.quantize.plan.target import BEST_FIRST
from ggufkit.runtime.errors import GgufkitError, UsageError, listing
from ggufkit.runtime.progress import Reporter
from ggufkit.sources.hub.gguf_files import gguf_sets, main_models
from ggufkit.sources.location import HubFile, Repository, find
from ggufkit.sources.lora.adapter import ADAPTER_CONFIG
from ggufkit.sources.weights.files import has_model_weights, other_weight_files
from ggufkit.vocab.options import VocabOptions

# What a file's size counts for in the choice: measured types beat a preset's, and Q4_1 loses to Q4_K_M.
_MEASURED, _OUTDATED = 1.03, 0.9


def compare_fit(models: Sequence[StrPath], question: FitQuestion, reporter: Reporter) -> FitComparison:
    found: list[Path | HubFile] = []
    for place in (find(model, reporter) for model in models):
        if not isinstance(place, Repository):
            found.append(place)
        elif files := _gguf_files(place):
            found += files
        elif len(models) == 1:
            return _compare_presets(place, question, reporter)
        else:
            raise UsageError(f"{place} is a checkpoint, or a folder without GGUF files.", "Give it alone.")
    return _compare_files(found, question, reporter)


def _gguf_files(repository: Repository) -> list[Path | HubFile]:
    """None of a checkpoint's. A repository of GGUF files may have a config.json too."""
    has_weights = has_model_weights(repository) or other_weight_files(repository)
    if repository.has(ADAPTER_CONFIG) or (repository.has("config.json") and has_weights):
        return []
    folder = repository.folder
    paths = (path for pattern in ("*", "[!.]*/*") for path in folder.glob(pattern))
    sets = gguf_sets(repository.remote or sorted(path.relative_to(folder).as_posix() for path in paths))
    if repository.remote is None:
        return [folder / names[0] for names in sets.values()]
    return [HubFile(repository, sets[stem]) for stem in main_models(sets)]


def _compare_files(
    found: Sequence[Path | HubFile], question: FitQuestion, reporter: Reporter
) -> FitComparison:
    files, worth, skipped = dict[str, FileFit](), dict[str, float](), list[str]()
    advance, names = reporter.task("Reading headers", len(found)), set[object]()
    for path, headers, is_local in map(read_headers, found):
        advance(1)
        if headers and headers[0].metadata.optional("split.no", int) and _first_is_among(path, found):
            continue
        model = join_shards(headers) if headers else None
        if not model or not model.tensors or holds_imatrix(model) or model.purpose in DEPENDENT:
            skipped.append(str(path))
            continue
        beside = describe_parts(model, path if is_local else None)["other_files"] or []
        fit = _at_one_context(question, model).answer(model, headers[0], beside, reporter)
        number = model.metadata.get("general.file_type")
        file_type = file_type_name(number.data) if number and type(number.data) is int else None
        size = sum(header.file_size for header in headers)
        files[str(path)] = FileFit(str(path), file_type, size, bits_per_weight(model.tensors.values()), fit)
        worth[str(path)] = size * _worth(model, file_type)
        names.add((model.architecture, model.hparam("block_count"), model.hparam("embedding_length")))
    if not files:
        raise GgufkitError(f"There is no text model among {listing(skipped)}.")
    if len(names) > 1:
        reporter.note("These are files of different models, so the choice goes by size alone.")
    best = max((name for name in files if files[name].fit["fits"]), key=worth.__getitem__, default=None)
    return FitComparison(
        tuple(sorted(files.values(), key=lambda file: -file.size)), best, None, tuple(skipped)
    )


def _first_is_among(shard: Path, found: Sequence[Path | HubFile]) -> bool:
    """A wildcard names every shard of a set."""
    others = (path for path in found if isinstance(path, Path) and path != shard)
    return any(
        path.parent == shard.parent and prefix_of(path) == prefix_of(shard) and path.name < shard.name
        for path in others
    )


def _worth(model: Model, file_type: str | None) -> float:
    if MEASURED_TYPES_KEY in model.metadata:
        return _MEASURED
    is_outdated = file_type in PRESETS and PRESETS[file_type].is_quantized and file_type not in BEST_FIRST
    return _OUTDATED if is_outdated else 1.0


def _at_one_context(question: FitQuestion, model: Model) -> FitQuestion:
    """One file's default is the longest context that fits, at which several could not be compared."""
    if question.context is not None:
        return question
    return replace(
        question, context=min(FALLBACK_CONTEXT, model.hparam("context_length") or FALLBACK_CONTEXT)
    )


def _compare_presets(repository: Repository, question: FitQuestion, reporter: Reporter) -> FitComparison:
    """What conversion would say of the tokenizer or the context has no bearing on the sizes."""
    parts, vocabulary = Parts((TEXT, MMPROJ)), VocabOptions(allow_mismatch=True)
    source = Source(str(repository), vocabulary=vocabulary, parts=parts, headers_only=True, stream=True)
    opened = open_checkpoint(repository, source, Reporter())
    model, projector = opened[TEXT], None
    if MMPROJ in opened:
        projector = question.projector_memory(planned_projector(opened[MMPROJ], Quantization()))
    question, files, header = _at_one_context(question, model), [], 0
    for preset in (sixteen_bit(model), *map(PRESETS.__getitem__, BEST_FIRST)):
        plan = plan_file(model, preset, Overrides(), True, Reporter())
        header = header or len(plan.layout.unsplit.header)  # it holds the whole vocabulary
        tensors = (planned := planned_model(plan)).tensors.values()
        fit = question.estimate(planned, header, projector.total if projector else 0, reporter)
        fit["projector"] = projector and {"path": None, **asdict(projector)}
        size = header + sum(aligned(tensor.byte_count) for tensor in tensors)
        files.append(FileFit(preset.name, preset.name, size, bits_per_weight(tensors), fit))
    best = next((file.name for file in files if file.fit["fits"]), None)
    return FitComparison(tuple(files), best, str(repository))
