"""Hand an operator its work in slabs, so that its temporaries stay small and in cache."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dask_sidr.kernels import workspace
from dask_sidr.operators.reducer import Mergeable, OutputBuffer, Reducer, State
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.groups import Groups
from dask_sidr.positions import Index, as_index, outer


class PlacedValues(NamedTuple):
    """An array of input values, with their ascending positions in the input along each axis."""

    cells: Sequence[np.ndarray]
    values: np.ndarray


def finish_values(
    reducer: Reducer,
    groups: Sequence[Groups],
    parts: Sequence[PlacedValues],
    buffer: OutputBuffer,
    slab_bytes: int,
) -> None:
    """Apply an operator to groups whose cells all lie in ``parts``, writing to ``buffer``.

    The groups are taken in batches that need about ``slab_bytes`` of memory at most.
    """
    scratch = reducer.needs.scratch
    located = [[_Slab(axis, parts, buffer, a)] for a, axis in enumerate(groups)]
    itemsize = parts[0].values.itemsize
    whole = _view([along[0] for along in located], parts)
    in_place = whole is not None and whole.flags.c_contiguous
    sizes = [(len(axis.cover), axis.tally, len(axis)) for axis in groups]
    if _bytes(sizes, scratch, 0 if in_place else itemsize) > slab_bytes:
        slabs = _divide(groups, scratch, itemsize, slab_bytes)
        located = [
            [_Slab(slab, parts, buffer, a) for slab in along] for a, along in enumerate(slabs)
        ]
    for slab in itertools.product(*located):
        values = _view(slab, parts)
        values = _gather(slab, parts) if values is None else values
        result = reducer.evaluate(values, [along.groups.compact for along in slab])
        buffer.put_at([along.place for along in slab], result)


def fold_values(
    reducer: Mergeable,
    state: State,
    values: np.ndarray,
    groups: Sequence[Groups],
    slab_bytes: int,
    dtype: np.dtype,
    others: Sequence[np.ndarray] = (),
) -> None:
    """Accumulate ``values``, cast to ``dtype``, into the groups' partial results ``state``.

    The values are halved until the temporaries fit in ``slab_bytes``. ``others`` are the operator's
    further inputs, which broadcast against the values.
    """
    scratch, casts = reducer.needs.fold_scratch, values.dtype != dtype
    members = math.prod(axis.tally for axis in groups)
    copy_bytes = values.size * dtype.itemsize * (casts or not values.flags.c_contiguous)
    if scratch.bytes_for(values.size, members, 0) + copy_bytes <= slab_bytes or values.size == 1:
        with np.errstate(over="ignore"):
            values = workspace.contiguous(values, dtype) if casts else values
        reducer.fold(state, values, groups, *others)
        return
    a = next(a for a, length in enumerate(values.shape) if length > 1)
    for lo, hi in itertools.pairwise((0, values.shape[a] // 2, values.shape[a])):
        half = [*groups[:a], groups[a].clip(lo, hi), *groups[a + 1 :]]
        if half[a].tally:
            box = (*[slice(None)] * a, slice(lo, hi))
            parts = [part_of(other, box) for other in others]
            fold_values(reducer, state, values[box], half, slab_bytes, dtype, parts)


def part_of(array: np.ndarray, box: Sequence[slice]) -> np.ndarray:
    """Return ``array[box]``, but whole along the axes over which the array is broadcast."""
    return array[tuple(s if n > 1 else slice(None) for s, n in zip(box, array.shape, strict=False))]


class _Slab:
    """A batch of groups along one axis, with where their cells lie and where their results go."""

    def __init__(
        self, groups: Groups, parts: Sequence[PlacedValues], buffer: OutputBuffer, axis: int
    ) -> None:
        """Locate along ``axis`` some groups' cells in ``parts``, and results in ``buffer``."""
        self.groups, self.length = groups, len(groups.cover)
        self.place = buffer.place(axis, groups.outputs)
        self.routes = [_route(part.cells[axis], groups.cover) for part in parts]


