"""Centred moments of two variables, with or without weights, or of one with weights.

A state's last axis has the fields below. The cells of one call are summed as distances from their
group's first, which takes no division and leaves a constant with no spread at all.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from dask_sidr.kernels import workspace
from dask_sidr.kernels.compiled import inlined_step, run, step, u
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
    """Return a cell's weight (1) and its second variable (``other``), for a covariance."""
    return 1.0, other


@step
def weighted(x: float, other: float) -> tuple[float, float]:
    """Return a cell's weight (``other``) and its second variable (0), for a weighted variance."""
    return other, 0.0


@step
def weighted_pair(x: float, other: complex) -> tuple[float, float]:
    """Return a cell's weight and its second variable, which are the two parts of ``other``."""
    return other.imag, other.real


@step
def _join(state: Array, out: int, new: tuple[float, ...]) -> None:
    """Merge one set of centred moments, ``new``, into row ``out`` of the state."""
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


@step
def _join_lane(state: Array, out: int, spare: Array, k: int) -> None:
    """Centre the running sums of lane ``k`` of ``spare``, and merge them into state row ``out``."""
    w, x, y = spare[_W + k], spare[_X + k], spare[_Y + k]
    dx, dy = x / w, y / w
    squares = spare[_XX + k] - x * dx, spare[_YY + k] - y * dy, spare[_XY + k] - x * dy
    _join(state, out, (spare[k], w, spare[_X0 + k] + dx, spare[_Y0 + k] + dy, *squares))


@step
def _counts(x: float, other: float, weight: float) -> bool:
    """Return whether a cell is used: neither value is NaN, and its weight is positive."""
    return (x == x) & (other == other) & (weight > 0)


@step
def _of_cell(others: Array, at: int, k: int) -> float:
    """Return the operand of lane ``k``, where every cell has an operand of its own."""
    return others[at + k]


@step
def _of_row(others: Array, at: int, k: int) -> float:
    """Return the operand of lane ``k``, where all lanes of a row share one operand."""
    return others[at]


@step
def _clear(spare: Array, width: int) -> None:
    """Zero the running sums of the first ``width`` lanes."""
    for field in range(_SUMS):
        for k in range(u(width)):
            spare[u(field * _LANES) + k] = 0.0


@step
def _pool_lanes(spare: Array, width: int) -> None:
    """Add the running sums of the first ``width`` lanes into lane 0, from one origin."""
    n = w = x0 = y0 = x = y = xx = yy = xy = 0.0
    for k in range(u(width)):
        n, weight = n + spare[k], spare[_W + k]
        if weight > 0:
            x0, y0 = (x0, y0) if w else (spare[_X0 + k], spare[_Y0 + k])
            dx, dy, a, b = spare[_X0 + k] - x0, spare[_Y0 + k] - y0, spare[_X + k], spare[_Y + k]
            moved_a, moved_b = a + weight * dx, b + weight * dy
            w, x, y = w + weight, x + moved_a, y + moved_b
            xx += spare[_XX + k] + dx * (a + moved_a)
            yy += spare[_YY + k] + dy * (b + moved_b)
            xy += spare[_XY + k] + dx * moved_b + dy * a
    spare[0], spare[_W], spare[_X0], spare[_Y0] = n, w, x0, y0
    spare[_X], spare[_Y], spare[_XX], spare[_YY], spare[_XY] = x, y, xx, yy, xy


def _adder(kind: Callable, pick: Callable, depth: int) -> Callable:
    """Return the step that adds ``depth`` cells to the running sums of each of some lanes."""

    @inlined_step
    def add(values: Array, others: Array, at: Pair, steps: Pair, width: int, spare: Array) -> None:
        """Add the cells from ``at`` on, which lie ``steps`` apart in the values and the others.

        Sums are taken from an origin, which is the lane's first cell that counts.
        """
        for k in range(u(width)):
            n, total, x0, y0 = spare[k], spare[_W + k], spare[_X0 + k], spare[_Y0 + k]
            sum_x, sum_y = spare[_X + k], spare[_Y + k]
            xx, yy, xy = spare[_XX + k], spare[_YY + k], spare[_XY + k]
            for j in range(depth):
                x = values[u(at[0] + j * steps[0]) + k]
                other = pick(others, u(at[1] + j * steps[1]), k)
                weight, y = kind(x, other)
                counts, fresh = _counts(x, other, weight), total == 0
                x0, y0 = x + 0.0 if fresh else x0, y + 0.0 if fresh else y0
                w, a, b = weight + 0.0 if counts else 0.0, x - x0, y - y0
                a, b = a if counts else 0.0, b if counts else 0.0
                n += 1.0 if (x == x) & (other == other) else 0.0
                total, sum_x, sum_y = total + w, sum_x + w * a, sum_y + w * b
                xx, yy, xy = xx + w * a * a, yy + w * b * b, xy + w * a * b
            spare[k], spare[_W + k], spare[_X0 + k], spare[_Y0 + k] = n, total, x0, y0
            spare[_X + k], spare[_Y + k] = sum_x, sum_y
            spare[_XX + k], spare[_YY + k], spare[_XY + k] = xx, yy, xy

    # Compiled code is cached under the names of a loop's steps.
    add.__name__ = add.__qualname__ = f"add_{depth}_{kind.__name__}{pick.__name__}"
    return add


