"""The reducer of operators that are some monoids and a last step, such as a mean."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from toolz import partition

from dask_sidr.kernels import masking, monoids, workspace
from dask_sidr.kernels.monoids import WITH_EXTRA, Monoid, total
from dask_sidr.operators import reducer
from dask_sidr.operators.reducer import Mergeable, Setting, State, cast_bytes, cells_needed, missing
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.groups import Groups, singles

# Below this overlap, adding each window up afresh is quicker than sliding.
_SLIDE_FROM = 4
# For each cell: itself as float64, one temporary, and what a transform returns.
_TRANSFORM_BYTES = 24
_FLOAT = np.dtype(np.float64)
_COUNT_DTYPES = np.int8, np.int16, np.int32, np.int64


def sum_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype of a sum: 64-bit for booleans and integers, and otherwise the same."""
    return np.dtype({"b": np.int64, "i": np.int64, "u": np.uint64}.get(dtype.kind, dtype))


def mean(n: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Divide the totals by the counts ``n`` in place, and return them."""
    return np.divide(totals, n, out=totals)


class Algebraic(Mergeable):
    """An operator that is a formula of a few running totals or extremes (monoids), such as a mean.

    Its partial results are three arrays for each monoid: the total, extreme or mean; any sum of
    squares or of weights; and the count of valid cells.
    """

    def __init__(
        self, spec: OperatorSpec, statistic: Statistic, setting: Setting, own: Sequence[Monoid] = ()
    ) -> None:
        """Set up an operator made of totals or extremes, such as a mean, for one input.

        It chooses the dtypes and estimates the memory needed. ``own``, if given, are the functions
        that accumulate those totals, in place of ``spec.monoids``.
        """
        self.name, self.statistic, self.spec = spec.name, statistic, spec
        self.monoids, self.dtype = own or spec.monoids, spec.dtype(setting.native)
        if spec.empty is None:
            self.dtype = setting.widened(self.dtype, statistic)
        self.work_dtype = _FLOAT if spec.transform else work_dtype(setting.native, spec.exact)
        self.count_dtype = next(t for t in _COUNT_DTYPES if setting.largest <= np.iinfo(t).max)
        cast = _TRANSFORM_BYTES if spec.transform else cast_bytes(setting.dtype, self.work_dtype)
        self.fold_scratch = Scratch(cast, per_output=10 if spec.in_place else 26)
        self.slides = setting.window >= _SLIDE_FROM
        self.slides_values = sum(setting.queried) == 1 and self.work_dtype.kind not in "mM"
        if self.slides:
            # Sliding holds the suffixes of one window. Where it slides over states and not
            # over values, it also holds the states before and after each axis.
            states = 1 if self.slides_values else 3
            suffix_bytes = (setting.largest + 3) * monoids.SLIDE_LANES * self.state_bytes
            if self.slides_values and suffix_bytes <= setting.kernel_bytes // 4:
                self.fixed_bytes, states = suffix_bytes, 0
            self.scratch = Scratch(per_cell=states * self.state_bytes + cast)

    @property
    def empty(self) -> ArrayLike:
        """The result for a group without cells: NaN, or the operator's own, like a count of 0."""
        return missing(self.dtype) if self.spec.empty is None else self.spec.empty

    def _start(self, monoid: Monoid, shape: tuple[int, ...]) -> State:
        """Return the initial arrays for accumulating one total or extreme (``monoid``) by group.

        They are the values, any sums of squares or of weights, and the counts of valid cells.
        """
        dtype = np.dtype(np.int64) if self.work_dtype.kind in "mM" else self.work_dtype
        if monoid in (total, *WITH_EXTRA) and dtype.kind == "f":
            dtype = _FLOAT
        mains = workspace.full(shape, monoids.identity(monoid, dtype), dtype)
        extras = workspace.full(shape if monoid in WITH_EXTRA else (*shape, 0), 0, np.float64)
        return [mains, extras, workspace.full(shape, 0, self.count_dtype)]

    def start(self, shape: tuple[int, ...]) -> State:
        """Return the initial totals or extremes, and counts, for groups of ``shape``."""
        return [array for monoid in self.monoids for array in self._start(monoid, shape)]

    def _numbers(self, values: np.ndarray) -> np.ndarray:
        """Return the values to accumulate, after any transform of the operator's, such as a log.

        Dates and durations become floats first, if the operator works in floats.
        """
        if values.dtype.kind in "mM" and self.work_dtype.kind not in "mM":
            values = reducer.as_floats(values)
        if self.spec.transform is None:
            return values
        with np.errstate(all="ignore"):
            return self.spec.transform(values.astype(np.float64))

    def fold(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        """Accumulate each group's valid cells into its totals or extremes in ``state``."""
        values = self._numbers(values)
        if values.dtype.kind == "b" and self.monoids == (total,):
            values = values.view(np.uint8)  # Counted without widening.
        else:
            values = workspace.cast(values, self.work_dtype)
        for monoid, part in zip(self.monoids, partition(3, state), strict=True):
            monoids.fold(monoid, part, values, groups)

    def join(self, state: State, other: State) -> None:
        """Merge the partial totals or extremes ``other`` into those of ``state``, in place."""
        for parts in zip(self.monoids, partition(3, state), partition(3, other), strict=True):
            monoids.merge(*parts)

    def evaluate(self, values: np.ndarray, groups: Sequence[Groups]) -> np.ndarray:
        """Return the statistic, such as a mean, of groups that lie wholly in ``values``.

        Windows that overlap a lot are computed by sliding, and not each afresh.
        """
        sliding = [a for a, axis in enumerate(groups) if axis.sliding and self.slides]
        if not sliding:
            return super().evaluate(values, groups)
        if self.slides_values:
            cells = [[workspace.cast(self._numbers(values), self.work_dtype)]] * len(self.monoids)
        else:
            rest = [singles(values.shape[a]) if a in sliding else g for a, g in enumerate(groups)]
            cells = list(partition(3, self.folded(values, rest)))
        for a in sliding:
            runs = groups[a].runs(values.shape[a])
            cells = [
                monoids.slide(monoid, functools.partial(self._start, monoid), part, a, runs)
                for monoid, part in zip(self.monoids, cells, strict=True)
            ]
        return self.finish([array for part in cells for array in part], groups)

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return each group's statistic, such as a mean, from its totals or extremes in ``state``.

        The result is NaN where too few cells are valid.
        """
        spec, ddof, count = self.spec, self.statistic.ddof, state[2]
        least = max(spec.least, math.floor(ddof) + 1 if ddof else 0)
        needed = cells_needed(self.statistic, groups, least)
        are_floats = state[0].dtype.char in "fd" and self.dtype.char in "fd"
        if spec.value is mean and are_floats and self.statistic.skipna:
            # One compiled pass divides, masks and casts.
            out = workspace.empty(count.shape, self.dtype)
            masking.means(state[0].ravel(), count.ravel(), int(needed), out.ravel())
            return out
        parts = zip(self.monoids, partition(3, state), strict=True)
        arrays = [array for monoid, part in parts for array in part[: 1 + (monoid in WITH_EXTRA)]]
        with np.errstate(all="ignore"):
            values = spec.value(count - np.float64(ddof) if ddof else count, *arrays)
        return self._masked(values, count, needed)

    def _masked(self, values: np.ndarray, count: np.ndarray, needed: ArrayLike) -> np.ndarray:
        """Return the results ``values`` with NaN or NaT where ``count`` is below ``needed``.

        They are converted to dates or durations if the operator gives those, and are not masked if
        it gives integers. ``values`` may be overwritten.
        """
        if self.dtype.kind in "mM":
            floats = values.dtype.kind == "f"
            values = reducer.as_times(values, self.dtype) if floats else values.view(self.dtype)
        if not np.any(needed) or self.dtype.kind in "biu":
            return values
        if values.dtype.kind in "iu":
            values = values.astype(self.dtype)
        if (few := np.less(count, needed)).any():
            np.copyto(values, missing(self.dtype), where=few)
        return values


class Truth(Algebraic):
    """The operators ``any`` and ``all``: whether a group's largest or least magnitude is not 0."""

    def __init__(self, spec: OperatorSpec, statistic: Statistic, setting: Setting) -> None:
        """Set up ``any`` or ``all``, which is boolean, or float64 if ``min_count`` can give NaN."""
        numbers = setting.dtype if setting.dtype.kind == "f" else np.dtype(np.float32)
        super().__init__(spec, statistic, replace(setting, dtype=numbers))
        self.dtype = np.dtype(np.float64 if statistic.min_count else bool)
        self.scratch = Scratch(self.scratch.per_cell + 16)
        self.fold_scratch = Scratch(16, per_output=26)

    @property
    def empty(self) -> ArrayLike:
        """The result for a group without cells: False for any, True for all, NaN with min_count."""
        return np.nan if self.statistic.min_count else bool(self.spec.empty)

    def _numbers(self, values: np.ndarray) -> np.ndarray:
        """Return numbers that are above zero for true cells, and NaN for cells to skip."""
        return abs(values) if values.dtype.kind == "f" and self.statistic.skipna else values != 0

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return ``any`` or ``all`` of each group, from its largest or least magnitude.

        The result is NaN where a group has fewer than ``min_count`` valid cells.
        """
        least, truth = self.statistic.min_count, state[0] > 0
        return np.where(state[2] < least, np.nan, truth) if least else truth


class Divisor(Algebraic):
    """A standard deviation to divide by, which is NaN where a group has no spread.

    The mean of a constant may be off by a rounding error, and that error over zero is infinite.
    """

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return each group's standard deviation, with NaN in place of zero."""
        deviation = super().finish(state, groups)
        deviation[deviation == 0] = np.nan
        return deviation


def work_dtype(dtype: np.dtype, exact: bool) -> np.dtype:
    """Return the dtype in which kernels process values of ``dtype``.

    Integers stay integers if ``exact``, and otherwise become floats.
    """
    if dtype.kind in "mM":
        return dtype
    if dtype.kind == "c":
        return np.dtype(np.complex128)
    if dtype.kind in "biu" and exact:
        return sum_dtype(dtype)
    return reducer.exact_float(dtype)
