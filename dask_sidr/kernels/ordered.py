"""Loops that follow the order of one axis. They see an array as outer x cells x lanes.

A state is outer x groups x lanes. ``origin`` is the position of the first cell on the whole axis.
"""

import functools
from collections.abc import Callable

import numpy as np

from dask_sidr.kernels.compiled import loop, step, u

Array = np.ndarray
# Compiled loops take these as plain tuples.
Geometry = tuple[Array, Array, Array, int, int, int, int]
"""The groups' ``ptr``, ``starts`` and ``stops``; the outer, cell and lane counts; the origin."""


@step
def earliest(x: float, at: int, best: float, best_at: int) -> bool:
    """Return whether position ``at`` is before ``best_at``, to pick a group's first value."""
    return at < best_at


@step
def latest(x: float, at: int, best: float, best_at: int) -> bool:
    """Return whether position ``at`` is after ``best_at``, to pick a group's last value."""
    return at > best_at


@step
def least(x: float, at: int, best: float, best_at: int) -> bool:
    """Return whether the value ``x`` is below the best so far, or equal to it and earlier."""
    return (x < best) | ((x == best) & (at < best_at))


@step
def most(x: float, at: int, best: float, best_at: int) -> bool:
    """Return whether the value ``x`` is above the best so far, or equal to it and earlier."""
    return (x > best) | ((x == best) & (at < best_at))


@functools.cache
def chooser(beats: Callable, valid: Callable) -> Callable:
    """Return a compiled loop that picks one cell of each group, such as the first or the largest.

    ``beats(x, at, best, best_at)`` says whether a cell replaces the best so far, and ``valid``
    whether a value is not missing.
    """

    @loop
    def choose(
        values: Array,
        labels: Array,
        geometry: Geometry,
        skipna: bool,
        bests: Array,
        places: Array,
        marks: Array,
        counts: Array,
    ) -> None:
        """Update each group's best cell so far, such as its first or largest, from ``values``.

        ``bests``, ``places`` and ``marks`` hold that cell's value, its position (-1 for none) and
        its entry of ``labels``, and ``counts`` the number of valid cells. ``geometry`` has the
        groups' index ranges and the array's shape. With ``skipna``, no missing value wins.
        """
        ptr, starts, stops, n_outer, length, lanes, origin = geometry
        for outer in range(n_outer):
            for g in range(len(ptr) - 1):
                to = u((outer * (len(ptr) - 1) + g) * lanes)
                for r in range(ptr[g], ptr[g + 1]):
                    for i in range(starts[r], stops[r]):
                        at, place, label = u((outer * length + i) * lanes), origin + i, labels[i]
                        for k in range(u(lanes)):
                            x, out = values[at + k], to + k
                            wins = (places[out] < 0) | beats(x, place, bests[out], places[out])
                            wins &= valid(x) | (not skipna)
                            bests[out] = x if wins else bests[out]
                            places[out] = place if wins else places[out]
                            marks[out] = label if wins else marks[out]
                            counts[out] += valid(x)

    return choose


@loop
def longest_repeats(repeats: Array, out: Array) -> None:
    """Write to ``out`` an index within each row's first longest run of true values, or else 0."""
    for row in range(len(out)):
        best = length = out[row] = 0
        for i in range(repeats.shape[1]):
            length = length + 1 if repeats[row, i] else 0
            if length > best:
                best, out[row] = length, i
