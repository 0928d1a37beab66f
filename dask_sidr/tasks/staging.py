"""An all-to-all through files, in as many tasks as there are splits and keyblocks.

Each map task reads one box of input, a *split*, and writes one file. The file has the cells that
each keyblock needs of that split, keyblock after keyblock in row-major order. Each reduce task
reads its own range from every file. The files have no header, since the plan says where all lies.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dask_sidr import buffers
from dask_sidr.kernels import workspace
from dask_sidr.planner.axes import Axis
from dask_sidr.planner.groups import Groups, offsets
from dask_sidr.planner.links import Links
from dask_sidr.positions import as_array, as_index, as_indexer, located, outer
from dask_sidr.tasks.fragments import Position
from dask_sidr.tasks.mapping import Split, read_pieces
from dask_sidr.tasks.reducing import Keyblock
from dask_sidr.tasks.scratch import Lease
from dask_sidr.tasks.slabs import PlacedValues, finish_values

# Shorter writes cost more than gathering their cells first.
_RUN_BYTES = 32 << 10


class AxisIndex(NamedTuple):
    """Along one axis, where each output chunk's cells lie in the map tasks' scratch files.

    The arrays have one entry for each row of ``links``, a pair of a map task and a chunk: the cells
    that the task has for that chunk, for the earlier chunks, and for all chunks.
    """

    links: Links
    cells: np.ndarray
    before: np.ndarray
    total: np.ndarray


def _shares(groups: Groups, block_length: int) -> list[np.ndarray]:
    """Return the sorted input positions that each output chunk needs, for the chunks of ``groups``.

    A chunk has ``block_length`` groups along this axis.
    """
    starts = np.flatnonzero(np.diff(groups.outputs // block_length, prepend=-1))
    ends = [*starts[1:], len(groups)]
    return [groups.take(np.arange(lo, hi)).cover for lo, hi in zip(starts, ends, strict=True)]


def _file_of(split: Position) -> str:
    """Return the name of the scratch file that the map task at the index ``split`` writes."""
    return ".".join(map(str, split))


def stage_split(
    splits: Sequence[Split],
    keys: Sequence[tuple],
    index: Position,
    lease: Lease,
    *chunks: np.ndarray,
) -> None:
    """Run a map task that writes its input box to a scratch file, ordered by output chunk.

    Nothing is done if an earlier try has written the file. ``splits`` has the one box, ``index``
    its position, and ``lease`` the folder. ``chunks`` are the Dask chunks that the box needs, and
    ``keys`` are the keys of those.
    """
    (split,), scratch = splits, lease.scratch
    if scratch.has(_file_of(index)):
        return
    segments = split.segments
    values = _room([len(segment.used) for segment in segments], split.trees[0].dtype)
    for piece, arrays in read_pieces(split, dict(zip(keys, chunks, strict=True))):
        pairs = zip(piece, segments, strict=True)
        values[tuple(as_indexer(located(range(p.lo, p.hi), s.used)) for p, s in pairs)] = arrays[0]
    sides = [
        [as_index(np.searchsorted(as_array(segment.used), cells)) for cells in shares]
        for segment in segments
        for shares in [_shares(segment.groups.touching(*segment.bounds), segment.block_length)]
    ]
    parts = (part for box in itertools.product(*sides) for part in _runs(values[outer(box)]))
    with buffers.recycling(2 * split.slab_bytes):
        scratch.write(_file_of(index), parts)


def _room(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Return an uninitialised array, in memory that an earlier task has freed if that fits."""
    return buffers.shared.lend(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def _runs(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield an array's cells in row-major order, as contiguous arrays. Copies stay in cache."""
    if values.flags.c_contiguous or values[0].nbytes < _RUN_BYTES:
        yield workspace.contiguous(values, values.dtype)
    else:
        yield from itertools.chain.from_iterable(map(_runs, values))


def index_files(axes: Sequence[Axis], links: Sequence[Links], *_written: None) -> list[AxisIndex]:
    """Return for each axis where each output chunk's cells lie in the map tasks' scratch files.

    ``_written`` only makes this task wait until all the files are written.
    """
    found = []
    for axis, along in zip(axes, links, strict=True):
        block_length, edges = int(along.block_edges[1]), along.split_edges.tolist()
        groups = (axis.touching(edges[split], edges[split + 1]) for split in along.used)
        cells = [np.array([len(share) for share in _shares(g, block_length)]) for g in groups]
        before = np.concatenate([offsets(counts)[:-1] for counts in cells])
        total = np.repeat([counts.sum() for counts in cells], [len(counts) for counts in cells])
        found.append(AxisIndex(along, np.concatenate(cells), before, total))
    return found


class _Range(NamedTuple):
    """Along one axis, the cells that one output chunk takes from one map task's scratch file.

    ``target`` is their place among the chunk's cells. The file has ``before`` cells ahead of them,
    and ``total`` in all.
    """

    split: int
    target: slice
    before: int
    total: int


def _ranges(index: AxisIndex, block: int) -> list[_Range]:
    """Return along one axis what output chunk ``block`` reads from each scratch file, in order."""
    rows = np.flatnonzero(index.links.block == block)
    targets = itertools.starmap(slice, itertools.pairwise(offsets(index.cells[rows]).tolist()))
    columns = index.links.split[rows].tolist(), targets, index.before[rows].tolist()
    return list(map(_Range, *columns, index.total[rows].tolist()))


def reduce_staged(
    block: Keyblock, dtype: np.dtype, lease: Lease, index: Sequence[AxisIndex]
) -> np.ndarray:
    """Run a reduce task that computes one output chunk from its values in the scratch files.

    The files hold ``dtype`` and are in the folder of ``lease``. ``index`` says where the values lie
    in them.
    """
    groups = [side.axis.groups(side.outputs.start, side.outputs.stop) for side in block.sides]
    values = _room([len(axis.cover) for axis in groups], dtype)
    read_cells = 0
    for box in itertools.product(*map(_ranges, index, block.position)):
        target = values[tuple(side.target for side in box)]
        first_cell = sum(
            math.prod(target.shape[:a]) * side.before * math.prod(s.total for s in box[a + 1 :])
            for a, side in enumerate(box)
        )
        part = target if target.flags.c_contiguous else np.empty_like(target, order="C")
        name = _file_of(tuple(side.split for side in box))
        lease.scratch.read_into(part, name, first_cell * dtype.itemsize)
        if part is not target:
            target[...] = part
        read_cells += part.size
    block.check_cells(read_cells, values.size)
    if block.is_copy:
        return values.squeeze(block.drop)
    filled = [axis.take(np.flatnonzero(axis.sizes)) for axis in groups]
    buffer = block.started(groups)
    if values.size:
        whole = PlacedValues([axis.cover for axis in groups], values)
        with buffers.recycling(2 * block.slab_bytes):
            finish_values(block.reducer, filled, [whole], buffer, block.slab_bytes)
    return buffer.block(block.drop)