def _route(have: np.ndarray, want: np.ndarray) -> tuple[Index, Index] | None:
    """Return the indexes into ``have`` and into ``want`` of the positions that both contain.

    Return None if they have none in common. Both ascend.
    """
    if have[-1] - have[0] < len(have) and have[0] <= want[0] and want[-1] <= have[-1]:
        return as_index(want - have[0]), slice(0, len(want))
    lo, hi = np.searchsorted(want, (have[0], have[-1] + 1))
    source = np.searchsorted(have, want[lo:hi])
    found = have[source] == want[lo:hi]
    return (as_index(source[found]), as_index(lo + np.flatnonzero(found))) if found.any() else None


def _view(slab: Sequence[_Slab], parts: Sequence[PlacedValues]) -> np.ndarray | None:
    """Return the cells of a batch of groups as a NumPy view of the only array in ``parts``.

    ``slab`` has the batch along each axis. Return None if there are several parts, or if the cells
    are no box that is contiguous beyond its first axis, which leaves kernels their longest vectors.
    """
    index = tuple(route and route[0] for route in (along.routes[0] for along in slab))
    if len(parts) > 1 or not all(isinstance(along, slice) for along in index):
        return None
    values = parts[0].values[index]
    return values if values[:1].flags.c_contiguous else None


def _gather(slab: Sequence[_Slab], parts: Sequence[PlacedValues]) -> np.ndarray:
    """Copy the cells of a batch of groups out of all the arrays in ``parts`` into one array.

    ``slab`` has the batch along each axis.
    """
    values = workspace.empty([along.length for along in slab], parts[0].values.dtype)
    for p, part in enumerate(parts):
        routes = [route for along in slab if (route := along.routes[p])]
        if len(routes) == len(slab):
            source, target = zip(*routes, strict=True)
            values[outer(target)] = part.values[outer(source)]
    return values


def _bytes(sizes: Sequence[tuple[int, int, int]], scratch: Scratch, copy_bytes: int) -> float:
    """Return the memory that an operator needs for one batch of groups.

    ``sizes`` has for each axis the distinct cells, the sum of the groups' sizes, and the number of
    groups. ``copy_bytes`` is the size of a cell if the values must be copied, and else 0.
    """
    cells, members, outputs = (math.prod(column) for column in zip(*sizes, strict=True))
    return cells * copy_bytes + scratch.bytes_for(cells, members, outputs)


def _divide(
    groups: Sequence[Groups], scratch: Scratch, itemsize: int, slab_bytes: int
) -> list[list[Groups]]:
    """Divide each axis's groups into batches, so that any box of batches fits in ``slab_bytes``.

    ``scratch`` is the operator's temporary memory. Each step halves the first axis along which that
    gathers few cells twice.
    """
    extents = [axis.extents() for axis in groups]

    def measure(a: int, length: int) -> tuple[int, int, int]:
        """Return the largest size of a batch if axis ``a`` is taken ``length`` groups at a time.

        That is its distinct cells, the sum of its groups' sizes, and its number of groups.
        """
        firsts, (lows, highs) = np.arange(0, len(groups[a]), length), extents[a]
        members = np.add.reduceat(groups[a].sizes, firsts)
        reach = np.maximum.reduceat(highs, firsts) - np.minimum.reduceat(lows, firsts)
        cells = min(int(np.minimum(members, reach).max()), len(groups[a].cover))
        return cells, int(members.max()), length

    sizes = [(len(axis.cover), axis.tally, len(axis)) for axis in groups]
    while _bytes(sizes, scratch, itemsize) > slab_bytes:
        halves = {a: measure(a, -(-size[2] // 2)) for a, size in enumerate(sizes) if size[2] > 1}
        if not halves:
            break
        waste = {a: h[0] / h[2] / (sizes[a][0] / sizes[a][2]) for a, h in halves.items()}
        a = min(halves, key=lambda a: max(waste[a], 1.1))
        sizes[a] = halves[a]
    return [
        [axis.take(np.arange(lo, min(lo + n, len(axis)))) for lo in range(0, len(axis), n)]
        for axis, (_, _, n) in zip(groups, sizes, strict=True)
    ]
