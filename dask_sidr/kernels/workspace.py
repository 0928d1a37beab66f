"""Make the kernels' temporary arrays, from the running task's pool of freed memory."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from dask_sidr import buffers
from dask_sidr.buffers import _left as _left
from dask_sidr.buffers import empty as empty
from dask_sidr.buffers import recycling as recycling


def full(shape: Sequence[int], value: object, dtype: DTypeLike) -> np.ndarray:
    """Return a temporary array that is filled with ``value``, which may be an array."""
    array = empty(shape, dtype)
    array[...] = value
    return array


def contiguous(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return ``values`` in C order and of ``dtype``, copying them only if necessary."""
    if values.flags.c_contiguous and values.dtype == dtype:
        return values
    array = empty(values.shape, dtype)
    array[...] = values
    return array


def cast(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return ``values`` themselves if they are of ``dtype``, or else a converted copy."""
    return values if values.dtype == dtype else contiguous(values, dtype)


def aligned(length: int, dtype: DTypeLike) -> np.ndarray:
    """Return a vector of zeros that starts at a cache line."""
    return buffers.aligned(np.zeros, length, dtype)
