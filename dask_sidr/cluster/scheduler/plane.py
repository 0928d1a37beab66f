"""The part of a job's result that the page shows: one variable, along at most two dimensions."""

from typing import TYPE_CHECKING

import numpy as np

from dask_sidr.cluster.scheduler.record import JobRecord
from dask_sidr.positions import chunks_holding

if TYPE_CHECKING:
    import pandas as pd


MOST_SAMPLES = 200
"""Along each side of a map. A line has five times as many."""
WAITING, RUNNING, FINAL = range(3)
_HORIZONTAL = (("lat", "latitude", "rlat", "y"), ("lon", "longitude", "rlon", "x"))


def variables_of(job: JobRecord) -> list[dict]:
    """Describe each variable of a job for the page: its name, sizes, units and the axes to show
    first.
    """
    block_map, found = job.unpacked_map, []
    for key in block_map.homes:
        edges = block_map.edges(key)
        sizes = [int(along[-1]) for along in edges.values()]
        shown = [a for names in _HORIZONTAL for a, dim in enumerate(edges) if dim in names]
        if len(shown) != 2:
            longer = [a for a, size in enumerate(sizes) if size > 1]
            shown = (longer or list(range(len(sizes))))[-2:]
        about = {"name": str(key), "dims": list(map(str, edges)), "sizes": sizes, "shown": shown}
        found.append(about | block_map.captions[key])
    return found


class Plane:
    """The line or map that the page draws: evenly spaced samples of a slice of one variable.

    ``shown`` has the axes of the picture, rows first, and ``at`` a position along every axis.
    """

    def __init__(self, job: JobRecord, variable: int, shown: list[int], at: list[int]) -> None:
        """Choose the samples of the job's variable of that number; raise for invalid axes."""
        self._job, self._map = job, job.unpacked_map
        self._key = list(self._map.homes)[variable]
        edges = self._map.edges(self._key)
        self._dims, self._edges = tuple(edges), tuple(edges.values())
        self._shown, self._at = shown, at
        valid = (
            len(at) == len(self._edges) and len(shown) == len(set(shown) & set(range(len(at)))) <= 2
        )
        if not valid or not all(
            0 <= i < edges[-1] for i, edges in zip(at, self._edges, strict=True)
        ):
            raise ValueError("no such plane")
        self._picks = [self._sampled(a) if a in shown else np.array([i]) for a, i in enumerate(at)]

    def _sampled(self, a: int) -> np.ndarray:
        """Return the evenly spaced positions at which axis ``a`` is sampled."""
        length = int(self._edges[a][-1])
        count = min(length, MOST_SAMPLES * (1 if len(self._shown) > 1 else 5))
        return ((np.arange(count) + 0.5) * length / count).astype(np.int64)

    def _blocks_along(self, a: int, positions: np.ndarray) -> np.ndarray:
        """Return, for each position along axis ``a``, the index of the block that holds it."""
        return np.searchsorted(self._edges[a], positions, "right") - 1

    def _numbers(self, blocks: list[np.ndarray]) -> np.ndarray:
        """Return the numbers of the blocks at all combinations of these indexes, row by row of
        the picture.
        """
        numbers = self._map.numbers(self._key)[np.ix_(*blocks)]
        return numbers.transpose(
            *self._shown, *(a for a in range(numbers.ndim) if a not in self._shown)
        ).ravel()

    @property
    def _sampled_blocks(self) -> np.ndarray:
        """Return the numbers of the blocks that hold a sample, row by row of the picture."""
        return self._numbers(list(map(chunks_holding, self._picks, self._edges)))

    def description(self) -> dict[str, object]:
        """Return the labels and blocks of the samples along each axis, and the numbers of those
        blocks.
        """
        axes = []
        for a, picks in enumerate(self._picks):
            labels = self._map.labels(self._key, self._dims[a])
            blocks = np.unique(self._blocks_along(a, picks), return_inverse=True)[1]
            rising = isinstance(labels, int) or not labels.is_monotonic_decreasing
            along = {"labels": _texts(labels, picks), "blocks": blocks.tolist()}
            axes.append(along | {"upwards": rising and not isinstance(labels, int)})
        return {"axes": axes, "numbers": self._sampled_blocks.tolist()}

    def states(self, running: set[int]) -> str:
        """Return a digit for each sampled block, which says whether it is waiting, running or
        final.
        """
        numbers = self._sampled_blocks
        states = np.where(np.isin(numbers, list(running)), RUNNING, WAITING)
        states[self._job.is_final[numbers]] = FINAL
        return (states + ord("0")).astype(np.uint8).tobytes().decode()

    def blocks_in(self, spans: list[list[int]]) -> list[int]:
        """Return the numbers of the blocks that meet a box, given by its first and last sample
        on each side.
        """
        blocks = [self._blocks_along(*at) for at in enumerate(self._picks)]
        for a, (first, last) in zip(self._shown, spans, strict=True):
            count, length = len(self._picks[a]), int(self._edges[a][-1])
            ends = np.clip(
                [first * length // count, -(-(last + 1) * length // count) - 1], 0, length - 1
            )
            low, high = self._blocks_along(a, ends)
            blocks[a] = np.arange(low, high + 1)
        return sorted(self._numbers(blocks).tolist())

    def request(self, wanted: list[int], seconds: float) -> dict[str, object]:
        """Return a request for previews of those of the ``wanted`` blocks that are final and in
        the picture.
        """
        numbers = self._sampled_blocks
        ready = numbers[self._job.is_final[numbers]]
        blocks = np.array(wanted, np.int64)[np.isin(wanted, ready)].tolist()
        return {"blocks": blocks, "picks": [p.tolist() for p in self._picks], "seconds": seconds}


def _texts(labels: "pd.Index | int", picks: np.ndarray) -> list[str]:
    """Return the labels at the positions ``picks`` as short text, or the positions if there are
    no labels.
    """
    if isinstance(labels, int):
        return list(map(str, picks.tolist()))
    texts = [f"{v:.6g}" if isinstance(v, float | np.floating) else str(v) for v in labels[picks]]
    return [text.removesuffix(" 00:00:00")[:80] for text in texts]
