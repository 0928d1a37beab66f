"""Copy groups out of a slab so that each is contiguous, and copy their results back.

Cell ``m`` of group ``g`` in lane ``l`` lies at ``cells[g, m] + lanes[l]`` of the flat slab, and at
``[g, l, m]`` of the stack. A *lane* is one position along the axes that have no rule.
"""

import numpy as np

from dask_sidr.kernels import workspace
from dask_sidr.kernels.compiled import run, u
from dask_sidr.kernels.simd import LANES, transpose


def stacked(slab: np.ndarray, cells: np.ndarray, lanes: np.ndarray) -> np.ndarray:
    """Return the stack of some groups of a contiguous slab."""
    if slab.itemsize > 8:
        return slab.ravel()[cells[:, None] + lanes[:, None]]
    stack = workspace.empty((len(cells), len(lanes), cells.shape[1]), slab.dtype)
    in_a_row = lanes[-1] - lanes[0] == len(lanes) - 1
    if in_a_row and slab.itemsize in (4, 8) and min(stack.shape[1:]) >= LANES:
        kind = f"f{slab.itemsize}"
        run(_turn, slab.view(kind).ravel()[lanes[0] :], cells, len(lanes), stack.view(kind).ravel())
    else:
        run(_gather, _bits(slab).ravel(), cells, lanes, _bits(stack))
    return stack


def unstack(stack: np.ndarray, cells: np.ndarray, lanes: np.ndarray, slab: np.ndarray) -> None:
    """Copy a stack of groups to their places in a contiguous slab of its dtype."""
    if slab.itemsize > 8:
        slab.ravel()[cells[:, None] + lanes[:, None]] = stack
    else:
        run(_scatter, _bits(stack), cells, lanes, _bits(slab).ravel())


def _bits(array: np.ndarray) -> np.ndarray:
    """Return a view as unsigned integers, so that one loop serves all dtypes of a size."""
    return array.view(f"u{array.itemsize}")


def _turn(slab: np.ndarray, cells: np.ndarray, n_lanes: int, stack: np.ndarray) -> None:
    """Fill the flat stack from a slab whose lanes are neighbours, a square of cells at a time.

    The last square along each side overlaps the one before it.
    """
    n_groups, size = cells.shape
    for g in range(n_groups):
        for left in range(0, n_lanes, LANES):
            lane = min(left, n_lanes - LANES)
            for top in range(0, size, LANES):
                m = min(top, size - LANES)
                transpose(slab[lane:], cells[g, m:], stack, (g * n_lanes + lane) * size + m, size)


def _gather(slab: np.ndarray, cells: np.ndarray, lanes: np.ndarray, stack: np.ndarray) -> None:
    """Fill the stack from the slab, with lanes side by side so that whole cache lines are used."""
    for g in range(cells.shape[0]):
        for first in range(0, len(lanes), LANES):
            for m in range(cells.shape[1]):
                cell = cells[g, m]
                for lane in range(first, min(first + LANES, len(lanes))):
                    stack[g, u(lane), m] = slab[u(cell + lanes[u(lane)])]


def _scatter(stack: np.ndarray, cells: np.ndarray, lanes: np.ndarray, slab: np.ndarray) -> None:
    """Fill the slab from the stack."""
    for g in range(cells.shape[0]):
        for first in range(0, len(lanes), LANES):
            for m in range(cells.shape[1]):
                cell = cells[g, m]
                for lane in range(first, min(first + LANES, len(lanes))):
                    slab[u(cell + lanes[u(lane)])] = stack[g, u(lane), m]
