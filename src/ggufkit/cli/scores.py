"""Printing an evaluation: its table, and which file to take."""

import math
import textwrap
from collections.abc import Sequence

from ggufkit.cli.terminal import columns, show
from ggufkit.pipeline.advice import recommendation
from ggufkit.pipeline.results import Evaluation, FileScore
from ggufkit.pipeline.score_plot import mark_of
from ggufkit.pipeline.score_table import ScoreTable, bands_meaning, score_table
from ggufkit.runtime.units import human_size, plural

_FACTS = ("file", "size", "bpw", "quality")


def show_scores(result: Evaluation, names: Sequence[str]) -> None:
    """`names` are the files as the user knows them."""
    has_tokens = result.metric == "KL divergence"
    table = _divergence_table(result) if has_tokens else score_table(result)
    rows = [(*_FACTS, *table.headings)]
    for name, file, cells in zip(names, result.files, table.rows, strict=True):
        quality = ", ".join(filter(None, (file.quality or "-", mark_of(file, result))))
        rows.append((name, human_size(file.size), f"{file.bits_per_weight:.2f}", quality, *cells))
    if has_tokens:
        rows.append(("reference", *[""] * 5, _perplexity(result.reference_perplexity or 0), ""))
    chunks = f" in {plural(result.chunks, 'chunk')}" * has_tokens
    show(
        *columns(rows, right=[1, 2, *range(len(_FACTS), len(rows[0]))], indent=""),
        "",
        f"Reference: {result.reference}",
        f"Scored {plural(result.tokens, 'token')}{chunks} of {', '.join(result.datasets)}.",
        *textwrap.wrap(f"{table.meaning} {bands_meaning(result.metric)}", 100),
    )
    if len(names) > 1:
        show("", *_advice(result, names))


def _advice(result: Evaluation, names: Sequence[str]) -> list[str]:
    name = {file.path: name for file, name in zip(result.files, names, strict=True)}
    beaten = [
        f"Leave out {name[file.path]}: it is beaten by {name[file.beaten_by]}, which is no larger."
        for file in result.files
        if file.beaten_by
    ]
    return [*recommendation(result, lambda file: name[file.path]), *beaten]


def _divergence_table(result: Evaluation) -> ScoreTable:
    # One number of decimals lines the column up, and the best file still gets three digits.
    least = min((file.divergence for file in result.files if file.divergence), default=1.0)
    decimals = min(max(2 - math.floor(math.log10(least)), 4), 7)
    return ScoreTable(
        ("KL divergence", "99th pct", "perplexity", "same top"),
        tuple(_divergence_cells(file, decimals) for file in result.files),
        "KL divergence is in nats, +/- its standard error.",
    )


def _divergence_cells(file: FileScore, decimals: int) -> tuple[str, ...]:
    if file.perplexity is None:
        return "not finite", "-", "-", "-"
    return (
        f"{file.divergence:.{decimals}f} +/- {file.standard_error:.{decimals}f}",
        f"{file.percentile_99:.{decimals - 1}f}",
        _perplexity(file.perplexity),
        f"{file.top_agreement:.1%}",
    )


def _perplexity(value: float) -> str:
    return f"{value:.3f}" if value < 1e6 else f"{value:.2e}"
