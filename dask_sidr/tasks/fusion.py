"""A query over another query's result, run inside that query's tasks.

The first query folds each slab of its result, while that is still in cache, into the state of
the second. Its chunks are then records of state, which a small second stage merges.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from dask_sidr.expression.nodes import Cellwise, View
from dask_sidr.expression.reading import TreeReader
from dask_sidr.expression.sources import InMemory
from dask_sidr.kernels import workspace
from dask_sidr.operators.indexing import shape_of
from dask_sidr.operators.reducer import Mergeable, NewOutputBuffer, OutputBuffer, Reducer, State
from dask_sidr.planner.axes import Axis, Listed
from dask_sidr.planner.budget import Needs, Scratch
from dask_sidr.planner.groups import Groups, offsets, singles
from dask_sidr.positions import Index, as_index, outer
from dask_sidr.tasks.slabs import fold_values

# While a slab is folded, the state exists three times: the buffer's, the slab's, and their merger.
_COPIES = 3


@dataclass(frozen=True, eq=False)
class Fusion:
    """A second query that runs inside the tasks of the first, whose result it reduces.

    It has an operator, and along each axis disjoint groups or None. ``between`` is any arithmetic
    that makes its input. Each operand of that is the first result.
    """

    reducer: Mergeable
    axes: tuple[Axis | None, ...]
    slab_bytes: int
    between: Cellwise | None = None

    def working_bytes(self, first_itemsize: int) -> int:
        """Return the memory that a second query needs to reduce a first one's result in its tasks.

        It takes a cache-sized part at a time, whose cells have ``first_itemsize`` bytes.
        """
        slabs = 1 + (1 + self.between.dtype.itemsize / first_itemsize if self.between else 0)
        return self.reducer.needs.fixed_bytes + int(slabs * self.slab_bytes)

    @contextmanager
    def input_from(self, values: np.ndarray, dtype: np.dtype) -> Iterator[np.ndarray]:
        """Apply the arithmetic between two fused queries to ``values`` of the first one's result.

        The values are first cast to ``dtype``. The array that is given is valid inside the ``with``
        block.
        """
        assert self.between
        with np.errstate(over="ignore"):
            part = View.of(InMemory(workspace.cast(values, dtype), token="first result"))
        operands = (part,) * len(self.between.parts)
        tree = replace(self.between, parts=operands, shape=part.shape)
        with TreeReader({}, self.slab_bytes // 4) as reader:
            reader.fetch([tree])
            yield reader.evaluate([tree])[0]

    @property
    def dtype(self) -> np.dtype:
        """The structured dtype of one group's partial results for the second, fused query."""
        state = enumerate(self.reducer.start((1,)))
        return np.dtype([(f"f{i}", array.dtype, array.shape[1:]) for i, array in state])

    def n_records(self, a: int, block_edges: np.ndarray) -> np.ndarray:
        """Return how many of the second query's groups each output chunk of the first touches.

        The chunks have the edges ``block_edges`` along axis ``a``. Each keeps a partial result for
        each such group.
        """
        if not (axis := self.axes[a]):
            return np.diff(block_edges)
        return np.bincount(axis.links(block_edges, 1).split, minlength=len(block_edges) - 1)

    def record_groups(self, a: int, block_edges: np.ndarray) -> Axis | None:
        """Return which partial results along axis ``a`` belong to each group of the second query.

        Each chunk of the first query, between ``block_edges``, leaves one for every group that it
        touches. Return None if the second query does not group this axis.
        """
        if not (axis := self.axes[a]):
            return None
        links = axis.links(block_edges, 1)
        order = np.argsort(links.block, kind="stable")
        return Listed(len(order), offsets(links.fan_in), order, order + 1)


def fused_needs(reducer: Reducer, fusions: Sequence[Fusion]) -> Needs:
    """Return an operator's memory needs if later queries reduce its result inside its own tasks.

    It then keeps the partial results of those queries, ``fusions``, in place of its own result.
    """
    regrouped = [
        (max(1 if a.scattered else a.density for a in axes), max(a.n_out for a in axes))
        if all(axes)
        else None
        for axes in zip(*(fusion.axes for fusion in fusions), strict=True)
    ]
    first = reducer.needs
    working = max(fusion.working_bytes(reducer.dtype.itemsize) for fusion in fusions)
    return replace(
        first,
        output_bytes=_COPIES * sum(fusion.dtype.itemsize for fusion in fusions),
        fixed_bytes=first.fixed_bytes + working,
        regrouped=tuple(regrouped),
    )


