"""What each type would add to the KL divergence for a tensor, found by encoding a sample of its rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ggufkit.engine.weights import load
from ggufkit.format.model import FLOAT_TYPES, Tensor, TensorInfo, TensorType, decode
from ggufkit.format.views import reordered_rows
from ggufkit.quantize.codecs.encoding import check_range, encode_rows
from ggufkit.quantize.codecs.timing import encoding_seconds
from ggufkit.quantize.plan.mixes import Category
from ggufkit.quantize.plan.target import possible_sizes
from ggufkit.quantize.sensitivity import Sensitivity

_SAMPLE_WEIGHTS = 1 << 17
_READ_WEIGHTS = 1 << 20
_UNSEEN = 0.1  # the share of a tensor's effect that other text is taken to spread over all its rows
_EVEN_DRAWS = 0.25  # the share of the sample that is drawn uniformly
# Effects per weight, as shares of a typical tensor's.
_DEAD = 1e-3  # below this, the text did not exercise the tensor
_LEAST = 0.02  # no tensor counts for less


@dataclass(frozen=True)
class Trial:
    """One tensor, tried in every type that it may take."""

    tensor: Tensor
    effect: float  # the KL divergence that errors as large as the weights would add
    errors: dict[TensorType, float]  # each type's share of that

    def divergence(self, kind: TensorType, effect: float) -> float:
        """For an `effect` that may be above the measured one.

        The excess is a guess, which must not buy 16 bits for values too faint for any block's scale.
        """
        least = min((error for other, error in self.errors.items() if other not in FLOAT_TYPES), default=0)
        return self.effect * self.errors[kind] + (effect - self.effect) * max(self.errors[kind] - least, 0)


def _mean_squares(tensor: Tensor) -> np.ndarray:
    """Of each row."""
    pieces = (load(tensor.rows(*part)) for part in tensor.row_ranges(_READ_WEIGHTS))
    lengths = torch.cat([torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64) for rows in pieces])
    check_range(tensor.name, float(lengths.max()), TensorType.F32)
    return np.asarray(np.square(lengths.numpy()) / tensor.row_length)


def _shares(values: np.ndarray) -> np.ndarray:
    total = values.sum()
    return values / total if total > 0 else np.full(len(values), 1 / len(values))


def _sample_rows(tensor: TensorInfo) -> int:
    return max(32, _SAMPLE_WEIGHTS // tensor.row_length)


def trial_seconds(tensor: TensorInfo) -> float:
    """On one thread."""
    shape = tensor.row_length, min(tensor.row_count, _sample_rows(tensor))
    return sum(encoding_seconds(TensorInfo(tensor.name, shape, kind)) for kind in possible_sizes(tensor))


def try_types(tensor: Tensor, sensitivity: Sensitivity | None) -> Trial:
    """A row matters as its sensitivity times its size: a near-zero row has near-zero errors."""
    sensitivity, squares = sensitivity or Sensitivity.empty(tensor), _mean_squares(tensor)
    if not squares.any():
        return Trial(tensor, 0.0, dict.fromkeys(possible_sizes(tensor), 0.0))
    columns, seen = sensitivity.columns.sum(axis=0), _shares(sensitivity.rows.reshape(-1))
    effect = float(columns.sum() * (seen @ squares))
    # What each row's mean squared error counts for, so that errors as large as the weights sum to one.
    anywhere = 1 / np.maximum(squares, np.median(squares[squares > 0]))
    weights = anywhere / (anywhere @ squares)
    if effect > 0:
        weights = _UNSEEN * weights + (1 - _UNSEEN) * seen / (seen @ squares)

    chances = (1 - _EVEN_DRAWS) * weights * squares + _EVEN_DRAWS / len(squares)
    count, cumulative = _sample_rows(tensor), chances.cumsum()
    drawn = np.searchsorted(cumulative, (np.arange(count) + 0.5) * cumulative[-1] / count)
    rows, draws = np.unique(drawn, return_counts=True)
    stored = reordered_rows(tensor, rows).read(0, len(rows))
    values, importance = decode(stored, tensor.type), sensitivity.importance().mean(axis=0)
    row_shares, column_shares = draws / count * weights[rows] / chances[rows], _shares(columns)

    def error(kind: TensorType) -> float:
        errors = np.square(encode_rows(tensor, stored, kind, importance, len(rows)).intended - values)
        return float(row_shares @ errors @ column_shares)

    errors = {kind: 0.0 if kind is tensor.type else error(kind) for kind in possible_sizes(tensor)}
    return Trial(tensor, effect, errors)


def trusted_effects(trials: Sequence[Trial]) -> list[float]:
    """A tensor that looks dead on this text may be alive on other text, so it counts as a typical one."""
    sizes = np.array([trial.tensor.weight_count for trial in trials])
    each = np.array([trial.effect for trial in trials]) / sizes
    if not each.any():
        return [float(size / sizes.sum()) for size in sizes]
    # By weights, because experts are many, and each matters less than a matrix that every token meets.
    live = np.flatnonzero(each > _DEAD * np.quantile(each[each > 0], 0.75, method="lower"))
    typical = np.quantile(each[live], 0.5, weights=sizes[live], method="inverted_cdf")
    # These tell the projections of a layer apart, which their roles do not.
    categories = [Category.of(trial.tensor.name) for trial in trials]

    def trusted(index: int) -> float:
        if each[index] > _DEAD * typical:
            return float(max(each[index], _LEAST * typical))
        alike = [each[other] for other in live if categories[other] is categories[index]]
        return float(max(typical, np.median(alike) if alike else 0))

    return [max(trial.effect, trusted(index) * int(sizes[index])) for index, trial in enumerate(trials)]
