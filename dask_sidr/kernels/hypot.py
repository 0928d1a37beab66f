"""The length of a vector, such as a wind's speed, with NumPy's bits in a fraction of its time."""

import functools

import numpy as np

from dask_sidr.kernels.compiled import loop, read_only, u

Array = np.ndarray
# A float64 has 29 more bits than a float32. They are half full where it lies between two of those.
_EXTRA_BITS, _HALFWAY, _MARGIN = 2**29 - 1, 2**28, 4
_TINY, _HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
_BLOCK = 256


@loop
def _hypot(x: Array, y: Array, out: Array, doubtful: Array) -> None:
    """Write ``sqrt(x**2 + y**2)``, computed in float64, to the float32 ``out``.

    ``doubtful`` gets True for each block of 256 cells in which a result may differ from NumPy's:
    one that is nearly halfway between two float32, or is not an ordinary number.
    """
    for block in range(len(doubtful)):
        doubt: np.bool_ = np.bool_(False)
        for i in range(u(block * _BLOCK), u(min((block + 1) * _BLOCK, len(out)))):
            a, b = np.float64(x[i]), np.float64(y[i])
            root = np.float64(np.sqrt(a * a + b * b))
            out[i] = root
            doubt |= abs((root.view(np.int64) & _EXTRA_BITS) - _HALFWAY) <= _MARGIN
            doubt |= (root > _HUGE) | (root < _TINY) & (root > 0)
            doubt |= (root != root) & ((abs(a) > _HUGE) | (abs(b) > _HUGE))
        doubtful[block] = doubt


def hypot(x: Array, y: Array, out: Array) -> None:
    """Write ``np.hypot(x, y)`` to the contiguous ``out``. All are float32, and of one shape.

    NumPy calls the C library for each cell. Here it does so only where the rounding is in doubt.
    """
    x, y, out = x.reshape(-1), read_only(y).reshape(-1), out.reshape(-1)
    doubtful = np.empty(-(-len(out) // _BLOCK), bool)
    _hypot(x, y, out, doubtful)
    for start in np.flatnonzero(doubtful) * _BLOCK:
        block = slice(start, start + _BLOCK)
        np.hypot(x[block], y[block], out=out[block])


@functools.cache
def hypot_is_numpys() -> bool:
    """Return whether this module's fast float32 ``hypot`` gives the same bits as NumPy's.

    It does if the C library rounds once. One that rounds twice differs in about every sixth result.
    """
    x, y = np.random.default_rng(0).standard_normal((2, 4096), np.float32)
    return np.array_equal(np.hypot(x, y), np.hypot(x, y, dtype=np.float64).astype(np.float32))
