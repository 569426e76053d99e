"""GPTQ for codebook types, a span in one call: many cores would queue for Python's lock between panels."""

import numpy as np

from ggufkit.format.model import Floats
from ggufkit.quantize.codecs.kernels.codebook import Search, search_entries
from ggufkit.quantize.codecs.kernels.panels import aim, settle
from ggufkit.quantize.codecs.kernels.sweep import Problem, Span
from ggufkit.simd import LANES
from ggufkit.simd.jit import helper, kernel
from ggufkit.simd.lanes import load, store, where

_Found = tuple[Floats, Floats, Floats]  # scales, levels and codes, as `search_entries` takes them


@helper
def _keep_better(kept: Floats, tried: Floats, gains: Floats) -> None:
    for start in range(0, tried.size, len(gains)):
        for row in range(0, len(gains), LANES):
            at = start + row
            store(kept, at, where(load(gains, row) > 0.0, load(tried, at), load(kept, at)))


@kernel
def round_span(
    search: Search,
    problem: Problem,
    span: Span,
    importance: Floats,
    trusted: Floats,
    ds: Floats,
    found: _Found,
) -> None:
    """Rounds its panels, and updates what was `found`."""
    (columns, stride), (scales, levels, codes) = problem.weights.shape, found
    length, entry_length, panel = columns // len(scales), columns // len(codes), problem.feedback.shape[1]
    memory, gains = np.empty((5, panel, stride), np.float32), np.empty(stride, np.float32)
    for stop in range(span.stop, span.start, -panel):
        start = max(stop - panel, span.start)
        count, weights, d = stop - start, problem.weights[start:stop], ds[start // length : stop // length]
        kept = scales[start // length :], levels[start:], codes[start // entry_length :]
        tried = memory[0][: count // length], memory[1][:count], memory[2][: count // entry_length]
        targets, errors, feedback = memory[3][:count], memory[4][:count], problem.feedback[start:stop]
        for at in range(0, d.size, LANES):
            store(tried[0], at, load(kept[0], at))
        aim(problem, span, start, targets, gains)
        search_entries(search, weights, targets, feedback, importance[start:stop], trusted, d, *tried)
        for column in range(count):
            for row in range(0, stride, LANES):
                at, sub = column * stride + row, column // length * stride + row
                step = load(d, sub) * load(tried[0], sub)
                store(errors, at, load(weights, at) - load(tried[1], at) * step)
        settle(problem, span, start, targets, errors, gains)
        for part in range(3):
            _keep_better(kept[part], tried[part], gains)
