"""first, last, idxmin, idxmax and runs: operators that follow the order of one axis."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dask_sidr.kernels import ordered, workspace
from dask_sidr.kernels.ordered import HIGH, LEAD, LOW, RUN_FIELDS, SCORE, TRAIL
from dask_sidr.operators.algebraic import Algebraic, work_dtype
from dask_sidr.operators.indexing import full_sizes
from dask_sidr.operators.reducer import Mergeable, Setting, State, missing
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.groups import Groups
from dask_sidr.positions import as_index, outer


class _Ordered(Mergeable):
    takes_values = False

    def __init__(self, spec: OperatorSpec, statistic: Statistic, setting: Setting) -> None:
        self.name, self.statistic, self.axis = spec.name, statistic, setting.queried.index(True)

    def fold(
        self, state: State, values: np.ndarray, groups: Sequence[Groups], *operand: np.ndarray
    ) -> None:
        # Along the other axes each group is one cell, and only some of them may be here.
        index = [as_index(np.flatnonzero(axis.sizes)) for axis in groups]
        along = groups[self.axis].take(np.flatnonzero(groups[self.axis].sizes))
        part = [np.ascontiguousarray(array[outer(index)]) for array in state]
        self._fold(part, values, (self.axis, along, along.origin), *operand)
        for array, folded in zip(state, part, strict=True):
            if not np.may_share_memory(array, folded):
                array[outer(index)] = folded

    @abstractmethod
    def _fold(self, state: State, values: np.ndarray, where: Any, *operand: np.ndarray) -> None: ...


class Choice(_Ordered):
    """The cell that ``beats`` the others: its value or, with labels as an operand, its label."""

    state_bytes = 32
    fold_scratch = Scratch(per_cell=24, per_output=64)

    def __init__(
        self,
        spec: OperatorSpec,
        statistic: Statistic,
        setting: Setting,
        labels: np.dtype | None = None,
        *,
        beats: str,
    ) -> None:
        super().__init__(spec, statistic, setting)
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

    @property
    def _beats(self) -> Callable:
        return getattr(ordered, self.beats)

    def start(self, shape: tuple[int, ...]) -> State:
        dtype = np.int64 if self.work_dtype.kind in "mM" else self.work_dtype
        return [
            workspace.full(shape, 0, dtype),
            *(workspace.full(shape, n, "i8") for n in (-1, 0, 0)),
        ]

    def _fold(self, state: State, values: np.ndarray, where: Any, *operand: np.ndarray) -> None:
        labels = np.zeros(values.shape[self.axis], np.int64)
        if operand:
            labels[:] = operand[0].reshape(-1).astype(self.label_dtype).view(np.int64)
        values = workspace.contiguous(values, self.work_dtype)
        ordered.choose(
            self._beats, state, values, labels, where, bool(operand) or self.statistic.skipna
        )

    def join(self, state: State, other: State) -> None:
        wins = (state[1] < 0) | self._beats(other[0], other[1], state[0], state[1])
        wins &= other[1] >= 0
        for array, new in zip(state[:3], other, strict=False):
            np.copyto(array, new, where=wins)
        state[3] += other[3]

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        bests, places, marks, counts = state
        labelled, needed = self.label_dtype is not None, self.statistic.min_count or 0
        values = (marks if labelled else bests).view(self.label_dtype or self.work_dtype)
        if labelled and not self.statistic.skipna:
            needed = np.maximum(full_sizes(groups), needed)
        values = values.astype(self.dtype)
        np.copyto(values, missing(self.dtype), where=(places < 0) | (counts < needed))
        return values


class Runs(_Ordered):
    """A split's stretch of each group is summed up, and joined to those of its neighbours."""

    fixed_bytes = ordered.SPARE_BYTES

    def __init__(self, spec: OperatorSpec, statistic: Statistic, setting: Setting) -> None:
        super().__init__(spec, statistic, setting)
        self.jumps, self.least = np.array(statistic.jumps, np.int64), statistic.min_count or 0
        # Only floats can be missing. Of other types, a group's size is its number of valid cells.
        counted = self.least and setting.dtype.kind == "f"
        self.counter = Algebraic(spec, statistic, setting) if counted else None
        self.dtype = np.dtype(np.float64 if counted or setting.smallest < self.least else np.int64)
        self.state_bytes = 8 * RUN_FIELDS + (self.counter.state_bytes if self.counter else 0)
        self.fold_scratch = Scratch(7 if counted else 3, per_output=2 * self.state_bytes)

    @property
    def _rule(self) -> tuple[int, bool, bool]:
        measure = self.statistic.measure
        return self.statistic.min_length, measure == "count", measure == "longest"

    def start(self, shape: tuple[int, ...]) -> State:
        counts = self.counter.start(shape) if self.counter else []
        return [workspace.full((*shape, RUN_FIELDS), 0, np.int64), *counts]

    def fold(
        self, state: State, values: np.ndarray, groups: Sequence[Groups], *operand: np.ndarray
    ) -> None:
        super().fold(state[:1], values, groups)
        if self.counter:
            self.counter.fold(state[1:], values, groups)

    def _fold(self, state: State, values: np.ndarray, where: Any, *operand: np.ndarray) -> None:
        if values.dtype.kind != "b":
            values = (values > 0) | (values < 0)
        _, along, origin = where
        shifts = np.searchsorted(self.jumps, origin + along.starts, "right")
        ordered.fold_runs(self._rule, state[0], np.ascontiguousarray(values), where, shifts)

    def join(self, state: State, other: State) -> None:
        ordered.merge_runs(self._rule, state[0], other[0])
        if self.counter:
            self.counter.join(state[1:], other[1:])

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        low, high, lead, trail, score = (state[0][..., f] for f in (LOW, HIGH, LEAD, TRAIL, SCORE))
        shortest, counted, longest = self._rule
        for length in lead, np.where(lead == high - low, 0, trail):
            worth = (length >= shortest) * (1 if counted else length)
            score = np.maximum(score, worth) if longest else score + worth
        if self.dtype.kind != "f":
            return score
        valid = self.counter.counts(state[1:]) if self.counter else full_sizes(groups)
        return np.where(valid < self.least, np.nan, score)
