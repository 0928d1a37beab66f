"""Put a constant in place of some cells, in one pass that also casts."""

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


def _mask_few(
    values: np.ndarray, counts: np.ndarray, least: int, divided: bool, out: np.ndarray
) -> None:
    for i in range(u(len(out))):
        n = np.float64(counts[i])
        value = values[i] / n if divided else values[i]
        out[i] = value if n >= least else np.nan


def mask_few(
    values: np.ndarray, counts: np.ndarray, least: int, divided: bool, out: np.ndarray
) -> None:
    """The values, perhaps ``divided`` by their counts, with NaN for a count below ``least``."""
    counts = np.require(counts, requirements=["C", "W"]).reshape(-1)
    run(_mask_few, values.reshape(-1), counts, least, divided, out.reshape(-1))
