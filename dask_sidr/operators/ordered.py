"""first, last, idxmin, idxmax and runs: operators that follow the order of one axis."""

from collections.abc import Callable, Sequence

import numpy as np

from dask_sidr.kernels import ordered, workspace
from dask_sidr.kernels.ordered import HIGH, LEAD, LOW, RUN_FIELDS, SCORE, TRAIL
from dask_sidr.operators.algebraic import Algebraic, work_dtype
from dask_sidr.operators.indexing import full_sizes
from dask_sidr.operators.reducer import Mergeable, Setting, State, cells_needed, editing, missing
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.groups import Groups
from dask_sidr.positions import Index, as_index


def _present(groups: Sequence[Groups], axis: int) -> tuple[list[Index], Groups]:
    """Return the index of the groups that have cells here, and those groups along ``axis``.

    Along the other axes each group is one cell.
    """
    present = [np.flatnonzero(along.sizes) for along in groups]
    return list(map(as_index, present)), groups[axis].take(present[axis])


class Choice(Mergeable):
    """Picks the cell of each group that ``beats`` the others, such as the first or the largest.

    The result is its value or, with labels as an operand, its label.
    """

    takes_values = False
    state_bytes = 32
    fold_scratch = Scratch(per_cell=24, per_output=64)

    def __init__(
        self,
        spec: OperatorSpec,
        statistic: Statistic,
        setting: Setting,
        labels: np.dtype | None = None,
        *,
        beats: Callable,
    ) -> None:
        """Choose the dtypes. Given the dtype ``labels``, the result is the cell's label."""
        self.name, self.statistic, self.axis = spec.name, statistic, setting.queried.index(True)
        own = setting.dtype.newbyteorder("=")
        self.beats, self.work_dtype = beats, work_dtype(own, exact=True)
        # A label is kept as its 64 bits.
        self.label_dtype = None
        if labels is not None:
            labels = labels.newbyteorder("=")
            self.label_dtype = np.dtype("f8") if labels.kind == "f" else work_dtype(labels, True)
        self.dtype = setting.widened(own if labels is None else labels, statistic)
        if self.dtype.kind in "biu" and own.kind in "fmM":
            self.dtype = np.dtype(np.float64)

    def start(self, shape: tuple[int, ...]) -> State:
        """Return arrays for each group's best value, position (-1 for none), label and count."""
        dtype = np.int64 if self.work_dtype.kind in "mM" else self.work_dtype
        return [
            workspace.full(shape, 0, dtype),
            *(workspace.full(shape, n, "i8") for n in (-1, 0, 0)),
        ]

    def fold(
        self, state: State, values: np.ndarray, groups: Sequence[Groups], *operand: np.ndarray
    ) -> None:
        """Update each group's winner with its cells in ``values``. ``operand`` has any labels."""
        labels = np.zeros(values.shape[self.axis], np.int64)
        if operand:
            labels[:] = operand[0].reshape(-1).astype(self.label_dtype).view(np.int64)
        values = workspace.contiguous(values, self.work_dtype)
        skipna = bool(operand) or self.statistic.skipna
        index, along = _present(groups, self.axis)
        with editing(state, index) as part:
            ordered.choose(
                self.beats, part, values, labels, (self.axis, along, along.origin), skipna
            )

    def join(self, state: State, other: State) -> None:
        """Keep the better of each group's two winners in ``state``, and add up the valid counts."""
        wins = (state[1] < 0) | self.beats(other[0], other[1], state[0], state[1])
        wins &= other[1] >= 0
        for array, new in zip(state[:3], other, strict=False):
            np.copyto(array, new, where=wins)
        state[3] += other[3]

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return each winner's value or label, or NaN where too few cells are valid."""
        bests, places, marks, counts = state
        labelled = self.label_dtype is not None
        values = (marks if labelled else bests).view(self.label_dtype or self.work_dtype)
        # Without skipna, a NaN may be the first or last value, but it leaves no least or largest.
        needed = cells_needed(self.statistic, groups) if labelled else self.statistic.min_count or 0
        values = values.astype(self.dtype)
        np.copyto(values, missing(self.dtype), where=(places < 0) | (counts < needed))
        return values


class Runs(Mergeable):
    """Measures the runs of consecutive true cells in each group.

    A task sums up its stretch of a group as the runs at its two ends and a score for those between,
    so that neighbouring stretches can be joined.
    """

    takes_values = False
    fixed_bytes = ordered.SPARE_BYTES

    def __init__(self, spec: OperatorSpec, statistic: Statistic, setting: Setting) -> None:
        """Note which runs count and how they are measured, and where time jumps."""
        self.name, self.axis = spec.name, setting.queried.index(True)
        self.rule = (
            statistic.min_length,
            statistic.measure == "count",
            statistic.measure == "longest",
        )
        self.jumps, self.least = np.array(statistic.jumps, np.int64), statistic.min_count or 0
        # Only floats can be missing. Of other types, a group's size is its number of valid cells.
        counted = self.least and setting.dtype.kind == "f"
        self.counter = Algebraic(spec, statistic, setting) if counted else None
        self.dtype = np.dtype(np.float64 if counted or setting.smallest < self.least else np.int64)
        self.state_bytes = 8 * RUN_FIELDS + (self.counter.state_bytes if self.counter else 0)
        self.fold_scratch = Scratch(7 if counted else 3, per_output=2 * self.state_bytes)

    def start(self, shape: tuple[int, ...]) -> State:
        """Return an empty summary of runs for each group, and counts of valid cells if needed."""
        counts = self.counter.start(shape) if self.counter else []
        return [workspace.full((*shape, RUN_FIELDS), 0, np.int64), *counts]

    def fold(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        """Add the runs of cells that are neither zero nor NaN to each group's state."""
        if self.counter:
            self.counter.fold(state[1:], values, groups)
        if values.dtype.kind != "b":
            values = (values > 0) | (values < 0)
        index, along = _present(groups, self.axis)
        where = self.axis, along, along.origin
        shifts = np.searchsorted(self.jumps, along.origin + along.starts, "right")
        with editing(state[:1], index) as (runs,):
            ordered.fold_runs(self.rule, runs, np.ascontiguousarray(values), where, shifts)

    def join(self, state: State, other: State) -> None:
        """Join the stretches in ``other`` to their neighbours in ``state``."""
        ordered.merge_runs(self.rule, state[0], other[0])
        if self.counter:
            self.counter.join(state[1:], other[1:])

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return each group's score with its end runs added, or NaN if too few are valid."""
        low, high, lead, trail, score = (state[0][..., f] for f in (LOW, HIGH, LEAD, TRAIL, SCORE))
        shortest, counted, longest = self.rule
        for length in lead, np.where(lead == high - low, 0, trail):
            worth = (length >= shortest) * (1 if counted else length)
            score = np.maximum(score, worth) if longest else score + worth
        if self.dtype.kind != "f":
            return score
        valid = self.counter.counts(state[1:]) if self.counter else full_sizes(groups)
        return np.where(valid < self.least, np.nan, score)