def state_buffer(fusions: Sequence[Fusion], box: Sequence[range]) -> NewOutputBuffer:
    """Return a factory for an output buffer that reduces a query's results further as they come.

    The buffer keeps only the partial results of the later queries ``fusions``. ``box`` is the part
    of the first query's result that the task works in.
    """
    narrowed = []
    for fusion in fusions:
        pairs = zip(fusion.axes, box, strict=True)
        axes = tuple(axis and axis.for_inputs(side.start, side.stop) for axis, side in pairs)
        narrowed.append(partial(_StateBuffer, replace(fusion, axes=()), axes, fusion.dtype))
    return narrowed[0] if len(narrowed) == 1 else partial(_StateBuffers, narrowed)


class _StateBuffers(OutputBuffer):
    """An output buffer that passes a query's results on to several later queries' accumulators."""

    def __init__(
        self,
        makers: Sequence[NewOutputBuffer],
        first: Reducer,
        outputs: Sequence[np.ndarray],
    ) -> None:
        """Make one accumulating buffer for each later query that reduces the results of ``first``.

        ``outputs`` has along each axis the positions of the results that will be put in.
        """
        self._buffers = [make(first, outputs) for make in makers]

    @property
    def values(self) -> list[State]:
        """The partial results, such as sums and counts, of each later query in this task."""
        return [buffer.values for buffer in self._buffers]

    @values.setter
    def values(self, states: list[State]) -> None:
        """Replace the partial results of each later query in this task."""
        for buffer, state in zip(self._buffers, states, strict=True):
            buffer.values = state

    def place(self, a: int, outputs: np.ndarray) -> list[object]:
        """Return for each later query where the first query's ``outputs`` along axis ``a`` go."""
        return [buffer.place(a, outputs) for buffer in self._buffers]

    def put_at(self, places: Sequence[list[object]], values: np.ndarray | list[State]) -> None:
        """Accumulate the first query's results into each later query, at ``places`` from ``place``.

        If ``values`` is a list, it has partial results for each later query, and those are merged.
        """
        for n, buffer in enumerate(self._buffers):
            part = cast(np.ndarray, values[n] if isinstance(values, list) else values)
            buffer.put_at([along[n] for along in places], part)

    def put_empty(self, outputs: Sequence[np.ndarray]) -> None:
        """Give each later query the first one's result for an empty group, at ``outputs``."""
        for buffer in self._buffers:
            buffer.put_empty(outputs)

    def block(self, drop: tuple[int, ...]) -> list[np.ndarray]:  # type: ignore[override]
        """Return each later query's partial results as a structured array; ``drop`` is unused."""
        return [buffer.block(drop) for buffer in self._buffers]


