"""The running sum of groups that take turns along their axis, and so are gathered."""

from collections.abc import Sequence

import numpy as np

from dask_sidr.kernels.running import FROM_ZERO, GOES_ON, accumulate
from dask_sidr.operators.algebraic import sum_dtype
from dask_sidr.operators.reducer import Reducer, exact_float, missing
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.gathered import Gathered
from dask_sidr.planner.groups import Groups, offsets


def running_dtype(dtype: np.dtype, has_holes: bool) -> np.dtype:
    """Return the dtype of a running sum, which holds NaN if ``has_holes`` (cells in no group)."""
    if dtype.kind == "f":
        return exact_float(dtype)
    return np.dtype(np.float64) if has_holes else sum_dtype(dtype)


class ScatteredSums(Reducer):
    """Computes each cell's running sum within its group, where groups interleave along an axis."""

    name = "cumsum"
    scratch = Scratch(per_cell=32)

    def __init__(self, dtype: np.dtype, axis: int, rule: Gathered) -> None:
        """Set up cumulative sums of ``dtype`` within groups that interleave along ``axis``.

        ``rule`` says which cells each group has.
        """
        self.dtype, self.axis, self.rule = dtype, axis, rule

    def evaluate(self, values: np.ndarray, groups: Sequence[Groups]) -> np.ndarray:
        """Return each cell's cumulative sum within its group, or NaN if it is in no group.

        The groups interleave along one axis, and lie wholly in ``values``. NaN counts as zero.
        """
        (own,) = self.rule.inner(groups[self.axis].outputs)
        members, out = own.members(), np.full(values.shape, missing(self.dtype), self.dtype)
        if len(members):
            cells = values.take(members, self.axis).astype(self.dtype, "C", copy=False)
            restarts = np.full(len(members), GOES_ON)
            restarts[offsets(own.sizes)[:-1]] = FROM_ZERO
            sums = np.zeros(
                cells.size // len(members), "f8" if self.dtype.kind == "f" else self.dtype
            )
            accumulate(cells, self.axis, restarts, np.empty(0), True, sums, cells)
            np.moveaxis(out, self.axis, 0)[members] = np.moveaxis(cells, self.axis, 0)
        return out
