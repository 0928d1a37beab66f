"""The interface between an operator, such as a mean, and the planner and tasks that run it.

A *group* is the cells that give one output, such as a tile or a month. A ``Reducer`` computes
results from whole groups. A ``Mergeable`` can also take a group in parts: it *folds* cells into a
partial *state*, *joins* states, and *finishes* the result from the state.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from dask_sidr.operators.indexing import full_sizes, shape_of
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.axes import Axis
from dask_sidr.planner.budget import Needs, Scratch
from dask_sidr.planner.groups import Groups
from dask_sidr.positions import Index, locate, outer

State = list[np.ndarray]
"""Partial results: arrays whose leading axes are those of the groups."""


@dataclass(frozen=True)
class Setting:
    """The facts about an input and its groups that an operator is set up for."""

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
    # The groups of each axis, or None for one without a rule.
    rules: tuple[Axis | None, ...] = ()

    @property
    def native(self) -> np.dtype:
        """Return the input's dtype in this machine's byte order."""
        return self.dtype.newbyteorder("=")

    @property
    def weights(self) -> list[np.ndarray]:
        """The weights that cells have in their groups: an array for each axis that has any."""
        return [rule.weights for rule in self.rules if rule and rule.weights is not None]

    def widened(self, dtype: np.dtype, statistic: Statistic) -> np.dtype:
        """Return the result's ``dtype``, or float64 if that cannot hold a NaN that will be needed.

        One is needed if some group is empty, or has fewer cells than the statistic's ``min_count``.
        """
        short = self.smallest < max(statistic.min_count or 0, 1)
        return np.dtype(np.float64 if short and dtype.kind in "biu" else dtype)


class OutputBuffer:
    """An array of finished results for some of the groups along each axis, filled part by part."""

    def __init__(self, reducer: "Reducer", outputs: Sequence[np.ndarray]) -> None:
        """Prepare to collect an operator's results for some groups, but allocate nothing yet.

        ``outputs`` has those groups' positions along each axis of the whole result.
        """
        self.outputs, self._reducer = outputs, reducer

    @cached_property
    def values(self) -> Any:
        """The array in which the groups' results are collected.

        It is allocated on first use, since a ready one may take its place.
        """
        shape = (*(len(axis) for axis in self.outputs), *self._reducer.extra)
        return np.empty(shape, self._reducer.dtype)

    def put(self, outputs: Sequence[np.ndarray], values: np.ndarray) -> None:
        """Store ``values`` at the outer product of ``outputs``, positions in the whole result."""
        self.put_at([self.place(a, along) for a, along in enumerate(outputs)], values)

    def put_empty(self, outputs: Sequence[np.ndarray]) -> None:
        """Store the result for a group without cells, such as NaN, at these output positions.

        ``outputs`` has positions along each axis of the whole result, and all their combinations
        are filled.
        """
        self.put(outputs, np.asarray(self._reducer.empty))

    def place(self, a: int, outputs: np.ndarray) -> Any:
        """Convert positions along axis ``a`` of the whole result to an index into this buffer."""
        return locate(outputs, self.outputs[a])

    def put_at(self, places: Sequence[Any], values: np.ndarray) -> None:
        """Store ``values`` at the outer product of ``places``, this buffer's index by axis."""
        # A result too large for its dtype becomes infinite, as it would in NumPy.
        with np.errstate(over="ignore"):
            self.values[outer(places)] = values

    def block(self, drop: tuple[int, ...]) -> np.ndarray:
        """Return the results as a Dask chunk, without the axes of length 1 in ``drop``."""
        return self.values.squeeze(drop)


NewOutputBuffer = Callable[["Reducer", Sequence[np.ndarray]], OutputBuffer]


class Reducer(ABC):
    """An operator that is set up for one input, and computes one result for each group."""

    name: str
    # The type of one group's result, and its shape.
    dtype: np.dtype
    extra: tuple[int, ...] = ()
    # The temporaries of ``evaluate``, its result among them.
    scratch = Scratch()
    fixed_bytes = 0
    buffer = OutputBuffer
    # False if its state gains arrays as cells arrive, and so cannot lie in one list with another's.
    has_fixed_state = True
    # For an operator that goes in passes: part of the last pass's result, and its corner.
    earlier: tuple[np.ndarray, tuple[int, ...]]

    @abstractmethod
    def evaluate(self, values: np.ndarray, groups: Sequence[Groups]) -> np.ndarray:
        """Return the operator's result, such as the mean, for each group of cells in ``values``.

        ``groups`` has the groups of each axis. Every group lies wholly in ``values``, and none is
        empty. Along an axis that is ``on_grid``, there is a result for each of the input's cells.
        """

    @property
    def empty(self) -> ArrayLike:
        """The result for a group without cells: NaN or NaT, or zero if the dtype has neither."""
        return missing(self.dtype)

    @property
    def output_bytes(self) -> int:
        """Return the size of one group's result, in bytes."""
        return self.dtype.itemsize * math.prod(self.extra)

    @property
    def needs(self) -> Needs:
        """Return the memory that this operator needs, for the planner."""
        return Needs(self.output_bytes, None, True, self.scratch, Scratch(), self.fixed_bytes)

    def within(self, box: Sequence[range]) -> "Reducer":
        """Return the operator with only the data that a task needs for one box of the result.

        By default there is nothing to leave out, and this returns itself.
        """
        return self

    def after(self, result: np.ndarray, corner: tuple[int, ...]) -> Self:
        """Return a copy of this operator that can look up the ``result`` of its previous pass.

        This is for operators that read the data several times. That result covers a box of the
        outputs, which starts at ``corner``.
        """
        bound = copy.copy(self)
        bound.earlier = result, corner
        return bound


