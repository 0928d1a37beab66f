"""Take and put products of per-axis positions, with views wherever they will do."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from dask_sidr.planner.groups import Groups
from dask_sidr.positions import Index as Index
from dask_sidr.positions import as_index as as_index
from dask_sidr.positions import locate as locate
from dask_sidr.positions import outer as outer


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
