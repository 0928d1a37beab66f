"""Make the kernels' temporary arrays, from the running task's pool of freed memory."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from dask_sidr import buffers
from dask_sidr.buffers import empty as empty
from dask_sidr.buffers import recycling as recycling


def full(shape: Sequence[int], value: object, dtype: DTypeLike) -> np.ndarray:
    """Return a temporary array that is filled with ``value``, which may be an array."""
    array = empty(shape, dtype)
    array[...] = value
    return array


def contiguous(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return ``values`` in C order and of ``dtype``, copying them only if necessary."""
    is_ready = values.flags.c_contiguous and values.dtype == dtype
    return values if is_ready else full(values.shape, values, dtype)


def cast(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return ``values`` themselves if they are of ``dtype``, or else a converted copy."""
    return values if values.dtype == dtype else contiguous(values, dtype)


def aligned(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Return an array of zeros that starts at a cache line."""
    return buffers.aligned(np.zeros, math.prod(shape), dtype).reshape(shape)
