"""Lists of sizes as people type them. A comma separates, but in many languages it is also in numbers."""

import re
from collections.abc import Iterable
from typing import TypeVar

from ggufkit.runtime.errors import UsageError

Number = TypeVar("Number", int, float)

_SEPARATOR = re.compile(r"[,;]|\s+(?![KMGT]?I?B?(?:$|[\s,;]))", re.I)  # not the space before a unit
_COMMA_IN_SIZE = re.compile(r"(?<![\w.])\d{1,3}(,\d+)+(\.\d+)? ?[KMGTIB]*", re.I)
_COMMA_IN_BPW = re.compile(r"(?<![\w.])\d+,(0\d*|1[7-9]|[2-9]\d|\d{3,})(?![\w.])")
_NO_UNIT = re.compile(r"\d{0,3}(\.\d*)?")


def is_list(given: object) -> bool:
    """A comma makes a list even of one item."""
    return bool(_SEPARATOR.search(given.strip())) if isinstance(given, str) else isinstance(given, Iterable)


def size_list(given: int | str | Iterable[int | str], option: str) -> list[int | str]:
    """The items are not parsed, because a size may be a name."""
    if isinstance(given, str) and (found := _COMMA_IN_SIZE.search(given)):
        raise UsageError(
            f"{found[0].strip()!r} in {option} is ambiguous: it could be one size or a list.",
            "Write a number without commas, as in 1.5G or 1000M. In a list, give each size its unit: 1G,5G.",
        )
    items = _items(given, option)
    for item in items if len(items) > 1 else ():
        if isinstance(item, str) and _NO_UNIT.fullmatch(item):
            raise UsageError(f"{item} in {option} has no unit.", "Give each size its own, as in 1.5G,2G.")
    return items


def bpw_list(given: float | str | Iterable[float | str]) -> list[float]:
    """4,5 is two targets. 4,25 is not, since no quantized file has 25 bits per weight."""
    if isinstance(given, str) and (found := _COMMA_IN_BPW.search(given)):
        raise UsageError(
            f"{found[0]!r} in --target-bpw is ambiguous: it could be one number or a list.",
            "A decimal takes a point, as in 4.25, and a comma separates targets.",
        )
    return [_bpw(item) for item in _items(given, "--target-bpw")]


def _bpw(item: float | str) -> float:
    try:
        return float(item)
    except ValueError:
        raise UsageError(f"{item!r} is not a number of bits per weight.", "For example: 4.5") from None


def _items(given: Number | str | Iterable[Number | str], option: str) -> list[Number | str]:
    items: list[Number | str]
    if isinstance(given, str):
        items = [item.strip() for item in _SEPARATOR.split(given) if item.strip()]
    elif isinstance(given, Iterable):
        items = [item.strip() if isinstance(item, str) else item for item in given]
    else:
        items = [given]
    if not items:
        raise UsageError(f"{option} is empty.")
    return items
