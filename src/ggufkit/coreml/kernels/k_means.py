"""Weighted k-means in one dimension, by dynamic programming over narrow bins of the sorted values.

With a price on each cluster, one sweep finds the best partition. The price is then searched for k clusters.
"""

import math

import numpy as np
from numpy.typing import NDArray

from ggufkit.format.model import Floats
from ggufkit.simd.jit import helper, kernel

Doubles = NDArray[np.float64]
Indices = NDArray[np.int64]

_BINS_PER_CLUSTER, _LEAST_BINS = 8, 256
_PRICES = 30  # tried, at most
_GAUSSIAN_PRICE = 5.44  # the gain of a k-th cluster, in variances over k³


@helper
def _fill_bins(values: Floats, weights: Floats, wanted: int, masses: Doubles, sums: Doubles) -> int:
    """Running totals at each bin's end. A bin ends when it is full, or wide, so an outlier has its own."""
    most, widest = len(values) / wanted, (values[-1] - values[0]) / wanted
    bins, first, mass, total = 0, 0, 0.0, 0.0
    for index in range(len(values)):
        mass, total = mass + weights[index], total + np.float64(weights[index]) * values[index]
        after = index + 1
        if after == len(values) or (
            values[after] > values[index]
            and (after - first >= most or values[after] - values[first] > widest)
        ):
            bins, first = bins + 1, after
            masses[bins], sums[bins] = mass, total
    return bins


@helper
def _partition(
    masses: Doubles, sums: Doubles, bins: int, price: float, costs: Doubles, starts: Indices
) -> int:
    """Leaves where the cluster that ends at each bin starts, and gives the count of clusters."""
    for stop in range(1, bins + 1):
        least, best = math.inf, stop - 1
        for start in range(starts[stop - 1], stop):  # the best start never moves back
            cost = costs[start] - (sums[stop] - sums[start]) ** 2 / (masses[stop] - masses[start])
            if cost < least:
                least, best = cost, start
        costs[stop], starts[stop] = least + price, best
    count, stop = 0, bins
    while stop:
        count, stop = count + 1, starts[stop]
    return count


@kernel
def fit_tables(values: Floats, weights: Floats, tables: Floats) -> None:
    """Each row of `values` is sorted, and gets a sorted table. Weights are positive."""
    size = tables.shape[1]
    masses, sums, costs = np.zeros((3, values.shape[1] + 1))
    starts, best = np.zeros((2, values.shape[1] + 1), np.int64)
    for row in range(len(values)):
        bins = _fill_bins(values[row], weights[row], max(_LEAST_BINS, _BINS_PER_CLUSTER * size), masses, sums)
        spread = 0.0
        for stop in range(1, bins + 1):
            spread += (sums[stop] - sums[stop - 1]) ** 2 / (masses[stop] - masses[stop - 1])
            best[stop] = stop - 1 if bins <= size else 0
        price = _GAUSSIAN_PRICE * max(spread - sums[bins] ** 2 / masses[bins], 1e-300) / size**3
        low, high, most = 0.0, math.inf, 1
        for _ in range(_PRICES * (bins > size)):
            count = _partition(masses, sums, bins, price, costs, starts)
            if most < count <= size:
                most = count
                for stop in range(bins + 1):
                    best[stop] = starts[stop]
            if count == size:
                break
            low, high = (price, high) if count > size else (low, price)
            price *= (count / size) ** 3
            if not low < price < high:
                price = math.sqrt(low * high)
        stop = bins
        for entry in range(size - 1, -1, -1):
            if stop:
                start = best[stop]
                tables[row, entry], stop = (sums[stop] - sums[start]) / (masses[stop] - masses[start]), start
            else:
                tables[row, entry] = tables[row, entry + 1]
