"""Read a stored variable backwards along one axis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dask_sidr.io.read.header import Entry
from dask_sidr.io.read.layout import Fill, Wrapping
from dask_sidr.io.read.source import Box
from dask_sidr.io.remote.requests import Range


def reversed_along(entry: Entry, dim: str) -> Entry:
    """Return the variable with its positions along ``dim`` in the opposite order."""
    axis, stored = entry.dims.index(dim), entry.layout
    layout = ReversedLayout(stored.file, stored.name, stored.shape, stored.dtype, stored, axis)
    values = None if entry.values is None else np.flip(entry.values, axis)
    return replace(entry, layout=layout, values=values, decoded=None)


@dataclass(frozen=True)
class ReversedLayout(Wrapping):
    """The values of ``stored``, from the last to the first along ``axis``."""

    axis: int

    def version(self, thorough: bool) -> tuple:
        """Return the stored variable's version, marked as reversed."""
        return (*self.stored.version(thorough), "reversed", self.axis)

    def ranges(self, boxes: Sequence[Box]) -> list[Range]:
        """Return the byte ranges that reading these boxes of the reversed variable needs."""
        return self.stored.ranges([self._mirrored(box) for box in boxes])

    def fill(self, fill_stored: Fill, box: Box, out: np.ndarray) -> None:
        """Read the mirrored box of the stored variable into ``out``, and flip it there."""
        fill_stored(self._mirrored(box), out)
        out[...] = np.flip(out, self.axis)  # NumPy copies an operand that overlaps.

    def _mirrored(self, box: Box) -> Box:
        """Return the box of the stored variable that holds a box of the reversed one."""
        span, length = box[self.axis], self.shape[self.axis]
        mirror = slice(length - span.stop, length - span.start)
        return (*box[: self.axis], mirror, *box[self.axis + 1 :])
