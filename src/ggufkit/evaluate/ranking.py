"""Which of several files to take: the band of each, those that another beats, and the one to recommend."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

# The error that each band stays below. docs/evaluation.md gives the reasons.
BANDS: Mapping[str, Mapping[str, float]] = {
    "KL divergence": {"excellent": 0.01, "good": 0.05, "fair": 0.2, "poor": math.inf},
    "cosine": {"excellent": 0.001, "good": 0.01, "fair": 0.05, "poor": math.inf},
    "rank agreement": {"excellent": 0.04, "good": 0.2, "fair": 0.8, "poor": math.inf},
}
# Student's t for a 95% interval, by degrees of freedom. Those in between take the larger value.
_T = {1: 12.71, 2: 4.3, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 8: 2.31, 10: 2.23, 15: 2.13, 30: 2.04, 60: 2.0}
_WIDE_GAP = 1.5  # a few chunks give a wide interval, however large the gap is on each
_SAME_SIZE = 1.001  # files of the same types differ in their headers
_NOISE = 1e-6  # of float32


@dataclass(frozen=True)
class Candidate:
    """`error` is zero for the reference. `chunk_errors` are on the same chunks for every file."""

    size: int
    error: float
    chunk_errors: Sequence[float]

    @property
    def order(self) -> tuple[float, int]:
        return max(self.error, _NOISE), self.size


def band_of(error: float, metric: str) -> str:
    return next(name for name, limit in BANDS[metric].items() if error < limit)


def beaten_by(file: Candidate, files: Sequence[Candidate]) -> Candidate | None:
    """The best of those that beat it."""
    return min((other for other in files if _beats(other, file)), key=lambda x: x.order, default=None)


def recommended(files: Sequence[Candidate], metric: str) -> Candidate | None:
    """The smallest unbeaten file that is at least good, or else the best if that is fair."""
    bands, unbeaten = BANDS[metric], [file for file in files if not beaten_by(file, files)]
    if good := [file for file in unbeaten if file.error < bands["good"]]:
        return min(good, key=lambda file: (file.size, file.error))
    return min((file for file in unbeaten if file.error < bands["fair"]), key=lambda x: x.order, default=None)


def _beats(file: Candidate, other: Candidate) -> bool:
    if file.size > _SAME_SIZE * other.size:
        return False
    if other.error - file.error > _NOISE:
        return _is_clearly_lower(file.chunk_errors, other.chunk_errors)
    return file.error <= _NOISE and _SAME_SIZE * file.size < other.size  # nothing is left to gain


def _is_clearly_lower(errors: Sequence[float], others: Sequence[float]) -> bool:
    """Chunk by chunk, which cancels how hard each is. Tokens are no samples: neighbours err together."""
    pairs = list(zip(errors, others, strict=True))
    if all(theirs > _WIDE_GAP * ours for ours, theirs in pairs):
        return True
    if len(gaps := [theirs - ours for ours, theirs in pairs]) < 2:
        return False
    t = min(value for freedom, value in _T.items() if freedom < len(gaps))
    return fmean(gaps) > t * stdev(gaps) / math.sqrt(len(gaps))
