"""Loops that follow the order of one axis. They see an array as outer x cells x lanes.

A state is outer x groups x lanes. ``origin`` is the position of the first cell on the whole axis.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from dask_sidr.kernels.compiled import run, step, u
from dask_sidr.kernels.monoids import is_number, is_time
from dask_sidr.kernels.stencil import Ranges

Array = np.ndarray
# Compiled loops take these as plain tuples.
Geometry = tuple[Array, Array, Array, int, int, int, int]
"""The groups' ``ptr``, ``starts`` and ``stops``; the outer, cell and lane counts; the origin."""


@step
def earliest(x: float, at: int, best: float, best_at: int) -> bool:
    """Return whether the cell at position ``at`` comes before the best so far."""
    return at < best_at


@step
def latest(x: float, at: int, best: float, best_at: int) -> bool:
    """Return whether the cell at position ``at`` comes after the best so far."""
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
def _chooser(beats: Callable, valid: Callable) -> Callable:
    """Return the loop that keeps, for each group, the cell that ``beats`` all the others."""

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
        """Update each group's best value, position, label and valid count (compiled)."""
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


def geometry_of(shape: tuple[int, ...], axis: int, groups: Ranges, origin: int) -> Geometry:
    """Return the ``Geometry`` of groups along one axis of a C-ordered array of ``shape``."""
    ptr, starts, stops = (np.array(a, np.int64) for a in (groups.ptr, groups.starts, groups.stops))
    n_outer, lanes = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    return ptr, starts, stops, n_outer, shape[axis], lanes, int(origin)


def choose(
    beats: Callable,
    state: Sequence[Array],
    values: Array,
    labels: Array,
    where: tuple[int, Ranges, int],
    skipna: bool,
) -> None:
    """Update ``state`` with each group's winning cell, such as its first or its largest.

    The state has the value, position (-1 for none) and label of the winner, and a count of valid
    cells.

    ``where`` is the axis, its groups and their origin.
    """
    dates, geometry = values.dtype.kind in "mM", geometry_of(values.shape, *where)
    flat = values.reshape(-1).view(np.int64) if dates else values.reshape(-1)
    loop = _chooser(beats, is_time if dates else is_number)
    run(loop, flat, labels, geometry, skipna, *(array.reshape(-1) for array in state))


def _longest_repeats(repeats: Array, out: Array) -> None:
    """Write an index within each row's first longest run of true values to ``out`` (compiled)."""
    for row in range(len(out)):
        best = length = out[row] = 0
        for i in range(repeats.shape[1]):
            length = length + 1 if repeats[row, i] else 0
            if length > best:
                best, out[row] = length, i


def commonest(cells: Array) -> Array:
    """Return the index of the commonest value in each sorted row; the least value wins a tie."""
    repeats = cells[..., 1:] == cells[..., :-1]
    out = np.empty(cells.shape[:-1], np.int64)
    run(_longest_repeats, repeats.reshape(out.size, cells.shape[-1] - 1), out.reshape(-1))
    return out
