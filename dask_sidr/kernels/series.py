"""Copy groups out of a slab so that each is contiguous, and copy their results back.

Cell ``m`` of group ``g`` in lane ``l`` lies at ``cells[g, m] + lanes[l]`` of the flat slab, and at
``[g, l, m]`` of the stack. A *lane* is one position along the axes that have no rule.
"""

import numpy as np

from dask_sidr.kernels import workspace
from dask_sidr.kernels.compiled import run, u

# So many lanes are copied side by side, which uses all of each cache line that is read.
_LANES = 16


def stacked(slab: np.ndarray, cells: np.ndarray, lanes: np.ndarray) -> np.ndarray:
    """Return the stack of some groups of a contiguous slab."""
    if slab.itemsize > 8:
        return slab.ravel()[cells[:, None] + lanes[:, None]]
    stack = workspace.empty((len(cells), len(lanes), cells.shape[1]), slab.dtype)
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


def _gather(slab: np.ndarray, cells: np.ndarray, lanes: np.ndarray, stack: np.ndarray) -> None:
    """Fill the stack from the slab."""
    for g in range(cells.shape[0]):
        for first in range(0, len(lanes), _LANES):
            for m in range(cells.shape[1]):
                cell = cells[g, m]
                for lane in range(first, min(first + _LANES, len(lanes))):
                    stack[g, u(lane), m] = slab[u(cell + lanes[u(lane)])]


def _scatter(stack: np.ndarray, cells: np.ndarray, lanes: np.ndarray, slab: np.ndarray) -> None:
    """Fill the slab from the stack."""
    for g in range(cells.shape[0]):
        for first in range(0, len(lanes), _LANES):
            for m in range(cells.shape[1]):
                cell = cells[g, m]
                for lane in range(first, min(first + _LANES, len(lanes))):
                    slab[u(cell + lanes[u(lane)])] = stack[g, u(lane), m]
