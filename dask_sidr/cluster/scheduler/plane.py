"""The part of a job's result that the page shows: one variable, along at most two dimensions."""

import pickle
from collections.abc import Hashable
from functools import cached_property, lru_cache

import numpy as np

from dask_sidr.cluster.scheduler.pixels import LINE_PIXELS, MAP_PIXELS, Pixels, texts_of
from dask_sidr.cluster.scheduler.record import JobRecord

WAITING, RUNNING, FINAL = range(3)
# The most blocks that one request for previews names.
_MOST_REQUESTED = 2000

# The scheduler unpickles a job's block map and captions only if its page is open.
unpickled = lru_cache(maxsize=32)(pickle.loads)


@lru_cache(maxsize=64)
def _pixels_along(block_map: bytes, variable: Hashable, dim: Hashable, most: int) -> Pixels:
    """Divide a dimension of a job's result into up to about ``most`` pixels, for its web page.

    ``block_map`` is the pickled ``BlockMap``, which has the labels. The answer is cached, since
    dates are slow to place.
    """
    return Pixels.along(unpickled(block_map).labels(variable, dim), most)


class Plane:
    """The line or map that a job's web page draws: a slice of one variable, divided into pixels.

    ``shown`` has the axes of the picture, rows first, and ``at`` a position along every axis.
    Neighbouring pixels that lie in the same output chunks form a *patch*, and share their state.
    """

    def __init__(self, job: JobRecord, variable: int, shown: list[int], at: list[int]) -> None:
        """Choose the 1-D or 2-D slice of a job's result that its web page draws.

        ``variable`` is the variable's number, ``shown`` has the axes of the picture, rows first,
        and ``at`` a position along every axis. Raise ValueError if there is no such slice.
        """
        self._job, self._map = job, unpickled(job.block_map)
        self._key = list(self._map.homes)[variable]
        edges = self._map.edges[self._key]
        self._dims, self._edges = tuple(edges), tuple(edges.values())
        self._shown, self._at = shown, at
        valid = (
            len(at) == len(self._edges) and len(shown) == len(set(shown) & set(range(len(at)))) <= 2
        )
        if not valid or not all(
            0 <= i < edges[-1] for i, edges in zip(at, self._edges, strict=True)
        ):
            raise ValueError("no such plane")
        most = MAP_PIXELS if len(shown) > 1 else LINE_PIXELS
        self._pixels = [_pixels_along(job.block_map, self._key, self._dims[a], most) for a in shown]

    def _blocks_along(self, a: int, positions: np.ndarray | int) -> np.ndarray:
        """Return, for each position along axis ``a``, the index of the chunk that holds it."""
        return np.searchsorted(self._edges[a], positions, "right") - 1

    @cached_property
    def _numbers(self) -> np.ndarray:
        """Return the numbers of the output chunks in the drawn slice, as a grid of them."""
        hidden = [a for a in range(len(self._at)) if a not in self._shown]
        numbers = self._map.numbers[self._key].transpose(*hidden, *self._shown)
        return np.asarray(numbers[tuple(self._blocks_along(a, self._at[a]) for a in hidden)])

    def _spans(self, side: int) -> np.ndarray:
        """Return the indexes of each pixel's first and last chunk, on one side of the picture."""
        starts = self._pixels[side].starts
        return self._blocks_along(self._shown[side], np.stack([starts[:-1], starts[1:] - 1], 1))

    def description(self) -> dict[str, object]:
        """Return, as JSON data, what a job's web page needs to lay out a picture of this slice.

        That is the pixels along each side, the label of the slice's position along each axis, and
        any latitudes and longitudes. Places count from the top and from the left. North, or else
        the largest label, is on top.
        """
        dims = [self._dims[a] for a in self._shown]
        grid = unpickled(self._job.captions).grids[self._key]
        sides = []
        for side, (dim, pixels) in enumerate(zip(dims, self._pixels, strict=True)):
            is_rows = side < len(dims) - 1
            compass = (grid.north if is_rows else grid.east).get(dim) if grid else 0
            backwards = (compass or pixels.direction) == (1 if is_rows else -1)
            patches = np.unique(self._spans(side), return_inverse=True, axis=0)[1]
            sides.append(
                {
                    "name": str(dim),
                    "labels": pixels.texts,
                    "places": (1 - pixels.places if backwards else pixels.places).tolist(),
                    "backwards": backwards,
                    "sizes": np.diff(pixels.starts).tolist(),
                    "patches": patches.ravel().tolist(),
                }
            )
        at = [
            texts_of(self._map.labels(self._key, dim), np.arange(i, max(i - 2, -1), -1))[0]
            for dim, i in zip(self._dims, self._at, strict=True)
        ]
        firsts = {dim: pixels.starts[:-1] for dim, pixels in zip(dims, self._pixels, strict=True)}
        angles = grid.at(firsts) if grid and set(grid.dims) == set(dims) else {}
        return {"sides": sides, "at": at, "angles": angles}

    def states(self) -> str:
        """Return the progress of each patch of the picture, row by row, as a string of digits.

        A patch is the pixels that lie in the same output chunks. 0 is waiting, 1 running and 2
        finished.
        """
        job = self._job
        runs = job.dispatcher.policy.runs_of(job.scheduled)
        keys = {job.scheduled.ready_queue.block_of(run.key) for run in runs}
        running = [number for key in keys if key for number in job.numbers.get(key, ())]
        unfinished = ~job.is_final[self._numbers]
        busy = unfinished & np.isin(self._numbers, running)
        states = np.where(self._in_patches(busy), RUNNING, WAITING)
        states[~self._in_patches(unfinished)] = FINAL
        return (states + ord("0")).astype(np.uint8).tobytes().decode()

    def _in_patches(self, marked: np.ndarray) -> np.ndarray:
        """Return, for each patch of the picture, whether any of its output chunks is ``marked``.

        A patch is the pixels that lie in the same chunks. ``marked`` is a mask over the chunks of
        the drawn slice.
        """
        for side in range(marked.ndim):
            first, last = np.unique(self._spans(side), axis=0).T
            before = np.cumulative_sum(marked, axis=side, dtype=np.int32, include_initial=True)
            marked = before.take(last + 1, side) > before.take(first, side)
        return np.asarray(marked)

    def unfinished_in(self, box: list[list[int]]) -> list[int]:
        """Return the numbers of the unfinished output chunks under a rectangle of the picture.

        ``box`` has the first and the last pixel along each side.
        """
        sides = zip(range(len(self._shown)), box, strict=True)
        ends = (
            (self._spans(side)[first, 0], self._spans(side)[last, 1])
            for side, (first, last) in sides
        )
        numbers = np.ravel(self._numbers[tuple(slice(low, high + 1) for low, high in ends)])
        return sorted(numbers[~self._job.is_final[numbers]].tolist())

    def request(self, seen: int) -> dict[str, object] | None:
        """Return a request for the values that a job's web page has yet to draw, or None if none.

        The request names the output chunks of the drawn slice that were finished after the job's
        first ``seen``, and gives for each what ``seen`` will be once the page has it.
        """
        arrived = np.array(self._job.final[seen:], np.int64)
        due = np.flatnonzero(np.isin(arrived, self._numbers))[:_MOST_REQUESTED]
        if not due.size:
            return None
        return {
            "blocks": arrived[due].tolist(),
            "seen": (seen + due + 1).tolist(),
            "shown": self._shown,
            "at": self._at,
            "starts": [pixels.starts.tolist() for pixels in self._pixels],
        }
