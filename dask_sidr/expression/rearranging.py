"""Work out which cells a Dask layer takes, if it only selects, joins or cuts chunks.

Such a layer's tasks are run with a `View` of each input chunk in place of its values. Dask treats
each axis on its own there, so one line of chunks along each axis says what the whole layer does.

An axis that a task adds is treated as a further axis of length 1 of the input, after its real ones.
Broadcasting along it is then a selection that repeats position 0.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.task_spec import Alias, DataNode, List, Task, TaskRef
from dask.utils import M

from dask_sidr.compat import dask as names
from dask_sidr.compat.dask import Chunks
from dask_sidr.expression.nodes import View, one_view
from dask_sidr.expression.sources import DaskChunks
from dask_sidr.positions import Positions, normalised, picked

Slicing = tuple[tuple, tuple]
"""The Dask key of a chunk, and the slices and integers with which a task indexes it."""


class Untraceable(Exception):
    """Raised when a Dask layer cannot with certainty be turned into an expression.

    Its argument, if it has one, is the name of the Dask operation at which the attempt stopped.
    """


def require(holds: object) -> None:
    """Give up turning a Dask layer into an expression unless ``holds`` is true.

    That is done by raising ``Untraceable``.
    """
    if not holds:
        raise Untraceable


def lines_of(name: str, layer: Mapping) -> list[list[Any]]:
    """Return, for each axis of the Dask array ``name``, the tasks for its chunks along that axis.

    Those are the chunks whose index is 0 on every other axis, in order.
    """
    indexes = [key[1:] for key in layer if isinstance(key, tuple) and key[0] == name]
    require(indexes)
    corner = (0,) * len(indexes[0])
    return [
        [layer[name, *corner[:a], i, *corner[a + 1 :]] for i in range(last + 1)]
        for a, last in enumerate(max(indexes))
    ]


@dataclass
class Rearrangement:
    """The Dask layer that makes the array ``name`` by taking cells from other arrays.

    ``source_of`` gives the chunks of the input array with some name. Each method raises
    ``Untraceable`` if the layer does more than that method knows.
    """

    name: str
    layer: Mapping
    source_of: Callable[[str], DaskChunks]

    def selections(self) -> tuple[list[View], int, Chunks]:
        """Work out which cells a Dask layer that slices, joins or rechunks takes from its inputs.

        Return a selection of each input array, the axis along which those are concatenated, and the
        Dask chunks of the result.
        """
        runs = [list(self._runs(*line)) for line in enumerate(lines_of(self.name, self.layer))]
        chunks = tuple(tuple(n for _, lengths in along for n in lengths) for along in runs)
        lines = [[view for view, _ in along] for along in runs]
        mixed = [a for a, line in enumerate(lines) if len({view.source for view in line}) > 1]
        if not mixed:
            first = lines[0][0] if lines else self._run(self.layer[(self.name,)])
            return [_spanning(first, lines)], 0, chunks
        axis = mixed[0]
        groups = (list(group) for _, group in itertools.groupby(lines[axis], lambda v: v.source))
        parts = [_spanning(each[0], [*lines[:axis], each, *lines[axis + 1 :]]) for each in groups]
        return parts, axis, chunks

    def _runs(self, axis: int, tasks: Sequence[object]) -> Iterator[tuple[View, list[int]]]:
        """Yield what the tasks for a row of chunks along ``axis`` select from their input arrays.

        An item is a selection, and the lengths of the result's chunks that it makes up. Tasks that
        pass on consecutive chunks whole give one selection, and only the first of them is
        evaluated. So a long slice is one selection, but for its ends.
        """
        slicings, start = list(map(self._slicing, tasks)), 0
        while start < len(tasks):
            view = self._run(tasks[start])
            own, lengths = view.axes[axis], [view.shape[axis]]
            if chunks := _passed_on(slicings, start, own):
                edges = view.source.edges[own][chunks.start : chunks.stop + 1]
                view = view.along(axis, range(edges[0], edges[-1]))
                lengths = np.diff(edges).tolist()
            yield view, lengths
            start += len(lengths)

    def _slicing(self, task: object) -> Slicing | None:
        """Return ``(key, index)`` if a Dask task only slices another layer's chunk, or None."""
        key: object = task.target if isinstance(task, Alias) else None
        index = ()
        if isinstance(task, Task) and task.func is names.getitem and not task.kwargs:
            key, index = getattr(task.args[0], "key", None), task.args[1]
        is_basic = type(index) is tuple and {slice, int}.issuperset(map(type, index))
        return (
            (key, index) if is_basic and isinstance(key, tuple) and key not in self.layer else None
        )

    def points(self) -> tuple[dict[int, np.ndarray], tuple[int, ...]]:
        """Recover the points that a layer of Dask's ``vindex`` takes from its input array.

        Return their indexes by the input's axis, for the axes that are indexed, and the number of
        points in each chunk of the result.
        """
        found, lengths = dict[int, list[np.ndarray]](), []
        for merge in lines_of(self.name, self.layer)[0]:
            require(getattr(merge, "func", None) is names.merge_points)
            order = np.argsort(np.concatenate(merge.args[0]))
            takes = [self.layer[ref.key] for ref in merge.args[1].args]
            require(all(take.func is names.take_points for take in takes))
            for a, edges in enumerate(self.source_of(takes[0].args[0].key[0]).edges):
                if not isinstance(takes[0].args[1][a], slice):
                    taken = [t.args[1][a].astype(int) + edges[t.args[0].key[1 + a]] for t in takes]
                    found.setdefault(a, []).append(np.concatenate(taken)[order])
            lengths.append(len(order))
        return {a: np.concatenate(parts) for a, parts in found.items()}, tuple(lengths)

    def reshaped_chunks(self) -> Chunks:
        """Return the chunks of the result of Dask's ``reshape``, as its layer's tasks give them."""
        lines = lines_of(self.name, self.layer)
        require(all(getattr(task, "func", None) is M.reshape for line in lines for task in line))
        return tuple(tuple(int(task.args[1][a]) for task in line) for a, line in enumerate(lines))

    def _run(self, task: object) -> Any:
        """Evaluate a Dask task symbolically, to find which input cells its result consists of.

        Each input chunk is replaced by a lazy selection of its cells, so no values are computed.
        """
        if isinstance(task, TaskRef | Alias):
            key = task.target if isinstance(task, Alias) else task.key
            return self._run(self.layer[key]) if key in self.layer else self._chunk(key)
        if isinstance(task, DataNode):
            return task.value
        if isinstance(task, List):
            return list(map(self._run, task.args))
        if isinstance(task, Task):
            require(not task.kwargs)
            task = (task.func, *task.args)
        if not isinstance(task, tuple) or not task:
            return task
        if isinstance(task[0], str):
            return self._run(TaskRef(task))
        return _call(task[0], list(map(self._run, task[1:]))) if callable(task[0]) else task

    def _chunk(self, key: Any) -> View:
        """Return the chunk with this Dask key as a lazy selection of the array that it is in."""
        source = self.source_of(key[0])
        box = tuple(range(e[i], e[i + 1]) for e, i in zip(source.edges, key[1:], strict=True))
        return View(source, box, tuple(range(len(box))))


