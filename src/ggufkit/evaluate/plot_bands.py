"""Named bands of quality behind a plot's points."""

import math
from collections.abc import Mapping
from itertools import pairwise

from matplotlib.axes import Axes

# From the best band to the worst. The names say the same to those who cannot tell the colors apart.
_COLORS = ("#d9eedd", "#edf6df", "#fdf2d4", "#fbe0da")
_ROOM = 1.6  # the factor of the margin, once another band is brought into view
_THINNEST = 0.04  # of the plot's height: a thinner band has no room for its name


def limits_with_bands(low: float, high: float, bands: Mapping[str, float]) -> tuple[float, float]:
    """Points within one band would not show how far the next one is."""
    edges = [limit for limit in bands.values() if limit < math.inf]
    if not edges or any(low < edge < high for edge in edges):
        return low, high
    nearest = min(edges, key=lambda edge: abs(math.log(edge**2 / (low * high))))
    return min(low, nearest) / _ROOM, max(high, nearest) * _ROOM


def draw_bands(axes: Axes, bands: Mapping[str, float]) -> None:
    """`bands` gives the value at which each ends. Names go beside the plot, where they cover no point."""
    low, high = axes.get_ylim()
    edges = [min(max(edge, low), high) for edge in (0, *bands.values())]
    names = {}
    for name, color, (bottom, top) in zip(bands, _COLORS, pairwise(edges), strict=True):
        if bottom < top:
            axes.axhspan(bottom, top, color=color, linewidth=0, zorder=0)
        if math.log(top / bottom) > _THINNEST * math.log(high / low):
            names[math.sqrt(bottom * top)] = name
    side = axes.secondary_yaxis("right")
    side.set_ticks(list(names), list(names.values()), color="0.3")
    side.minorticks_off()
    side.tick_params(length=0)
    side.spines["right"].set_visible(False)
    axes.grid(color="white")
