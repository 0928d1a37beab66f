"""Sums of cells times their weights, beside the sums of the weights that were used."""

from collections.abc import Sequence

import numpy as np

from dask_sidr.kernels import workspace
from dask_sidr.kernels.compiled import run
from dask_sidr.kernels.stencil import Ranges, Stencil, find_rows, stencil

Array = np.ndarray
u = np.uint64  # Unsigned indices spare numba its test for negative ones, which blocks SIMD.


def _fold(values: Array, weights: Array, s: Stencil, sums: Array, counts: Array) -> None:
    first, n_groups, lanes = s.axes[-1, 0], s.axes[-1, 1], s.lanes
    ptr, starts, stops = s.ptr, s.starts, s.stops
    for outer in range(s.n_outer):
        for row in range(find_rows(s, outer)):
            at, within = u(s.rows[row]), u(s.rows[row] % len(weights))
            for g in range(n_groups):
                to = u((outer * n_groups + g) * lanes)
                if lanes == 1:
                    total, weight, n = 0.0, 0.0, 0
                    for r in range(u(ptr[first + g]), u(ptr[first + g + 1])):
                        for i in range(u(starts[r]), u(stops[r])):
                            term = values[at + i] * weights[within + i]
                            if term == term:
                                total, weight, n = total + term, weight + weights[within + i], n + 1
                    sums[to + to] += total
                    sums[to + to + u(1)] += weight
                    counts[to] += n
                    continue
                for r in range(ptr[first + g], ptr[first + g + 1]):
                    for i in range(starts[r], stops[r]):
                        for k in range(u(lanes)):
                            cell, out = u(i * lanes) + k, to + k
                            term = values[at + cell] * weights[within + cell]
                            sums[out + out] += term if term == term else 0.0
                            sums[out + out + u(1)] += weights[within + cell] * (term == term)
                            counts[out] += term == term


def fold(
    sums: Array, counts: Array, values: Array, weights: Array, groups: Sequence[Ranges]
) -> None:
    """Add to the complex ``sums`` each valid cell's ``weight * value + 1j * weight``."""
    where = stencil(values.shape, groups)
    # Weights that repeat along the first axes are not copied out along them.
    lead = min([len(where.axes) - 1, *(a for a, n in enumerate(weights.shape) if n > 1)])
    period = np.broadcast_to(weights[(0,) * lead], values.shape[lead:])
    period = workspace.contiguous(period, np.float64).reshape(-1).view()
    period.flags.writeable = False
    run(_fold, values.reshape(-1), period, where, sums.reshape(-1).view("f8"), counts.reshape(-1))
