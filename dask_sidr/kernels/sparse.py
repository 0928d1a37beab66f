"""Sums and moments of groups that give each of their cells a weight along some axes.

A cell's weight is the product of its weights along the axes. That product is never stored.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dask_sidr.kernels import moments, workspace
from dask_sidr.kernels.compiled import inlined_step, run, step, u
from dask_sidr.kernels.moments import COUNT, FIELDS, MEAN_X, WEIGHT, XX
from dask_sidr.kernels.simd import LANES, take_sum
from dask_sidr.kernels.stencil import Ranges, Stencil, find_rows, stencil
from dask_sidr.kernels.weighted import add_run

Array = np.ndarray
# Rows are added up first if they are no longer than this, and their ranges are shorter than this.
_LONGEST_LINE, _SHORT_RANGE = 8192, 16
SPARE_BYTES = 3 * 8 * _LONGEST_LINE


class WeightedRanges(Ranges, Protocol):
    """One axis's groups, which may have a weight for each cell of each range."""

    def weights_by_range(self) -> tuple[Array, Array]:
        """Return the weights, and where those of each range begin among them."""


class Shares(NamedTuple):
    """The weights that go with a `Stencil`, along its row axes and along its middle.

    ``at`` has the place of each range's weights, and ``rows`` is room for those of some rows.
    """

    outer: Array
    middle: Array
    at: Array
    rows: Array


def _shares(s: Stencil, groups: Sequence[WeightedRanges]) -> Shares:
    """Return the weights of the groups, in the order of the stencil's ranges."""
    *outer, (middle, last) = (axis.weights_by_range() for axis in groups[: len(s.axes)])
    weights, places = [np.empty(0)], []
    for values, at in outer:
        places.append(at + sum(map(len, weights)))
        weights.append(values)
    # Weights that were sent to a worker are read-only, and one compiled loop should serve all.
    middle = middle.view()
    middle.flags.writeable = False
    at = np.concatenate([*places, last])
    return Shares(np.concatenate(weights), middle, at, np.empty(len(s.rows)))


@step
def _weigh_rows(s: Stencil, w: Shares, outer: int) -> int:
    """Fill ``s.rows`` and ``w.rows`` with one outer group's rows and weights, and count them."""
    n_rows = find_rows(s, outer)
    w.rows[:n_rows] = 1.0
    repeats = 1
    for a in range(len(s.axes) - 2, -1, -1):
        group = s.axes[a, 0] + outer % s.axes[a, 1]
        outer //= s.axes[a, 1]
        row, size = 0, 0
        while row < n_rows:
            size = 0
            for r in range(s.ptr[group], s.ptr[group + 1]):
                for i in range(s.stops[r] - s.starts[r]):
                    for _ in range(repeats):
                        w.rows[row] *= w.outer[w.at[r] + i]
                        row += 1
                    size += 1
        repeats *= size
    return n_rows


@inlined_step
def _add_cell(sums: Array, counts: Array, out: int, total: float, weight: float, n: float) -> None:
    """Add a weighted total, its weight and its number of cells to one group's state."""
    sums[out + out] += total
    sums[out + out + u(1)] += weight
    counts[out] += int(n)


def _by_runs(
    values: Array, s: Stencil, w: Shares, spare: Array, sums: Array, counts: Array
) -> None:
    """Add each group's cells to its state, run by run or lane by lane (compiled)."""
    first, n_groups, lanes = s.axes[-1, 0], s.axes[-1, 1], s.lanes
    ptr, starts, stops, weights, places = s.ptr, s.starts, s.stops, w.middle, w.at
    for outer in range(s.n_outer):
        for row in range(_weigh_rows(s, w, outer)):
            at, scale = s.rows[row], w.rows[row]
            for g in range(n_groups):
                to = u((outer * n_groups + g) * lanes)
                for r in range(u(ptr[first + g]), u(ptr[first + g + 1])):
                    start, n = starts[r], stops[r] - starts[r]
                    if lanes == 1:
                        add_run(values, at + start, weights, places[r], n, spare)
                        continue
                    for i in range(n):
                        cell, weight = u(at + (start + i) * lanes), scale * weights[places[r] + i]
                        for k in range(u(lanes)):
                            value = values[cell + k]
                            valid = value == value
                            total = value * weight if valid else 0.0
                            _add_cell(sums, counts, to + k, total, weight * valid, valid)
                if lanes == 1:
                    total, weight = scale * take_sum(spare, 0), scale * take_sum(spare, LANES)
                    _add_cell(sums, counts, to, total, weight, take_sum(spare, 2 * LANES))


