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
    """One axis of a keyblock: its output positions, and an object that knows their groups."""

    axis: Axis | Groups
    outputs: range


@dataclass(frozen=True, eq=False)
class Keyblock:
    """A reduce task's own piece of the plan. The axes in ``drop`` are left out of its chunk.

    If it ``is_copy``, the cells of its groups are that chunk as they are.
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
        """Return the keyblock's buffer, which has been given each empty group's result once."""
        outputs = [axis.outputs for axis in groups]
        buffer = self.buffer(self.reducer, tuple(outputs))
        for a, axis in enumerate(groups):
            empty = [*outputs[:a], axis.outputs[axis.sizes == 0], *outputs[a + 1 :]]
            if all(map(len, empty)):
                buffer.put_empty(empty)
            outputs[a] = axis.outputs[axis.sizes > 0]
        return buffer

    def check_cells(self, received: int, due: int) -> None:
        """Raise unless the keyblock has received exactly the cells that its groups have."""
        if received != due:
            raise SidrRuntimeError(
                f"keyblock {self.position} received {received:,} cells where its groups have "
                f"{due:,}, so no result is given; this is a fault in dask_sidr, please report it"
            )


def reduce_keyblock(block: Keyblock, *fragment_sets: FragmentSet) -> np.ndarray:
    """Finish one block of the output from the fragments that the map tasks made for it."""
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
    """Read a split and finish the one keyblock that it feeds, in a single task."""
    return reduce_keyblock(block, map_splits(splits, keys, *chunks))


def combine(reducer: Mergeable, position: Position, *fragment_sets: FragmentSet) -> FragmentSet:
    """Merge some of a keyblock's partial states, in the order given."""
    finished, regions = _sorted_out(position, fragment_sets)
    return FragmentSet({position: [*finished, *(_merged(reducer, region) for region in regions)]})


def _sorted_out(
    position: Position, fragment_sets: Iterable[FragmentSet]
) -> tuple[list[Fragment], list[list[Fragment]]]:
    """Return a keyblock's finished fragments, and the rest grouped by the axes that cut them."""
    regions = defaultdict(list)
    for fragment_set in fragment_sets:
        for fragment in fragment_set.fragments.get(position, ()):
            regions[fragment.cut].append(fragment)
    return regions.pop((False,) * len(position), []), list(regions.values())


def _outputs(region: Sequence[Fragment]) -> tuple[np.ndarray, ...]:
    """Return along each axis the output positions that some of these fragments have."""
    along = zip(*(fragment.outputs for fragment in region), strict=True)
    return tuple(ascending(np.concatenate(positions)) for positions in along)


def _merged(reducer: Mergeable, region: Sequence[Fragment]) -> Fragment:
    """Return one fragment with the merged state of several."""
    outputs = _outputs(region)
    state = reducer.start(tuple(len(axis) for axis in outputs))
    for fragment in region:
        index = [locate(part, axis) for part, axis in zip(fragment.outputs, outputs, strict=True)]
        reducer.merge(state, index, cast(State, fragment.payload))
    return Fragment(outputs, region[0].cut, sum(f.tally for f in region), state)
