"""Sums of cells times their weights, beside the sums of the weights that were used."""

from collections.abc import Sequence

import numpy as np

from dask_sidr.kernels import workspace
from dask_sidr.kernels.compiled import inlined_step, run, u
from dask_sidr.kernels.simd import LANES, add_weighted, take_sum
from dask_sidr.kernels.stencil import Ranges, Stencil, find_rows, stencil

Array = np.ndarray


@inlined_step
def add_run(values: Array, at: int, weights: Array, within: int, n: int, spare: Array) -> None:
    """Add ``n`` consecutive cells to the running sums of products, weights and counts in ``spare``.

    It works in whole vectors, since a loop over the few cells of a short run would be mispredicted.
    """
    room, i = min(len(values) - at, len(weights) - within) - LANES, 0
    while i < n and i <= room:
        add_weighted(values, at + i, weights, within + i, n - i, spare)
        i += LANES
    for k in range(i, n):
        value = values[at + k]
        if value == value:
            spare[0] += value * weights[within + k]
            spare[LANES] += weights[within + k]
            spare[2 * LANES] += 1


def _fold(
    values: Array, weights: Array, s: Stencil, spare: Array, sums: Array, counts: Array
) -> None:
    """Add each group's weighted total, weight and count to ``sums`` and ``counts`` (compiled)."""
    first, n_groups, lanes = s.axes[-1, 0], s.axes[-1, 1], s.lanes
    ptr, starts, stops = s.ptr, s.starts, s.stops
    for outer in range(s.n_outer):
        for row in range(find_rows(s, outer)):
            at, within = s.rows[row], s.rows[row] % len(weights)
            for g in range(n_groups):
                to = u((outer * n_groups + g) * lanes)
                for r in range(u(ptr[first + g]), u(ptr[first + g + 1])):
                    start, stop = starts[r], stops[r]
                    if lanes == 1:
                        add_run(values, at + start, weights, within + start, stop - start, spare)
                        continue
                    for i in range(start, stop):
                        cell, other = u(at + i * lanes), u(within + i * lanes)
                        for k in range(u(lanes)):
                            value, weight, out = values[cell + k], weights[other + k], to + k
                            valid = value == value
                            sums[out + out] += value * weight if valid else 0.0
                            sums[out + out + u(1)] += weight if valid else 0.0
                            counts[out] += valid
                if lanes == 1:
                    sums[to + to] += take_sum(spare, 0)
                    sums[to + to + u(1)] += take_sum(spare, LANES)
                    counts[to] += int(take_sum(spare, 2 * LANES))


def fold(
    sums: Array, counts: Array, values: Array, weights: Array, groups: Sequence[Ranges]
) -> None:
    """Add to the complex ``sums`` each valid cell's ``weight * value + 1j * weight``.

    An infinite cell is valid, so with a weight of zero it makes the sum NaN, as in xarray.
    """
    where = stencil(values.shape, groups)
    # Weights that repeat along the first axes are not copied out along them.
    lead = min([len(where.axes) - 1, *(a for a, n in enumerate(weights.shape) if n > 1)])
    period = np.broadcast_to(weights[(0,) * lead], values.shape[lead:])
    period = workspace.contiguous(period, np.float64).reshape(-1).view()
    period.flags.writeable = False
    state = sums.reshape(-1).view(np.float64), counts.reshape(-1)
    run(_fold, values.reshape(-1), period, where, workspace.aligned(3 * LANES, "f8"), *state)
