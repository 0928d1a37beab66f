"""Compiled loops that turn stored bytes into values, or values into those, in one pass.

Each is called with one set of types only, all contiguous, because numba's disk cache races when
processes compile different signatures of one function. Arrays are writable unless a loop says
otherwise. Callers check the lengths.
"""

import numpy as np

from dask_sidr.compat.numba import jit

# So many cells stay in cache while each of their bytes is taken out.
_SHUFFLED_CELLS = 4096


@jit
def shuffle(raw: np.ndarray, planes: np.ndarray) -> None:
    """Put each byte of some cells of 2, 4 or 8 into its row of ``planes``. ``raw`` is read-only."""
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


@jit
def unshuffle_2(planes: np.ndarray, out: np.ndarray) -> None:
    """Fill ``out`` with 2-byte integers, from all their low bytes followed by all their high."""
    n = out.size
    low, high = planes[:n], planes[n:]
    for i in range(n):
        out[i] = np.uint16(low[i]) | np.uint16(high[i]) << np.uint16(8)


@jit
def unshuffle_4(planes: np.ndarray, out: np.ndarray) -> None:
    """Fill ``out`` with 4-byte integers, from four runs that each hold one byte of them all."""
    n = out.size
    a, b, c, d = planes[:n], planes[n:], planes[2 * n :], planes[3 * n :]
    for i in range(n):
        low = np.uint32(a[i]) | np.uint32(b[i]) << np.uint32(8)
        out[i] = low | np.uint32(c[i]) << np.uint32(16) | np.uint32(d[i]) << np.uint32(24)


@jit
def unshuffle_8(planes: np.ndarray, out: np.ndarray) -> None:
    """Fill ``out`` with 8-byte integers, from eight runs that each hold one byte of them all."""
    n = out.size
    a, b, c, d = planes[:n], planes[n:], planes[2 * n :], planes[3 * n :]
    e, f, g, h = planes[4 * n :], planes[5 * n :], planes[6 * n :], planes[7 * n :]
    one, two, four = np.uint64(8), np.uint64(16), np.uint64(32)
    for i in range(n):
        low = (a[i] | np.uint64(b[i]) << one) | (c[i] | np.uint64(d[i]) << one) << two
        high = (e[i] | np.uint64(f[i]) << one) | (g[i] | np.uint64(h[i]) << one) << two
        out[i] = low | high << four


@jit
def unpack_int16_to_float32(raw: np.ndarray, terms: np.ndarray, out: np.ndarray) -> None:
    """Write ``raw * scale + offset``, or NaN for the fill value. ``terms`` has those three."""
    scale, offset, fill = terms[0], terms[1], terms[2]
    for i in range(raw.size):
        value = np.float32(raw[i])
        out[i] = np.float32(np.nan) if value == fill else value * scale + offset


@jit
def unpack_int16_to_float64(raw: np.ndarray, terms: np.ndarray, out: np.ndarray) -> None:
    """Write ``raw * scale + offset``, or NaN for the fill value. ``terms`` has those three."""
    scale, offset, fill = terms[0], terms[1], terms[2]
    for i in range(raw.size):
        value = np.float64(raw[i])
        out[i] = np.nan if value == fill else value * scale + offset


@jit
def mask_float32(values: np.ndarray, fill: np.float32) -> None:
    """Replace each value that equals ``fill`` with NaN, in place."""
    for i in range(values.size):
        value = values[i]
        values[i] = np.float32(np.nan) if value == fill else value