def _passed_on(slicings: Sequence[Slicing | None], start: int, axis: int) -> range:
    """Return the numbers of the consecutive chunks along ``axis`` that a run of tasks takes whole.

    ``slicings`` has each task's chunk key and index, or None if it does more than slice. The run
    begins at task ``start``, and lasts while the tasks index the next chunk alike. The result is
    empty if the first task does not take its chunk whole along that axis.
    """
    key, index = slicings[start] or ((), ())
    if not key or (axis < len(index) and index[axis] != slice(None)):
        return range(0)
    before, first, after = key[: 1 + axis], key[1 + axis], key[2 + axis :]
    count, most = 1, len(slicings) - start
    while count < most and slicings[start + count] == ((*before, first + count, *after), index):
        count += 1
    return range(first, first + count)


def _spanning(first: View, lines: Sequence[Sequence[View]]) -> View:
    """Join a grid of selections of one array into a single selection, or raise ``Untraceable``.

    ``first`` is the selection at the grid's corner, and ``lines`` has one row of them along each
    axis.
    """
    for a, line in enumerate(lines):
        if (joined := one_view(line, a)) is None:
            raise Untraceable
        first = first.along(a, joined.positions_along(a))
    return first


def _call(function: Callable, arguments: list) -> object:
    """Apply one of Dask's indexing or joining functions to lazy selections instead of to chunks.

    Return the selection that the function would make. Raise ``Untraceable`` for any other function.
    """
    if isinstance(function, names.LITERAL):
        return function()
    first, *rest = arguments
    if function in (operator.getitem, names.getitem):
        return _indexed(first, rest[0])
    if function is names.take_from_chunk:
        return _indexed(first, rest[0][1])
    if function is np.broadcast_to:
        wide = _indexed(first, (None,) * (len(rest[0]) - len(first.axes)))
        sizes = zip(wide.shape, rest[0], strict=True)
        return wide.select([range(n) if n == old else np.zeros(n, np.int64) for old, n in sizes])
    if function is names.concatenate_shaped:
        steps = [math.prod(rest[0][a + 1 :]) for a in range(len(rest[0]))]
        return _spanning(
            first[0], [first[::step][:n] for step, n in zip(steps, rest[0], strict=True)]
        )
    require(function is names.concatenate_and_sort)
    (_, sorter), axis = rest
    return _indexed(one_view(first, axis), (*[slice(None)] * axis, np.argsort(sorter)))


def _indexed(chunk: object, index: tuple) -> View:
    """Return ``chunk[index]`` by NumPy's rules, where ``chunk`` and the result are lazy selections.

    Raise ``Untraceable`` for two lists, or a list with an integer, which would move the axes.
    """
    if not (isinstance(chunk, View) and isinstance(index, tuple)):
        raise Untraceable
    n_lists = sum(isinstance(item, np.ndarray) for item in index)
    require(n_lists + bool(n_lists and any(isinstance(i, int | np.integer) for i in index)) <= 1)
    positions, old, axes = list(chunk.positions), [a for a in chunk.axes if a is not None], []
    for item in index:
        if item is None:
            axes.append(len(positions))
            positions.append(range(1))
            continue
        own = old.pop(0)
        positions[own] = picked(positions[own], _chosen(item, len(positions[own])))
        axes += [] if isinstance(item, int | np.integer) else [own]
    return View(chunk.source, tuple(positions), (*axes, *old))


def _chosen(item: int | slice | np.ndarray, length: int) -> Positions:
    """Return the positions that one item of a NumPy index takes from an axis of this length."""
    if isinstance(item, np.ndarray):
        require(item.ndim == 1 and item.dtype.kind in "iu" and (item >= 0).all())
        return normalised(item.astype(np.int64))
    require(isinstance(item, slice | int | np.integer) and not isinstance(item, bool))
    return normalised(range(length)[item] if isinstance(item, slice) else range(length)[item:][:1])
