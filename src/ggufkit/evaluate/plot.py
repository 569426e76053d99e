"""A plot of KL divergence against file size."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import cycle
from typing import TYPE_CHECKING, Any, Literal

from ggufkit.runtime.errors import GgufkitError, UsageError, listing
from ggufkit.storage.output import Output, write_whole

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf")
_LONGEST_LABEL = 44
KL_AXIS = "Mean KL divergence (nats; lower is better)"
_STYLE = {
    "text.parse_math": False,  # a file's name may hold dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "svg.hashsalt": "ggufkit",  # the same points give the same bytes
}
Mark = Literal["recommended", "beaten"]
_MARKS: dict[Mark, dict[str, Any]] = {
    "recommended": {"marker": "*", "markersize": 13, "color": "#146c2e"},
    "beaten": {"marker": "X", "markersize": 7, "color": "0.4"},
}


@dataclass(frozen=True)
class Point:
    """`size` is in bytes, and `error` is the length of the bar on each side. The label may be empty."""

    label: str
    size: int
    divergence: float
    error: float | None = None
    mark: Mark | None = None

    @property
    def on_log_scale(self) -> bool:
        return 0 < self.divergence < math.inf


Series = Mapping[str, Sequence[Point]]
Bands = Mapping[str, float]  # where each of four ends, from the best to the worst


def check_plot(output: Output) -> None:
    """Raise now for whatever would stop `write_plot` at the end of the work."""
    if output.path.suffix.lower() not in _FORMATS:
        raise UsageError(f"The plot's name must end in .png, .svg or .pdf, and {output.path} does not.")
    if not find_spec("matplotlib"):
        raise GgufkitError(
            "A plot needs matplotlib, which is not installed.",
            'Run `pip install ".[plot]"` in ggufkit\'s folder.',
        )
    output.check()


def write_plot(
    series: Series,
    output: Output,
    *,
    title: str = "",
    joined: bool = False,
    axis: str = KL_AXIS,
    bands: Bands | None = None,
) -> None:
    """Each series has its own color and marker, and with `joined` a line. Several get a legend."""
    check_plot(output)
    from matplotlib import style

    picture, kind = io.BytesIO(), output.path.suffix.lower()[1:]
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
    # No pyplot, and settings that last for this block only: the caller's figures and style stay apart.
    with style.context(_STYLE, after_reset=True):
        figure = draw(series, title=title, joined=joined, axis=axis, bands=bands)
        figure.savefig(picture, format=kind, metadata=undated)
    write_whole(output, picture.getvalue())


def draw(
    series: Series, *, title: str = "", joined: bool = False, axis: str = KL_AXIS, bands: Bands | None = None
) -> Figure:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    from ggufkit.evaluate.plot_labels import Fonts, Label, place_labels

    points = [point for members in series.values() for point in members]
    fonts = Fonts([title, *series, *(point.label for point in points)])
    unit, scale = ("GiB", 2**30) if any(point.size >= 2**31 for point in points) else ("MiB", 2**20)
    figure = Figure(figsize=(8, 5), dpi=160, layout="constrained")
    FigureCanvasAgg(figure)
    axes = figure.add_subplot(yscale="log")

    labels, handles = [], []
    for index, (members, marker) in enumerate(zip(series.values(), cycle("osD^vP"), strict=False)):
        shown = sorted((point for point in members if point.on_log_scale), key=lambda point: point.size)
        xs, ys = [point.size / scale for point in shown], [point.divergence for point in shown]
        color = f"C{index}"
        plain = [at for at, point in enumerate(shown) if not point.mark]
        style = marker + "-" * joined
        handles += axes.plot(xs, ys, style, color=color, markersize=5, linewidth=1, markevery=plain)
        for point, x, y in zip(shown, xs, ys, strict=True):
            up = point.error or 0
            down = min(up, 0.9 * y)  # a log scale has no room for a bar that reaches zero
            own = _MARKS[point.mark]["color"] if point.mark else None
            if point.mark:
                axes.plot(x, y, linestyle="", zorder=3, **_MARKS[point.mark])
            if up:
                axes.errorbar(x, y, [[down], [up]], fmt="none", color=own or color, capsize=2.5, linewidth=1)
            text = fonts.escape(point.label, _LONGEST_LABEL) + (f" ({point.mark})" if point.mark else "")
            labels.append(Label(text, x, y, y - down, y + up, own or (color if len(series) > 1 else "0.15")))

    _scale_axes(axes, bands, empty=not labels)
    axes.set(xlabel=f"File size ({unit})", ylabel=axis)
    axes.set_title(fonts.escape(title, 80), family=fonts.families, size=11)
    if len(series) > 1:
        names = [fonts.escape(name) for name in series]
        axes.legend(handles, names, loc="best", prop={"family": fonts.families, "size": 9})
    left_out: dict[str, list[str]] = {}
    for point in points:
        if not point.on_log_scale:
            reason = "the same as the reference" if point.divergence <= 0 else "its logits are not finite"
            left_out.setdefault(reason, []).append(fonts.escape(point.label, 24))
    if left_out:
        note = "\n".join(f"Not drawn: {listing(names, 3)} ({reason})" for reason, names in left_out.items())
        figure.supxlabel(note, family=fonts.families, size=8, color="0.35")
    place_labels(figure, axes, labels, fonts.families)
    return figure


def _scale_axes(axes: Axes, bands: Bands | None, empty: bool) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    from ggufkit.evaluate.plot_bands import draw_bands, limits_with_bands

    axes.margins(0.12)
    low, high = (0.001, 1.0) if empty else axes.get_ylim()
    low, high = limits_with_bands(low, high, bands or {})
    spare = math.sqrt(max(1, 4 * low / high))  # so that close points still get ticks around them
    axes.set_ylim(low / spare, high * spare)
    steps = (1, 1.5, 2, 3, 5, 7) if high / low < 10 else (1, 2, 5) if high / low < 3000 else (1,)
    axes.yaxis.set_major_locator(LogLocator(subs=steps))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.ticklabel_format(axis="x", style="plain", useOffset=False)
    axes.grid()
    if bands:
        draw_bands(axes, bands)