class Mergeable(Reducer):
    """An operator whose partial results can be merged, so that a group need not be in one task."""

    # The temporaries of ``fold`` for each cell, and those of ``finish`` for each output.
    fold_scratch = Scratch()
    # False if ``fold`` must know where its cells are, and so must run in the map.
    takes_values = True

    @abstractmethod
    def start(self, shape: tuple[int, ...]) -> State:
        """Return initial partial results, such as zero sums, for groups of ``shape``."""

    @abstractmethod
    def fold(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        """Accumulate the cells that each group has in ``values`` into its partial results.

        Those are ``state``, such as sums and counts, and are changed in place. A group may have no
        cells here. An operator with further inputs, such as weights, gets them as further
        arguments.
        """

    @abstractmethod
    def join(self, state: State, other: State) -> None:
        """Merge the partial results ``other`` into those of the same groups in ``state``, in place.

        ``state`` must be contiguous.
        """

    @abstractmethod
    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return each group's final result from its partial results, such as a sum and a count.

        ``state`` must cover all the groups' cells, and may be overwritten.
        """

    @cached_property
    def state_bytes(self) -> int:
        """The size in bytes of one group's partial results, such as its sum and count."""
        return sum(array.nbytes for array in self.start((1,)))

    def merge(self, state: State, index: Sequence[Index], other: State) -> None:
        """Merge the partial results ``other`` into the groups at ``index`` in ``state``."""
        with editing(state, index) as part:
            self.join(part, other)

    def folded(self, values: np.ndarray, groups: Sequence[Groups]) -> State:
        """Return new partial results, such as sums, of each group's cells in ``values``."""
        state = self.start(shape_of(groups))
        self.fold(state, values, groups)
        return state

    def evaluate(self, values: np.ndarray, groups: Sequence[Groups]) -> np.ndarray:
        """Return the final result of groups that lie wholly in ``values``, by accumulating them."""
        return self.finish(self.folded(values, groups), groups)

    @property
    def needs(self) -> Needs:
        """The memory that this operator needs, for the planner.

        It covers both ways of handling a group that spans tasks: sending unreduced values, and
        merging partial results.
        """
        scratch = self.scratch | self.fold_scratch | Scratch(per_output=self.state_bytes)
        return Needs(
            self.output_bytes,
            self.state_bytes,
            self.takes_values,
            scratch,
            self.fold_scratch,
            self.fixed_bytes,
        )


@contextmanager
def editing(state: State, index: Sequence[Index]) -> Iterator[State]:
    """Yield the partial results of the groups at ``index`` as contiguous arrays, to be changed.

    On leaving the context, the changes are written back to ``state``.
    """
    where = outer(index)
    part = [np.ascontiguousarray(array[where]) for array in state]
    yield part
    for array, edited in zip(state, part, strict=True):
        if not np.may_share_memory(array, edited):
            array[where] = edited


def cells_needed(
    statistic: Statistic, groups: Sequence[Groups], least: int = 0
) -> int | np.ndarray:
    """Return how many valid cells each group needs for its result not to be NaN.

    That is ``min_count`` or ``least``, whichever is more, and all its cells without ``skipna``.
    """
    least = max(least, statistic.min_count or 0)
    return least if statistic.skipna else np.maximum(full_sizes(groups), least)


def missing(dtype: np.dtype) -> ArrayLike:
    """Return the missing value of ``dtype``: NaN or NaT, or zero if it has neither."""
    if dtype.kind in "mM":
        return dtype.type("NaT", np.datetime_data(dtype)[0])
    return np.nan if dtype.kind in "fcO" else np.zeros((), dtype)


def as_floats(times: np.ndarray) -> np.ndarray:
    """Return the ticks of dates or durations as float64, with NaN for NaT."""
    ticks = times.astype(np.float64)
    ticks[np.isnat(times)] = np.nan
    return ticks


def as_times(ticks: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round float ticks to dates or durations, with NaT for NaN and for what is out of range."""
    held = abs(ticks) < 2.0**63
    times = np.rint(np.where(held, ticks, 0)).astype(np.int64).view(dtype)
    return np.where(held, times, missing(dtype))


def float_like(dtype: np.dtype) -> np.dtype:
    """Return the dtype of a mean: ``dtype`` if it is float or complex, and otherwise float64."""
    return dtype if dtype.kind in "fc" else np.dtype(np.float64)


def exact_float(dtype: np.dtype) -> np.dtype:
    """Return float32 if it holds every value of ``dtype``, and otherwise float64."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def cast_bytes(dtype: np.dtype, to: np.dtype) -> int:
    """Return the temporary bytes for each cell of a cast to ``to``, or 0 if none is needed."""
    return 0 if dtype == to else to.itemsize
