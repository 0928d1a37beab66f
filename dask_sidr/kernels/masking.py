"""Put a constant in place of some cells, in one pass that also casts."""

import numpy as np

from dask_sidr.kernels.compiled import loop, read_only, u


@loop
def _mask(values: np.ndarray, keep: np.ndarray, other: np.ndarray, out: np.ndarray) -> None:
    """Copy ``values`` to ``out``, with ``other[0]`` where the repeating ``keep`` is false."""
    fill, period = other[0], len(keep)
    for start in range(0, len(out), period):
        for k in range(u(period)):
            at = u(start) + k
            out[at] = values[at]
            out[at] = out[at] if keep[k] else fill


def mask(values: np.ndarray, keep: np.ndarray, other: np.ndarray, out: np.ndarray) -> None:
    """Write ``np.where(keep, values, other)`` to the contiguous ``out``.

    ``keep`` has the shape of the last axes of ``values``, and ``other`` is one number.
    """
    fill = other.astype(out.dtype).reshape(1)
    _mask(values.reshape(-1), read_only(keep).reshape(-1), fill, out.reshape(-1))


@loop
def means(totals: np.ndarray, counts: np.ndarray, least: int, out: np.ndarray) -> None:
    """Write each total divided by its count to ``out``, or NaN if the count is below ``least``."""
    for i in range(u(len(out))):
        n = np.float64(counts[i])
        mean = totals[i] / n
        out[i] = mean if n >= least else np.nan
