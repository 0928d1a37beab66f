"""What the planner and the tasks need from an operator."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from dask_sidr.operators.indexing import shape_of
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.budget import Needs, Scratch
from dask_sidr.planner.groups import Groups
from dask_sidr.positions import Index, locate, outer

State = list[np.ndarray]
"""Partial results: arrays whose leading axes are those of the groups."""


@dataclass(frozen=True)
class Setting:
    """What an operator is applied to."""

    # The input's type.
    dtype: np.dtype
    # Whether each axis has a rule.
    queried: tuple[bool, ...]
    # The least and the most cells in a group.
    smallest: int
    largest: int
    # How many sliding groups share a cell, along the axis where that is most.
    window: float
    # How much a kernel may take for its own work.
    kernel_bytes: int

    def widened(self, dtype: np.dtype, statistic: Statistic) -> np.dtype:
        """``dtype``, or float64 if it has no NaN and some output must be NaN."""
        short = self.smallest < max(statistic.min_count or 0, 1)
        return np.dtype(np.float64 if short and dtype.kind in "biu" else dtype)


class OutputBuffer:
    """Finished values for a product of output positions, filled in part by part."""

    def __init__(self, reducer: "Reducer", outputs: Sequence[np.ndarray], blank: bool) -> None:
        self.outputs, self._reducer, self._blank = outputs, reducer, blank

    @cached_property
    def values(self) -> Any:
        """Made on first use, since a lone map's output may take its place."""
        shape = (*(len(axis) for axis in self.outputs), *self._reducer.extra)
        values = np.empty(shape, self._reducer.dtype)
        if self._blank:
            values[...] = self._reducer.empty
        return values

    def put(self, outputs: Sequence[np.ndarray], values: Any) -> None:
        self.put_at([self.place(a, along) for a, along in enumerate(outputs)], values)

    def place(self, a: int, outputs: np.ndarray) -> Any:
        """Where some outputs of one axis go. Many slabs share each answer."""
        return locate(outputs, self.outputs[a])

    def put_at(self, places: Sequence[Any], values: Any) -> None:
        # A result too large for its dtype becomes infinite, as it would in NumPy.
        with np.errstate(over="ignore"):
            self.values[outer(places)] = values

    def block(self, drop: tuple[int, ...]) -> np.ndarray:
        """The Dask chunk, without the axes in ``drop``."""
        return self.values.squeeze(drop)


NewOutputBuffer = Callable[["Reducer", Sequence[np.ndarray], bool], OutputBuffer]


class Reducer(ABC):
    """An operator, set up for one input."""

    name: str
    # The type of one group's result, and its shape.
    dtype: np.dtype
    extra: tuple[int, ...] = ()
    # The temporaries of ``evaluate``, its result among them.
    scratch = Scratch()
    fixed_bytes = 0
    buffer = OutputBuffer
    # For an operator that goes in passes: part of the last pass's result, and its corner.
    earlier: tuple[np.ndarray, tuple[int, ...]]

    @abstractmethod
    def evaluate(self, values: np.ndarray, groups: Sequence[Groups]) -> Any:
        """Finish groups that lie wholly in ``values``. None is empty."""

    @property
    def empty(self) -> Any:
        """The result of an empty group."""
        return missing(self.dtype)

    @property
    def output_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.extra)

    @property
    def needs(self) -> Needs:
        return Needs(self.output_bytes, None, True, self.scratch, Scratch(), self.fixed_bytes)

    def after(self, result: np.ndarray, corner: tuple[int, ...]) -> Self:
        bound = copy.copy(self)
        bound.earlier = result, corner
        return bound


class Mergeable(Reducer):
    """An operator with partial state, so that a group need never be in one place."""

    # The size of one group's state.
    state_bytes: int
    # The temporaries of ``fold`` for each cell, and those of ``finish`` for each output.
    fold_scratch = Scratch()
    # False if ``fold`` must know where its cells are, and so must run in the map.
    takes_values = True

    @abstractmethod
    def start(self, shape: tuple[int, ...]) -> State:
        """The state of groups that have seen nothing."""

    @abstractmethod
    def fold(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        """Take in the cells that each group has in ``values``, which may be none.

        An operator with further inputs, such as weights, gets them as further arguments.
        """

    @abstractmethod
    def join(self, state: State, other: State) -> None:
        """Merge ``other`` into the contiguous ``state`` of the same groups."""

    @abstractmethod
    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """The results, from state that has seen every cell. It may be overwritten."""

    def merge(self, state: State, index: Sequence[Index], other: State) -> None:
        """Merge ``other`` into the groups of ``state`` at ``index``."""
        where = outer(index)
        part = [np.ascontiguousarray(array[where]) for array in state]
        self.join(part, other)
        for array, merged in zip(state, part, strict=True):
            if not np.may_share_memory(array, merged):
                array[where] = merged

    def evaluate(self, values: np.ndarray, groups: Sequence[Groups]) -> np.ndarray:
        state = self.start(shape_of(groups))
        self.fold(state, values, groups)
        return self.finish(state, groups)

    @property
    def needs(self) -> Needs:
        scratch = self.scratch | self.fold_scratch | Scratch(per_output=self.state_bytes)
        state = self.state_bytes, self.takes_values
        return Needs(self.output_bytes, *state, scratch, self.fold_scratch, self.fixed_bytes)


def missing(dtype: np.dtype) -> Any:
    """NaN or NaT; zero for types that have neither."""
    if dtype.kind in "mM":
        return dtype.type("NaT", np.datetime_data(dtype)[0])
    return np.nan if dtype.kind in "fcO" else np.zeros((), dtype)


def as_floats(times: np.ndarray) -> np.ndarray:
    """The ticks of dates or durations as float64, with NaN for NaT."""
    ticks = times.astype(np.float64)
    ticks[np.isnat(times)] = np.nan
    return ticks


def as_times(ticks: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The nearest dates or durations; NaT for NaN, and for what ``dtype`` cannot hold."""
    held = abs(ticks) < 2.0**63
    times = np.rint(np.where(held, ticks, 0)).astype(np.int64).view(dtype)
    return np.where(held, times, missing(dtype))


def float_like(dtype: np.dtype) -> np.dtype:
    """The type of a mean."""
    return dtype if dtype.kind in "fc" else np.dtype(np.float64)


def exact_float(dtype: np.dtype) -> np.dtype:
    """float32 if it holds every value of ``dtype``, and float64 otherwise."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def cast_bytes(dtype: np.dtype, to: np.dtype) -> int:
    """The temporary bytes per cell of a cast that is skipped when not needed."""
    return 0 if dtype == to else to.itemsize
