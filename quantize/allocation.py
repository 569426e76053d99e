"""Choosing each tensor's type for the least divergence within a size."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np

from ggufkit.format.model import FLOAT_TYPES, Tensor, TensorType, decode
from ggufkit.quantize.encoding import encode_rows
from ggufkit.quantize.plan import Choice, Plan
from ggufkit.quantize.sensitivity import Sensitivity
from ggufkit.quantize.target import Target, possible_sizes
from ggufkit.runtime.progress import Reporter
from ggufkit.runtime.threads import in_order

_SAMPLE_WEIGHTS = 1 << 17
_BINS = 1 << 16
_LEAST_USE = 0.99


@dataclass(frozen=True)
class Option:
    type: TensorType
    size: int
    divergence: float


def _menu(tensor: Tensor, sensitivity: Sensitivity | None, share_left: float) -> list[Option]:
    """Each type's cost, from really encoding rows that are drawn as often as they matter."""
    sizes = possible_sizes(tensor)
    if sensitivity is None or not sensitivity.rows.sum() > 0:  # it has no effect on the output
        return [Option(kind, size, 0.0) for kind, size in sizes.items()]
    count, reach = max(32, _SAMPLE_WEIGHTS // tensor.row_length), sensitivity.rows.cumsum()
    drawn = np.searchsorted(reach, (np.arange(count) + 0.5) * reach[-1] / count)
    rows, draws = np.unique(drawn, return_inverse=True)
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    stored = np.concatenate([tensor.read(int(run[0]), int(run[-1]) + 1) for run in runs])
    values, columns = decode(stored, tensor.type), sensitivity.columns.sum(axis=0)
    importance = sensitivity.importance().mean(axis=0)

    def divergence(kind: TensorType) -> float:
        errors = np.square(encode_rows(tensor, stored, kind, importance, len(rows)).intended - values)
        return float(errors[draws].mean(axis=0) @ columns) * (1 if kind in FLOAT_TYPES else share_left)

    return [
        Option(kind, size, 0 if kind is tensor.type else divergence(kind)) for kind, size in sizes.items()
    ]


def cheapest(menus: Sequence[Sequence[Option]], spare: int, enough: float) -> list[Option]:
    """One option of each menu, adding at most `spare` bytes to the first ones and, if it can, `enough`.

    This is a knapsack, solved over sizes rounded to bins. Each bin also knows its true size.
    """
    spare = min(spare, sum(menu[-1].size - menu[0].size for menu in menus))
    width, length = spare // _BINS + 1, _BINS + len(menus)
    least, used, picks = np.full(length, np.inf), np.zeros(length, np.int64), []
    least[0] = 0
    for menu in menus:
        costs, sizes, least, used = least, used, np.full(length, np.inf), used.copy()
        picks.append(np.zeros(length, np.uint8))
        for index, option in enumerate(menu):
            if (extra := option.size - menu[0].size) <= spare:
                bins = round(extra / width)
                cost, size = costs[: length - bins] + option.divergence, sizes[: length - bins] + extra
                better = (cost < least[bins:]) & (size <= spare)
                for values, new in ((least, cost), (used, size), (picks[-1], index)):
                    np.copyto(values[bins:], new, where=better)
    full = np.isfinite(least) & (used >= enough)
    at, chosen = int(np.argmin(np.where(full, least, np.inf) if full.any() else least)), []
    for menu, pick in zip(reversed(menus), reversed(picks), strict=True):
        chosen.append(menu[pick[at]])
        at -= round((chosen[-1].size - menu[0].size) / width)
    return chosen[::-1]


def _reason(option: Option, menu: Sequence[Option]) -> str:
    reason = f"adds {option.divergence:.1e} to KL"
    if smaller := [other for other in menu if other.size < option.size]:
        nearest = min(smaller, key=lambda other: (-other.size, other.divergence))
        return f"{reason}; {nearest.type.name} would add {nearest.divergence:.1e}"
    return f"{reason}; the smallest type"


def allocate(
    plan: Plan,
    target: Target,
    sensitivities: Mapping[str, Sensitivity],
    share_left: Callable[[str], float],
    pool: Executor,
    reporter: Reporter,
) -> Plan:
    """`share_left` says how much of a tensor's plain rounding error its encoder will leave."""

    def menu_of(tensor: Tensor) -> list[Option]:
        return _menu(tensor, sensitivities.get(tensor.name), share_left(tensor.name))

    free, spare = [choice.source for choice in plan.choices if choice.is_free], target.spare_bytes(plan)
    advance, menus = reporter.task("Choosing types", len(free)), []
    for menu in in_order(pool, menu_of, free, ahead=64):
        menus.append(menu)
        advance(1)
    options = cheapest(menus, spare, spare - (1 - _LEAST_USE) * target.size)
    chosen = {
        tensor.name: Choice(tensor, option.type, _reason(option, menu))
        for tensor, option, menu in zip(free, options, menus, strict=True)
    }
    plan = replace(plan, choices=tuple(chosen.get(choice.source.name, choice) for choice in plan.choices))
    if (used := plan.layout.file_size / target.size) < _LEAST_USE:
        reporter.note(f"The file takes {used:.1%} of the target: no larger choice of types fits in it.")
    return plan if target.keeps_preset else plan.relabelled()
