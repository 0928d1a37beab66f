"""Select cells of an array by giving, for each axis, the integer positions to take.

``Positions`` are a ``range`` where they are evenly spaced, so that a long axis costs no memory,
and otherwise an array of integers. They may descend or repeat unless a function says otherwise.
An ``Index`` is the same thing in the form that NumPy takes: a slice, which gives a view, or an
array. The ``edges`` of a chunked axis are the start of each chunk, followed by the axis's length.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

Positions = range | np.ndarray
Index = slice | np.ndarray


def normalised(positions: Positions) -> Positions:
    """Return integer indexes as a range if evenly spaced and distinct, or else as an int64 array.

    Equal sequences of indexes then have one form, so that they compare and hash alike.
    """
    if len(positions) < 2:
        return range(int(positions[0]), int(positions[0]) + 1) if len(positions) else range(0)
    first, step = int(positions[0]), int(positions[1]) - int(positions[0])
    if isinstance(positions, range) or (step and (np.diff(positions) == step).all()):
        return range(first, first + step * len(positions), step)
    return np.asarray(positions, np.int64)


def equal(a: Positions, b: Positions) -> bool:
    """Return whether two sequences of indexes are the same.

    A range never equals an array here, so both should have been through `normalised`.
    """
    return type(a) is type(b) and (a == b if isinstance(a, range) else np.array_equal(a, b))


def description(positions: Positions) -> list[int] | np.ndarray:
    """Return indexes in a form to hash: ``[start, step, length]`` for a range, or the array."""
    if isinstance(positions, range):
        return [positions.start, positions.step, len(positions)]
    return positions


def as_array(positions: Positions) -> np.ndarray:
    """Return a range or array of indexes as a NumPy array of integers."""
    if isinstance(positions, range):
        return np.arange(positions.start, positions.stop, positions.step)
    return positions


def as_indexer(positions: Positions) -> Index:
    """Return a NumPy index that takes the positions: a slice for a range, or else the array."""
    if not isinstance(positions, range):
        return positions
    stop = positions.start + len(positions) * positions.step
    return slice(positions.start, stop if stop >= 0 else None, positions.step)


def as_index(positions: np.ndarray) -> Index:
    """Return a slice for an ascending array of positions without gaps, or else the array.

    Only the two ends are looked at, so the positions must be distinct and ascending.
    """
    if len(positions) and positions[-1] - positions[0] == len(positions) - 1:
        return slice(int(positions[0]), int(positions[-1]) + 1)
    return positions


def take_along(values: np.ndarray, axis: int, positions: Positions) -> np.ndarray:
    """Return the values at some positions along one axis, without a copy if those are a range."""
    if isinstance(positions, range):
        return values[(*[slice(None)] * axis, as_indexer(positions))]
    return values.take(positions, axis)


def arranged(values: np.ndarray, axes: Sequence[int | None]) -> np.ndarray:
    """Return the values with their axes in the order ``axes``, where None adds one of length 1.

    An axis that is not listed must have length 1, and is dropped.
    """
    shown = [a for a in axes if a is not None]
    hidden = [a for a in range(values.ndim) if a not in shown]
    return values.transpose(shown + hidden).reshape(
        [1 if a is None else values.shape[a] for a in axes]
    )


def outer(indexes: Sequence[Index]) -> tuple[Index, ...]:
    """Return a NumPy index that applies each of ``indexes`` to its own axis, like ``np.ix_``.

    Slices stay slices wherever NumPy allows it. One that lies between two arrays must have a
    start and a stop.
    """
    arrays = [a for a, index in enumerate(indexes) if not isinstance(index, slice)]
    if len(arrays) < 2:
        return tuple(indexes)
    mesh = [
        np.arange(index.start, index.stop, index.step) if isinstance(index, slice) else index
        for index in indexes[arrays[0] : arrays[-1] + 1]
    ]
    return (*indexes[: arrays[0]], *np.ix_(*mesh), *indexes[arrays[-1] + 1 :])


def unravelled(flat: np.ndarray, shape: Sequence[int]) -> list[np.ndarray]:
    """Return ``np.unravel_index(flat, shape)`` in a third of the time, with no check of bounds.

    NumPy divides by one number with vector instructions, but does not take remainders so.
    """
    cells = []
    for length in reversed(shape[1:]):
        outside = flat // max(length, 1)
        cells.append(flat - outside * length)
        flat = outside
    return [flat, *reversed(cells)][: len(shape)]


def picked(positions: Positions, index: Positions) -> Positions:
    """Return ``positions[index]``, as a range if possible. This composes two selections."""
    chosen = as_indexer(index)
    if isinstance(chosen, slice):
        return normalised(positions[chosen])
    if isinstance(positions, range):
        return normalised(positions.start + positions.step * chosen)
    return normalised(positions[chosen])


def end_to_end(several: Sequence[Positions]) -> Positions:
    """Concatenate sequences of indexes. Ranges that continue each other stay one range."""
    filled = [each for each in several if len(each)]
    if len(ranges := [each for each in filled if isinstance(each, range)]) == len(filled):
        steps = {each.step for each in ranges if len(each) > 1}
        steps |= {later[0] - earlier[-1] for earlier, later in itertools.pairwise(ranges)}
        if len(steps) == 1 and (step := steps.pop()):
            return range(ranges[0][0], ranges[-1][-1] + step, step)
    return normalised(np.concatenate(list(map(as_array, several))))


def shifted(positions: Positions, by: int) -> Positions:
    """Return the positions with ``by`` added to each."""
    if isinstance(positions, range):
        return range(positions.start + by, positions.stop + by, positions.step)
    return positions + by


def ascending(*arrays: np.ndarray | Sequence[int]) -> np.ndarray:
    """Return the numbers that are in any of the arrays, each once and in order.

    ``np.unique`` hashes them, which is far slower for input that is nearly in order.
    """
    numbers = np.sort(np.concatenate(arrays), kind="stable")
    return np.concatenate((numbers[:1], numbers[1:][numbers[1:] != numbers[:-1]]))


def union(several: Sequence[Positions]) -> Positions:
    """Return the distinct positions that occur in any of ``several``, in ascending order."""
    first = several[0]
    if isinstance(first, range) and all(isinstance(p, range) and p == first for p in several):
        return normalised(first if first.step > 0 else first[::-1])
    return normalised(ascending(*map(as_array, several)))


def span(several: Sequence[Positions]) -> slice:
    """Return the shortest slice of one axis that contains all the positions of ``several``."""
    ends = [(p[0], p[-1]) if isinstance(p, range) else (p.min(), p.max()) for p in several]
    return slice(int(min(map(min, ends))), int(max(map(max, ends))) + 1)


def cover(ranges: Sequence[Positions]) -> tuple[slice, ...]:
    """Return one slice for each axis, from the lowest to the highest of that axis's indexes.

    The indexes in each item of ``ranges`` must ascend or descend.
    """
    return tuple(slice(int(min(r[0], r[-1])), int(max(r[0], r[-1])) + 1) for r in ranges)


def located(positions: Positions, within: Positions) -> Positions:
    """Return the index of each position in ``within``, which ascends and contains them all."""
    if isinstance(within, range) and within.step == 1:
        return shifted(positions, -within.start)
    return normalised(np.searchsorted(as_array(within), as_array(positions)))


def locate(positions: np.ndarray, within: np.ndarray) -> Index:
    """Return a NumPy index such that ``within[index]`` equals ``positions``.

    Both arrays are distinct and ascending, and ``within`` contains all of ``positions``.
    """
    if len(positions) == len(within):
        return slice(0, len(within))
    return as_index(np.searchsorted(within, positions))


def cuts_of(positions: Positions, edges: np.ndarray) -> np.ndarray:
    """Return the indexes into ``positions`` at which they pass from one chunk to another.

    ``edges`` has the boundaries of the axis's chunks. The result begins with 0 and ends with
    ``len(positions)``, so each two neighbours in it bound a run of positions that lie in one chunk.
    """
    if not isinstance(positions, range):
        changes = np.flatnonzero(np.diff(np.searchsorted(edges, positions, "right"))) + 1
        return np.concatenate(([0], changes, [len(positions)]))
    beyond = edges - positions.start if positions.step > 0 else positions.start + 1 - edges
    return ascending(np.clip(-(-beyond // abs(positions.step)), 0, len(positions)))


def chunk_runs(positions: Positions, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut indexes along an axis into runs that each lie in one chunk.

    ``edges`` has the boundaries of the chunks. Return the runs' boundaries, as offsets into
    ``positions`` from 0 to its length, and the number of each run's chunk.
    """
    cuts = cuts_of(positions, edges)
    if isinstance(positions, range):
        firsts = positions.start + positions.step * cuts[:-1]
    else:
        firsts = positions[cuts[:-1]]
    return cuts, np.searchsorted(edges, firsts, "right") - 1


