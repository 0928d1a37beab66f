"""Sums and means in which each cell has a weight."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dask_sidr.kernels import workspace
from dask_sidr.operators.algebraic import Algebraic
from dask_sidr.operators.reducer import Setting, State, as_floats, as_times, float_like
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.groups import Groups


def weighted(statistic: Statistic, setting: Setting, weights: np.dtype | None) -> Algebraic:
    """The reducer for weights of this type. Whole numbers are summed exactly."""
    if statistic.name == "sum" and weights is not None and setting.dtype.kind in "biu":
        product = np.result_type(setting.dtype, weights)
        if product.kind in "biu":
            return WholeWeighted(statistic, setting, product)
    return Weighted(statistic, setting)


class Weighted(Algebraic):
    """A weighted sum or mean, as the complex sum of ``weight * value + 1j * weight``."""

    takes_values = False

    def __init__(self, statistic: Statistic, setting: Setting) -> None:
        super().__init__(statistic, setting)
        dtype = setting.dtype.newbyteorder("=")
        self.dtype = dtype if dtype.kind in "mM" else float_like(dtype)
        self.work_dtype = np.dtype(np.complex128)
        self.state_bytes = sum(array.nbytes for array in self.start((1,)))
        self.fold_scratch = Scratch(per_cell=48, per_output=26)

    def _weights(self, values: np.ndarray, groups: Sequence[Groups]) -> np.ndarray:
        cells = [axis.origin + np.arange(n) for axis, n in zip(groups, values.shape, strict=True)]
        return self.lookup.at_cells(cells)

    def fold(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        values = as_floats(values) if values.dtype.kind in "mM" else values
        pairs = workspace.empty(values.shape, np.complex128)
        pairs.imag = self._weights(values, groups)
        with np.errstate(invalid="ignore"):
            np.multiply(values, pairs.imag, out=pairs.real)
        super().fold(state, pairs, groups)

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        values, weight = state[0].real, state[0].imag
        if self.name == "mean":
            with np.errstate(all="ignore"):
                values = np.where(weight == 0, np.nan, values / weight)
        values = as_times(values, self.dtype) if self.dtype.kind in "mM" else values
        return self._mask(values, state[2], self.statistic.min_count or 0, groups)


class WholeWeighted(Weighted):
    """A sum of integers with integer weights.

    It keeps the costs of `Weighted`, which are larger, so the plan does not depend on the weights.
    """

    def __init__(self, statistic: Statistic, setting: Setting, product: np.dtype) -> None:
        super().__init__(statistic, setting)
        self.work_dtype = np.dtype(np.uint64 if product == np.uint64 else np.int64)
        self.dtype = setting.widened(self.work_dtype, statistic)

    def fold(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        products = workspace.empty(values.shape, self.work_dtype)
        np.multiply(values, self._weights(values, groups), out=products, dtype=self.work_dtype)
        Algebraic.fold(self, state, products, groups)

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        return Algebraic.finish(self, state, groups)
