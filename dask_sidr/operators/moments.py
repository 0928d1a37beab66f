"""cov, corr, slope, and var and std with weights: statistics of centred moments."""

from collections.abc import Sequence

import numpy as np

from dask_sidr.errors import SidrValueError
from dask_sidr.kernels import moments, weighted, workspace
from dask_sidr.kernels.moments import COUNT, FIELDS, WEIGHT, XX, XY, YY
from dask_sidr.kernels.stencil import laid_out
from dask_sidr.operators.reducer import (
    Mergeable,
    Setting,
    State,
    cast_bytes,
    cells_needed,
    exact_float,
    float_like,
)
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.operators.weighted import shares_of, taken_in
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.groups import Groups

_FLOAT = np.dtype(np.float64)


class Moments(Mergeable):
    """A statistic of the centred moments of two variables, or of one variable with weights.

    The spec's ``value`` gets the divisor, and the centred sums of xx, yy and xy. A complex operand
    is the second variable with weights as its imaginary part. The groups of a variance may have
    weights of their own, which multiply those of any operand.
    """

    takes_values = False
    fixed_bytes = moments.SPARE_BYTES

    def __init__(
        self, spec: OperatorSpec, statistic: Statistic, setting: Setting, operand: np.dtype = _FLOAT
    ) -> None:
        """Set up a covariance, correlation, slope, or weighted variance or standard deviation.

        ``operand`` is the dtype of the second variable or the weights. Weights that come with the
        groups are refused if they are negative, or given with ``ddof``.
        """
        self.name, self.spec, self.statistic = spec.name, spec, statistic
        self.work_dtype, self.has_both = exact_float(setting.dtype), operand.kind == "c"
        self.operand_dtype = operand if self.has_both else exact_float(operand)
        operand = np.dtype(statistic.dtype) if self.has_both else operand
        copies = cast_bytes(setting.dtype, self.work_dtype) + 2 * self.operand_dtype.itemsize
        self.fold_scratch = Scratch(per_cell=copies, per_output=56)
        self.is_spread = spec.operand == "weights"
        dtypes = [setting.dtype] if self.is_spread else [setting.dtype, operand]
        self.dtype = np.result_type(*(float_like(dtype.newbyteorder("=")) for dtype in dtypes))
        self.by_matrix = bool(setting.weights)
        if self.by_matrix and statistic.ddof:
            raise SidrValueError(f"a weighted {spec.name} has no ddof; leave it out")
        if any((weights < 0).any() for weights in setting.weights):
            raise SidrValueError("the weights of a spread cannot be negative")
        if self.by_matrix and statistic.dtype is not None:
            self.dtype = np.dtype(statistic.dtype)

    def start(self, shape: tuple[int, ...]) -> State:
        """Return zero counts, means and centred sums for each group."""
        return [workspace.full((*shape, FIELDS), 0, np.float64)]

    def fold(
        self, state: State, values: np.ndarray, groups: Sequence[Groups], *operand: np.ndarray
    ) -> None:
        """Add each group's cells to its count, means and centred sums in ``state``, in place.

        ``operand`` has any second array: weights, another variable, or both as complex numbers.
        """
        if self.by_matrix:
            groups, operand = taken_in(groups, operand)
            flat, s = laid_out(workspace.contiguous(values, self.work_dtype), groups)
            shares = shares_of(s, values.shape, groups, *operand)
            return weighted.spreads(flat, s, shares, state[0].reshape(-1, FIELDS))
        paired = moments.weighted_pair if self.has_both else moments.paired
        moments.fold(
            moments.weighted if self.is_spread else paired,
            state[0],
            workspace.cast(values, self.work_dtype),
            operand[0].astype(self.operand_dtype, copy=False),
            groups,
        )

    def join(self, state: State, other: State) -> None:
        """Merge the counts, means and centred sums of ``other`` into those of ``state``."""
        moments.merge(other[0].reshape(-1, FIELDS), state[0].reshape(-1, FIELDS))

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return each group's covariance, variance or the like, from its centred sums in ``state``.

        The result is NaN where too few cells are valid.
        """
        count, weight, xx, yy, xy = (state[0][..., f] for f in (COUNT, WEIGHT, XX, YY, XY))
        with np.errstate(all="ignore"):
            # As in xarray, each degree of freedom takes away the mean weight of a pair.
            divisor = weight - self.statistic.ddof * (weight / count if self.has_both else 1)
            # Rounding can take a sum of squares just below zero.
            xx, yy = np.maximum(xx, 0), np.maximum(yy, 0)
            sums = (None, xx) if self.is_spread else (xx, yy, xy)
            values = self.spec.value(divisor, *sums)
        needed = cells_needed(self.statistic, groups)
        return np.where((divisor > 0) & (count >= needed), values, np.nan)
