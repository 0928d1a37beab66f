"""Sums up the values of final blocks for each pixel of the live page."""

import json
import math
from collections.abc import Sequence

import cftime
import numpy as np
import pandas as pd
import xarray as xr

# The parts of a date, each with its first value and the number of values that it may take.
_FIELDS = ("month", 1, 12), ("day", 1, 31), ("hour", 0, 24), ("minute", 0, 60), ("second", 0, 60)


class Summary:
    """The number, range and sum of the values in each pixel of a plane, as blocks are added.

    ``shown`` has the plane's axes, ``starts`` the positions at which pixels begin along each of
    them and then its length, and ``at`` the plane's position along every axis.
    """

    def __init__(self, shown: list[int], starts: list[list[int]], at: list[int]) -> None:
        """Start empty per-pixel statistics for a picture of a 1-D or 2-D slice of a result.

        ``shown`` has the picture's axes, ``starts`` the positions at which pixels begin along each
        of them and then its length, and ``at`` the slice's position along every axis.
        """
        self._shown, self._starts, self._at = shown, list(map(np.array, starts)), at
        size = math.prod(len(along) - 1 for along in starts)
        self._cells, self._count, self._sum = np.zeros((3, size))
        self._low, self._high = np.full(size, np.inf), np.full(size, -np.inf)
        self._kind = ""

    def add_values(self, box: Sequence[slice], block: np.ndarray) -> None:
        """Add the values of an output chunk that lie in the drawn slice to their pixels' totals.

        ``block`` has the chunk's values, and ``box`` says where it lies in the result.
        """
        hidden = [a for a in range(len(box)) if a not in self._shown]
        part = block.transpose(*hidden, *self._shown)
        values = part[*(self._at[a] - box[a].start for a in hidden), ...]
        cells = np.ix_(*(np.arange(box[a].start, box[a].stop) for a in self._shown))
        self._add(box, np.broadcast_to(self._pixels(cells), values.shape).ravel(), values.ravel())

    def add_hits(self, box: Sequence[slice], hits: np.ndarray, shape: tuple[int, ...]) -> None:
        """Add a chunk's filtered cells, or events, that lie in the drawn slice to pixels' totals.

        ``hits`` has a record for each, with its flat index in a grid of ``shape``. ``box`` is the
        part of that grid that the chunk covers. An event's value is its length.
        """
        cells = np.unravel_index(hits["index"], shape) if shape else ()
        inside = np.ones(len(hits), bool)
        for a in set(range(len(shape))).difference(self._shown):
            inside &= cells[a] == self._at[a]
        values = hits["value" if "value" in (hits.dtype.names or ()) else "length"][inside]
        pixels = self._pixels([cells[a][inside] for a in self._shown])
        self._add(box, np.broadcast_to(pixels, values.shape), values)

    def _pixels(self, cells: Sequence[np.ndarray]) -> np.ndarray:
        """Return the number of the pixel of each cell, given its positions along the sides."""
        numbers = np.zeros((), np.int64)
        for starts, positions in zip(self._starts, cells, strict=True):
            numbers = numbers * (len(starts) - 1) + np.searchsorted(starts, positions, "right") - 1
        return numbers

    def _add(self, box: Sequence[slice], pixels: np.ndarray, values: np.ndarray) -> None:
        """Add ``values`` to the count, sum, minimum and maximum of the ``pixels`` that they lie in.

        Missing values are skipped. Each pixel also counts its cells within ``box`` as seen.
        """
        covered: np.ndarray = np.ones(())
        for a, starts in zip(self._shown, self._starts, strict=True):
            covered = np.outer(covered, np.diff(starts.clip(box[a].start, box[a].stop)))
        self._cells += covered.ravel()
        known = ~pd.isna(values)
        kind, numbers = _as_numbers(values[known])
        pixels, self._kind = pixels[known], kind or self._kind
        # An infinite value counts, but has no place on a scale.
        np.add.at(self._count, pixels[~np.isnan(numbers)], 1)
        for total, way in (self._sum, np.add), (self._low, np.fmin), (self._high, np.fmax):
            with np.errstate(all="ignore"):
                way.at(total, pixels, numbers)

    def reply(self) -> dict[str, object]:
        """Return the statistics of each pixel that has been given any cells, as JSON data.

        A row has the pixel's number, its cells seen, and the count, sum, least and greatest of
        their values. Since JSON has only finite numbers, the others are text. ``kind`` is "date",
        "duration" or "".
        """
        met = np.flatnonzero(self._cells)
        totals = self._cells, self._count, self._sum, self._low, self._high
        figures = np.stack([met, *(total[met] for total in totals)], 1)
        rows = figures.astype(object)
        rows[~np.isfinite(figures)] = list(map(json.dumps, figures[~np.isfinite(figures)]))
        return {"kind": self._kind, "rows": rows.tolist()}


def _as_numbers(values: np.ndarray) -> tuple[str, np.ndarray]:
    """Return whether values are "date" or "duration", or else "", and the values as floats.

    Durations are in days, and text is NaN. Dates are in seconds since the year 0 of a calendar in
    which every month has 31 days, so that the page can write them without knowing theirs.
    """
    kind = values.dtype.kind
    if values.size and (kind == "M" or isinstance(values[0], cftime.datetime)):
        parts = xr.DataArray(values).dt
        numbers = parts.year.values.astype(float)
        for name, first, count in _FIELDS:
            numbers = numbers * count + getattr(parts, name).values - first
        return "date", numbers
    if kind == "m":
        return "duration", values / np.timedelta64(1, "D")
    if kind in "biufc":
        return "", (abs(values) if kind == "c" else values).astype(float)
    return "", np.full(values.size, np.nan)
