"""The shapes and sizes of N-dimensional groups, and copies of their cells.

An N-dimensional group is the product of one group along each axis.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from dask_sidr.planner.groups import Groups
from dask_sidr.positions import Index, as_index


def shape_of(groups: Sequence[Groups]) -> tuple[int, ...]:
    """Return the number of groups along each axis."""
    return tuple(len(axis) for axis in groups)


def full_sizes(groups: Sequence[Groups]) -> np.ndarray:
    """Return each group's total number of cells, including any that other tasks read.

    ``groups`` has the groups of each axis, and the result broadcasts to their product.
    """
    sizes = [axis.full if np.ptp(axis.full) else axis.full[:1] for axis in groups]
    return math.prod(np.ix_(*sizes), start=np.ones((), np.int64))


def stacks(
    values: np.ndarray, groups: Sequence[Groups]
) -> Iterator[tuple[list[Index], np.ndarray]]:
    """Yield copies of the groups' cells, stacking groups of equal shape and skipping empty ones.

    Each item has the groups' index along each axis, and an array with one axis of groups for each
    axis of ``values``, followed by one axis of cells for each.
    """
    n = len(groups)
    for classes in itertools.product(*(_size_classes(axis) for axis in groups)):
        mesh = tuple(
            np.expand_dims(members, [b for b in range(2 * n) if b not in (a, n + a)])
            for a, (_, members) in enumerate(classes)
        )
        yield [as_index(index) for index, _ in classes], values[mesh]


def _size_classes(groups: Groups) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return, for each size of group on one axis, the groups' indexes and cell positions."""
    sizes = np.unique(groups.sizes[groups.sizes > 0])
    indexes = [np.flatnonzero(groups.sizes == size) for size in sizes]
    return [(index, groups.take(index).members().reshape(len(index), -1)) for index in indexes]
