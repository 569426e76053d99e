"""What a card says of each file: its size, its scores and marks, and the memory that it needs."""

from collections.abc import Mapping
from dataclasses import replace

from ggufkit.fit.buffers import RunOptions, buffers_for, decoder_of
from ggufkit.fit.offload import place_weights
from ggufkit.fit.projector import projector_memory
from ggufkit.format.model import Model
from ggufkit.pipeline.advice import example_of, recommendation
from ggufkit.pipeline.results import Batch, Evaluation, FileScore, ModelFile
from ggufkit.pipeline.score_plot import mark_of, short_names
from ggufkit.pipeline.score_table import bands_meaning, score_table
from ggufkit.publish.card.files import Measurement, Row
from ggufkit.publish.card.markdown import escaped, file_link
from ggufkit.runtime.errors import GgufkitError

_CONTEXTS = (4096, 32768)
_FOR_SCALE = "For scale, Llama 3 8B is excellent in Q6_K, good in Q4_K_M, fair in Q3_K_M and poor in Q2_K."
_BEATEN = (
    "A file is beaten where one that is no larger scores clearly better on the same text, or loses nothing."
)


def row_of(file: ModelFile) -> Row:
    draft = next((other.path.name for other in file.other_files if other.purpose == "draft"), None)
    sizes = file.size, file.bits_per_weight, len(file.shards)
    row = Row(file.path.name, file.file_type, *sizes, file.purpose, draft=draft)
    return replace(row, measured_types=file.measured_types)


def model_rows(batch: Batch, models: Mapping[str, Model], projector: Model | None) -> list[Row]:
    """`models` are the batch's files, by name."""
    example = example_of(batch)
    rows = [
        replace(row_of(file), memory=_memory(models[file.path.name], projector), is_example=file is example)
        for file in batch.files
    ]
    if not (result := batch.evaluation):
        return rows
    return [
        replace(row, scores=(_quality(file, result), *map(_typeset, cells)), finite=file.finite)
        for row, file, cells in zip(rows, result.files, score_table(result).rows, strict=True)
    ]


def measurement_of(result: Evaluation, plot: str | None) -> Measurement:
    table, marks = score_table(result), [bands_meaning(result.metric)]
    marks += [_FOR_SCALE] * (result.metric == "KL divergence")
    marks += [_BEATEN] * any(file.beaten_by for file in result.files)
    return Measurement(
        metric=result.metric,
        headings=("Quality", *(heading[0].upper() + heading[1:] for heading in table.headings)),
        meaning=_typeset(table.meaning),
        marks=" ".join(marks),
        recommendation=recommendation(result, lambda file: file_link(file.path.name)),
        datasets=result.datasets,
        tokens=result.tokens,
        plot=plot,
    )


def _typeset(text: str) -> str:
    return text.replace("+/-", "±")


def _quality(file: FileScore, result: Evaluation) -> str:
    if file.beaten_by:
        paths = [other.path for other in result.files]
        return f"{file.quality}, beaten by {escaped(short_names(paths)[paths.index(file.beaten_by)])}"
    return f"**{file.quality}, recommended**" if mark_of(file, result) else file.quality or "do not use"


def _memory(model: Model, projector: Model | None) -> dict[int, int]:
    """The totals of `gguf inspect --ctx`, where it has any."""
    try:
        decoder, options = decoder_of(model), RunOptions()
    except GgufkitError:
        return {}
    fixed = place_weights(model).on_gpu
    fixed += projector_memory(projector, options.flash_attention).total if projector else 0
    contexts = (min(context, decoder.trained_context) for context in _CONTEXTS)
    return {context: fixed + buffers_for(decoder, context, options).total for context in contexts}
