"""Read a stored variable backwards along one axis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dask_sidr.io.read.header import Entry
from dask_sidr.io.read.layout import Fill, Wrapping
from dask_sidr.io.read.source import Box
from dask_sidr.io.remote.requests import Range


def reversed_along(entry: Entry, dim: str) -> Entry:
    """Return a file's variable flipped along ``dim``, without reading any values."""
    axis, stored = entry.dims.index(dim), entry.layout
    layout = ReversedLayout(stored.file, stored.name, stored.shape, stored.dtype, stored, axis)
    values = None if entry.values is None else np.flip(entry.values, axis)
    return replace(entry, layout=layout, values=values, decoded=None)


@dataclass(frozen=True)
class ReversedLayout(Wrapping):
    """A file's variable, ``stored``, presented as if it were flipped along ``axis``."""

    axis: int

    def version(self, thorough: bool) -> tuple:
        """Return a tuple that changes when the stored values do, and names the flipped axis.

        If ``thorough``, a store of many files may be listed for it, which can be slow.
        """
        return (*self.stored.version(thorough), "reversed", self.axis)

    def ranges(self, boxes: Sequence[Box]) -> list[Range]:
        """Return the byte ranges that reading these boxes of the reversed variable needs."""
        return self.stored.ranges([self._mirrored(box) for box in boxes])

    def fill(self, fill_stored: Fill, box: Box, out: np.ndarray) -> None:
        """Read the slices ``box`` of the flipped variable into ``out``.

        ``fill_stored`` is the function that reads a box of the variable as it is stored.
        """
        fill_stored(self._mirrored(box), out)
        out[...] = np.flip(out, self.axis)  # NumPy copies an operand that overlaps.

    def _mirrored(self, box: Box) -> Box:
        """Convert slices of the flipped variable into the matching slices of the stored one."""
        span, length = box[self.axis], self.shape[self.axis]
        mirror = slice(length - span.stop, length - span.start)
        return (*box[: self.axis], mirror, *box[self.axis + 1 :])
