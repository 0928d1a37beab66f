"""Places each time step at the middle of its bounds, which is where calendar rules look for it.

A *stamp* is a value of the time coordinate, and a *middle* is the centre of that step's CF bounds.
A DataArray cannot hold a bounds variable, so the middles travel in the encoding of the time
coordinate. They are looked up by stamp, which keeps them true under any selection.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr.errors import SidrValueError
from dask_sidr.inspection import Labelled, bounds_links, bounds_of, load_here
from dask_sidr.rules.jumps import in_utc, steps_of, usual_step

MIDDLES = "interval_middles"
"""The key in a time coordinate's encoding. Its value is None where the stamps serve as they are."""
STAMP_POSITION = "stamp_position"
"""This attribute is "end" if stamps end their intervals. Files keep it, unlike the encoding."""

_DAY = np.timedelta64(1, "D")


@dataclass(frozen=True, eq=False)
class Middles:
    """For each of some distinct time labels, the shift from it to the middle of its CF bounds."""

    stamps: pd.Index
    shifts: np.ndarray
    # Whether some stamp is the upper bound of its interval.
    at_ends: bool

    def of(self, stamps: pd.Index) -> pd.Index | None:
        """Return the middle of the CF time bounds of each of the time labels ``stamps``.

        Return None if a label is not among those recorded here, or is of another calendar.
        """
        if _calendar(in_utc(stamps)) != _calendar(in_utc(self.stamps)):
            return None
        places = self.stamps.get_indexer(stamps)
        if (places < 0).any():
            return None
        shifts = self.shifts[places]
        if isinstance(stamps, xr.CFTimeIndex):
            return xr.CFTimeIndex(in_utc(stamps) + shifts.astype(object))
        return stamps + shifts.astype(f"m8[{stamps.unit}]")


def with_middles(dataset: xr.Dataset) -> xr.Dataset:
    """Note the middles of a Dataset's time bounds in its coordinates' encoding, and return it.

    The Dataset is changed in place. A variable that is taken from it is then put into the right
    calendar bins, though it has no bounds.
    """
    for dim in bounds_of(dataset):
        time = dataset.variables[dim]
        time.encoding |= middles_note(dataset, dim)
        if (middles := time.encoding.get(MIDDLES)) and middles.at_ends:
            time.attrs[STAMP_POSITION] = "end"
    return dataset


def middles_note(obj: Labelled, dim: Hashable) -> dict[str, Middles | None]:
    """Return an item for a time coordinate's encoding that records the middles of its CF bounds.

    Its value is None if the time labels of ``dim`` can be put into calendar bins as they are. The
    dict is empty if that is noted already, or if the object has no usable bounds.
    """
    stamps = _stamps(obj, dim)
    if stamps is None or obj.coords.variables[dim].encoding.get(MIDDLES, True) is None:
        return {}
    for name in bounds_of(obj).get(dim, ()):
        bounds = obj[name].variable.transpose(dim, ...)
        if bounds.shape[1:] != (2,):
            continue
        # Bounds may be lazy and spread over many files, so a few rows decide whether all are read.
        # They are spread over the record, since its files may follow different conventions.
        rows = np.unique(np.linspace(0, len(stamps) - 1, 3).astype(int))
        edges = load_here(bounds[rows])
        if _calendar(edges) != _calendar(in_utc(stamps)):
            continue
        if _stamps_serve(stamps[rows], edges):
            return {MIDDLES: None}
        if middles := _middles(stamps, load_here(bounds)):
            return {MIDDLES: middles}
    return {}


def needs_bounds(obj: Labelled, dim: Hashable) -> bool:
    """Return whether a time coordinate names CF bounds that ``obj`` lacks, and that may matter.

    They may decide the calendar bin of a step. They do not matter if their middles are noted in the
    encoding, or for days that are labelled at noon, whose middles lie on the same date.
    """
    if (stamps := _stamps(obj, dim)) is None or all(stamp.hour == 12 for stamp in stamps[:2]):
        return False
    time = obj.coords.variables[dim]
    return bool(bounds_links(time)) and MIDDLES not in time.encoding and dim not in bounds_of(obj)


def at_middles(obj: Labelled, dim: Hashable) -> Labelled:
    """Return ``obj`` with the times of ``dim`` moved to the middles of their CF bounds, if noted.

    Steps are grouped by the calendar at those middles. If they are not known, ``obj`` is returned
    as it is. But raise if its labels then seem to end their intervals, since every step would be
    taken for the one after it.
    """
    if (stamps := _stamps(obj, dim)) is None:
        return obj
    time = obj.coords.variables[dim]
    if MIDDLES not in time.encoding:
        at_ends = time.attrs.get(STAMP_POSITION) == "end"
        at_ends = at_ends or (needs_bounds(obj, dim) and _look_like_ends(stamps))
    elif (middles := time.encoding[MIDDLES]) is None:
        return obj
    elif (dates := middles.of(stamps)) is not None:
        return obj.assign_coords({dim: dates.rename(dim)})
    else:
        at_ends = middles.at_ends
    if at_ends:
        raise SidrValueError(
            f"the stamps of {dim!r} seem to mark the ends of their intervals, and the bounds that "
            "would place each step in the calendar are missing or do not fit. Query the Dataset "
            "that holds the bounds, or a variable of sidr.open. If each stamp does lie in its own "
            f"period, say so with assign_coords({{{dim!r}: data[{dim!r}].values}})"
        )
    return obj


