"""Work out which cells a Dask layer takes, if it only selects, joins or cuts chunks.

Such a layer's tasks are run on descriptions of chunks in place of their values. Dask treats each
axis on its own there, so one line of chunks along each axis says what the whole layer does.
"""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import Alias, DataNode, List, Task, TaskRef
from dask.utils import M

from dask_sidr.compat import dask as names
from dask_sidr.positions import Positions, as_array, equal, normalised, picked

Chunks = tuple[tuple[int, ...], ...]
EdgesOf = Callable[[str], Sequence[Sequence[int]]]
"""Gives the edges of the chunks along each axis of the Dask array with some name."""


class Untraceable(Exception):
    """Raised when a layer does something that tracing does not know for certain."""


class Selection(NamedTuple):
    """``positions`` of the array ``name``, with its axes arranged, broadcast to ``shape``."""

    name: str
    positions: tuple[Positions, ...]
    axes: tuple[int | None, ...]
    shape: tuple[int, ...]


def require(holds: object) -> None:
    """Raise ``Untraceable`` unless the condition holds."""
    if not holds:
        raise Untraceable


def grid_of(name: str, layer: Mapping) -> tuple[int, ...]:
    """Return how many chunks the layer ``name`` makes along each axis."""
    indexes = [key[1:] for key in layer if isinstance(key, tuple) and key[0] == name]
    require(indexes)
    return tuple(int(i) + 1 for i in max(indexes))


def line(corner: Sequence[int], axis: int, count: int) -> list[tuple[int, ...]]:
    """Return the indexes of ``count`` consecutive chunks along ``axis``, starting at ``corner``."""
    before, first, after = tuple(corner[:axis]), corner[axis], tuple(corner[axis + 1 :])
    return [(*before, i, *after) for i in range(first, first + count)]


