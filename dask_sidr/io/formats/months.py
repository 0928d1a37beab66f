"""Read "months since" and "years since" as calendar months and years, which xarray refuses."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import cftime
import numpy as np
import xarray as xr

from dask_sidr.compat.xarray import decode_cf_variable
from dask_sidr.io.read.decoding import PACKING
from dask_sidr.io.read.header import Entry, decoding_errors
from dask_sidr.io.read.layout import Fill, Wrapping
from dask_sidr.io.read.source import Box

_UNITS = re.compile(
    r"\s*(?:calendar[ _])?(?P<unit>month|year|yr)s?\s+since\s+"
    r"(?P<year>-?\d+)(?:-(?P<month>\d+)(?:-(?P<day>\d+))?)?(?P<clock>([ T].*)?)$",
    re.IGNORECASE,
)
_IN_MONTHS = (*PACKING, "actual_range", "valid_range", "valid_min", "valid_max")
"""Attributes that describe the stored numbers."""


def in_seconds(name: str, entry: Entry) -> Entry:
    """Convert a variable in "months since" or "years since" a date to "seconds since" that date.

    xarray can decode the result. ``entry`` describes the stored variable; values that are not yet
    loaded are converted as they are read. Any other variable, or one that xarray decodes by itself,
    is returned as it is.
    """
    units = _UNITS.match(str(entry.attrs.get("units", "")))
    if units is None or entry.layout.dtype.kind not in "iuf":
        return entry
    calendar = str(entry.attrs.get("calendar", "standard")).lower()
    if calendar == "360_day" and _xarray_decodes(entry):
        return entry
    attrs = {key: value for key, value in entry.attrs.items() if key not in _IN_MONTHS}
    if calendar == "360":
        calendar = attrs["calendar"] = "360_day"
    date = f"{int(units['year']):04}-{units['month'] or 1:0>2}-{units['day'] or 1:0>2}"
    attrs["units"] = f"seconds since {date}{units['clock']}"
    stored, seconds = entry.layout, np.dtype("f8")
    packing = {key: entry.attrs[key] for key in PACKING if key in entry.attrs}
    months = 1 if units["unit"].lower() == "month" else 12
    with decoding_errors(entry, name):
        start = cftime.num2date(0, f"days since {date}", calendar)
        place = stored.file, stored.name, stored.shape
        layout = MonthsLayout(*place, seconds, stored, packing, start, months)
        values = None if entry.values is None else layout.seconds(entry.values)
    return Entry(entry.dims, attrs, {**entry.encoding, "dtype": seconds}, layout, values)


def make_writable(encoding: dict[str, object]) -> None:
    """Change an encoding in months or years to seconds, in place.

    xarray reads those units in calendars where all months or years are equal, but cannot write
    them.
    """
    unit, since, start = str(encoding.get("units", "")).partition(" since ")
    if since and unit.strip().lower().removesuffix("s") in ("month", "common_year"):
        for key in PACKING:
            encoding.pop(key, None)
        encoding.update(units=f"seconds since {start}", dtype=np.dtype("f8"))


def _xarray_decodes(entry: Entry) -> bool:
    """Return whether xarray can decode a variable's time units and calendar by itself."""
    coding = {key: entry.attrs[key] for key in ("units", "calendar")}
    try:
        decode_cf_variable("", xr.Variable("x", [0], coding))
    except ValueError:
        return False
    return True


@dataclass(frozen=True)
class MonthsLayout(Wrapping):
    """A variable that is stored as months or years since ``start``, and read as seconds since then.

    ``months`` is the number of months in a stored unit: 1 or 12. ``packing`` has the stored
    variable's scale, offset and fill value.
    """

    packing: Mapping[str, object]
    start: cftime.datetime
    months: int

    def version(self, thorough: bool) -> tuple:
        """Return a value that changes if the stored months do, or their unit, scale or fill value.

        With ``thorough``, a store of many files may be listed for it.
        """
        return (*self.stored.version(thorough), self.months, repr(self.packing))

    def fill(self, fill_stored: Fill, box: Box, out: np.ndarray) -> None:
        """Read the slices ``box`` of a time variable in months or years into ``out``, as seconds.

        ``fill_stored(box, array)`` reads the numbers as they are stored.
        """
        raw = np.empty(out.shape, self.stored.native_dtype)
        fill_stored(box, raw)
        out[...] = self.seconds(raw)

    def seconds(self, raw: np.ndarray) -> np.ndarray:
        """Convert stored months or years since a reference date to seconds since that date.

        Missing values become NaN. A fraction is that part of the month that it falls in.
        """
        numbers = decode_cf_variable("", xr.Variable("x", raw.ravel(), dict(self.packing))).values
        valid = np.isfinite(numbers)
        months = numbers[valid].astype(float) * self.months
        if numbers.dtype.kind == "f":
            # A twelfth of a year is no exact float, and must not fall just before its month.
            slack = 2 * np.finfo(numbers.dtype).eps * np.abs(months)
            months = np.where(np.abs(months - months.round()) <= slack, months.round(), months)
        whole, which = np.unique(np.floor(months), return_inverse=True)
        starts, ends = (np.array([self._after(int(n) + k) for n in whole])[which] for k in (0, 1))
        out = np.full(numbers.shape, np.nan)
        out[valid] = (starts + months % 1 * (ends - starts)).round()
        return out.reshape(raw.shape)

    def _after(self, months: int) -> float:
        """Return the seconds from the time units' reference date to the same day ``months`` later.

        If that month is too short, its last day is taken.
        """
        years, month = divmod(self.start.month - 1 + months, 12)
        first = self.start.replace(year=self.start.year + years, month=month + 1, day=1)
        date = first.replace(day=min(self.start.day, first.daysinmonth))
        return (date - self.start).total_seconds()
