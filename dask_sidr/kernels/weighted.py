"""Sums and moments of cells that have weights.

A cell's weight is the product of its group's weights for it along the axes, and of its own factor.
That product is never stored. The state of a sum is three flat arrays, with each group's sum of
weight times value, sum of weights and count, over its valid cells. An infinite cell is valid, so
with a weight of zero it makes the sum NaN, as in xarray.
"""

from typing import NamedTuple

import numpy as np

from dask_sidr.kernels import moments, simd
from dask_sidr.kernels.compiled import inlined_step, loop, step, u
from dask_sidr.kernels.monoids import Part
from dask_sidr.kernels.simd import LANES
from dask_sidr.kernels.stencil import Stencil, find_rows

Array = np.ndarray


class Shares(NamedTuple):
    """The weights that go with a `Stencil` of contiguous values.

    Attributes
    ----------
    middle, outer
        The weights of the ranges along the middle axis, and those along the row axes, end to end.
    at
        Where the weights of each of the stencil's ranges begin, in ``middle`` or in ``outer``.
    factors
        The cells' own factors, which repeat to the length of the values. It is empty for none.
    rows
        Room for the weights of one outer group's rows.
    """

    middle: Array
    outer: Array
    at: Array
    factors: Array
    rows: Array


@step
def _weigh_rows(s: Stencil, w: Shares, outer: int) -> int:
    """Find the offset and the weight of each array row in one group, and return how many rows.

    ``outer`` is the group's flat number among the groups of the leading axes. The offsets go to
    ``s.rows``, and the products of the weights along those axes to ``w.rows``.
    """
    n_rows, repeats = find_rows(s, outer), 1
    w.rows[:n_rows] = 1.0
    for a in range(1, len(s.axes) if n_rows else 0):
        group = s.axes[a, 0] + outer % s.axes[a, 1]
        weights = w.outer[w.at[s.ptr[group]] : w.at[s.ptr[group + 1]]]
        for row in range(n_rows):
            w.rows[row] *= weights[u(row) // u(repeats) % u(len(weights))]
        outer, repeats = outer // s.axes[a, 1], repeats * len(weights)
    return n_rows


@inlined_step
def _of_runs(values: Array, factors: Array, s: Stencil, w: Shares, g: int) -> Part:
    """Return the weighted sum, sum of weights and count of group ``g``'s valid cells in one row.

    The group lies along the last axis, in the index ranges that ``s`` gives. Its weights in ``w``
    are multiplied by the cells' own ``factors``, unless those are empty.
    """
    totals = weights = simd.full_like(w.middle, 0.0)
    n = 0
    for r in range(u(s.ptr[g]), u(s.ptr[g + 1])):
        start, stop = s.starts[r], s.stops[r]
        for i in range(start, stop, LANES):
            x, shift = simd.load_until(values, i, stop), w.at[r] - start
            weight, valid = simd.load_until(w.middle, shift + i, len(w.middle)), simd.is_number(x)
            if len(factors):
                weight = simd.multiply(weight, simd.load_until(factors, i, len(factors)))
            totals = simd.add(totals, simd.where(simd.multiply(weight, x), valid, 0.0))
            weights = simd.add(weights, simd.where(weight, valid, 0.0))
            n += simd.count_bits(valid)
    return simd.total(totals), simd.total(weights), n


@inlined_step
def _add(state: tuple, at: int, total: float, weight: float, n: int) -> None:
    """Add a weighted sum, a sum of weights and a count to entry ``at`` of ``state``'s arrays."""
    state[0][at] += total
    state[1][at] += weight
    state[2][at] += n


@inlined_step
def _add_line(values: Array, factors: Array, scale: float, n: int, state: tuple, to: int) -> None:
    """Add ``values[k]`` to the weighted sum at entry ``to + k`` of ``state``, for ``k < n``.

    ``state`` is the sums, the sums of weights and the counts. A value's weight is ``scale``, times
    ``factors[k]`` unless that is empty. NaN is skipped.
    """
    for k in range(u(n)):
        x, weight = values[k], scale * factors[k] if len(factors) else scale
        _add(state, u(to) + k, x * weight if x == x else 0.0, weight if x == x else 0.0, x == x)


@loop
def by_runs(values: Array, s: Stencil, w: Shares, *state: Array) -> None:
    """Add each group's valid cells to its weighted sum, sum of weights and count in ``state``.

    ``s`` says where the groups lie in the flat ``values``, and ``w`` has the weights.
    """
    for outer in range(s.n_outer):
        for row in range(_weigh_rows(s, w, outer)):
            cells, factors = values[s.rows[row] :], w.factors[s.rows[row] % len(w.factors) :]
            for g in range(s.n_groups):
                to, scale = (outer * s.n_groups + g) * s.lanes, w.rows[row]
                if s.lanes == 1:
                    total, weight, n = _of_runs(cells, factors, s, w, g)
                    _add(state, u(to), scale * total, scale * weight, n)
                    continue
                for r in range(s.ptr[g], s.ptr[g + 1]):
                    for i in range(s.starts[r], s.stops[r]):
                        at, weight = i * s.lanes, scale * w.middle[w.at[r] + i - s.starts[r]]
                        _add_line(cells[at:], factors[at:], weight, s.lanes, state, to)


@loop
def by_lines(values: Array, s: Stencil, w: Shares, line: tuple, *state: Array) -> None:
    """Add each group's valid cells to its weighted sum, sum of weights and count in ``state``.

    This is quicker than `by_runs` where the groups are short ranges of the last axis. The rows that
    belong together are first added up into ``line``, three scratch arrays as long as that axis.
    ``s`` says where the groups lie in the flat ``values``, and ``w`` has the weights.
    """
    totals, weights, counts = line
    for outer in range(s.n_outer):
        n_rows = _weigh_rows(s, w, outer)
        if not n_rows:
            continue
        totals[:], weights[:], counts[:] = 0.0, 0.0, 0
        for row in range(n_rows):
            cells, factors = values[s.rows[row] :], w.factors[s.rows[row] % len(w.factors) :]
            _add_line(cells, factors, w.rows[row], len(counts), line, 0)
        for g in range(s.n_groups):
            total, weight, n = 0.0, 0.0, 0
            for r in range(u(s.ptr[g]), u(s.ptr[g + 1])):
                for k in range(u(s.stops[r] - s.starts[r])):
                    i, share = u(s.starts[r]) + k, w.middle[u(w.at[r]) + k]
                    total += share * totals[i]
                    weight += share * weights[i]
                    n += counts[i]
            _add(state, u(outer * s.n_groups + g), total, weight, n)


@loop
def spreads(values: Array, s: Stencil, w: Shares, state: Array) -> None:
    """Add each group's cells to its weighted mean and sum of centred squares, a row of ``state``.

    ``s`` says where the groups lie in the flat ``values``, and ``w`` has the weights. Cells are
    summed as distances from their group's first.
    """
    for outer in range(s.n_outer):
        n_rows = _weigh_rows(s, w, outer)
        for place in range(s.n_groups * s.lanes):
            g, lane = place // s.lanes, place % s.lanes
            n = total = origin = linear = squares = 0.0
            for row in range(n_rows):
                for r in range(s.ptr[g], s.ptr[g + 1]):
                    for i in range(s.stops[r] - s.starts[r]):
                        cell = u(s.rows[row] + (s.starts[r] + i) * s.lanes + lane)
                        value, weight = values[cell], w.rows[row] * w.middle[u(w.at[r] + i)]
                        weight *= w.factors[cell % u(len(w.factors))] if len(w.factors) else 1.0
                        n += value == value
                        if value == value and weight > 0:
                            origin = value + 0.0 if total == 0 else origin
                            total += weight
                            linear += weight * (value - origin)
                            squares += weight * (value - origin) ** 2
            new = n, total, origin + linear / total, 0.0, squares - linear**2 / total, 0.0, 0.0
            moments.join(state, outer * s.n_groups * s.lanes + place, new)
