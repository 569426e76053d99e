"""An evaluation's plot, and the short names that label its files."""

import re
from collections.abc import Sequence
from pathlib import Path

from ggufkit.evaluate.plot import KL_AXIS, Mark, Point, write_plot
from ggufkit.evaluate.ranking import BANDS
from ggufkit.format.shards import SHARD_NAME
from ggufkit.pipeline.advice import error_of
from ggufkit.pipeline.results import Evaluation, FileScore
from ggufkit.runtime.units import plural
from ggufkit.storage.output import Output

_WORD_END = re.compile(r"[-/\\]|(?<!\d)\.|\.(?!\d)")  # but not a decimal point
_AXES = {
    "KL divergence": ("KL divergence", KL_AXIS),
    "cosine": ("Cosine distance", "Mean cosine distance (1 - cosine; lower is better)"),
    "rank agreement": ("Score error", "Mean score error (logits; lower is better)"),
}


def plot_evaluation(result: Evaluation, output: Output) -> None:
    labels = short_names([file.path for file in result.files])
    points = [
        Point(label, file.size, error_of(file), file.standard_error, mark_of(file, result))
        for label, file in zip(labels, result.files, strict=True)
    ]
    name, axis = _AXES[result.metric]
    title = f"{name} from {Path(result.reference).resolve().name} on {plural(result.tokens, 'token')}"
    write_plot({"": points}, output, title=title, axis=axis, bands=BANDS[result.metric])


def mark_of(file: FileScore, result: Evaluation) -> Mark | None:
    """A lone file is no choice."""
    if file.beaten_by:
        return "beaten"
    return "recommended" if file.path == result.recommended and len(result.files) > 1 else None


def short_names(paths: Sequence[Path]) -> list[str]:
    """Without the words that all begin with, and with folders only where names are the same."""
    names = [shard["prefix"] if (shard := SHARD_NAME.fullmatch(path.name)) else path.stem for path in paths]
    if len(set(names)) < len(set(paths)):
        names = [str(path.absolute()).removesuffix(".gguf") for path in paths]
    ends = [match.end() for match in _WORD_END.finditer(names[0])] if len(set(names)) > 1 else []
    cut = max((end for end in ends if all(name[:-1].startswith(names[0][:end]) for name in names)), default=0)
    return [name[cut:] for name in names]
