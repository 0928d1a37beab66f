"""Sums, means and spreads of dates and durations. A float cannot hold their 64-bit ticks."""

from collections.abc import Sequence

import numpy as np

from dask_sidr.kernels import monoids
from dask_sidr.operators.algebraic import Algebraic, mean
from dask_sidr.operators.reducer import Setting, State, as_floats, cells_needed, missing
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.groups import Groups

_HALF = 32
_LOW = 2**_HALF - 1


class TimeTotal(Algebraic):
    """An exact sum of durations, or a mean of dates or durations that is rounded down to a tick.

    A few dates in nanoseconds overflow 64 bits, so each half of the ticks is summed by itself.
    """

    def __init__(self, spec: OperatorSpec, statistic: Statistic, setting: Setting) -> None:
        """Set up an exact sum or mean of dates or durations.

        The high and low 32 bits of their integer values are summed apart, so that they cannot
        overflow.
        """
        super().__init__(spec, statistic, setting, (monoids.total, monoids.total))
        self.dtype = self.work_dtype
        self.fold_scratch = Scratch(per_cell=25, per_output=64)

    def fold(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        """Add each group's dates or durations to its sums in ``state``, skipping NaT.

        The high and low 32 bits of their integer values are summed apart, so that they cannot
        overflow.
        """
        ticks, absent = values.astype(self.work_dtype).view(np.int64), np.isnat(values)
        for part, half in (state[:3], ticks >> _HALF), (state[3:], ticks & _LOW):
            spans = half.view("m8[ns]")
            spans[absent] = missing(spans.dtype)
            monoids.fold(monoids.total, part, spans, groups)

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return each group's sum or mean of dates or durations.

        ``state`` holds the high and low halves of each sum apart, so that they cannot overflow. The
        result is NaT if it does not fit, or if too few values are valid.
        """
        high, low, count = state[0] + (state[3] >> _HALF), state[3] & _LOW, state[2]
        is_mean = self.spec.value is mean
        if is_mean:
            n = np.maximum(count.astype(np.int64), 1)
            whole, rest = np.divmod(high, n)
            values = ((whole << _HALF) + ((rest << _HALF) + low) // n).view(self.work_dtype)
        else:
            values = ((high << _HALF) + low).view(self.work_dtype)
            # A sum that the type cannot hold must not wrap round to a plausible duration.
            values[high != high.astype(np.int32)] = missing(self.work_dtype)
        # An anomaly asks for its means as floats.
        values = as_floats(values) if self.dtype.kind == "f" else values
        return self._masked(values, count, cells_needed(self.statistic, groups, int(is_mean)))


def time_spread(spec: OperatorSpec, statistic: Statistic, setting: Setting) -> Algebraic:
    """Return the operator for the standard deviation of durations, rounded to their time unit."""
    reducer = Algebraic(spec, statistic, setting)
    reducer.dtype, reducer.work_dtype = reducer.work_dtype, np.dtype(np.float64)
    reducer.fold_scratch = Scratch(per_cell=17, per_output=48)
    return reducer
