"""Keeps blocks on disk as they arrive, so that they can be read in another order."""

import itertools
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from dask_sidr.compat.xarray import lazily_read
from dask_sidr.io.write.sink import BlockGrid, Position

Kept = Callable[[], np.ndarray]
"""Returns the values of a block that a spool has kept."""


class Spool:
    """A scratch file without a name, which the system frees even if the process is killed."""

    def __init__(self, folder: Path) -> None:
        """Open a nameless scratch file in ``folder``, which lasts as long as this object."""
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def keep(self, values: np.ndarray) -> Kept:
        """Append ``values`` to the scratch file, and return a function that reads them back."""
        if not values.size:
            return values.copy
        is_plain = not values.dtype.hasobject
        data = values.tobytes() if is_plain else pickle.dumps(values)
        offset = os.fstat(self._file.fileno()).st_size
        with open(self._file.fileno(), "ab", closefd=False) as end:
            end.write(data)
        mapped = partial(self._mapped, offset, len(data))
        shape, dtype = values.shape, values.dtype
        return lambda: (
            mapped().view(dtype).reshape(shape) if is_plain else pickle.loads(mapped().data)
        )

    def _mapped(self, offset: int, size: int) -> np.ndarray:
        """Return a range of the scratch file's bytes as a read-only, memory-mapped array."""
        return np.asarray(np.memmap(self._file, "u1", "r", offset, size))


@dataclass(frozen=True, eq=False)
class SpooledArray:
    """An array whose chunks are in a scratch file. ``blocks`` has a reader for each grid index."""

    grid: BlockGrid
    blocks: Mapping[Position, Kept]

    def __reduce__(self) -> tuple:
        """Pickle the array with its values, since no other process can open the scratch file."""
        return SpooledArray, (self.grid, {at: kept().copy for at, kept in self.blocks.items()})

    def __deepcopy__(self, memo: object) -> "SpooledArray":
        """Return the array itself, since it never changes."""
        return self

    def lazy(self) -> object:
        """Return the array as data for an xarray Variable, which reads only the cells it needs."""
        return lazily_read(self.select, tuple(map(sum, self.grid.chunks)), self.grid.dtype)

    def select(self, key: tuple[int | slice, ...]) -> np.ndarray:
        """Read the cells that ``key`` selects from the chunks in the scratch file.

        ``key`` has an integer or an ascending slice for each axis.
        """
        axes = zip(key, self.grid.chunks, strict=True)
        wanted = [np.asarray(range(sum(lengths))[index]) for index, lengths in axes]
        found = np.empty([cells.size for cells in wanted], self.grid.dtype)
        for parts in itertools.product(*map(_parts, wanted, self.grid.chunks)):
            position, source, target = zip(*parts, strict=True) if parts else ((), (), ())
            found[target] = self.blocks[position]()[source]
        return found.reshape([cells.size for cells in wanted if cells.ndim])


def _parts(cells: np.ndarray, lengths: Sequence[int]) -> list[tuple[int, slice, slice]]:
    """Split a selection along one axis among the chunks, which have these ``lengths``.

    ``cells`` are evenly spaced positions. For each chunk that has some, return its number, their
    slice of the chunk, and their slice of the selection.
    """
    cells, edges = cells.ravel(), np.cumsum([0, *lengths])
    step, cuts = cells[1] - cells[0] if cells.size > 1 else 1, np.searchsorted(cells, edges)
    return [
        (
            int(block),
            slice(cells[start] - edge, cells[stop - 1] - edge + 1, step),
            slice(start, stop),
        )
        for block in np.flatnonzero(np.diff(cuts))
        for start, stop, edge in [(cuts[block], cuts[block + 1], edges[block])]
    ]
