"""``where`` with a constant for the other cells, in one pass that also casts."""

import numpy as np

from dask_sidr.kernels.compiled import run

u = np.uint64  # Unsigned indices spare numba its test for negative ones, which blocks SIMD.


def _mask(values: np.ndarray, keep: np.ndarray, other: np.ndarray, out: np.ndarray) -> None:
    fill, period = other[0], len(keep)
    for start in range(0, len(out), period):
        for k in range(u(period)):
            at = u(start) + k
            out[at] = values[at]
            out[at] = out[at] if keep[k] else fill


def mask(values: np.ndarray, keep: np.ndarray, other: np.ndarray, out: np.ndarray) -> None:
    """Fill the contiguous ``out``. ``keep`` spans its last axes, and ``other`` is one number."""
    keep = np.require(keep, requirements=["C", "W"]).reshape(-1)
    run(_mask, values.reshape(-1), keep, other.astype(out.dtype).reshape(1), out.reshape(-1))