def _by_lines(
    values: Array, s: Stencil, w: Shares, spare: Array, sums: Array, counts: Array
) -> None:
    """Add up each outer group's rows into one line, and then that line's groups (compiled)."""
    first, n_groups, length = s.axes[-1, 0], s.axes[-1, 1], u(len(spare) // 3)
    ptr, starts, stops, weights, places = s.ptr, s.starts, s.stops, w.middle, w.at
    for outer in range(s.n_outer):
        n_rows = _weigh_rows(s, w, outer)
        if not n_rows:
            continue
        spare[:] = 0.0
        for row in range(n_rows):
            at, scale = u(s.rows[row]), w.rows[row]
            for i in range(length):
                value = values[at + i]
                valid = value == value
                spare[i] += value * scale if valid else 0.0
                spare[length + i] += scale if valid else 0.0
                spare[length + length + i] += 1.0 if valid else 0.0
        for g in range(n_groups):
            total = weight = n = 0.0
            for r in range(u(ptr[first + g]), u(ptr[first + g + 1])):
                for k in range(u(stops[r] - starts[r])):
                    i, share = u(starts[r]) + k, weights[u(places[r]) + k]
                    total += share * spare[i]
                    weight += share * spare[length + i]
                    n += spare[length + length + i]
            _add_cell(sums, counts, u(outer * n_groups + g), total, weight, n)


def fold_sums(sums: Array, counts: Array, values: Array, groups: Sequence[WeightedRanges]) -> None:
    """Add to the complex ``sums`` each valid cell's ``weight * value + 1j * weight``."""
    where = stencil(values.shape, groups)
    middle, length = groups[len(where.axes) - 1], values.shape[len(where.axes) - 1]
    is_fine = length / 2 <= middle.sizes.sum() < _SHORT_RANGE * len(middle.starts)
    by_lines = is_fine and where.lanes == 1 and length <= _LONGEST_LINE
    spare = workspace.aligned(3 * (length if by_lines else LANES), "f8")
    state = sums.reshape(-1).view(np.float64), counts.reshape(-1)
    loop = _by_lines if by_lines else _by_runs
    run(loop, values.reshape(-1), where, _shares(where, groups), spare, *state)


def _moments(values: Array, factors: Array, s: Stencil, w: Shares, state: Array) -> None:
    """Write each group's moments to ``state``, from distances to its first cell (compiled)."""
    first, n_groups, lanes = s.axes[-1, 0], s.axes[-1, 1], s.lanes
    for outer in range(s.n_outer):
        n_rows = _weigh_rows(s, w, outer)
        for place in range(n_groups * lanes):
            g, lane = first + place // lanes, place % lanes
            n = total = origin = linear = squares = 0.0
            for row in range(n_rows):
                for r in range(s.ptr[g], s.ptr[g + 1]):
                    for i in range(s.stops[r] - s.starts[r]):
                        cell = u(s.rows[row] + (s.starts[r] + i) * lanes + lane)
                        value, weight = values[cell], w.rows[row] * w.middle[u(w.at[r] + i)]
                        weight *= factors[cell] if len(factors) else 1.0
                        n += value == value
                        if value == value and weight > 0:
                            origin = value + 0.0 if total == 0 else origin
                            total += weight
                            linear += weight * (value - origin)
                            squares += weight * (value - origin) ** 2
            out = outer * n_groups * lanes + place
            state[out, COUNT], state[out, WEIGHT] = n, total
            state[out, MEAN_X] = origin + linear / total
            state[out, XX] = squares - linear * linear / total


def fold_moments(
    state: Array, values: Array, factors: Array | None, groups: Sequence[WeightedRanges]
) -> None:
    """Add each group's valid cells to its moments. Any ``factors`` multiply the cells' weights."""
    where, new = stencil(values.shape, groups), workspace.full(state.shape, 0, np.float64)
    each = workspace.empty((0,) if factors is None else values.shape, np.float64)
    each[...] = 1 if factors is None else factors
    shares = _shares(where, groups)
    run(_moments, values.reshape(-1), each.reshape(-1), where, shares, new.reshape(-1, FIELDS))
    moments.merge(state, new)
