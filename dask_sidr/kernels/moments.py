"""Centred moments of two variables, with or without weights, or of one with weights.

A state's last axis has the fields below. The cells of one call are summed as distances from their
group's first, which takes no division and leaves a constant with no spread at all.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from dask_sidr.kernels import workspace
from dask_sidr.kernels.compiled import inlined_step, loop, read_only, step, u
from dask_sidr.kernels.stencil import Ranges, Stencil, find_rows, laid_out

Array = np.ndarray
Pair = tuple[int, int]
COUNT, WEIGHT, MEAN_X, MEAN_Y, XX, YY, XY = range(7)
FIELDS = 7
_SUMS, _LANES, _DEALT = 9, 264, 32
# So many cells of a lane are added while its sums are in registers.
_DEPTH = 4
SPARE_BYTES = 8 * _SUMS * _LANES
# Where each lane's sums are, after its count: its weight, its origin, and distances from that.
_W, _X0, _Y0, _X, _Y, _XX, _YY, _XY = (u(n * _LANES) for n in range(1, _SUMS))


@step
def paired(x: float, other: float) -> tuple[float, float]:
    """Return ``(weight, y)`` for one cell of an unweighted covariance: 1 and ``other``."""
    return 1.0, other


@step
def weighted(x: float, other: float) -> tuple[float, float]:
    """Return ``(weight, y)`` for one cell of a weighted variance: ``other``, and 0 for no ``y``."""
    return other, 0.0


@step
def weighted_pair(x: float, other: complex) -> tuple[float, float]:
    """Return ``(weight, y)`` for one cell of a weighted covariance, from ``y + weight * 1j``.

    The first variable's value ``x`` is not used.
    """
    return other.imag, other.real


@inlined_step
def join(state: Array, out: int, new: tuple[float, ...]) -> None:
    """Merge the means and centred sums of some further cells into row ``out`` of ``state``.

    ``new``, like that row, is the count, the total weight, the means of x and y, and the centred
    sums of xx, yy and xy.
    """
    n, w, mean_x, mean_y, xx, yy, xy = new
    state[out, COUNT] += n
    if w > 0:
        before = state[out, WEIGHT]
        share = w / (before + w)
        dx, dy = mean_x - state[out, MEAN_X], mean_y - state[out, MEAN_Y]
        state[out, WEIGHT] += w
        state[out, MEAN_X] += dx * share
        state[out, MEAN_Y] += dy * share
        state[out, XX] += xx + dx * (before * share) * dx
        state[out, YY] += yy + dy * (before * share) * dy
        state[out, XY] += xy + dx * (before * share) * dy


@inlined_step
def _join_lane(state: Array, out: int, spare: Array, k: int) -> None:
    """Turn one series' running sums into centred moments, and merge them into ``state[out]``.

    The sums are entry ``k`` of each field of the scratch array ``spare``, and are reset to zero.
    """
    w, x, y = spare[_W + k], spare[_X + k], spare[_Y + k]
    dx, dy = x / w, y / w
    squares = spare[_XX + k] - x * dx, spare[_YY + k] - y * dy, spare[_XY + k] - x * dy
    join(state, out, (spare[k], w, spare[_X0 + k] + dx, spare[_Y0 + k] + dy, *squares))
    for field in range(_SUMS):
        spare[u(field * _LANES) + k] = 0.0


def _adder(kind: Callable, by_row: bool, depth: int) -> Callable:
    """Return a compiled function that adds ``depth`` cells to each of many series' moment sums.

    ``kind`` gives a cell's weight and second variable from a second array. With ``by_row``, all the
    series share one value of that array at each step.
    """

    @inlined_step
    def add(values: Array, others: Array, at: Pair, steps: Pair, width: int, spare: Array) -> None:
        """Add a few cells to the weighted sums of x, y, xx, yy and xy of ``width`` series.

        The sums are in ``spare``. ``at`` has the first cell's offsets in ``values`` and in
        ``others`` (weights or a second variable), and ``steps`` the strides to a series' next cell.
        Sums are of distances from the series' first cell that counts.
        """
        for k in range(u(width)):
            n, total, x0, y0 = spare[k], spare[_W + k], spare[_X0 + k], spare[_Y0 + k]
            sum_x, sum_y = spare[_X + k], spare[_Y + k]
            xx, yy, xy = spare[_XX + k], spare[_YY + k], spare[_XY + k]
            for j in range(depth):
                x = values[u(at[0] + j * steps[0]) + k]
                other = others[u(at[1] + j * steps[1]) + (u(0) if by_row else k)]
                weight, y = kind(x, other)
                is_valid = (x == x) & (other == other)
                counts, fresh = is_valid & (weight > 0), total == 0
                x0, y0 = x + 0.0 if fresh else x0, y + 0.0 if fresh else y0
                w, a, b = weight + 0.0 if counts else 0.0, x - x0, y - y0
                a, b = a if counts else 0.0, b if counts else 0.0
                n += 1.0 if is_valid else 0.0
                total, sum_x, sum_y = total + w, sum_x + w * a, sum_y + w * b
                xx, yy, xy = xx + w * a * a, yy + w * b * b, xy + w * a * b
            spare[k], spare[_W + k], spare[_X0 + k], spare[_Y0 + k] = n, total, x0, y0
            spare[_X + k], spare[_Y + k] = sum_x, sum_y
            spare[_XX + k], spare[_YY + k], spare[_XY + k] = xx, yy, xy

    # Compiled code is cached under the names of a loop's steps.
    add.__name__ = add.__qualname__ = f"add_{depth}_{kind.__name__}_{by_row}"
    return add


@functools.cache
def _folder(kind: Callable, by_row: bool) -> Callable:
    """Return a compiled loop that accumulates each group's means, variances and covariance.

    ``kind`` gives a cell's weight and second variable from a second array. With ``by_row``, that
    array is constant along the trailing axes that are not grouped.
    """
    add_one, add_some = _adder(kind, by_row, 1), _adder(kind, by_row, _DEPTH)

    @loop
    def fold(
        values: Array, others: Array, s: Stencil, t: Stencil, spare: Array, state: Array
    ) -> None:
        """Add every group's cells to its count, means and centred sums, a row of ``state``.

        ``s`` says where the groups lie in the flat ``values``, and ``t`` where in ``others``, which
        has weights or a second variable. ``spare`` is scratch space of zeros.
        """
        ptr, starts, stops, lanes = s.ptr, s.starts, s.stops, s.lanes
        # Where cells have no lanes, each group's are dealt out to a few, and pooled at the end.
        dealt = lanes == 1
        each = _DEALT if dealt else 1
        steps = each * s.pitch, each * t.pitch
        for outer in range(s.n_outer):
            n_rows, _ = find_rows(s, outer), find_rows(t, outer)
            for g in range(s.n_groups):
                to = (outer * s.n_groups + g) * lanes
                for lo in range(0, lanes * (n_rows > 0 and ptr[g + 1] > ptr[g]), _LANES):
                    width = 0
                    for row in range(n_rows):
                        base, other_base = s.rows[row] + lo, t.rows[row] + (0 if by_row else lo)
                        for r in range(ptr[g], ptr[g + 1]):
                            i = starts[r]
                            while i < stops[r]:
                                at = base + i * s.pitch, other_base + i * t.pitch
                                n = min(stops[r] - i, _DEALT) if dealt else min(lanes - lo, _LANES)
                                if stops[r] - i >= _DEPTH * each:
                                    add_some(values, others, at, steps, n, spare)
                                    i += _DEPTH * each
                                else:
                                    add_one(values, others, at, steps, n, spare)
                                    i += each
                                width = max(width, n)
                    for k in range(width):
                        _join_lane(state, to if dealt else to + lo + k, spare, u(k))

    return fold


@loop
def merge(new: Array, state: Array) -> None:
    """Merge each row of counts, means and centred sums in ``new`` into that row of ``state``."""
    for i in range(len(state)):
        join(
            state, i, (new[i, 0], new[i, 1], new[i, 2], new[i, 3], new[i, 4], new[i, 5], new[i, 6])
        )


def fold(
    kind: Callable, state: Array, values: Array, others: Array, groups: Sequence[Ranges]
) -> None:
    """Add each group's cells to its count, means and centred sums in ``state``, in place.

    Cells are skipped where ``values`` or ``others`` is NaN. ``others`` broadcasts against
    ``values``. It is a second variable if ``kind`` is ``paired``, weights if it is ``weighted``,
    and both if it is ``weighted_pair``.
    """
    (flat, where), spare = laid_out(values, groups), workspace.aligned([_SUMS * _LANES], np.float64)
    # An operand that is the same in all lanes, as time is in a map of trends, is not copied out.
    n_axes = len(where.axes)
    by_row = where.lanes > 1 and others.shape[n_axes:] == (1,) * (others.ndim - n_axes)
    shape = (*values.shape[:n_axes], *others.shape[n_axes:]) if by_row else values.shape
    others = workspace.contiguous(np.broadcast_to(others, shape), others.dtype).reshape(-1)
    axes = where.axes.copy()
    axes[::-1, 2] = [math.prod(shape[a + 1 :]) for a in range(n_axes)]
    beside = where._replace(axes=axes, rows=where.rows.copy(), pitch=int(axes[0, 2]))
    _folder(kind, by_row)(flat, read_only(others), where, beside, spare, state.reshape(-1, FIELDS))