class _StateBuffer(OutputBuffer):
    """An output buffer that accumulates a query's results into a second query's partial results.

    In a reduce task it is also given the partial results that maps have made, and merges those.
    """

    def __init__(
        self,
        fusion: Fusion,
        axes: Sequence[Axis | Groups | None],
        record: np.dtype,
        first: Reducer,
        outputs: Sequence[np.ndarray],
    ) -> None:
        """Start empty partial results for a second query that reduces the results of ``first``.

        ``axes`` has the second query's groups, and ``record`` is the dtype of one group's partial
        results. ``outputs`` has along each axis the positions of the results that will be put in.
        """
        self.fusion, self.second, self.axes, self.record = fusion, fusion.reducer, axes, record
        # Values are rounded as the first query's result would be, so that no answer changes.
        self.first, self.dtype = first, first.dtype
        self.outputs = [self._groups(*at).outputs for at in enumerate(outputs)]
        self.values = self.second.start(tuple(map(len, self.outputs)))

    def _groups(self, a: int, outputs: np.ndarray) -> Groups:
        """Return the second query's groups among some of the first one's outputs along an axis."""
        if (axis := self.axes[a]) is None:
            return replace(singles(len(outputs)), outputs=outputs)
        return axis.touching(int(outputs[0]), int(outputs[-1]) + 1).among(outputs)

    def place(self, a: int, outputs: np.ndarray) -> tuple[Groups, Index]:
        """Return the second query's groups that the first one's ``outputs`` on axis ``a`` fall in.

        Also return the index of those groups in this buffer's partial results.
        """
        groups = self._groups(a, outputs)
        return groups, super().place(a, groups.outputs)

    def put_at(self, places: Sequence[tuple[Groups, Index]], values: np.ndarray | State) -> None:
        """Accumulate the first query's results into the second's partial results at ``places``.

        ``places`` has what ``place`` gave for each axis. A list of partial results is merged
        instead.
        """
        groups, index = zip(*places, strict=True)
        if not all(shape_of(groups)):
            return
        if isinstance(values, list):
            state = values
        else:
            state, slab_bytes = self.second.start(shape_of(groups)), self.fusion.slab_bytes
            if self.fusion.between:
                with self.fusion.input_from(values, self.dtype) as cells:
                    fold_values(self.second, state, cells, groups, slab_bytes, cells.dtype)
            else:
                fold_values(self.second, state, values, groups, slab_bytes, self.dtype)
        self.second.merge(self.values, index, state)

    def put_empty(self, outputs: Sequence[np.ndarray]) -> None:
        """Give the second query the first one's result for an empty group, at ``outputs``."""
        shape = tuple(map(len, outputs))
        self.put(outputs, np.broadcast_to(np.array(self.first.empty, self.dtype), shape))

    def block(self, drop: tuple[int, ...]) -> np.ndarray:
        """Return the second query's partial results as a structured array, the task's Dask chunk.

        ``drop`` is not used.
        """
        records = np.empty([len(axis) for axis in self.outputs], self.record)
        for field, array in zip(self.record.names or (), self.values, strict=True):
            records[field] = array
        return records


class Merge(Mergeable):
    """The operator that finishes a query from partial results made in an earlier query's tasks."""

    def __init__(self, fusion: Fusion) -> None:
        """Set up the operator that merges partial results of a query that ran inside another."""
        second = self.second = fusion.reducer
        self.name, self.dtype, self.extra = f"merging {second.name}", second.dtype, second.extra
        self.state_bytes = fusion.dtype.itemsize
        finishing = second.needs.fold_scratch.per_output
        self.fold_scratch = Scratch(_COPIES * self.state_bytes, per_output=finishing)
        self.sizes = [axis.groups(0, axis.n_out).full if axis else None for axis in fusion.axes]

    @property
    def empty(self) -> ArrayLike:
        """The result of an empty group."""
        return self.second.empty

    def start(self, shape: tuple[int, ...]) -> State:
        """Return initial partial results, such as zero sums, for this shape of groups."""
        return self.second.start(shape)

    def fold(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        """Merge the partial results in the structured array ``values`` into ``state``, by group."""
        for turn in itertools.product(*map(_turns, groups)):
            index, cells = zip(*turn, strict=True)
            records = values[outer(cells)]
            fields = [np.array(records[field], order="C") for field in values.dtype.names or ()]
            self.second.merge(state, index, fields)

    def join(self, state: State, other: State) -> None:
        """Merge the partial results ``other`` of the same groups into ``state``, in place."""
        self.second.join(state, other)

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return each group's final value from its merged partial results, ``state``."""
        # An operator that skips no NaN needs the groups' sizes in cells, not in records.
        groups = [
            axis if sizes is None else replace(axis, full=sizes[axis.outputs])
            for axis, sizes in zip(groups, self.sizes, strict=True)
        ]
        return self.second.finish(state, groups)


def _turns(groups: Groups) -> list[tuple[Index, Index]]:
    """Return for each k the indexes of the groups that have a k-th cell, and of those cells.

    No group occurs twice in one such pair, so each pair can be merged in one vectorised step.
    """
    members, firsts = groups.members(), offsets(groups.sizes)
    having = (np.flatnonzero(groups.sizes > k) for k in range(groups.sizes.max(initial=0)))
    turns = [(some, members[firsts[some] + k]) for k, some in enumerate(having)]
    return [(as_index(some), as_index(at) if (np.diff(at) > 0).all() else at) for some, at in turns]
