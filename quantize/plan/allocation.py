"""Choosing each tensor's type for the least KL divergence within a size."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np

from ggufkit.format.model import FLOAT_TYPES, Tensor, TensorType
from ggufkit.quantize.plan.costs import Trial, trusted_effects, try_types
from ggufkit.quantize.plan.file_plan import Choice, FilePlan
from ggufkit.quantize.plan.target import TargetSize, possible_sizes
from ggufkit.quantize.sensitivity import Sensitivity
from ggufkit.runtime.group import Group
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.threads import in_order

_BINS = 1 << 16
_LEAST_USE = 0.99  # of the target size


@dataclass(frozen=True)
class Option:
    type: TensorType
    size: int
    divergence: float  # what it is predicted to add to the KL divergence


def _options(trial: Trial, effect: float, share_left: float) -> list[Option]:
    return [
        Option(kind, size, trial.divergence(kind, effect) * (1 if kind in FLOAT_TYPES else share_left))
        for kind, size in possible_sizes(trial.tensor).items()
    ]


def cheapest(groups: Sequence[Sequence[Option]], spare: int, enough: float) -> list[Option]:
    """One option of each group, adding at most `spare` bytes to the first ones and, if it can, `enough`.

    This is a multiple-choice knapsack, solved over sizes rounded to bins. Each bin also knows its true size.
    """
    spare = min(spare, sum(group[-1].size - group[0].size for group in groups))
    bin_size, length = spare // _BINS + 1, _BINS + len(groups)
    least, used, picks = np.full(length, np.inf), np.zeros(length, np.int64), []
    least[0] = 0
    for group in groups:
        costs, sizes, least, used = least, used, np.full(length, np.inf), used.copy()
        picks.append(np.zeros(length, np.uint8))
        for index, option in enumerate(group):
            if (extra := option.size - group[0].size) <= spare:
                bins = round(extra / bin_size)
                cost, size = costs[: length - bins] + option.divergence, sizes[: length - bins] + extra
                better = (cost < least[bins:]) & (size <= spare)
                for values, new in ((least, cost), (used, size), (picks[-1], index)):
                    np.copyto(values[bins:], new, where=better)
    full = np.isfinite(least) & (used >= enough)
    at, chosen = int(np.argmin(np.where(full, least, np.inf) if full.any() else least)), []
    for group, pick in zip(reversed(groups), reversed(picks), strict=True):
        chosen.append(group[pick[at]])
        at -= round((chosen[-1].size - group[0].size) / bin_size)
    return chosen[::-1]


def _reason(option: Option, group: Sequence[Option]) -> str:
    reason = f"adds {option.divergence:.1e} to KL"
    if smaller := [other for other in group if other.size < option.size]:
        nearest = min(smaller, key=lambda other: (-other.size, other.divergence))
        return f"{reason}; {nearest.type.name} would add {nearest.divergence:.1e}"
    return f"{reason}; the smallest type"


def measure_options(
    tensors: Sequence[Tensor],
    sensitivities: Mapping[str, Sensitivity],
    share_left: Callable[[str], float],
    pool: Executor,
    group: Group,
    reporter: Reporter,
) -> list[list[Option]]:
    """Each tensor's possible types, which serve any size.

    `share_left` says how much of a tensor's round-to-nearest error will be left, which GPTQ lowers.
    """

    def trial_of(tensor: Tensor) -> tuple[float, dict[TensorType, float]]:
        trial = try_types(tensor, sensitivities.get(tensor.name))
        return trial.effect, trial.errors

    advance, trials = reporter.task("Choosing types", len(tensors)), []
    own = in_order(pool, trial_of, group.share(tensors), ahead=64)
    for tensor, found in zip(tensors, group.joined(own, len(tensors)), strict=True):
        trials.append(Trial(tensor, *found))
        advance(1)
    return [
        _options(trial, effect, share_left(trial.tensor.name))
        for trial, effect in zip(trials, trusted_effects(trials), strict=True)
    ]


def allocate(
    plan: FilePlan, target: TargetSize, groups: Sequence[Sequence[Option]], reporter: Reporter
) -> FilePlan:
    """`groups` are the options of the plan's free tensors."""
    free, spare = plan.free_tensors, target.spare_bytes(plan)
    best = cheapest(groups, spare, spare - (1 - _LEAST_USE) * target.size)
    chosen = {
        tensor.name: Choice(tensor, option.type, _reason(option, group))
        for tensor, option, group in zip(free, best, groups, strict=True)
    }
    plan = replace(plan, choices=tuple(chosen.get(choice.source.name, choice) for choice in plan.choices))
    if (used := plan.layout.file_size / target.size) < _LEAST_USE:
        reporter.note(f"The file takes {used:.1%} of the target: no larger choice of types fits in it.")
    return plan