@functools.cache
def _folder(kind: Callable, pick: Callable) -> Callable:
    """Return the loop that adds cells to their groups' moments.

    ``kind`` says what the operand holds, and ``pick`` finds a cell's operand.
    """
    by_row = pick is _of_row
    add_one, add_some = _adder(kind, pick, 1), _adder(kind, pick, _DEPTH)

    def fold(
        values: Array, others: Array, s: Stencil, t: Stencil, spare: Array, state: Array
    ) -> None:
        """Add every group's cells to its row of ``state`` (compiled). ``t`` finds the others."""
        first, n_groups, lanes = s.axes[-1, 0], s.axes[-1, 1], s.lanes
        ptr, starts, stops = s.ptr, s.starts, s.stops
        # Where cells have no lanes, each group's are dealt out to a few, and pooled at the end.
        dealt, pitch, other_pitch = lanes == 1, s.axes[-1, 2], t.axes[-1, 2]
        each = _DEALT if dealt else 1
        steps = each * pitch, each * other_pitch
        for outer in range(s.n_outer):
            n_rows, _ = find_rows(s, outer), find_rows(t, outer)
            for g in range(first, first + n_groups):
                to = (outer * n_groups + g - first) * lanes
                for lo in range(0, lanes * (n_rows > 0 and ptr[g + 1] > ptr[g]), _LANES):
                    width = 0
                    for row in range(n_rows):
                        base, other_base = s.rows[row] + lo, t.rows[row] + (0 if by_row else lo)
                        for r in range(ptr[g], ptr[g + 1]):
                            i = starts[r]
                            while i < stops[r]:
                                at = base + i * pitch, other_base + i * other_pitch
                                n = min(stops[r] - i, _DEALT) if dealt else min(lanes - lo, _LANES)
                                if stops[r] - i >= _DEPTH * each:
                                    add_some(values, others, at, steps, n, spare)
                                    i += _DEPTH * each
                                else:
                                    add_one(values, others, at, steps, n, spare)
                                    i += each
                                width = max(width, n)
                    if dealt:
                        _pool_lanes(spare, width)
                    for k in range(1 if dealt else width):
                        _join_lane(state, to + lo + k, spare, u(k))
                    _clear(spare, width)

    return fold


def _merge(new: Array, state: Array) -> None:
    """Merge each row of moments in ``new`` into the same row of ``state`` (compiled)."""
    for i in range(len(state)):
        _join(
            state, i, (new[i, 0], new[i, 1], new[i, 2], new[i, 3], new[i, 4], new[i, 5], new[i, 6])
        )


def fold(
    kind: Callable, state: Array, values: Array, others: Array, groups: Sequence[Ranges]
) -> None:
    """Add each group's cells to its moments, where both ``values`` and ``others`` are valid.

    ``others`` broadcasts against ``values``. It is a second variable if ``kind`` is ``paired``,
    weights if it is ``weighted``, and both if it is ``weighted_pair``.
    """
    (flat, where), spare = laid_out(values, groups), workspace.aligned(_SUMS * _LANES, np.float64)
    # An operand that is the same in all lanes, as time is in a map of trends, is not copied out.
    n_axes = len(where.axes)
    by_row = where.lanes > 1 and others.shape[n_axes:] == (1,) * (others.ndim - n_axes)
    shape = (*values.shape[:n_axes], *others.shape[n_axes:]) if by_row else values.shape
    others = workspace.contiguous(np.broadcast_to(others, shape), others.dtype).reshape(-1).view()
    others.flags.writeable = False
    beside = where._replace(axes=where.axes.copy(), rows=where.rows.copy())
    beside.axes[:, 2] = [math.prod(shape[a + 1 :]) for a in range(n_axes)]
    loop = _folder(kind, _of_row if by_row else _of_cell)
    run(loop, flat, others, where, beside, spare, state.reshape(-1, FIELDS))


def merge(state: Array, other: Array) -> None:
    """Merge the moments in ``other`` into those of the same groups in ``state``, in place."""
    run(_merge, other.reshape(-1, FIELDS), state.reshape(-1, FIELDS))
