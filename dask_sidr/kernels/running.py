"""The loop of a running sum. It sees an array as outer x cells x lanes."""

import math

import numpy as np

from dask_sidr.kernels.compiled import loop

Array = np.ndarray
GOES_ON, FROM_ZERO = -2, -1
"""What a sum does at a cell, unless it starts from a row of the carries."""


@loop
def _accumulate(
    values: Array, restarts: Array, carries: Array, skipna: bool, sums: Array, out: Array
) -> None:
    """Write the cumulative sums of the 3-d ``values`` along their middle axis to ``out``.

    ``sums`` has the totals so far, and is updated. ``restarts`` says for each step whether the sum
    goes on (``GOES_ON``), restarts at zero (``FROM_ZERO``), or restarts from that row of
    ``carries``.
    """
    zero = values.dtype.type(0)
    for outer in range(values.shape[0]):
        for i in range(values.shape[1]):
            row = restarts[i]
            for k in range(0 if row == GOES_ON else values.shape[2]):
                sums[outer, k] = zero if row == FROM_ZERO else carries[outer, row, k]
            for k in range(values.shape[2]):
                x = values[outer, i, k]
                sums[outer, k] += zero if skipna & (x != x) else x
                out[outer, i, k] = sums[outer, k]


def accumulate(
    values: Array, axis: int, restarts: Array, carries: Array, skipna: bool, sums: Array, out: Array
) -> None:
    """Write the running sums of ``values`` along ``axis`` to ``out``, which is contiguous.

    ``restarts`` says for each step of that axis whether the sum goes on (``GOES_ON``), restarts at
    zero (``FROM_ZERO``), or restarts from that row of ``carries``. ``sums`` has the sums before the
    first step, and is left with those after the last.
    """
    n_outer, lanes = math.prod(values.shape[:axis]), math.prod(values.shape[axis + 1 :])
    shape = n_outer, values.shape[axis], lanes
    n_rows = carries.size // (n_outer * lanes)
    carries = np.array(carries, sums.dtype, order="C").reshape(n_outer, n_rows, lanes)
    sums = sums.reshape(n_outer, lanes)
    _accumulate(values.reshape(shape), restarts, carries, skipna, sums, out.reshape(shape))
