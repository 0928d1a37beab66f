"""first, last, idxmin, idxmax and runs: operators that follow the order of one axis."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from dask_sidr.kernels import monoids, ordered, runs, workspace
from dask_sidr.operators.algebraic import Algebraic, work_dtype
from dask_sidr.operators.indexing import full_sizes
from dask_sidr.operators.reducer import Mergeable, Setting, State, cells_needed, editing, missing
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.groups import Groups
from dask_sidr.positions import Index, as_index


def present(
    shape: tuple[int, ...], groups: Sequence[Groups], axis: int
) -> tuple[list[Index], np.ndarray, ordered.Geometry]:
    """Return which groups have cells in an array of ``shape``, and where along ``axis`` those lie.

    The results are those groups' index along each axis; the start of each of their index ranges on
    the whole input's axis; and those ranges with the array's shape, in the form that compiled loops
    take. The array is C-ordered, and along all other axes each group is one cell.
    """
    found = [np.flatnonzero(along.sizes) for along in groups]
    along = groups[axis].take(found[axis])
    ptr, starts, stops = (np.array(a, np.int64) for a in (along.ptr, along.starts, along.stops))
    n_outer, lanes = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    geometry = ptr, starts, stops, n_outer, shape[axis], lanes, int(along.origin)
    return list(map(as_index, found)), along.origin + starts, geometry


def _label_dtype(labels: np.dtype) -> np.dtype:
    """Return the 64-bit dtype to cast coordinate labels to, so that int64 holds their bits."""
    labels = labels.newbyteorder("=")
    return np.dtype("f8") if labels.kind == "f" else work_dtype(labels, exact=True)


def _label_bits(length: int, dtype: np.dtype | None, operand: Sequence[np.ndarray]) -> np.ndarray:
    """Return the coordinate labels of an axis, cast to ``dtype`` and viewed as int64.

    ``operand`` holds the array of labels. It is empty, and ``dtype`` None, for an operator that
    returns no labels. The result is then ``length`` zeros.
    """
    bits = np.zeros(length, np.int64)
    if operand:
        bits[:] = operand[0].reshape(-1).astype(dtype).view(np.int64)
    return bits


def truths_of(values: np.ndarray) -> np.ndarray:
    """Return a flat array of bytes that are 1 for true cells, which are neither zero nor NaN."""
    truths = values if values.dtype.kind == "b" else (values > 0) | (values < 0)
    return truths.ravel().view(np.uint8)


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
        """Set up an operator that picks one cell of each group: first, last, idxmin or idxmax.

        ``beats`` says whether a cell replaces the best so far. If the coordinate's dtype ``labels``
        is given, the result is that cell's label and not its value.
        """
        self.name, self.statistic, self.axis = spec.name, statistic, setting.queried.index(True)
        own = setting.native
        self.beats, self.work_dtype = beats, work_dtype(own, exact=True)
        self.label_dtype = None if labels is None else _label_dtype(labels)
        self.dtype = setting.widened(own if labels is None else labels.newbyteorder("="), statistic)
        if self.dtype.kind in "biu" and own.kind in "fmM":
            self.dtype = np.dtype(np.float64)

    def start(self, shape: tuple[int, ...]) -> State:
        """Return the initial arrays for picking one cell of each group, such as its largest.

        They hold the best value so far, its position (-1 for none), its label, and the count of
        valid cells.
        """
        dtype = np.int64 if self.work_dtype.kind in "mM" else self.work_dtype
        return [
            workspace.full(shape, 0, dtype),
            *(workspace.full(shape, n, "i8") for n in (-1, 0, 0)),
        ]

    def fold(
        self, state: State, values: np.ndarray, groups: Sequence[Groups], *operand: np.ndarray
    ) -> None:
        """Update each group's best cell so far in ``state``, such as its first or its largest.

        ``operand`` is empty, or has the coordinate labels of ``values`` along the grouped axis.
        """
        labels = _label_bits(values.shape[self.axis], self.label_dtype, operand)
        flat = workspace.contiguous(values, self.work_dtype).ravel().view(state[0].dtype)
        valid = monoids.is_time if values.dtype.kind in "mM" else monoids.is_number
        choose, skipna = ordered.chooser(self.beats, valid), bool(operand) or self.statistic.skipna
        index, _, geometry = present(values.shape, groups, self.axis)
        with editing(state, index) as part:
            choose(flat, labels, geometry, skipna, *map(np.ravel, part))

    def join(self, state: State, other: State) -> None:
        """Keep in ``state`` the better of its own and ``other``'s candidate cell for each group.

        Better is earlier, later, less or greater, by operator. The counts of valid cells are added.
        """
        wins = (state[1] < 0) | self.beats(other[0], other[1], state[0], state[1])
        wins &= other[1] >= 0
        for array, new in zip(state[:3], other, strict=False):
            np.copyto(array, new, where=wins)
        state[3] += other[3]

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return the value or coordinate label of each group's chosen cell, such as its largest.

        The result is NaN where too few cells are valid.
        """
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

    A task sums up its part of a group as the runs at its two ends and a score for those between, so
    that neighbouring parts can be joined.
    """

    takes_values = False
    fixed_bytes = 8 * math.prod(runs.SPARE_SHAPE)

    def __init__(
        self,
        spec: OperatorSpec,
        statistic: Statistic,
        setting: Setting,
        labels: np.dtype | None = None,
    ) -> None:
        """Set up a statistic of the runs of consecutive true cells, such as the longest one.

        ``labels`` is the dtype of the coordinate, if the result is a run's start or end.
        """
        self.name, self.axis = spec.name, setting.queried.index(True)
        self.rule = runs.rule_of(str(statistic.measure), statistic.min_length, statistic.max_gap)
        self.jumps, self.least = np.array(statistic.jumps, np.int64), statistic.min_count or 0
        # Only floats can be missing. Of other types, a group's size is its number of valid cells.
        counted = self.least and setting.dtype.kind == "f"
        self.counter = Algebraic(spec, statistic, setting) if counted else None
        self.dtype = np.dtype(np.float64 if counted or setting.smallest < self.least else np.int64)
        self.label_dtype = None if labels is None else _label_dtype(labels)
        if labels is not None:
            self.dtype = np.dtype("f8") if labels.kind in "biu" else labels.newbyteorder("=")
        self.fold_scratch = Scratch(7 if counted else 3, per_output=2 * self.state_bytes)

    def start(self, shape: tuple[int, ...]) -> State:
        """Return an empty summary of runs for each group, and counts of valid cells if needed."""
        counts = self.counter.start(shape) if self.counter else []
        return [workspace.full((*shape, runs.n_fields(self.rule)), 0, np.int64), *counts]

    def fold(
        self, state: State, values: np.ndarray, groups: Sequence[Groups], *operand: np.ndarray
    ) -> None:
        """Add the runs of consecutive true cells in ``values`` to each group's partial results.

        ``operand`` is empty, or has the coordinate labels if the result is a run's start or end.
        """
        if self.counter:
            self.counter.fold(state[1:], values, groups)
        labels = _label_bits(values.shape[self.axis], self.label_dtype, operand)
        index, starts, geometry = present(values.shape, groups, self.axis)
        shifts, spare = self.jumps.searchsorted(starts, "right"), np.zeros(runs.SPARE_SHAPE, "i8")
        with editing(state[:1], index) as part:
            runs.fold(truths_of(values), geometry, shifts, labels, self.rule, spare, _rows(part))

    def join(self, state: State, other: State) -> None:
        """Merge the summaries of runs of true cells in ``other`` into those in ``state``.

        They cover neighbouring parts of the same groups, and runs that meet at the border become
        one.
        """
        runs.merge(_rows(other), self.rule, _rows(state))
        if self.counter:
            self.counter.join(state[1:], other[1:])

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return each group's statistic of its runs of true cells, from its summary in ``state``.

        That is a length, a count, or the label of a start or an end. It is missing if too few cells
        are valid, or if there is no run to label.
        """
        runs.close(_rows(state), self.rule, _rows(state))
        values = score = state[0][..., runs.SCORE]
        if self.dtype.kind == "i":
            return score.copy()
        valid = state[-1] if self.counter else full_sizes(groups)
        unknown = valid < self.least
        if self.label_dtype is not None:
            values = state[0][..., runs.LABEL].view(self.label_dtype)
            unknown = unknown | (score == 0)
        return np.where(unknown, missing(self.dtype), values.astype(self.dtype))


def _rows(state: State) -> np.ndarray:
    """Return the summaries of runs of true cells, ``state[0]``, as a view with a row per group."""
    return state[0].reshape(-1, state[0].shape[-1])
