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
    """Several reducers run as one, with a field of a structured array for each result.

    If all of them are mergeable, its state is their lists of arrays, concatenated.
    """

    def __init__(self, members: Sequence[Any]) -> None:
        """Make the structured dtype that has one field for each of the reducers ``members``."""
        self.members = tuple(members)
        self.name = ", ".join(member.name for member in members)
        self.dtype = np.dtype([(f"f{i}", m.dtype, m.extra) for i, m in enumerate(members)])

    @property
    def needs(self) -> Needs:
        """Return the members' memory needs combined: states and results add up, temporaries are
        shared.

        With a member whose state is not fixed, they offer neither state nor raw values, so that the
        members are run apart.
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
        """Return the result of an empty group: a record of each member's own."""
        return self._pack((), (member.empty for member in self.members))

    def within(self, box: Sequence[range]) -> Reducer:
        """Return the members as they are sent to a task that finishes a box of the outputs."""
        members = tuple(member.within(box) for member in self.members)
        return self if members == self.members else Aggregate(members)

    def evaluate(self, values: np.ndarray, groups: Sequence[Groups]) -> np.ndarray:
        """Return a structured array of every member's results for whole groups."""
        return self._pack(shape_of(groups), (m.evaluate(values, groups) for m in self.members))

    def start(self, shape: tuple[int, ...]) -> State:
        """Return the members' empty states, concatenated in one list."""
        return [array for member in self.members for array in member.start(shape)]

    def fold(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        """Add the groups' cells to each member's part of the state."""
        for member, part in self._parts():
            member.fold(state[part], values, groups)

    def join(self, state: State, other: State) -> None:
        """Merge each member's part of ``other`` into its part of ``state``."""
        for member, part in self._parts():
            member.join(state[part], other[part])

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return a structured array of the results that the members finish from their states."""
        results = (member.finish(state[part], groups) for member, part in self._parts())
        return self._pack(shape_of(groups), results)

    def _parts(self) -> Iterator[tuple[Mergeable, slice]]:
        """Yield each member with the slice of the list of state arrays that belongs to it."""
        ends = itertools.accumulate((len(m.start((0,))) for m in self.members), initial=0)
        slices = itertools.starmap(slice, itertools.pairwise(ends))
        return zip(self.members, slices, strict=True)

    def _pack(self, shape: tuple[int, ...], results: Iterable) -> np.ndarray:
        """Return a structured array of ``shape`` with one of ``results`` in each field."""
        out = np.empty(shape, self.dtype)
        for field, result in zip(self.dtype.names or (), results, strict=True):
            out[field] = result
        return out
