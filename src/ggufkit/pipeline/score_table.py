"""An evaluation's figures as text, for the terminal and for cards."""

from dataclasses import dataclass

from ggufkit.evaluate.ranking import BANDS
from ggufkit.pipeline.results import Evaluation, FileScore
from ggufkit.runtime.units import plural


@dataclass(frozen=True)
class ScoreTable:
    """`rows` has each file's cells, in the order of the evaluation. `meaning` explains the headings."""

    headings: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    meaning: str


def score_table(result: Evaluation) -> ScoreTable:
    headings: tuple[str, ...]
    if result.metric == "KL divergence":
        headings, cells = ("KL divergence", "same top"), _divergence_cells
        meaning = (
            "KL divergence is how far a file's predictions are from the source model's: the mean in nats, "
            "with its standard error. Lower is better. Same top is how often both have the same top token."
        )
    elif result.metric == "cosine":
        headings, cells = ("cosine", "least cosine"), _embedding_cells
        meaning = (
            "Cosine is the mean similarity of a file's embedding to the reference's, +/- its standard error, "
            f"over {plural(result.chunks, 'text')}. Higher is better."
        )
    else:
        headings, cells = ("rank agreement", "same top", "score error"), _reranker_cells
        meaning = (
            "Rank agreement is how often a file puts two documents of a query in the reference's order, over "
            f"{plural(result.chunks, 'pair')} of a query and a document. Same top is how often both rank the "
            "same one first. Score error is the mean difference in logits, +/- its standard error."
        )
    if result.agreement_without_segments is not None:
        meaning += (
            " llama.cpp gives every token the first segment type, which alone lowers the rank agreement to "
            f"{result.agreement_without_segments:.1%}. Score error is from the reference run that way."
        )
    not_finite = ("not finite", *"-" * len(headings[1:]))
    return ScoreTable(
        headings, tuple(cells(file) if file.finite else not_finite for file in result.files), meaning
    )


def bands_meaning(metric: str) -> str:
    *limits, _ = BANDS[metric].values()
    scale, side = "score error" if metric == "rank agreement" else metric, "below"
    if metric == "cosine":
        side, limits = "above", [1 - limit for limit in limits]
    excellent, good, fair = (f"{side} {limit:g}" for limit in limits)
    return f"Quality goes by the {scale}: excellent {excellent}, good {good}, fair {fair}, or else poor."


def _divergence_cells(file: FileScore) -> tuple[str, ...]:
    return f"{file.divergence:.6f} +/- {file.standard_error:.6f}", f"{file.top_agreement:.1%}"


def _embedding_cells(file: FileScore) -> tuple[str, ...]:
    return f"{file.cosine:.6f} +/- {file.standard_error:.6f}", f"{file.least_cosine:.6f}"


def _reranker_cells(file: FileScore) -> tuple[str, ...]:
    error = f"{file.score_error:.4f} +/- {file.standard_error:.4f}"
    return f"{file.rank_agreement:.1%}", f"{file.top_agreement:.1%}", error
