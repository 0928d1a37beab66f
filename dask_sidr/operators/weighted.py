"""Sums and means in which each cell has a weight."""

from collections.abc import Sequence

import numpy as np

from dask_sidr.kernels import weighted, workspace
from dask_sidr.operators.algebraic import Algebraic
from dask_sidr.operators.reducer import Setting, State, cast_bytes, exact_float, float_like
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.groups import Groups


class Weighted(Algebraic):
    """A weighted sum or mean, as the complex sum of ``weight * value + 1j * weight``.

    A sum of integers with integer weights is an exact sum of their products. It states the larger
    costs of the complex sum, so that the plan does not depend on the weights. A result in floating
    point has the statistic's ``dtype`` if it has one, and otherwise follows the values.
    """

    takes_values = False

    def __init__(
        self, spec: OperatorSpec, statistic: Statistic, setting: Setting, weights: np.dtype
    ) -> None:
        """Choose the result's dtype and estimate the memory, given the dtype of the weights."""
        super().__init__(spec, statistic, setting)
        dtype = setting.dtype.newbyteorder("=")
        self.dtype = dtype if dtype.kind in "mM" else float_like(dtype)
        if statistic.dtype is not None:
            self.dtype = np.dtype(statistic.dtype)
        self.work_dtype = np.dtype(np.complex128)
        self.state_bytes = sum(array.nbytes for array in self.start((1,)))
        cast = cast_bytes(setting.dtype, exact_float(dtype)) + (dtype.kind in "mM")
        self.fold_scratch = Scratch(per_cell=8 + cast, per_output=26)
        product = np.result_type(dtype, weights) if dtype.kind in "biu" else dtype
        self.whole = spec.exact and product.kind in "biu"
        if self.whole:
            self.work_dtype = np.dtype(np.uint64 if product == np.uint64 else np.int64)
            self.dtype = setting.widened(self.work_dtype, statistic)

    def fold(
        self, state: State, values: np.ndarray, groups: Sequence[Groups], *weights: np.ndarray
    ) -> None:
        """Add each group's valid cells, times their weights, and those weights to the state."""
        if self.whole:
            terms = workspace.empty(values.shape, self.work_dtype)
            np.multiply(values, weights[0], out=terms, dtype=self.work_dtype)
            return super().fold(state, terms, groups)
        numbers = self._numbers(values)
        numbers = workspace.contiguous(numbers, exact_float(numbers.dtype))
        weighted.fold(state[0], state[2], numbers, weights[0], groups)

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return the weighted sum or mean, with NaN where too few cells are valid."""
        if self.whole:
            return super().finish(state, groups)
        # The sum of the weights takes the place of the count.
        total, weight = state[0].real, state[0].imag
        with np.errstate(all="ignore"):
            values = self.spec.value(np.where(weight == 0, np.nan, weight), total)
        return self._mask(values, state[2], self.statistic.min_count or 0, groups)
