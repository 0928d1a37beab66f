"""The rules that a query can give a dimension. They are checked when they are made."""

import datetime
import math
import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from xarray.groupers import TimeResampler

from dask_sidr import checks
from dask_sidr.errors import SidrValueError
from dask_sidr.inspection import Labelled, first_date
from dask_sidr.io.write.bounds import PERIODS
from dask_sidr.planner.axes import Regular, ring
from dask_sidr.rules import calendars, periods
from dask_sidr.rules.intervals import at_middles
from dask_sidr.rules.rule import CycleSteps, Grouping, Rule, Spelt

# Limits the tiles that a dimension may have beyond two for each of its cells.
_MOST_OVERHANGING = 10_000
_MOST_REPEATS = 10**9


@dataclass(frozen=True, init=False)
class Tiles(Rule):
    """Groups of ``size`` cells, of which the j-th starts at ``offset + j * stride``.

    A plain integer in a query stands for ``Tiles(size)``. Each tile is labelled with the mean of
    its cells' coordinates. The query's ``boundary`` says what happens to tiles that cross an end.

    Parameters
    ----------
    size : int
        Cells in a tile.
    stride : int, optional
        Cells from one tile's start to the next; ``size`` by default. Less makes tiles overlap,
        and more leaves gaps.
    offset : int, default 0
        Where the first tile starts. With ``boundary="pad"``, a negative one gives a short first
        tile.

    Examples
    --------
    >>> import numpy as np, xarray as xr, dask_sidr as sidr
    >>> cells = xr.DataArray(np.arange(8), dims="x")
    >>> sidr.query(cells, x=sidr.Tiles(4, stride=2)).mean().values
    array([1.5, 3.5, 5.5])
    """

    size: int
    stride: int
    offset: int

    _usage = (("7, 7/2, 7:offset=-1", "tiles: size, size/stride, and a first cell"),)

    def __init__(self, size: int, stride: int | None = None, offset: int = 0) -> None:
        """Define groups of ``size`` cells that start every ``stride`` cells, from ``offset`` on.

        ``stride`` is ``size`` by default. Raise unless all are whole numbers, the first two
        positive.
        """
        self._store(
            size=checks.whole("the tile size", size, least=1),
            stride=checks.whole("the tile stride", size if stride is None else stride, least=1),
            offset=checks.whole("the tile offset", offset),
        )

    @classmethod
    def _spelt(cls, word: str) -> Spelt | None:
        """Parse a command-line word such as ``7`` or ``7/2``, which is a tile size and a stride.

        Return this class followed by its arguments as text, or None if the word means another rule.
        """
        return (cls, *word.split("/", 1)) if re.fullmatch(r"[-+\d.,\s]+|.*/.*", word) else None

    def _grouping(self, obj: Labelled, dim: Hashable, boundary: str) -> Grouping:
        """Divide a dimension into tiles, which are groups of a fixed number of neighbouring cells.

        Tiles that cross an end are kept with ``boundary="pad"``, and else dropped. With "exact",
        raise if that would lose the first or the last cell.
        """
        length = obj.sizes[dim]
        last = length - self.size
        inside = self._starts(0, last)
        partly = self._starts(1 - self.size, length - 1) if length else inside
        # A tile that crosses an end holds the end cell, which is lost unless a tile is flush there.
        loses_first = partly and partly[0] < 0 and 0 not in inside
        loses_last = partly and partly[-1] > last and last not in inside
        if boundary == "exact" and (loses_first or loses_last):
            plain = self == Tiles(self.size)
            fault = f"tile size {self.size} does not divide" if plain else f"{self} does not fit"
            raise SidrValueError(
                f"{fault} {dim!r} (length {length}); pass boundary='trim' or 'pad'"
            )
        kept = partly if boundary == "pad" else inside
        if len(kept) > 2 * length + _MOST_OVERHANGING:
            raise SidrValueError(
                f"{self} makes {len(kept):,} tiles of the {length:,} cells of {dim!r}, most of "
                "which hang over both ends; pass a smaller size or a larger stride"
            )
        axis = Regular(length, len(kept), size=self.size, stride=self.stride, offset=kept.start)
        start = axis.offset + (axis.size - axis.stride) / 2
        spacing = (start, axis.stride) if axis.smallest == axis.size else None
        return Grouping(dim, axis, coords="averaged", bounds="by position", spacing=spacing)

    def _starts(self, lowest: int, highest: int) -> range:
        """Return the positions at which tiles start, from ``lowest`` to ``highest`` inclusive."""
        skipped = max(0, -((self.offset - lowest) // self.stride))
        return range(self.offset + skipped * self.stride, highest + 1, self.stride)


@dataclass(frozen=True)
class Bins(Rule):
    """Calendar bins, as ``resample`` makes them. A frequency in a query stands for this."""

    frequency: calendars.Frequency

    _usage = (("MS, 6h, QS-DEC", "calendar bins, at any pandas frequency"),)

    def _grouping(self, obj: Labelled, dim: Hashable, boundary: str) -> Grouping:
        """Divide a time dimension into calendar bins, such as months, as ``resample`` does.

        A step is assigned by the middle of its time bounds, if that is known. ``boundary`` is not
        used.
        """
        frequency = self.frequency
        if isinstance(frequency, np.timedelta64):
            # Months and years have no fixed length, and are refused later as bad frequencies.
            with suppress(ValueError):
                frequency = pd.Timedelta(frequency)
        dated = at_middles(obj, dim)
        times, positions = calendars.sorted_times(dated, dim, frequency, durations=True)
        codes, labels = calendars.bin_codes(dim, frequency, times)
        axis = calendars.members(obj.sizes[dim], len(labels), codes, positions)
        encoding = {PERIODS: periods.of_bins(frequency, labels, times, codes)}
        coordinate = xr.Variable((dim,), labels, {}, encoding)
        return Grouping(dim, axis, labels={dim: coordinate}, bounds="by value")

    def _spelling(self, boundary: str) -> str:
        """Return text that identifies this frequency in the hash by which an output is resumed.

        A TimeResampler is spelt out by its fields, since its repr is not the same in every process.
        """
        if isinstance(rule := self.frequency, TimeResampler):
            return str([rule.freq, rule.closed, rule.label, rule.origin, rule.offset])
        return super()._spelling(boundary)


class Whole(Rule):
    """One group of the whole dimension. ``...`` in a query stands for this."""

    _usage = (("all", "the whole dimension"),)

    @classmethod
    def _spelt(cls, word: str) -> Spelt | None:
        """Parse the command-line words "all" and "...", which ask to reduce a whole dimension.

        Return a 1-tuple of a function that gives the rule ``...``, or None for any other word.
        """
        return (lambda: ...,) if word in ("all", "...") else None

    def _grouping(self, obj: Labelled, dim: Hashable, boundary: str) -> Grouping:
        """Return one group of all cells of a dimension, which the result then lacks."""
        span = max(obj.sizes[dim], 1)
        return Grouping(dim, Regular(obj.sizes[dim], 1, size=span, stride=span), "dropped")


@dataclass(frozen=True)
class Rolling(Rule):
    """A window of ``size`` cells at every position, as xarray's ``rolling``.

    A window with fewer than ``size`` valid cells gives NaN, unless the reduction is given a lower
    ``min_count``. Cells are counted by position, even across a jump in time; a window of a
    duration goes by the times.

    Parameters
    ----------
    size : int, str or timedelta
        Cells in the window, or its duration, such as ``"24h"``. That takes the steps within it, as
        pandas's ``rolling`` does, and one valid cell is then enough.
    center : bool, default False
        Centre the window on its position, where by default it ends there.
    wrap : bool, default False
        Join the ends of the dimension, as for longitude.

    Examples
    --------
    >>> import xarray as xr, dask_sidr as sidr
    >>> ring = xr.DataArray([1, 2, 3, 4], dims="lon")
    >>> sidr.query(ring, lon=sidr.Rolling(3, center=True, wrap=True)).sum().values
    array([7, 6, 9, 8])
    """

    size: int | str | datetime.timedelta | np.timedelta64
    center: bool = False
    wrap: bool = False

    _words = ("rolling",)
    _usage = (
        ("rolling:31[:center][:wrap]", "a window at every position"),
        ("rolling:24h", "one of a duration"),
    )

    def __post_init__(self) -> None:
        """Check the size and the flags, and store them in their standard form."""
        self._store(
            size=calendars.window_size(self.size),
            center=checks.flag("Rolling's center", self.center),
            wrap=checks.flag("Rolling's wrap", self.wrap),
        )
        if self.wrap and not isinstance(self.size, int):
            raise SidrValueError("a window of a duration cannot wrap; pass a number of cells")

    def _grouping(self, obj: Labelled, dim: Hashable, boundary: str) -> Grouping:
        """Return the groups of a rolling window: one for each position of the dimension ``dim``.

        The dimension keeps its labels. ``boundary`` is not used.
        """
        length, size = obj.sizes[dim], self.size
        if not isinstance(size, int):
            timed = calendars.windows(obj, dim, self, pd.Timedelta(size), self.center)
            return Grouping(dim, timed, coords="kept", bounds="by position", window_cells=1)
        offset = -(size // 2 if self.center else size - 1)
        if not self.wrap:
            axis = Regular(length, length, size=size, stride=1, offset=offset)
            return Grouping(dim, axis, coords="kept", bounds="by position", window_cells=size)
        if size > length:
            raise SidrValueError(
                f"a wrapped window of {size} is longer than {dim!r} (length {length}) and would "
                "overlap itself; pass a smaller size or wrap=False"
            )
        return Grouping(dim, ring(length, size, offset), coords="kept", window_cells=size)


@dataclass(frozen=True)
class Cycle(Rule):
    """One group for each value of a part of the date, as ``groupby("time.<part>")``.

    The dimension ``<part>`` takes the place of time.

    Parameters
    ----------
    part : {"dayofyear", "month", "season", "hour"}, or a pair of them
        A pair, such as ``("month", "hour")``, gives a dimension for each.
    window : int, default 1
        Each member brings this odd number of steps, centred on it and cut off at the record's
        ends and where the times jump. A cell that is brought twice counts twice.
    leap : {"ordinal", "interpolate", "date"}, default "ordinal"
        With "ordinal", day 366 holds the last day of each leap year. "interpolate" computes days
        1 to 365 and stretches them over 1 to 366 if the record has a day 366, as xclim's
        ``percentile_doy`` does. "date" matches days by month and day, numbered as in a leap year.

    Examples
    --------
    >>> import numpy as np, xarray as xr, dask_sidr as sidr
    >>> months = xr.date_range("2000-01", periods=24, freq="MS")
    >>> series = xr.DataArray(np.arange(24), {"time": months})
    >>> sidr.query(series, time=sidr.Cycle("month")).mean().sel(month=1).values
    array(6.)
    """

    part: str | Sequence[str]
    window: int = 1
    leap: str = "ordinal"

    _words = ("dayofyear", "month", "season", "hour")
    _usage = (
        ("month, season, hour", "cycles, each with an optional :WINDOW"),
        ("dayofyear:5[:leap=interpolate]", ""),
        ("month,hour", "two cycles at once"),
    )

    def __post_init__(self) -> None:
        """Check the date parts, the window and the leap-day option, and store them normalised."""
        given = self.part if isinstance(self.part, tuple | list) else [self.part]
        parts = tuple(checks.choice("Cycle's part", part, self._words) for part in given)
        if len(parts) not in (1, 2) or len(set(parts)) < len(parts):
            raise SidrValueError(
                f"Cycle takes one part or two different ones, not {checks.shown(self.part)}; "
                "pass for example ('month', 'hour')"
            )
        self._store(
            part=parts if len(parts) > 1 else parts[0],
            window=checks.whole("Cycle's window", self.window, least=1),
            leap=checks.choice("Cycle's leap", self.leap, ("ordinal", "interpolate", "date")),
        )
        if self.window > calendars.MAX_WINDOW:
            raise SidrValueError(
                f"Cycle's window of {self.window:,} steps is past the limit of "
                f"{calendars.MAX_WINDOW:,}; pass the few steps around each member, such as 5 or 31"
            )
        if self.window % 2 == 0:
            raise SidrValueError(
                f"Cycle's window must be odd, to be centred on a step, not {self.window}; "
                f"pass {self.window - 1} or {self.window + 1}"
            )
        applies = self.part == "dayofyear" or (self.leap == "date" and "dayofyear" in parts)
        if self.leap != "ordinal" and not applies:
            raise SidrValueError(
                f"leap={self.leap!r} applies to 'dayofyear' only, not {self.part!r}; leave it out"
            )

    @classmethod
    def _spelt(cls, word: str) -> Spelt | None:
        """Parse a command-line word that names parts of the date, such as ``month,hour``.

        Return this class and the word as its argument, or None if the word means another rule.
        """
        return (cls, word) if word.partition(",")[0] in cls._words else None

    def _grouping(self, obj: Labelled, dim: Hashable, boundary: str) -> Grouping:
        """Group a time dimension by a part of the date, such as the month, or by a pair of parts.

        These are the groups of a climatology. With a window, each step brings its neighbours to its
        group. ``boundary`` is not used.
        """
        parts = [self.part] if isinstance(self.part, str) else self.part
        times, positions = calendars.sorted_times(at_middles(obj, dim), dim, self)
        by_date, reach = self.leap == "date", self.window // 2
        codes, labels = np.zeros(len(times), np.intp), dict[str, pd.Index]()
        for part in parts:
            part_codes, labels[part] = calendars.cycle_codes(part, by_date, times)
            codes = codes * len(labels[part]) + part_codes
        interpolates, stretch_to = self.leap == "interpolate", None
        n_out, own = math.prod(map(len, labels.values())), codes
        if interpolates and labels["dayofyear"][-1] == 366:
            # Day 366 keeps its own label, but feeds no group: the other 365 are stretched over it.
            own = labels["dayofyear"].to_numpy()[codes] - 1
            codes = np.where(own < 365, own, -1)
            labels["dayofyear"], n_out, stretch_to = pd.Index(np.arange(1, 367)), 365, 366
        axis = calendars.members(obj.sizes[dim], n_out, codes, positions, reach, times)
        if axis.largest > axis.n_in and axis.groups(0, n_out).tally > calendars.MAX_WINDOW_CELLS:
            raise SidrValueError(
                f"Cycle's window of {self.window:,} steps is longer than the cycle, so its groups "
                f"take the steps of {dim!r} many times over, past the limit of "
                f"{calendars.MAX_WINDOW_CELLS:,} in all; pass a shorter window"
            )
        coords: dict[Hashable, xr.Variable] = {
            part: self._labels(part, labels[part], obj[dim].variable) for part in parts
        }
        if isinstance(self.part, str):
            spans = periods.of_cycle(self.part, labels[self.part], times, own)
            coords[self.part].encoding[PERIODS] = spans
        return Grouping(
            dim,
            axis,
            "replaced",
            labels=coords,
            remark=f"over all times of the same {' and '.join(parts)}",
            interpolates=interpolates,
            stretch_to=stretch_to,
            steps=CycleSteps(times, own, positions, reach),
        )

    def _labels(self, part: str, values: pd.Index, times: xr.Variable) -> xr.Variable:
        """Return the result's coordinate for one ``part`` of the date, such as "month".

        For "dayofyear", attributes record the calendar of ``times`` and how leap days were
        numbered.
        """
        if part != "dayofyear":
            return xr.Variable(part, values)
        date = first_date(times)
        calendar = "proleptic_gregorian" if date is None else date.calendar
        plain = self.leap == "interpolate" and calendar in ("noleap", "360_day")
        leap = "ordinal" if plain else self.leap
        return xr.Variable(part, values, {"cycle_calendar": calendar, "cycle_leap": leap})


@dataclass(frozen=True)
class Repeat(Rule):
    """Up-sampling: every cell becomes ``n`` cells, whose labels subdivide its own evenly.

    Parameters
    ----------
    n : int
        Output positions for each cell.

    Examples
    --------
    >>> import xarray as xr, dask_sidr as sidr
    >>> coarse = xr.DataArray([1.0, 2.0], {"x": [10, 20]})
    >>> fine = sidr.query(coarse, x=sidr.Repeat(2)).mean()
    >>> fine.values, fine.x.values
    (array([1., 1., 2., 2.]), array([ 7.5, 12.5, 17.5, 22.5]))
    """

    n: int

    _words = ("repeat",)
    _usage = (("repeat:2", "up-sampling"),)

    def __post_init__(self) -> None:
        """Check that ``n`` is a positive whole number."""
        self._store(n=checks.whole("Repeat's n", self.n, least=1))

    def _grouping(self, obj: Labelled, dim: Hashable, boundary: str) -> Grouping:
        """Return groups that up-sample a dimension: ``n`` for each cell, with only that cell."""
        length = obj.sizes[dim]
        if self.n > _MOST_REPEATS or length * self.n > checks.LARGEST_WHOLE:
            raise SidrValueError(
                f"the length of {dim!r} after {self} is past the limit of {_MOST_REPEATS:,} "
                "positions for each cell, or 2**60 in all; pass a smaller n"
            )
        spacing = (0, 1 / self.n) if length else None
        return Grouping(
            dim,
            Regular(length, length * self.n, times=self.n),
            coords="subdivided",
            spacing=spacing,
        )


RULES = (Tiles, Bins, Whole, Rolling, Cycle, Repeat)
