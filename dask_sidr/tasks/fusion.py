"""A query over another query's result, run inside that query's tasks.

The first query folds each slab of its result, while that is still in cache, into the state of
the second. Its chunks are then records of state, which a small second stage merges.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dask_sidr.operators.indexing import Index, as_index, outer, shape_of
from dask_sidr.operators.reducer import Mergeable, NewOutputBuffer, OutputBuffer, Reducer, State
from dask_sidr.planner.axes import Axis, Listed
from dask_sidr.planner.budget import Needs, Scratch
from dask_sidr.planner.groups import Groups, offsets, singles
from dask_sidr.tasks.slabs import fold_values

# While a slab is folded, the state exists three times: the buffer's, the slab's, and their merger.
_COPIES = 3


@dataclass(frozen=True, eq=False)
class Fusion:
    """The second query: its operator, and along each axis its disjoint groups or None."""

    reducer: Mergeable
    axes: tuple[Axis | None, ...]
    slab_bytes: int

    @property
    def dtype(self) -> np.dtype:
        """One group's state, as a record."""
        state = enumerate(self.reducer.start((1,)))
        return np.dtype([(f"f{i}", array.dtype, array.shape[1:]) for i, array in state])

    def needs(self, first: Needs) -> Needs:
        """Those of the first query, once it makes state in place of its result."""
        return replace(
            first,
            output_bytes=_COPIES * self.dtype.itemsize,
            fixed_bytes=first.fixed_bytes + self.reducer.needs.fixed_bytes + self.slab_bytes,
            regrouped=tuple(
                (1 if a.scattered else a.density, a.n_out) if a else None for a in self.axes
            ),
        )

    def n_records(self, a: int, block_edges: np.ndarray) -> np.ndarray:
        """Along one axis, how many groups each of the first query's keyblocks has state for."""
        if not (axis := self.axes[a]):
            return np.diff(block_edges)
        return np.bincount(axis.links(block_edges, 1).split, minlength=len(block_edges) - 1)

    def record_groups(self, a: int, block_edges: np.ndarray) -> Axis | None:
        """Along one axis, which of those records belong to each group."""
        if not (axis := self.axes[a]):
            return None
        links = axis.links(block_edges, 1)
        order = np.argsort(links.block, kind="stable")
        return Listed(len(order), offsets(links.fan_in), order, order + 1)

    def buffer(self, bounds: Iterable[tuple[int, int]]) -> NewOutputBuffer:
        """For a task that finishes part of this box of the first query's result."""
        pairs = zip(self.axes, bounds, strict=True)
        axes = tuple(axis and axis.for_inputs(*at) for axis, at in pairs)
        return partial(_StateBuffer, self.reducer, axes, self.dtype, self.slab_bytes)


class _StateBuffer(OutputBuffer):
    """Stands in for the first query's output, and folds what it is given into the second's state.

    In a reduce task it is also given the state that maps have made, and merges that.
    """

    def __init__(
        self,
        second: Mergeable,
        axes: Sequence[Axis | Groups | None],
        record: np.dtype,
        slab_bytes: int,
        first: Reducer,
        outputs: Sequence[np.ndarray],
        blank: bool,
    ) -> None:
        assert not blank, "the first query has no empty group"
        self.second, self.axes, self.record, self.slab_bytes = second, axes, record, slab_bytes
        # Values are rounded as the first query's result would be, so that no answer changes.
        self.dtype = first.dtype
        self.outputs = [self._groups(*at).outputs for at in enumerate(outputs)]
        self.values = second.start(tuple(map(len, self.outputs)))

    def _groups(self, a: int, outputs: np.ndarray) -> Groups:
        if (axis := self.axes[a]) is None:
            return replace(singles(len(outputs)), outputs=outputs)
        return axis.touching(int(outputs[0]), int(outputs[-1]) + 1).among(outputs)

    def place(self, a: int, outputs: np.ndarray) -> tuple[Groups, Index]:
        groups = self._groups(a, outputs)
        return groups, super().place(a, groups.outputs)

    def put_at(self, places: Sequence[Any], values: Any) -> None:
        groups, index = zip(*places, strict=True)
        if not all(shape_of(groups)):
            return
        state = values
        if not isinstance(values, list):
            state = self.second.start(shape_of(groups))
            fold_values(self.second, state, values, groups, self.slab_bytes, self.dtype)
        self.second.merge(self.values, index, state)

    def block(self, drop: tuple[int, ...]) -> np.ndarray:
        records = np.empty([len(axis) for axis in self.outputs], self.record)
        for field, array in zip(self.record.names or (), self.values, strict=True):
            records[field] = array
        return records


class Merge(Mergeable):
    """Finishes the second query from records of its state."""

    def __init__(self, fusion: Fusion) -> None:
        second = self.second = fusion.reducer
        self.name, self.dtype, self.extra = f"merging {second.name}", second.dtype, second.extra
        self.state_bytes = fusion.dtype.itemsize
        finishing = second.needs.fold_scratch.per_output
        self.fold_scratch = Scratch(_COPIES * self.state_bytes, per_output=finishing)
        self.sizes = [axis.groups(0, axis.n_out).full if axis else None for axis in fusion.axes]

    @property
    def empty(self) -> Any:
        return self.second.empty

    def start(self, shape: tuple[int, ...]) -> State:
        return self.second.start(shape)

    def fold(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        for turn in itertools.product(*map(_turns, groups)):
            index, cells = zip(*turn, strict=True)
            records = values[outer(cells)]
            fields = [np.array(records[field], order="C") for field in values.dtype.names or ()]
            self.second.merge(state, index, fields)

    def join(self, state: State, other: State) -> None:
        self.second.join(state, other)

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        # An operator that skips no NaN needs the groups' sizes in cells, not in records.
        groups = [
            axis if sizes is None else replace(axis, full=sizes[axis.outputs])
            for axis, sizes in zip(groups, self.sizes, strict=True)
        ]
        return self.second.finish(state, groups)


def _turns(groups: Groups) -> list[tuple[Index, Index]]:
    """The groups that have a first cell and where it is, then those with a second, and so on."""
    members, firsts = groups.members(), offsets(groups.sizes)
    having = (np.flatnonzero(groups.sizes > k) for k in range(groups.sizes.max(initial=0)))
    turns = [(some, members[firsts[some] + k]) for k, some in enumerate(having)]
    return [(as_index(some), as_index(at) if (np.diff(at) > 0).all() else at) for some, at in turns]
