"""What comes before and after a codec rounds a panel in a pass of GPTQ or of coordinate descent.

As numpy operations these would take Python's lock twenty times a panel, which many cores would queue for.
"""

from ggufkit.format.model import Floats
from ggufkit.quantize.codecs.kernels.sweep import Problem, Span
from ggufkit.quantize.codecs.kernels.tiles import feed_back, store_tile
from ggufkit.simd import LANES
from ggufkit.simd.jit import helper, kernel
from ggufkit.simd.lanes import Lanes, load, splat, store, where
from ggufkit.simd.memory import aligned

_AT_ONCE = 4  # columns, in `feed_back`
PANEL_TILES = 3  # that `aim_tile` and `settle_tile` work in: the targets, and two spare ones


@helper
def tile_size(problem: Problem) -> int:
    return int(problem.feedback.shape[1] + _AT_ONCE) * LANES


@helper
def read_tile(columns: Floats, start: int, stop: int, row: int, tile: Floats) -> None:
    """From an array of [column, row]."""
    for column in range(stop - start):
        store(tile, column * LANES, load(columns, (start + column) * columns.shape[1] + row))


@helper
def _add_feedback(sums: Floats, errors: Floats, feedback: Floats) -> None:
    """sums += feedback · errors, for tiles and an upper triangular matrix."""
    for column in range(0, len(feedback), _AT_ONCE):
        part = sums[column * LANES :]
        feed_back(part, part, errors, feedback, (column, column + _AT_ONCE), (column, len(feedback)))


@helper
def _loss(residuals: Floats, costs: Floats) -> Lanes:
    loss = splat(0.0)
    for column in range(len(costs)):
        residual = load(residuals, column * LANES)
        loss = loss + residual * residual * costs[column]
    return loss


@helper
def aim_tile(problem: Problem, span: Span, start: int, stop: int, row: int, tiles: Floats) -> Lanes:
    """Puts a panel's targets into the first tile, and gives each row's loss with the errors that it has."""
    count, targets, given, zeros = stop - start, tiles[0], tiles[1], tiles[2]
    changes, coupled = problem.changes[row // LANES], given if len(problem.from_others) else targets
    read_tile(span.coupled, start - span.start, stop - span.start, row, coupled)
    feed_back(coupled, coupled, changes, problem.coupling[start:stop], (0, count), (stop, span.stop))
    if len(problem.from_others):
        for column in range(count):
            store(zeros, column * LANES, splat(0.0))
        feed_back(zeros, targets, coupled, problem.from_others[start:stop], (0, count), (0, count))
    loss, stride = _loss(targets, problem.costs[start:stop]), problem.weights.shape[1]
    if not problem.is_first:  # the panel's own errors are among those that are coupled into it
        for column in range(count):
            store(given, column * LANES, load(problem.errors, (start + column) * stride + row) * -1.0)
        _add_feedback(targets, given, problem.feedback[start:stop])
    for column in range(count):
        weight = load(problem.weights, (start + column) * stride + row)
        store(targets, column * LANES, weight + load(targets, column * LANES))
    return loss


@helper
def settle_tile(
    problem: Problem, span: Span, start: int, stop: int, row: int, tiles: Floats, tried: Floats, loss: Lanes
) -> Lanes:
    """Takes the `tried` errors where they lower the `loss`. Gives a number above zero for those rows."""
    targets, residuals, stride, gain = tiles[0], tiles[1], problem.weights.shape[1], splat(1.0)
    if not problem.is_first:
        for column in range(stop - start):
            weight = load(problem.weights, (start + column) * stride + row)
            store(residuals, column * LANES, load(targets, column * LANES) - weight)
        _add_feedback(residuals, tried, problem.feedback[start:stop])
        gain = loss - _loss(residuals, problem.costs[start:stop])
    changes = problem.changes[row // LANES]
    for column in range(start, stop):
        old = splat(0.0) if problem.is_first else load(problem.errors, column * stride + row)
        new = where(gain > 0.0, load(tried, (column - start) * LANES), old)
        store(problem.errors, column * stride + row, new)
        if start > span.start:
            store(changes, column * LANES, new - old)
    return gain


@kernel
def aim(problem: Problem, span: Span, start: int, targets: Floats, losses: Floats) -> None:
    """For a codec that takes whole panels, as [column, row]."""
    tiles = aligned(PANEL_TILES * tile_size(problem)).reshape(PANEL_TILES, -1)
    for row in range(0, len(losses), LANES):
        store(losses, row, aim_tile(problem, span, start, start + len(targets), row, tiles))
        store_tile(tiles[0], targets, 0, len(targets), row)


@kernel
def settle(problem: Problem, span: Span, start: int, targets: Floats, tried: Floats, gains: Floats) -> None:
    """Likewise. `gains` come in as the losses from `aim`."""
    tiles, count = aligned(PANEL_TILES * tile_size(problem)).reshape(PANEL_TILES, -1), len(targets)
    for row in range(0, len(gains), LANES):
        read_tile(targets, 0, count, row, tiles[0])
        read_tile(tried, 0, count, row, tiles[2])
        gain = settle_tile(problem, span, start, start + count, row, tiles, tiles[2], load(gains, row))
        store(gains, row, gain)
