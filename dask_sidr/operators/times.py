"""Statistics of dates and durations. A float cannot hold their 64-bit ticks."""

from collections.abc import Sequence

import numpy as np

from dask_sidr.kernels import monoids, ranks
from dask_sidr.kernels.monoids import TOTAL, Monoid
from dask_sidr.operators.algebraic import Algebraic
from dask_sidr.operators.order import Quantile
from dask_sidr.operators.reducer import Setting, State, as_floats, missing
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.groups import Groups

_HALF = 32
_LOW = 2**_HALF - 1


class TimeTotal(Algebraic):
    """An exact sum, or a mean rounded down to a tick.

    A few dates in nanoseconds overflow 64 bits, so each half of the ticks is summed by itself.
    """

    def __init__(
        self, spec: OperatorSpec, statistic: Statistic, setting: Setting, mean: bool = False
    ) -> None:
        """Set up a sum of dates or durations in integer ticks or, with ``mean``, their mean."""
        super().__init__(spec, statistic, setting)
        self.dtype, self.mean = self.work_dtype, mean
        self.fold_scratch = Scratch(per_cell=25, per_output=64)

    @property
    def _monoids(self) -> tuple[Monoid, ...]:
        """Return two totals: of the high halves of the ticks, and of the low halves."""
        return TOTAL, TOTAL

    def fold(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        """Add the high and the low 32 bits of each group's valid ticks to their own totals."""
        ticks, absent = values.astype(self.work_dtype).view(np.int64), np.isnat(values)
        for (_, part), half in zip(self._parts(state), (ticks >> _HALF, ticks & _LOW), strict=True):
            spans = half.view("m8[ns]")
            spans[absent] = missing(spans.dtype)
            monoids.fold(TOTAL, part, spans, groups)

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return the sum or mean from the two totals, or NaT on overflow or too few cells."""
        high, low, count = state[0] + (state[3] >> _HALF), state[3] & _LOW, state[2]
        least = self.statistic.min_count or 0
        if self.mean:
            n = np.maximum(count.astype(np.int64), 1)
            whole, rest = np.divmod(high, n)
            ticks, least = (whole << _HALF) + ((rest << _HALF) + low) // n, max(least, 1)
            values = ticks.view(self.work_dtype)
        else:
            values = ((high << _HALF) + low).view(self.work_dtype)
            # A sum that the type cannot hold must not wrap round to a plausible duration.
            values[high != high.astype(np.int32)] = missing(self.work_dtype)
        # An anomaly asks for its means as floats.
        values = as_floats(values) if self.dtype.kind == "f" else values
        return self._mask(values, count, least, groups)


def time_spread(spec: OperatorSpec, statistic: Statistic, setting: Setting) -> Algebraic:
    """Return the reducer for the standard deviation of durations, rounded to a tick."""
    reducer = Algebraic(spec, statistic, setting)
    reducer.dtype, reducer.work_dtype = reducer.work_dtype, np.dtype(np.float64)
    reducer.fold_scratch = Scratch(per_cell=17, per_output=48)
    return reducer


class TimeQuantile(Quantile):
    """Quantiles by sorting. One that lies between two values is rounded to a tick."""

    def __init__(self, spec: OperatorSpec, statistic: Statistic, setting: Setting) -> None:
        """Set up quantiles that are computed and returned in the input's own dtype."""
        super().__init__(spec, statistic, setting)
        self.dtype = self.work_dtype = self.out_dtype = setting.dtype.newbyteorder("=")

    def _choose(self) -> str:
        """Return "sort", the only kernel that handles dates and durations."""
        return "sort"

    def from_pairs(
        self, pairs: np.ndarray, counts: np.ndarray, sizes: np.ndarray | int
    ) -> np.ndarray:
        """Return the quantiles between pairs of dates or durations, rounded to a tick."""
        ticks = pairs.view(np.uint64).reshape(*counts.shape, -1, 2)
        low, gap = ticks[..., 0], ticks[..., 1] - ticks[..., 0]
        # A float would round the ticks, so only the distance from the lower value is a float.
        ends = np.stack([np.zeros_like(gap), gap], axis=-1)
        step = ranks.from_pairs(ends, counts, sizes, self.wanted)
        with np.errstate(invalid="ignore"):
            ticks = low + np.where(step >= gap, gap, np.rint(step).astype(np.uint64))
        return np.where(np.isnan(step), missing(self.dtype), ticks.view(self.dtype))
