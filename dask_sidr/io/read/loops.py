"""Compiled loops that turn stored bytes into values, or values into those, in one pass.

Each is called with one set of types only, all contiguous, because numba's disk cache races when
processes compile different signatures under one name. Arrays are writable unless a loop says
otherwise. Callers check the lengths.
"""

from collections.abc import Callable

import numpy as np

from dask_sidr.compat.numba import jit

# So many cells stay in cache while each of their bytes is taken out.
_SHUFFLED_CELLS = 4096


@jit
def shuffle(raw: np.ndarray, planes: np.ndarray) -> None:
    """Write the k-th byte of every cell of ``raw`` to row k of ``planes``: a byte shuffle.

    ``raw`` is a read-only vector of bytes, whose cells have 2, 4 or 8 bytes each.
    """
    size, n = planes.shape
    for start in range(0, n, _SHUFFLED_CELLS):
        part = raw[start * size : (start + _SHUFFLED_CELLS) * size]
        for place in range(size):
            plane, cells = planes[place, start : start + _SHUFFLED_CELLS], part[place:]
            # Only a constant step is done with vectors.
            for i in range(len(plane) * (size == 2)):
                plane[i] = cells[2 * i]
            for i in range(len(plane) * (size == 4)):
                plane[i] = cells[4 * i]
            for i in range(len(plane) * (size == 8)):
                plane[i] = cells[8 * i]


def _unshuffling(size: int) -> Callable:
    """Return a compiled loop that undoes a byte shuffle of integers of ``size`` bytes."""

    def unshuffle(planes: np.ndarray, out: np.ndarray) -> None:
        """Undo a byte shuffle: rebuild the integers ``out`` from the bytes ``planes``.

        ``planes`` has the lowest byte of every integer, then the next byte of every one, and so on.
        """
        n = out.size
        for i in range(n):
            cell = np.uint64(0)
            for place in range(size):
                cell |= np.uint64(planes[np.uint64(place * n + i)]) << np.uint64(8 * place)
            out[i] = cell

    unshuffle.__qualname__ = f"unshuffle_{size}"
    return jit(unshuffle)


unshuffle_2 = _unshuffling(2)
unshuffle_4 = _unshuffling(4)
unshuffle_8 = _unshuffling(8)


def _unpacking(real: type[np.floating]) -> Callable:
    """Return a compiled loop that unpacks int16 values into floats of the type ``real``."""

    def unpack(raw: np.ndarray, terms: np.ndarray, out: np.ndarray) -> None:
        """Write ``raw * scale + offset`` to ``out``, or NaN where ``raw`` is the fill value.

        ``terms`` holds the scale, the offset and the fill value.
        """
        scale, offset, fill = terms[0], terms[1], terms[2]
        for i in range(raw.size):
            value = real(raw[i])
            out[i] = real(np.nan) if value == fill else value * scale + offset

    unpack.__qualname__ = f"unpack_to_{real.__name__}"
    return jit(unpack)


UNPACK_INT16 = {np.dtype(real): _unpacking(real) for real in (np.float32, np.float64)}


@jit
def mask_float32(values: np.ndarray, fill: np.float32) -> None:
    """Replace each value that equals ``fill`` with NaN, in place."""
    for i in range(values.size):
        value = values[i]
        values[i] = np.float32(np.nan) if value == fill else value
