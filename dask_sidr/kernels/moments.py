"""Centred moments of two variables, with or without weights, or of one with weights.

A state's last axis has the fields below. The cells of one call are summed as distances from their
group's first, which takes no division and leaves a constant with no spread at all.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from dask_sidr.kernels import workspace
from dask_sidr.kernels.compiled import inlined_step, run, step, u
from dask_sidr.kernels.stencil import Ranges, Stencil, find_rows, stencil

Array = np.ndarray
COUNT, WEIGHT, MEAN_X, MEAN_Y, XX, YY, XY = range(7)
FIELDS = 7
_SUMS, _LANES, _DEALT = 9, 264, 32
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


@functools.cache
def _folder(kind: Callable, pick: Callable) -> Callable:
    """Return the loop that adds cells to their groups' moments.

    ``kind`` says what the operand holds, and ``pick`` finds a cell's operand.
    """
    by_row = pick is _of_row

    @inlined_step
    def add(values: Array, at: int, others: Array, beside: int, width: int, spare: Array) -> None:
        """Add one cell to the running sums of each of ``width`` lanes.

        Sums are taken from an origin, which is the lane's first cell that counts.
        """
        for k in range(width):
            x, other = values[at + k], pick(others, beside, k)
            weight, y = kind(x, other)
            counts, fresh = _counts(x, other, weight), spare[_W + k] == 0
            x0 = x + 0.0 if fresh else spare[_X0 + k]
            y0 = y + 0.0 if fresh else spare[_Y0 + k]
            w, a, b = weight + 0.0 if counts else 0.0, x - x0, y - y0
            a, b = a if counts else 0.0, b if counts else 0.0
            spare[_X0 + k], spare[_Y0 + k] = x0, y0
            spare[k] += 1.0 if (x == x) & (other == other) else 0.0
            spare[_W + k] += w
            spare[_X + k] += w * a
            spare[_Y + k] += w * b
            spare[_XX + k] += w * a * a
            spare[_YY + k] += w * b * b
            spare[_XY + k] += w * a * b

    def fold(values: Array, others: Array, s: Stencil, spare: Array, state: Array) -> None:
        """Add every group's cells to its row of ``state`` (compiled)."""
        first, n_groups, lanes = s.axes[-1, 0], s.axes[-1, 1], s.lanes
        ptr, starts, stops, rows = s.ptr, s.starts, s.stops, s.rows
        # Where cells have no lanes, each group's are dealt out to a few, and joined at the end.
        dealt, own = lanes == 1, lanes if by_row else 1
        for outer in range(s.n_outer):
            n_rows = find_rows(s, outer)
            for g in range(first, first + n_groups):
                to = (outer * n_groups + g - first) * lanes
                for lo in range(0, lanes * (n_rows > 0 and ptr[g + 1] > ptr[g]), _LANES):
                    width = 0
                    for row in range(n_rows):
                        for r in range(ptr[g], ptr[g + 1]):
                            for i in range(starts[r], stops[r], _DEALT if dealt else 1):
                                at = rows[row] + i * lanes + lo
                                n = min(stops[r] - i, _DEALT) if dealt else min(lanes - lo, _LANES)
                                add(values, u(at), others, u(at // own), u(n), spare)
                                width = max(width, n)
                    for k in range(width):
                        _join_lane(state, to if dealt else to + lo + k, spare, u(k))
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
    where, spare = stencil(values.shape, groups), workspace.aligned(_SUMS * _LANES, np.float64)
    # An operand that is the same in all lanes, as time is in a map of trends, is not copied out.
    n_axes = len(where.axes)
    by_row = where.lanes > 1 and others.shape[n_axes:] == (1,) * (others.ndim - n_axes)
    shape = (*values.shape[:n_axes], *others.shape[n_axes:]) if by_row else values.shape
    others = workspace.contiguous(np.broadcast_to(others, shape), others.dtype).reshape(-1).view()
    others.flags.writeable = False
    loop = _folder(kind, _of_row if by_row else _of_cell)
    run(loop, values.reshape(-1), others, where, spare, state.reshape(-1, FIELDS))


def merge(state: Array, other: Array) -> None:
    """Merge the moments in ``other`` into those of the same groups in ``state``, in place."""
    run(_merge, other.reshape(-1, FIELDS), state.reshape(-1, FIELDS))
