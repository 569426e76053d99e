"""Sizes, counts and durations as people write them."""

import re
from decimal import Decimal

from ggufkit.runtime.errors import UsageError


def parse_size(text: str) -> int:
    """Bytes. 500M and 4GB are decimal, as in llama.cpp, and 4GiB is binary."""
    if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(?:([KMGT])(I)?)?B?", text.strip().upper(), re.ASCII)):
        raise UsageError(f"{text!r} is not a size.", "For example: 500M, 4.5G, 4GiB, or bytes.")
    power = " KMGT".index(match[2] or " ")
    return int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power)


def parse_tokens(given: str | int) -> int:
    """As context lengths are written: 16k is 16,384."""
    if not (match := re.fullmatch(r"([-+]?[0-9]{1,12})([km]?)", str(given).strip().lower())):
        raise UsageError(f"{given!r} is not a number of tokens, such as 8192 or 16k.")
    return int(match[1]) << {"": 0, "k": 10, "m": 20}[match[2]]


def human_size(size: int) -> str:
    for unit, scale, digits in (("GiB", 2**30, 2), ("MiB", 2**20, 1), ("KiB", 2**10, 1)):
        if size >= scale:
            return f"{size / scale:,.{digits}f} {unit}"
    return f"{size} B"


def human_count(count: int) -> str:
    for unit, scale in (("B", 10**9), ("M", 10**6)):
        if count >= scale:
            return f"{count / scale:,.2f} {unit}"
    return f"{count:,}"


def human_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