def selections(name: str, layer: Mapping, edges_of: EdgesOf) -> tuple[list[Selection], int, Chunks]:
    """Return what a layer takes from each input array, the axis that joins those, and its chunks.

    Raise ``Untraceable`` if it does more than select and concatenate.
    """
    grid, known = grid_of(name, layer), dict[tuple, Selection]()
    corner = (0,) * len(grid)
    runs = [_runs_along(name, layer, edges_of, grid, a) for a in range(len(grid))]
    grid = tuple(map(len, runs))

    def block(index: tuple[int, ...]) -> Selection:
        """Return the selection that makes up the layer's run of chunks at ``index``."""
        if index not in known:
            chosen = [along[i] for along, i in zip(runs, index, strict=True)]
            first = _run(layer[name, *(run.start for run in chosen)], layer, edges_of)
            known[index] = _continued(first, list(map(len, chosen)))
        return known[index]

    lines = [list(map(block, line(corner, a, n))) for a, n in enumerate(grid)]
    chunks = tuple(
        tuple(each.shape[a] // len(run) for each, run in zip(*pair, strict=True) for _ in run)
        for a, pair in enumerate(zip(lines, runs, strict=True))
    )
    mixed = [a for a, along in enumerate(lines) if len({each.name for each in along}) > 1]
    if not mixed:
        return [_joined(block, corner, grid)], 0, chunks
    require(len(mixed) == 1)
    axis, parts, start = mixed[0], [], 0
    for _, run in itertools.groupby(each.name for each in lines[axis]):
        count, first = len(list(run)), (*corner[:axis], start, *corner[axis + 1 :])
        parts.append(_joined(block, first, (*grid[:axis], count, *grid[axis + 1 :])))
        start += count
    return parts, axis, chunks


def _runs_along(
    name: str, layer: Mapping, edges_of: EdgesOf, grid: Sequence[int], axis: int
) -> list[range]:
    """Return the layer's chunks along an axis in runs, of which only the first need be evaluated.

    The tasks of a run index consecutive input chunks of one length alike, and take all of that
    length. A long slice is one run, but for its ends.
    """
    tasks = [layer[name, *index] for index in line((0,) * len(grid), axis, grid[axis])]
    slicings, runs, start = [_slicing(task, layer) for task in tasks], [], 0
    while start < len(tasks):
        stop = start + 1
        if (slicing := slicings[start]) and stop < len(tasks):
            (key, index), first = slicing, _run(tasks[start], layer, edges_of)
            if (own := first.axes[axis]) is not None:
                edges, at = edges_of(key[0])[own], key[1 + own]
                length, before, after = edges[at + 1] - edges[at], key[: 1 + own], key[2 + own :]
                whole = range(edges[at], edges[at + 1])
                is_whole = length > 0 and equal(first.positions[own], whole)
                while (
                    is_whole
                    and stop < len(tasks)
                    and slicings[stop] == ((*before, (at := at + 1), *after), index)
                    and edges[at + 1] - edges[at] == length
                ):
                    stop += 1
        runs.append(range(start, stop))
        start = stop
    return runs


def _slicing(task: object, layer: Mapping) -> tuple[tuple, tuple] | None:
    """Return the key and the index if a task only slices a chunk of another layer, or else None."""
    key: object = task.target if isinstance(task, Alias) else None
    index = ()
    if isinstance(task, Task) and task.func is names.getitem and not task.kwargs:
        key, index = getattr(task.args[0], "key", None), task.args[1]
    is_basic = type(index) is tuple and {slice, int}.issuperset(map(type, index))
    return (key, index) if is_basic and isinstance(key, tuple) and key not in layer else None


def _continued(first: Selection, counts: Sequence[int]) -> Selection:
    """Return the selection of a run that has ``counts`` chunks like its first along each axis."""
    positions = list(first.positions)
    for own, length, count in zip(first.axes, first.shape, counts, strict=True):
        if own is not None and count > 1:
            positions[own] = range(positions[own][0], positions[own][0] + length * count)
    shape = tuple(map(operator.mul, first.shape, counts))
    return first._replace(positions=tuple(positions), shape=shape)


def points_taken(
    name: str, layer: Mapping, edges_of: EdgesOf
) -> tuple[dict[int, np.ndarray], tuple[int, ...]]:
    """Return the points that a layer of Dask's ``vindex`` takes, and how many each chunk has.

    The points are given by their positions along each of the input's axes that has any.
    """
    grid, found, lengths = grid_of(name, layer), dict[int, list[np.ndarray]](), []
    for index in line((0,) * len(grid), 0, grid[0]):
        merge = layer[name, *index]
        require(getattr(merge, "func", None) is names.merge_points)
        order = np.argsort(np.concatenate(merge.args[0]))
        takes = [layer[ref.key] for ref in merge.args[1].args]
        require(all(take.func is names.take_points for take in takes))
        for a, edges in enumerate(edges_of(takes[0].args[0].key[0])):
            if not isinstance(takes[0].args[1][a], slice):
                taken = [t.args[1][a].astype(int) + edges[t.args[0].key[1 + a]] for t in takes]
                found.setdefault(a, []).append(np.concatenate(taken)[order])
        lengths.append(len(order))
    return {a: np.concatenate(parts) for a, parts in found.items()}, tuple(lengths)


def reshaped_chunks(name: str, layer: Mapping) -> Chunks:
    """Return the chunks of a layer of Dask's ``reshape``, whose tasks each name their shape."""
    grid = grid_of(name, layer)
    lines = [[layer[name, *at] for at in line((0,) * len(grid), a, n)] for a, n in enumerate(grid)]
    require(all(getattr(task, "func", None) is M.reshape for along in lines for task in along))
    return tuple(tuple(int(task.args[1][a]) for task in along) for a, along in enumerate(lines))


def _joined(
    block: Callable[[tuple[int, ...]], Selection], corner: tuple[int, ...], grid: Sequence[int]
) -> Selection:
    """Return the one selection that a grid of chunks makes up, or raise ``Untraceable``.

    The grid starts at ``corner``, and ``block`` gives the selection of each chunk.
    """
    first = block(corner)
    positions, shape = list(first.positions), list(first.shape)
    for a, own in enumerate(first.axes):
        along = list(map(block, line(corner, a, grid[a])))
        for each in along[1:]:
            require(each.name == first.name and each.axes == first.axes)
            pairs = enumerate(zip(each.positions, first.positions, strict=True))
            require(all(b == own or equal(*pair) for b, pair in pairs))
        shape[a] = sum(each.shape[a] for each in along)
        if own is not None:
            positions[own] = _end_to_end([each.positions[own] for each in along])
    return Selection(first.name, tuple(positions), first.axes, tuple(shape))


def _end_to_end(several: Sequence[Positions]) -> Positions:
    """Concatenate positions.

    Ranges that continue each other stay a range, which takes no memory.
    """
    filled = [each for each in several if len(each)] or several[:1]
    if len(filled) == 1:
        return filled[0]
    start, second = filled[0][0], filled[0][1] if len(filled[0]) > 1 else filled[1][0]
    whole, done = range(0), 0
    if step := int(second - start):
        whole = range(start, start + step * sum(map(len, filled)), step)
    for each in filled:
        if not isinstance(each, range) or each != whole[done : done + len(each)]:
            return normalised(np.concatenate(list(map(as_array, filled))))
        done += len(each)
    return whole


def _run(task: object, layer: Mapping, edges_of: EdgesOf) -> Any:
    """Evaluate a task with a ``Selection`` in place of each chunk, and return its result."""
    if isinstance(task, TaskRef | Alias):
        key = task.target if isinstance(task, Alias) else task.key
        return _run(layer[key], layer, edges_of) if key in layer else _chunk(key, edges_of)
    if isinstance(task, DataNode):
        return task.value
    if isinstance(task, List):
        return [_run(each, layer, edges_of) for each in task.args]
    if isinstance(task, Task):
        require(not task.kwargs)
        task = (task.func, *task.args)
    if not isinstance(task, tuple) or not task:
        return task
    if isinstance(task[0], str):
        return _run(TaskRef(task), layer, edges_of)
    if not callable(task[0]):
        return task
    return _call(task[0], [_run(each, layer, edges_of) for each in task[1:]])


def _chunk(key: Any, edges_of: EdgesOf) -> Selection:
    """Return the selection of all cells in the Dask chunk with this key."""
    edges = edges_of(key[0])
    box = tuple(normalised(range(e[i], e[i + 1])) for e, i in zip(edges, key[1:], strict=True))
    return Selection(key[0], box, tuple(range(len(box))), tuple(map(len, box)))


def _call(function: Callable, arguments: list) -> object:
    """Apply one of Dask's indexing or joining functions to selections instead of arrays.

    Raise ``Untraceable`` for any other function.
    """
    if isinstance(function, names.LITERAL):
        return function()
    first, *rest = arguments
    if function in (operator.getitem, names.getitem):
        return _indexed(first, rest[0])
    if function is names.take_from_chunk:
        return _indexed(first, rest[0][1])
    if function is np.broadcast_to:
        return _broadcast(first, tuple(rest[0]))
    if function is names.concatenate_shaped:
        grid = tuple(rest[0])
        return _joined(lambda i: first[np.ravel_multi_index(i, grid)], (0,) * len(grid), grid)
    require(function is names.concatenate_and_sort)
    (_, sorter), axis = rest
    grid = tuple(len(first) if a == axis else 1 for a in range(len(first[0].shape)))
    joined = _joined(lambda i: first[i[axis]], (0,) * len(grid), grid)
    return _indexed(joined, (*[slice(None)] * axis, np.argsort(sorter)))


def _indexed(chunk: Selection, index: tuple) -> Selection:
    """Return ``chunk[index]`` as a selection, following NumPy's rules.

    Raise ``Untraceable`` for two lists, or a list with an integer, which would move the axes.
    """
    require(isinstance(chunk, Selection) and isinstance(index, tuple))
    n_lists = sum(isinstance(item, np.ndarray) for item in index)
    require(n_lists + bool(n_lists and any(isinstance(i, int | np.integer) for i in index)) <= 1)
    index += (slice(None),) * (len(chunk.shape) - sum(item is not None for item in index))
    positions, old = list(chunk.positions), zip(chunk.axes, chunk.shape, strict=True)
    shown: list[tuple[int | None, int]] = []
    for item in index:
        if item is None:
            shown.append((None, 1))
            continue
        own, length = next(old)
        if isinstance(item, np.ndarray):
            require(item.ndim == 1 and item.dtype.kind in "iu" and (item >= 0).all())
            chosen: Positions | int = item.astype(np.int64)
        else:
            require(isinstance(item, slice | int | np.integer) and not isinstance(item, bool))
            chosen = range(length)[item]
        if isinstance(chosen, int):
            chosen = range(chosen, chosen + 1)
        else:
            shown.append((own, len(chosen)))
        if own is not None:
            positions[own] = picked(positions[own], normalised(chosen))
    axes, shape = zip(*shown, strict=True) if shown else ((), ())
    return Selection(chunk.name, tuple(positions), axes, shape)


def _broadcast(chunk: Selection, shape: tuple[int, ...]) -> Selection:
    """Return the selection that ``np.broadcast_to(chunk, shape)`` would give."""
    added, positions = len(shape) - len(chunk.shape), list(chunk.positions)
    for own, old, new in zip(chunk.axes, chunk.shape, shape[added:], strict=True):
        if own is not None and old != new:
            positions[own] = picked(positions[own], np.zeros(new, np.int64))
    return Selection(chunk.name, tuple(positions), (*[None] * added, *chunk.axes), shape)
