"""The reduce task, which finishes one keyblock, and the combine task that thins its inputs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from dask_sidr.errors import SidrRuntimeError
from dask_sidr.kernels import workspace
from dask_sidr.operators.reducer import Mergeable, NewOutputBuffer, OutputBuffer, Reducer, State
from dask_sidr.planner.axes import Axis
from dask_sidr.planner.groups import Groups
from dask_sidr.positions import ascending, locate
from dask_sidr.tasks.fragments import Fragment, FragmentSet, Position
from dask_sidr.tasks.mapping import Split, map_splits
from dask_sidr.tasks.slabs import PlacedValues, finish_values


class Side(NamedTuple):
    """One axis of an output chunk: its positions, and an object that knows their groups."""

    axis: Axis | Groups
    outputs: range


@dataclass(frozen=True, eq=False)
class Keyblock:
    """What a reduce task needs to know to finish one output chunk.

    The axes in ``drop`` are left out of the chunk. If it ``is_copy``, the cells of its groups are
    that chunk as they are.
    """

    position: Position
    sides: tuple[Side, ...]
    reducer: Reducer
    buffer: NewOutputBuffer
    raw: bool
    slab_bytes: int
    drop: tuple[int, ...]
    is_copy: bool

    def started(self, groups: Sequence[Groups]) -> OutputBuffer:
        """Return a new buffer for this output chunk, with the results of empty groups put in.

        Each is put in exactly once. ``groups`` has the chunk's groups along each axis.
        """
        outputs = [axis.outputs for axis in groups]
        buffer = self.buffer(self.reducer, tuple(outputs))
        for a, axis in enumerate(groups):
            empty = [*outputs[:a], axis.outputs[axis.sizes == 0], *outputs[a + 1 :]]
            if all(map(len, empty)):
                buffer.put_empty(empty)
            outputs[a] = axis.outputs[axis.sizes > 0]
        return buffer

    def check_cells(self, received: int, due: int) -> None:
        """Raise unless an output chunk got exactly as many input cells as its groups have."""
        if received != due:
            raise SidrRuntimeError(
                f"keyblock {self.position} received {received:,} cells where its groups have "
                f"{due:,}, so no result is given; this is a fault in dask_sidr, please report it"
            )


def reduce_keyblock(block: Keyblock, *fragment_sets: FragmentSet) -> np.ndarray:
    """Run a reduce task: compute one output chunk from what the map tasks sent for it."""
    reducer = block.reducer
    groups = [side.axis.groups(side.outputs.start, side.outputs.stop) for side in block.sides]
    finished, regions = _sorted_out(block.position, fragment_sets)
    received = sum(fragment.tally for some in (finished, *regions) for fragment in some)
    block.check_cells(received, math.prod(axis.tally for axis in groups))
    has_empty = any((axis.sizes == 0).any() for axis in groups)
    buffer = block.started(groups)
    if len(finished) == 1 and not regions and not has_empty:
        buffer.values = finished.pop().payload
    for fragment in finished:
        buffer.put(fragment.outputs, cast(np.ndarray, fragment.payload))
    for region in regions:
        outputs = _outputs(region)
        some = [axis.take(at - axis.outputs[0]) for axis, at in zip(groups, outputs, strict=True)]
        if block.raw:
            parts = [PlacedValues(part.cells, cast(np.ndarray, part.payload)) for part in region]
            with workspace.recycling(2 * block.slab_bytes):
                finish_values(reducer, some, parts, buffer, block.slab_bytes)
        else:
            mergeable = cast(Mergeable, reducer)
            buffer.put(
                outputs, mergeable.finish(cast(State, _merged(mergeable, region).payload), some)
            )
    return buffer.block(block.drop)


def map_and_reduce(
    splits: Sequence[Split], keys: Sequence[tuple], block: Keyblock, *chunks: np.ndarray
) -> np.ndarray:
    """Read one input box and compute the one output chunk that it feeds, in a single task.

    ``chunks`` are the Dask chunks that the box needs, and ``keys`` are the keys of those.
    """
    return reduce_keyblock(block, map_splits(splits, keys, *chunks))


def combine(reducer: Mergeable, position: Position, *fragment_sets: FragmentSet) -> FragmentSet:
    """Merge in order several tasks' partial results for the output chunk at ``position``.

    Results that are already final are passed on as they are.
    """
    finished, regions = _sorted_out(position, fragment_sets)
    return FragmentSet({position: [*finished, *(_merged(reducer, region) for region in regions)]})


def _sorted_out(
    position: Position, fragment_sets: Iterable[FragmentSet]
) -> tuple[list[Fragment], list[list[Fragment]]]:
    """Sort what map tasks sent for the output chunk at ``position`` into finished and unfinished.

    Return the finished results, and lists of the rest by the axes along which their groups span
    several tasks.
    """
    regions = defaultdict(list)
    for fragment_set in fragment_sets:
        for fragment in fragment_set.fragments.get(position, ()):
            regions[fragment.cut].append(fragment)
    return regions.pop((False,) * len(position), []), list(regions.values())


def _outputs(region: Sequence[Fragment]) -> tuple[np.ndarray, ...]:
    """Return along each axis the sorted union of the output positions of these partial results."""
    along = zip(*(fragment.outputs for fragment in region), strict=True)
    return tuple(ascending(np.concatenate(positions)) for positions in along)


def _merged(reducer: Mergeable, region: Sequence[Fragment]) -> Fragment:
    """Merge several map tasks' partial results into one that covers all their groups."""
    outputs = _outputs(region)
    state = reducer.start(tuple(len(axis) for axis in outputs))
    for fragment in region:
        index = [locate(part, axis) for part, axis in zip(fragment.outputs, outputs, strict=True)]
        reducer.merge(state, index, cast(State, fragment.payload))
    return Fragment(outputs, region[0].cut, sum(f.tally for f in region), state)
