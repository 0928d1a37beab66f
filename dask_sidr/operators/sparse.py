"""The operators of groups that carry their own weights, as those of a sparse matrix do."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from dask_sidr.errors import SidrValueError
from dask_sidr.kernels import sparse, workspace
from dask_sidr.operators.aggregate import Aggregate
from dask_sidr.operators.moments import Moments
from dask_sidr.operators.reducer import Mergeable, Reducer, Setting, State, exact_float, missing
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.operators.weighted import Weighted
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.groups import Groups

_FLOAT = np.dtype(np.float64)
# A share that is exactly at its limit may be computed as a little beyond it.
_ROUNDING = 1e-9


class SparseSum(Weighted):
    """A sum or mean by the groups' weights, times those of the operand if there is one."""

    fixed_bytes = sparse.SPARE_BYTES

    def __init__(
        self, spec: OperatorSpec, statistic: Statistic, setting: Setting, *operand: np.dtype
    ) -> None:
        """Choose the result's dtype, which is always a float, and estimate the memory."""
        super().__init__(spec, statistic, setting, _FLOAT)
        if operand:
            self.fold_scratch = Scratch(per_cell=16, per_output=26 + 2 * self.state_bytes)

    @property
    def empty(self) -> ArrayLike:
        """Return the result of a group without weights: 0 for a sum that needs no cell, or NaN."""
        return 0 if self.spec.exact and not self.statistic.min_count else np.nan

    def fold(
        self, state: State, values: np.ndarray, groups: Sequence[Groups], *weights: np.ndarray
    ) -> None:
        """Add each group's valid cells, times their weights, and those weights to the state."""
        values = workspace.contiguous(values, exact_float(values.dtype))
        groups, factors = _taken_in(groups, *weights)
        if factors is None:
            return sparse.fold_sums(state[0], state[2], values, groups)
        totals, used = self.start(state[0].shape), self.start(state[0].shape)
        terms = workspace.empty(values.shape, _FLOAT)
        with np.errstate(invalid="ignore"):
            np.multiply(values, factors, out=terms, dtype=_FLOAT)
        sparse.fold_sums(totals[0], totals[2], terms, groups)
        terms[...] = factors
        np.copyto(terms, np.nan, where=np.isnan(values))
        sparse.fold_sums(used[0], state[2], terms, groups)
        state[0].real += totals[0].real
        state[0].imag += used[0].real


class SparseMoments(Moments):
    """A variance or standard deviation by the groups' weights, times those of any operand."""

    def __init__(
        self, spec: OperatorSpec, statistic: Statistic, setting: Setting, *operand: np.dtype
    ) -> None:
        """Refuse what has no meaning for a weighted spread, and estimate the memory."""
        if statistic.ddof:
            raise SidrValueError(f"a weighted {spec.name} has no ddof; leave it out")
        if any((weights < 0).any() for weights in setting.weights):
            raise SidrValueError("the weights of a spread cannot be negative")
        super().__init__(spec, statistic, setting, _FLOAT)
        self.dtype = self.dtype if statistic.dtype is None else np.dtype(statistic.dtype)
        self.fold_scratch = replace(self.fold_scratch, per_output=2 * self.state_bytes)

    def fold(
        self, state: State, values: np.ndarray, groups: Sequence[Groups], *operand: np.ndarray
    ) -> None:
        """Add each group's valid cells to its moments."""
        groups, factors = _taken_in(groups, *operand)
        values = workspace.contiguous(values, self.work_dtype)
        sparse.fold_moments(state[0], values, factors, groups)


class MostlyValid(Aggregate):
    """An operator's result, or NaN where less than ``min_valid`` of a group's weight is valid.

    Its members are that operator, and the weighted mean of whether each cell is missing.
    """

    def __init__(self, operator: Reducer, gaps: Reducer, min_valid: float) -> None:
        """Take the name and the dtype of the operator's result."""
        super().__init__([operator, gaps])
        self.name, self.dtype, self.min_valid = operator.name, operator.dtype, min_valid

    @property
    def empty(self) -> np.ndarray:
        """Return the operator's result of an empty group."""
        return np.asarray(self.members[0].empty)

    def fold(
        self, state: State, values: np.ndarray, groups: Sequence[Groups], *weights: np.ndarray
    ) -> None:
        """Add the cells to the operator's state, and the sizes of their weights to the shares."""
        (operator, own), (gaps, shares) = self._parts()
        operator.fold(state[own], values, groups, *weights)
        sized = [g if g.weights is None else replace(g, weights=abs(g.weights)) for g in groups]
        gaps.fold(state[shares], np.isnan(values), sized, *map(abs, weights))

    evaluate = Mergeable.evaluate

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return the operator's results where enough of the weight is valid."""
        values, gaps = (member.finish(state[part], groups) for member, part in self._parts())
        too_many = gaps > (1 - self.min_valid) * (1 + _ROUNDING)
        return np.where(too_many, missing(self.dtype), values)


def _taken_in(
    groups: Sequence[Groups], factors: np.ndarray | None = None
) -> tuple[Sequence[Groups], np.ndarray | None]:
    """Multiply factors that vary along one axis into that axis's weights, and return both.

    The factors that are returned are None unless they vary along several axes.
    """
    if factors is None or factors.size > max(factors.shape):
        return groups, factors
    a = int(np.argmax(factors.shape))
    weights, along = groups[a].member_weights(), factors.ravel()
    weighted = groups[a].with_weights(weights * along.take(groups[a].members(), mode="clip"))
    return [*groups[:a], weighted, *groups[a + 1 :]], None
