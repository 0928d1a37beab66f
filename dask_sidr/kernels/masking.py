"""Put a constant in place of some cells, in one pass that also casts."""

import numpy as np

from dask_sidr.kernels.compiled import run, u


def _mask(values: np.ndarray, keep: np.ndarray, other: np.ndarray, out: np.ndarray) -> None:
    """Copy ``values`` to ``out``, with ``other[0]`` where the repeating ``keep`` is false
    (compiled).
    """
    fill, period = other[0], len(keep)
    for start in range(0, len(out), period):
        for k in range(u(period)):
            at = u(start) + k
            out[at] = values[at]
            out[at] = out[at] if keep[k] else fill


def mask(values: np.ndarray, keep: np.ndarray, other: np.ndarray, out: np.ndarray) -> None:
    """Write ``np.where(keep, values, other)`` to the contiguous ``out``.

    ``keep`` spans the last axes, and ``other`` is one number.
    """
    keep = np.require(keep, requirements=["C", "W"]).reshape(-1)
    run(_mask, values.reshape(-1), keep, other.astype(out.dtype).reshape(1), out.reshape(-1))


def _mask_few(
    values: np.ndarray, counts: np.ndarray, least: int, divided: bool, out: np.ndarray
) -> None:
    """Run the compiled loop of ``mask_few`` on flat arrays."""
    for i in range(u(len(out))):
        n = np.float64(counts[i])
        value = values[i] / n if divided else values[i]
        out[i] = value if n >= least else np.nan


def mask_few(
    values: np.ndarray, counts: np.ndarray, least: int, divided: bool, out: np.ndarray
) -> None:
    """Write the values to ``out``, with NaN where their count is below ``least``.

    If ``divided``, each value is first divided by its count, which turns totals into means.
    """
    counts = np.require(counts, requirements=["C", "W"]).reshape(-1)
    run(_mask_few, values.reshape(-1), counts, least, divided, out.reshape(-1))