def period_of(obj: Labelled, dim: Hashable) -> pd.Timedelta | None:
    """Return the length of the interval that the first time step stands for, or None if unknown.

    It is taken from the CF bounds. Without those, a middle of the bounds that is noted in the
    encoding gives the least that it can be.
    """
    if (stamps := _stamps(obj, dim)) is None:
        return None
    for name in bounds_of(obj).get(dim, ()):
        edges = load_here(obj[name].variable.isel({dim: 0}))
        if edges.dtype.kind in "MO" and not pd.isna(edges).any():
            return pd.Timedelta(edges.max() - edges.min())
    middles = obj[dim].encoding.get(MIDDLES)
    dates = middles.of(stamps) if middles else None
    return None if dates is None else 2 * abs(pd.Timedelta(dates[0] - stamps[0]))


def _stamps(obj: Labelled, dim: Hashable) -> pd.Index | None:
    """Return a dimension's index if it holds dates and is not empty, and otherwise None."""
    index = obj.indexes.get(dim) if dim in obj.sizes else None
    return index if isinstance(index, pd.DatetimeIndex | xr.CFTimeIndex) and len(index) else None


def _calendar(dates: np.ndarray) -> str:
    """Return the calendar of cftime dates, or the dtype's kind for any other array.

    Two arrays of dates can be compared if this is the same for both.
    """
    return getattr(dates.flat[0], "calendar", dates.dtype.kind)


def _from_stamps(stamps: pd.Index, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the signed time from each time label to its lower bound, and to its upper bound.

    ``edges`` has a pair of bounds for each of ``stamps``. A missing bound gives NaT.
    """
    known = ~pd.isna(edges).any(axis=1)
    spans = np.full(edges.shape, "NaT", "m8[us]")
    spans[known] = edges[known] - in_utc(stamps)[known, None]
    return spans.min(axis=1), spans.max(axis=1)


def _stamps_serve(stamps: pd.Index, edges: np.ndarray) -> bool:
    """Return whether time labels fall in the right calendar bins without their bounds ``edges``.

    They do if each is the middle of its interval, or lies in the one day or month that its interval
    covers, and not at its end.
    """
    lower, upper = _from_stamps(stamps, edges)
    length = upper - lower
    since_first = _since_month_began(stamps)
    clock = since_first % _DAY
    centred = abs(lower + upper) <= length / 100
    in_day = (clock + lower >= 0 * _DAY) & (clock + upper <= _DAY)
    in_month = (since_first == -lower) & (length >= 28 * _DAY) & (length <= 31 * _DAY)
    return bool((centred | ((in_day | in_month) & (upper > 0 * _DAY))).all())


def _since_month_began(stamps: pd.Index) -> np.ndarray:
    """Return the time from the first moment of each date's month to that date, in seconds."""
    hours = (np.asarray(stamps.day, np.int64) - 1) * 24 + stamps.hour
    return np.asarray((hours * 60 + stamps.minute) * 60 + stamps.second).astype("m8[s]")


def _middles(stamps: pd.Index, edges: np.ndarray) -> Middles | None:
    """Return the shift from each time label to the middle of its bounds ``edges``, or None.

    None means that the bounds do not divide time into steps. Those of rolling windows and of
    climatologies overlap, and labels that have been moved, as to local time, lie outside their
    bounds.
    """
    distinct = np.flatnonzero(~stamps.duplicated())
    distinct = distinct[stamps[distinct].argsort()]
    stamps = stamps[distinct]
    lower, upper = _from_stamps(stamps, edges[distinct])
    slack, shifts = (upper - lower) / 100, (lower + upper) / 2
    inside = (lower <= slack) & (upper >= -slack)
    overlapping = steps_of(stamps) <= (shifts[:-1] - lower[1:]) / np.timedelta64(1, "s")
    if inside.mean() <= 0.5 or 2 * overlapping.sum() > len(overlapping):
        return None
    at_ends = bool(((abs(upper) <= slack) & (lower < upper)).any())
    return Middles(stamps, np.where(inside, shifts, 0 * _DAY), at_ends)


def _look_like_ends(stamps: pd.Index) -> bool:
    """Return whether time stamps without bounds seem to mark the ends of their intervals.

    They do if the record starts one step into a period and ends on a month's first moment. The
    period is a year for monthly or longer steps, and else a month.
    """
    ends = stamps[[stamps.argmin(), stamps.argmax()]]
    first, last = _since_month_began(ends) / _DAY
    if last:
        return False
    step = usual_step(steps_of(stamps)) / (_DAY / np.timedelta64(1, "s"))
    first += 30 * (ends[0].month - 1) if step >= 28 else 0
    return bool(0.9 * step < first < 1.1 * step)
