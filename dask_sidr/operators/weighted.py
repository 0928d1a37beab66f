"""Sums and means in which each cell has a weight."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from dask_sidr.kernels import monoids, weighted, workspace
from dask_sidr.kernels.compiled import read_only
from dask_sidr.kernels.stencil import Stencil, laid_out
from dask_sidr.operators.algebraic import Algebraic
from dask_sidr.operators.reducer import (
    Setting,
    State,
    cast_bytes,
    cells_needed,
    exact_float,
    float_like,
)
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.groups import Groups, offsets

_FLOAT = np.dtype(np.float64)
# Rows are added up first if they are no longer than this, and their ranges are shorter than this.
_LONGEST_LINE, _SHORT_RANGE = 8192, 16


class Weighted(Algebraic):
    """A weighted sum or mean, whose state has the sums of the weighted cells and the weights.

    A cell's weight is its operand, or its weight in its group, or the product of both.

    A sum of integers with integer weights is an exact sum of their products. It states the larger
    costs of the two sums, so that the plan does not depend on the weights. A result in floating
    point has the statistic's ``dtype`` if it has one, and otherwise follows the values.
    """

    takes_values = False

    def __init__(
        self, spec: OperatorSpec, statistic: Statistic, setting: Setting, weights: np.dtype = _FLOAT
    ) -> None:
        """Set up a weighted sum or mean: choose the result's dtype, and estimate the memory.

        ``weights`` is the dtype of the weights.
        """
        super().__init__(spec, statistic, setting, [monoids.weighted_total])
        dtype = setting.native
        self.dtype = dtype if dtype.kind in "mM" else float_like(dtype)
        if statistic.dtype is not None:
            self.dtype = np.dtype(statistic.dtype)
        self.work_dtype = _FLOAT
        self.state_bytes = sum(array.nbytes for array in self.start((1,)))
        cast = cast_bytes(setting.dtype, exact_float(dtype)) + (dtype.kind in "mM")
        self.fold_scratch = Scratch(per_cell=8 + cast, per_output=26)
        product = np.result_type(dtype, weights) if dtype.kind in "biu" else dtype
        self.by_matrix = bool(setting.weights)
        self.fixed_bytes = 3 * 8 * _LONGEST_LINE if self.by_matrix else self.fixed_bytes
        self.whole = spec.exact and product.kind in "biu" and not self.by_matrix
        if self.whole:
            self.work_dtype = np.dtype(np.uint64 if product == np.uint64 else np.int64)
            self.dtype, self.monoids = setting.widened(self.work_dtype, statistic), spec.monoids

    @property
    def empty(self) -> ArrayLike:
        """The result for a group without cells: NaN, or 0 for some sums.

        It is 0 for a sum without ``min_count`` whose weights come with the groups, as in
        regridding.
        """
        is_zero = self.by_matrix and self.spec.exact and not self.statistic.min_count
        return 0 if is_zero else super().empty

    def fold(
        self, state: State, values: np.ndarray, groups: Sequence[Groups], *weights: np.ndarray
    ) -> None:
        """Add each group's valid cells to its weighted sum, sum of weights and count in ``state``.

        ``weights`` is empty, or has an array of the cells' own weights, which multiply any that the
        groups have.
        """
        if self.whole:
            terms = workspace.empty(values.shape, self.work_dtype)
            np.multiply(values, weights[0], out=terms, dtype=self.work_dtype)
            return super().fold(state, terms, groups)
        if self.by_matrix:
            groups, weights = taken_in(groups, weights)
        numbers = self._numbers(values)
        flat, s = laid_out(workspace.contiguous(numbers, exact_float(numbers.dtype)), groups)
        shares = shares_of(s, values.shape, groups, *weights)
        middle, length = groups[len(s.axes) - 1], values.shape[len(s.axes) - 1]
        is_fine = length / 2 <= middle.tally < _SHORT_RANGE * len(middle.starts)
        if self.by_matrix and is_fine and s.lanes == 1 and length <= _LONGEST_LINE:
            line = tuple(workspace.aligned([length], dtype) for dtype in ("f8", "f8", "i8"))
            weighted.by_lines(flat, s, shares, line, *map(np.ravel, state))
        else:
            weighted.by_runs(flat, s, shares, *map(np.ravel, state))

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return the weighted sum or mean, with NaN where too few cells are valid."""
        if self.whole:
            return super().finish(state, groups)
        # The sum of the weights takes the place of the count.
        total, weight, count = state
        with np.errstate(all="ignore"):
            values = self.spec.value(np.where(weight == 0, np.nan, weight), total)
        return self._masked(values, count, cells_needed(self.statistic, groups))


def taken_in(
    groups: Sequence[Groups], factors: tuple[np.ndarray, ...]
) -> tuple[Sequence[Groups], tuple[np.ndarray, ...]]:
    """Move further weights that vary along only one axis into that axis's groups.

    ``factors`` has one array of weights, or none. Return the groups and the factors that are left.
    A loop then need not read a factor for each cell.
    """
    if not factors or factors[0].size > max(factors[0].shape):
        return groups, factors
    a = int(np.argmax(factors[0].shape))
    along = factors[0].ravel().take(groups[a].members(), mode="clip")
    weighted_axis = groups[a].with_weights(groups[a].member_weights() * along)
    return [*groups[:a], weighted_axis, *groups[a + 1 :]], ()


def shares_of(
    s: Stencil, shape: tuple[int, ...], groups: Sequence[Groups], factors: np.ndarray | None = None
) -> weighted.Shares:
    """Return the weights of each group's cells, in the flat form that compiled loops take.

    ``s`` says where the groups lie in an array of ``shape``. ``factors`` are the cells' own further
    weights, which broadcast to that shape.
    """
    middle, *outer = groups[len(s.axes) - 1 :: -1]
    weights, at = middle.weights_by_range()
    period = np.empty(0)
    if factors is not None:
        # Factors that repeat along the first axes are not copied out along them.
        lead = min([len(outer), *(a for a, n in enumerate(factors.shape) if n > 1)])
        period = workspace.contiguous(np.broadcast_to(factors[(0,) * lead], shape[lead:]), _FLOAT)
    return weighted.Shares(
        middle=read_only(weights),
        outer=np.concatenate([np.empty(0), *(along.member_weights() for along in outer)]),
        at=np.concatenate([at, offsets((s.stops - s.starts)[len(at) :])]),
        factors=read_only(period.ravel()),
        rows=np.empty(len(s.rows)),
    )
