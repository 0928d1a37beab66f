"""Which two order statistics a quantile lies between, and its value from them.

The arithmetic follows NumPy's step by step, so that results are equal to the last bit.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dask_sidr.kernels.compiled import inlined_step, loop, step

METHODS = (
    "linear",
    "median",
    "midpoint",
    "averaged_inverted_cdf",
    "interpolated_inverted_cdf",
    "hazen",
    "weibull",
    "median_unbiased",
    "normal_unbiased",
    "lower",
    "higher",
    "nearest",
    "inverted_cdf",
    "closest_observation",
)
_LINEAR, _MEDIAN, _MIDPOINT, _AVERAGED, _PLOTTING = range(5)
_LOWER, _HIGHER, _NEAREST, _INVERTED, _CLOSEST = range(9, 14)
# Hyndman and Fan's alpha and beta, from interpolated_inverted_cdf on.
_ALPHAS = (0.0, 0.5, 0.0, 1 / 3.0, 3 / 8.0)
_BETAS = (1.0, 0.5, 0.0, 1 / 3.0, 3 / 8.0)


class Wanted(NamedTuple):
    """The quantiles to compute, their method (an index into ``METHODS``), and the rules for NaN."""

    q: np.ndarray
    method: int
    min_count: int
    skipna: bool


@inlined_step
def enough(wanted: Wanted, n_valid: int, size: int) -> bool:
    """Return whether a group of ``size`` cells has enough valid ones to give a quantile."""
    return (n_valid >= wanted.min_count) & (wanted.skipna | (n_valid == size))


@step
def position(n: int, q: float, method: int) -> tuple[int, int, float]:
    """Return the two ranks among ``n`` values that quantile ``q`` lies between, and a weight.

    The ranks count from 0 and are equal or neighbours. The weight is that of the second in the
    interpolation. ``method`` is an index into ``METHODS``.
    """
    index = (n - 1) * q
    if method in (_MEDIAN, _MIDPOINT):
        index = 0.5 * (np.floor(index) + np.ceil(index))
    elif method == _AVERAGED:
        index = n * q - 1
    elif _PLOTTING <= method < _LOWER:
        alpha, beta = _ALPHAS[method - _PLOTTING], _BETAS[method - _PLOTTING]
        index = n * q + (alpha + q * (1 - alpha - beta)) - 1
    elif method == _HIGHER:
        index = np.ceil(index)
    elif method == _NEAREST:
        index = np.rint(index)
    elif method == _INVERTED:
        index = np.ceil(n * q - 1)
    elif method == _CLOSEST:
        index = n * q - 1 - 0.5
        index = index if index % 2 == 1 else np.floor(index) + 1
    low = math.floor(index)
    weight = index - low
    if method == _AVERAGED:
        weight = 0.5 if weight == 0 else 1.0
    high = low if method >= _LOWER or (method == _MEDIAN and weight == 0) else low + 1
    return min(max(low, 0), n - 1), min(max(high, 0), n - 1), weight


@step
def blend(low: float, high: float, weight: float, method: int) -> float:
    """Return the value that lies ``weight`` of the way from ``low`` to ``high``, as NumPy does."""
    a, b = np.float64(low), np.float64(high)
    if method >= _LOWER or (method == _MEDIAN and weight == 0):
        return a
    if method == _MEDIAN:
        return (a + b) / 2
    return b - (b - a) * (1 - weight) if weight >= 0.5 else a + (b - a) * weight


class Tail(NamedTuple):
    """The end of a sorted group that a quantile needs: its ``length`` least or greatest values.

    ``sign`` is 1 for the least and -1 for the greatest.
    """

    sign: int
    length: int


def tail(largest: int, wanted: Wanted) -> Tail:
    """Return how many of a group's least or greatest values are needed for the wanted quantiles.

    The result names the shorter end, with sign 1 for the least and -1 for the greatest. Its length
    is enough for any group of up to ``largest`` cells.
    """
    # One more cell moves a rank by one at most, so no smaller group reaches further in.
    low = position(largest, float(wanted.q.min()), wanted.method)[0]
    high = position(largest, float(wanted.q.max()), wanted.method)[1]
    return min(Tail(1, high + 1), Tail(-1, largest - low), key=lambda end: end.length)


@step
def mirrored(rank: int, n: int, sign: int) -> int:
    """Return a value's rank among ``n`` values after all are multiplied by ``sign`` (1 or -1)."""
    return rank if sign > 0 else n - 1 - rank


@loop
def _positions(counts: np.ndarray, wanted: Wanted, ranks: np.ndarray, weights: np.ndarray) -> None:
    """Write the two ranks that each quantile lies between to ``ranks``, for groups of ``counts``.

    ``weights`` gets the weight of the second rank in the interpolation.
    """
    for i in range(len(counts)):
        for j in range(len(wanted.q)):
            found = position(max(counts[i], 1), wanted.q[j], wanted.method)
            ranks[i, j, 0], ranks[i, j, 1], weights[i, j] = found


@loop
def _blends(pairs: np.ndarray, weights: np.ndarray, method: int) -> None:
    """Interpolate a quantile between each pair of values, and write it over the pair's weight."""
    for i in range(len(weights)):
        weights[i] = blend(pairs[i, 0], pairs[i, 1], weights[i], method)


def positions(counts: np.ndarray, wanted: Wanted) -> tuple[np.ndarray, np.ndarray]:
    """Return the two ranks that each quantile lies between, and the weights for interpolating them.

    ``counts`` has each group's number of valid values. The ranks have shape (..., q, 2), and the
    weights (..., q).
    """
    ranks = np.empty((counts.size, len(wanted.q), 2), np.int64)
    weights = np.empty(ranks.shape[:2])
    _positions(counts.astype(np.int64).reshape(-1), wanted, ranks, weights)
    return ranks.reshape(*counts.shape, -1, 2), weights.reshape(*counts.shape, -1)


def from_pairs(
    pairs: np.ndarray, counts: np.ndarray, sizes: np.ndarray | int, wanted: Wanted
) -> np.ndarray:
    """Return quantiles by interpolating between ``pairs``, the two sorted values around each.

    Those are at the ranks that ``positions`` gives. A group has ``counts`` valid cells among
    ``sizes``, and gives NaN if those are too few.
    """
    values = positions(counts, wanted)[1]
    _blends(pairs.astype(np.float64).reshape(-1, 2), values.reshape(-1), wanted.method)
    values[(counts < wanted.min_count) | ((counts != sizes) & (not wanted.skipna))] = np.nan
    return values
