"""One file's KL divergence over another's on the same chunks, with a confidence interval."""

from dataclasses import dataclass
from statistics import fmean, geometric_mean

import numpy as np

_RESAMPLES = 10_000


@dataclass(frozen=True)
class Ratio:
    value: float
    interval: tuple[float, float] | None  # 95%, if each text has several chunks

    def __str__(self):
        return f"{self.value:.3f}" + (" ({:.3f}–{:.3f})".format(*self.interval) if self.interval else "")


def mean_divergence(scores):
    """The geometric mean over texts. `scores` has each text's name, and the KLD of each of its chunks."""
    return geometric_mean(map(fmean, scores.values()))


def ratio(ours, theirs):
    """The geometric mean of the texts' ratios. The bootstrap draws the same chunks for both files."""
    pairs = [np.array([ours[name], theirs[name]]) for name in ours]
    value = float(np.exp(np.mean([np.log(a.sum() / b.sum()) for a, b in pairs])))
    if min(pair.shape[1] for pair in pairs) < 2:
        return Ratio(value, None)
    generator, logarithms = np.random.default_rng(0), []
    for a, b in pairs:
        # Drawing as many as there are would understate the variance by a chunk's share.
        drawn = generator.integers(len(a), size=(_RESAMPLES, len(a) - 1))
        logarithms.append(np.log(a[drawn].sum(1) / b[drawn].sum(1)))
    low, high = np.exp(np.percentile(np.mean(logarithms, 0), [2.5, 97.5]))
    return Ratio(value, (float(low), float(high)))


def columns(texts):
    return [*texts, "Mean (95% interval)", "Worst text"]


def baseline_cells(scores):
    return [*(f"{fmean(chunks):.4f}" for chunks in scores.values()), f"{mean_divergence(scores):.4f}", ""]


def ratio_cells(ours, theirs):
    each = {name: ratio({name: ours[name]}, theirs) for name in ours}
    worst = max(each, key=lambda name: each[name].value)
    return [*(f"{one.value:.2f}" for one in each.values()), ratio(ours, theirs), f"{worst}: {each[worst]}"]
