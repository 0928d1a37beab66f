"""Positions along one axis: a range where they are evenly spaced, and else an array."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_sidr.io.read.reader import cuts_of

Positions = range | np.ndarray


def normalised(positions: Positions) -> Positions:
    """One form for equal positions, so that they compare and hash alike."""
    if len(positions) < 2:
        return range(int(positions[0]), int(positions[0]) + 1) if len(positions) else range(0)
    first, step = int(positions[0]), int(positions[1]) - int(positions[0])
    if isinstance(positions, range) or (step and (np.diff(positions) == step).all()):
        return range(first, first + step * len(positions), step)
    return np.asarray(positions, np.int64)


def equal(a: Positions, b: Positions) -> bool:
    """Whether two normalised positions are the same."""
    return type(a) is type(b) and (a == b if isinstance(a, range) else np.array_equal(a, b))


def as_array(positions: Positions) -> np.ndarray:
    if isinstance(positions, range):
        return np.arange(positions.start, positions.stop, positions.step)
    return positions


def as_indexer(positions: Positions) -> slice | np.ndarray:
    """What NumPy takes them with."""
    if not isinstance(positions, range):
        return positions
    stop = positions.start + len(positions) * positions.step
    return slice(positions.start, stop if stop >= 0 else None, positions.step)


def picked(positions: Positions, index: Positions) -> Positions:
    """The positions at ``index``."""
    if isinstance(positions, range) and not isinstance(index, range):
        return normalised(positions.start + positions.step * index)
    chosen: Any = as_indexer(index)
    return normalised(positions[chosen])


def shifted(positions: Positions, by: int) -> Positions:
    if isinstance(positions, range):
        return range(positions.start + by, positions.stop + by, positions.step)
    return positions + by


def union(several: Sequence[Positions]) -> Positions:
    """The distinct positions, ascending."""
    first = several[0]
    if isinstance(first, range) and all(isinstance(p, range) and p == first for p in several):
        return normalised(first if first.step > 0 else first[::-1])
    return normalised(np.unique(np.concatenate([as_array(each) for each in several])))


def span(several: Sequence[Positions]) -> slice:
    """The shortest stretch that has them all."""
    ends = [(p[0], p[-1]) if isinstance(p, range) else (p.min(), p.max()) for p in several]
    return slice(int(min(map(min, ends))), int(max(map(max, ends))) + 1)


def located(positions: Positions, within: Positions) -> Positions:
    """Where positions lie in the ascending ``within``, which has them all."""
    if isinstance(within, range) and within.step == 1:
        return shifted(positions, -within.start)
    return normalised(np.searchsorted(as_array(within), as_array(positions)))


def chunk_runs(positions: Positions, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the positions pass from one chunk to another, ends included, and each run's chunk."""
    cuts = cuts_of(positions, edges)
    if isinstance(positions, range):
        firsts = positions.start + positions.step * cuts[:-1]
    else:
        firsts = positions[cuts[:-1]]
    return cuts, np.searchsorted(edges, firsts, "right") - 1


def chunks_holding(positions: Positions, edges: np.ndarray) -> np.ndarray:
    """The numbers of the chunks that hold any of the positions, ascending."""
    # Every map task asks this for each axis, and nearly always of a stretch without gaps.
    if isinstance(positions, range) and positions.step == 1 and positions:
        low, high = edges.searchsorted((positions[0], positions[-1]), "right").tolist()
        return (edges[low - 1 : high] < edges[low : high + 1]).nonzero()[0] + (low - 1)
    return np.unique(chunk_runs(positions, edges)[1])


def description(positions: Positions) -> list[int] | np.ndarray:
    if isinstance(positions, range):
        return [positions.start, positions.step, len(positions)]
    return positions
