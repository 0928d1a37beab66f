"""Take and put products of per-axis positions, with views wherever they will do."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from dask_sidr.planner.groups import Groups

Index = slice | np.ndarray


def as_index(positions: np.ndarray) -> Index:
    """A slice for ascending positions that have no gap, or else the positions."""
    if len(positions) and positions[-1] - positions[0] == len(positions) - 1:
        return slice(int(positions[0]), int(positions[-1]) + 1)
    return positions


def locate(positions: np.ndarray, within: np.ndarray) -> Index:
    """Where ascending ``positions`` lie in the ascending ``within``, which has them all."""
    if len(positions) == len(within):
        return slice(0, len(within))
    return as_index(np.searchsorted(within, positions))


def outer(indexes: Sequence[Index]) -> tuple:
    """An index that NumPy applies to each axis on its own."""
    arrays = [a for a, index in enumerate(indexes) if not isinstance(index, slice)]
    if len(arrays) < 2:
        return tuple(indexes)
    mesh = [
        np.arange(index.start, index.stop) if isinstance(index, slice) else index
        for index in indexes[arrays[0] : arrays[-1] + 1]
    ]
    return (*indexes[: arrays[0]], *np.ix_(*mesh), *indexes[arrays[-1] + 1 :])


def shape_of(groups: Sequence[Groups]) -> tuple[int, ...]:
    return tuple(len(axis) for axis in groups)


def full_sizes(groups: Sequence[Groups]) -> np.ndarray:
    """The size of each N-d group, in the smallest array that broadcasts to them all."""
    sizes = [axis.full if np.ptp(axis.full) else axis.full[:1] for axis in groups]
    return math.prod(np.ix_(*sizes), start=np.ones((), np.int64))


def stacks(
    values: np.ndarray, groups: Sequence[Groups]
) -> Iterator[tuple[list[Index], np.ndarray]]:
    """Copy out groups of equal shape together, skipping empty ones.

    Yields their index among ``groups``, and an array with an axis for the groups along each
    axis, followed by an axis for the cells along each.
    """
    n = len(groups)
    for classes in itertools.product(*(_size_classes(axis) for axis in groups)):
        mesh = tuple(
            np.expand_dims(members, [b for b in range(2 * n) if b not in (a, n + a)])
            for a, (_, members) in enumerate(classes)
        )
        yield [as_index(index) for index, _ in classes], values[mesh]


def _size_classes(groups: Groups) -> list[tuple[np.ndarray, np.ndarray]]:
    sizes = np.unique(groups.sizes[groups.sizes > 0])
    indexes = [np.flatnonzero(groups.sizes == size) for size in sizes]
    return [(index, groups.take(index).members().reshape(len(index), -1)) for index in indexes]