def by_chunk(positions: Positions, edges: np.ndarray) -> Iterator[tuple[int, slice, Positions]]:
    """Cut indexes along an axis into runs that each lie in one chunk, and yield the runs.

    ``edges`` has the boundaries of the chunks. An item has the chunk's number, the run's slice of
    ``positions``, and the run's indexes as counted from the start of the chunk.
    """
    cuts, chunks = chunk_runs(positions, edges)
    for chunk, (low, high) in zip(chunks.tolist(), itertools.pairwise(cuts.tolist()), strict=True):
        yield chunk, slice(low, high), shifted(positions[low:high], -int(edges[chunk]))


def clean_cuts(chunks: np.ndarray) -> np.ndarray:
    """Return where to cut a list of reads so that no chunk is needed on both sides of a cut.

    Each row of ``chunks`` has the numbers of the chunks that one read needs. The result begins
    with 0 and ends with the number of rows.
    """
    rows, last_row = np.arange(len(chunks)), np.zeros(chunks.max() + 1, int)
    np.maximum.at(last_row, chunks.ravel(), np.repeat(rows, chunks.shape[1]))
    is_done = np.maximum.accumulate(last_row[chunks].max(axis=1)) == rows
    return np.append(0, rows[is_done] + 1)


def chunks_holding(positions: Positions, edges: np.ndarray) -> np.ndarray:
    """Return the numbers of the chunks that hold any of these indexes, in ascending order.

    ``edges`` has the boundaries of the axis's chunks.
    """
    # Every map task asks this for each axis, and nearly always of a stretch without gaps.
    if not len(positions):
        return np.empty(0, np.intp)
    if isinstance(positions, range) and positions.step == 1:
        low, high = edges.searchsorted((positions[0], positions[-1]), "right").tolist()
        return (edges[low - 1 : high] < edges[low : high + 1]).nonzero()[0] + (low - 1)
    return ascending(chunk_runs(positions, edges)[1])
