"""The arithmetic of a merge, on rows. Results are rounded to the base's type where PEFT rounds them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from ggufkit.format.model import Bytes, Floats, Tensor
from ggufkit.format.views import computed_tensor

_NORM_WEIGHTS = 1 << 20


@dataclass(frozen=True)
class LowRank:
    """`scale * left @ right` has the layout of the stored weight. `factors` gives both, for one matrix.

    PEFT rounds the update of an embedding or a bare parameter before it adds it, and a linear layer's after.
    """

    factors: Callable[[int], tuple[Floats, Floats]]
    scale: float
    rounded_first: bool = False


def _update_rows(weight: Tensor, update: LowRank, start: int, stop: int) -> Floats:
    height = weight.row_count // weight.matrix_count
    rows = np.empty((stop - start, weight.row_length), np.float32)
    for first in range(start - start % height, stop, height):
        left, right = update.factors(first // height)
        low, high = max(start, first), min(stop, first + height)
        # In float32, the sums would depend on how many rows are asked for at once.
        rows[low - start : high - start] = left[low - first : high - first].astype(np.float64) @ right
    rows *= np.float32(update.scale)
    return rows


def with_low_rank(weight: Tensor, update: LowRank) -> Tensor:
    exact = partial(_update_rows, weight, update)
    delta = computed_tensor(weight, exact).values if update.rounded_first else exact
    return computed_tensor(weight, lambda start, stop: weight.values(start, stop) + delta(start, stop))


def with_magnitudes(weight: Tensor, update: LowRank, magnitude: Tensor, by_column: bool) -> Tensor:
    """DoRA: after the update, the weights of each output are scaled to a trained norm."""

    def directions(start: int, stop: int) -> Floats:
        return weight.values(start, stop) + _update_rows(weight, update, start, stop)

    @cache
    def column_factors() -> Floats:
        squares = sum(
            np.square(directions(*rows), dtype=np.float64).sum(0) for rows in weight.row_ranges(_NORM_WEIGHTS)
        )
        factors: Floats = magnitude.values() / np.sqrt(squares).astype(np.float32)
        return factors

    def rows(start: int, stop: int) -> Floats:
        values = directions(start, stop)
        if by_column:
            return values * column_factors()
        norms = np.sqrt(np.square(values, dtype=np.float64).sum(1)).astype(np.float32)
        scaled: Floats = values * (magnitude.values().ravel()[start:stop] / norms)[:, None]
        return scaled

    return computed_tensor(weight, rows)


def flattened(kernels: Tensor) -> Tensor:
    """A convolution's weight as a matrix, with a row for each output channel."""
    each = kernels.row_count // kernels.shape[-1]

    def read(start: int, stop: int) -> Bytes:
        return kernels.read(start * each, stop * each).reshape(stop - start, -1)

    return replace(kernels, shape=(each * kernels.row_length, kernels.shape[-1]), read=read)


def unflattened(matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
    each = matrix.row_length // shape[0]

    def read(start: int, stop: int) -> Bytes:
        rows = matrix.read(start // each, -(-stop // each)).reshape(-1, matrix.row_bytes // each)
        return rows[start % each :][: stop - start]

    return replace(matrix, shape=shape, read=read)


def with_added_bias(bias: Tensor, added: Tensor, scale: float) -> Tensor:
    return computed_tensor(bias, lambda start, stop: bias.values() + added.values() * np.float32(scale))


def with_token_rows(weight: Tensor, indices: Sequence[int], trained: Tensor) -> Tensor:
    """Trained rows replace the base's, whatever PEFT's name for them (delta) says. They may add rows."""
    ids, kept = np.array(indices), weight.row_count

    def rows(start: int, stop: int) -> Floats:
        values = np.zeros((stop - start, weight.row_length), np.float32)
        if start < kept:
            values[: min(stop, kept) - start] = weight.values(start, min(stop, kept))
        if (here := np.flatnonzero((start <= ids) & (ids < stop))).size:
            values[ids[here] - start] = trained.values(here[0], here[-1] + 1)[here - here[0]]
        return values

    return computed_tensor(replace(weight, shape=(weight.row_length, max(kept, max(indices) + 1))), rows)
