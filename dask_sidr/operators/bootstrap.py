"""exceeds: what the whole baseline of each series gives, for its own steps and for all others."""

from collections.abc import Sequence

import numpy as np

from dask_sidr.kernels import bootstrap, ranks, workspace
from dask_sidr.operators.indexing import shape_of
from dask_sidr.operators.reducer import Reducer, Setting, exact_float
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.groups import Groups


class Bootstrap(Reducer):
    """Computes quantile thresholds from each series' baseline period, along a new last axis.

    With ``counts``, it gives instead for each step of the baseline how many thresholds that passes
    when its year is replaced by each other year in turn, or the number of years where that is
    unknown.
    """

    def __init__(
        self,
        statistic: Statistic,
        setting: Setting,
        base: bootstrap.Baseline,
        below: bool,
        counts: bool,
    ) -> None:
        """Set up the quantile thresholds of a baseline period, or with ``counts`` their bootstrap.

        ``base`` lists the period's time steps by group and year. ``below`` counts values below a
        threshold, and not above. It chooses the result's dtype and length, and estimates the memory
        needed.
        """
        self.name = "bootstrap" if counts else "thresholds"
        self.base, self.below, self.counts = base, below, counts
        self.q, self.method = statistic.q, ranks.METHODS.index(statistic.method)
        self.axis, self.work_dtype = setting.queried.index(True), exact_float(setting.dtype)
        self.count_dtype = np.min_scalar_type(base.donors.shape[1])
        self.dtype = self.count_dtype if counts else np.dtype(np.float64)
        self.extra = (len(base.dates if counts else base.places),)
        self.scratch = Scratch(self.work_dtype.itemsize, per_output=self.output_bytes)
        self.fixed_bytes = bootstrap.working_bytes(base, self.work_dtype.itemsize)

    def evaluate(self, values: np.ndarray, groups: Sequence[Groups]) -> np.ndarray:
        """Return each series' quantile thresholds over its baseline period, along a last axis.

        If set up for ``counts``, return instead for each time step how many thresholds it passes
        when its year is replaced by each other year in turn.
        """
        series = workspace.contiguous(np.moveaxis(values, self.axis, 0), self.work_dtype)
        out = workspace.empty((*shape_of(groups), *self.extra), self.dtype)
        rows = out.reshape(-1, *self.extra)
        limits = np.empty((0, 0)) if self.counts else rows
        counts = rows if self.counts else np.empty((0, 0), self.count_dtype)
        wanted = ranks.Wanted(np.array([self.q], float), self.method, 1, True)
        columns = series.reshape(len(series), -1)
        bootstrap.compare(columns, self.base, wanted, self.below, limits, counts)
        return out


def exceeding(
    values: np.ndarray,
    limits: np.ndarray,
    counts: np.ndarray,
    inside: np.ndarray,
    below: bool,
    n_years: int,
    dtype: np.dtype,
) -> np.ndarray:
    """Return whether each value is above its threshold (or ``below``), from 0 to 1, or NaN.

    Outside the baseline period that is 0 or 1, by comparison with ``limits``. Where ``inside`` is
    true it is the share of the ``n_years - 1`` bootstrapped thresholds that the value passes, from
    ``counts``, in which ``n_years`` means unknown.
    """
    shape = np.broadcast(values, limits, counts, inside).shape
    shares, flags = workspace.empty(shape, dtype), workspace.empty(shape, bool)
    if not inside.all():
        high, low = (limits, values) if below else (values, limits)
        passes = np.greater(high, low, out=workspace.empty(shape, bool))
        # Both comparisons are false where a value is missing, and 0 / 0 is NaN.
        np.logical_or(passes, np.less_equal(high, low, out=flags), out=flags)
        np.divide(passes, flags, out=shares, dtype=dtype)
    if inside.any():
        where = True if inside.all() else inside
        np.divide(counts, n_years - 1, out=shares, where=where, dtype=dtype)
        np.equal(counts, n_years, out=flags)
        np.copyto(shares, np.nan, where=flags if where is True else flags & inside)
    return shares
