"""agg: several operators over one read, with their results as the fields of one array."""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dask_sidr.operators.indexing import shape_of
from dask_sidr.operators.reducer import Mergeable, Reducer, State
from dask_sidr.planner.budget import Needs, Scratch
from dask_sidr.planner.groups import Groups


class Aggregate(Mergeable):
    """Several operators run as one, with a field of a structured array for each result.

    If all of them have partial results that can be merged, it keeps their arrays in one list.
    """

    def __init__(self, members: Sequence[Any]) -> None:
        """Combine the operators ``members``, with a field of a structured dtype for each result."""
        self.members = tuple(members)
        self.name = ", ".join(member.name for member in members)
        self.dtype = np.dtype([(f"f{i}", m.dtype, m.extra) for i, m in enumerate(members)])

    @property
    def needs(self) -> Needs:
        """The memory that the combined operators need, for the planner.

        Their partial and final results add up, and temporaries are shared. If one has no fixed
        number of arrays of partial results, neither merging those nor sending unreduced values is
        offered, so that the operators are run apart.
        """
        needs = [member.needs for member in self.members]
        states = [need.state_bytes for need in needs]
        are_fixed = all(member.has_fixed_state for member in self.members)
        result = Scratch(per_output=self.output_bytes)
        return replace(
            needs[0],
            output_bytes=self.output_bytes,
            state_bytes=None if None in states or not are_fixed else sum(filter(None, states)),
            takes_values=are_fixed and all(need.takes_values for need in needs),
            scratch=functools.reduce(operator.or_, (need.scratch for need in needs), result),
            fold_scratch=functools.reduce(operator.or_, (n.fold_scratch for n in needs), result),
            fixed_bytes=max(need.fixed_bytes for need in needs),
            raw_fixed_bytes=max(need.raw_fixed_bytes for need in needs),
            fold_seconds_per_byte=sum(need.fold_seconds_per_byte for need in needs),
        )

    @property
    def empty(self) -> np.ndarray:
        """The result for a group without cells: a record with each operator's own such result."""
        return self._pack((), (member.empty for member in self.members))

    def within(self, box: Sequence[range]) -> Reducer:
        """Return the operators with only the data that a task needs for one box of the result."""
        members = tuple(member.within(box) for member in self.members)
        return self if members == self.members else Aggregate(members)

    def evaluate(self, values: np.ndarray, groups: Sequence[Groups]) -> np.ndarray:
        """Return a structured array with a field for each operator's result of each group.

        Every group lies wholly in ``values``.
        """
        return self._pack(shape_of(groups), (m.evaluate(values, groups) for m in self.members))

    def start(self, shape: tuple[int, ...]) -> State:
        """Return all operators' initial partial results for groups of ``shape``, in one list."""
        return [array for member in self.members for array in member.start(shape)]

    def fold(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        """Accumulate each group's cells into every operator's partial results in ``state``."""
        for member, part in self._parts():
            member.fold(state[part], values, groups)

    def join(self, state: State, other: State) -> None:
        """Merge each operator's partial results in ``other`` into its own in ``state``."""
        for member, part in self._parts():
            member.join(state[part], other[part])

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Turn every operator's partial results into final ones, as fields of one array."""
        results = (member.finish(state[part], groups) for member, part in self._parts())
        return self._pack(shape_of(groups), results)

    def _parts(self) -> Iterator[tuple[Mergeable, slice]]:
        """Yield each operator with the slice that it owns of the joint list of partial results."""
        ends = itertools.accumulate((len(m.start((0,))) for m in self.members), initial=0)
        slices = itertools.starmap(slice, itertools.pairwise(ends))
        return zip(self.members, slices, strict=True)

    def _pack(self, shape: tuple[int, ...], results: Iterable) -> np.ndarray:
        """Return a structured array of ``shape`` with one of ``results`` in each field."""
        out = np.empty(shape, self.dtype)
        for field, result in zip(self.dtype.names or (), results, strict=True):
            out[field] = result
        return out
