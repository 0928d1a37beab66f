"""Calendar bins and cycles: groups that come from the dates along a dimension."""

import datetime
import math
import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.groupers import Resampler, SeasonResampler, TimeResampler

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.inspection import Labelled, first_date
from dask_sidr.planner.axes import Listed
from dask_sidr.rules.jumps import jumps_in

MAX_EMPTY_BINS = 2_000_000
MAX_WINDOW_CELLS = 100_000_000
"""Limits the cells of a windowed cycle whose times are out of order, or whose windows overlap."""
MAX_WINDOW = 100_001
"""Limits the steps in a cycle's window. That many minutes are ten weeks."""

# What pandas and xarray raise for a frequency that they cannot use.
_REFUSALS = (ValueError, TypeError, IndexError, AttributeError, OverflowError, NotImplementedError)
_SEASONS = np.array(["DJF", "JJA", "MAM", "SON"], dtype=object)
_DAYS_BEFORE_MONTH = np.cumsum([0, 31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30])
_SEASON_OF_MONTH = np.array([-1, 0, 0, 2, 2, 2, 1, 1, 1, 3, 3, 3, 0])


def sorted_times(
    obj: Labelled, dim: Hashable, rule: object, durations: bool = False
) -> tuple[pd.Index, np.ndarray]:
    """The times that are not missing, in order, and where each is along the dimension."""
    values = obj[dim].to_index() if dim in obj.coords and obj[dim].dims == (dim,) else None
    if values is None or isinstance(values, pd.MultiIndex):
        raise _no_dates(obj, dim, rule, "has no coordinate of its own")
    positions = np.flatnonzero(values.notna())
    if not len(positions):
        raise SidrValueError(
            f"{checks.shown(rule)} needs dates, but {dim!r} (length {len(values)}) has none; "
            "check the selection that made this object"
        )
    times = values if len(positions) == len(values) else _index(values[positions])
    spans = isinstance(times, pd.TimedeltaIndex) and durations
    if not spans and not isinstance(times, pd.DatetimeIndex | xr.CFTimeIndex):
        raise _no_dates(obj, dim, rule, f"holds {obj[dim].dtype}")
    if times.is_monotonic_increasing:
        return times, positions
    order = times.argsort(kind="stable")
    return times[order], positions[order]


def _index(values: Any) -> pd.Index:
    """An index of the kind that these times have by themselves, with their time zone."""
    plain = np.asarray(values) if values.dtype == object else values
    return xr.IndexVariable("time", plain).to_index()


def _no_dates(obj: Labelled, dim: Hashable, rule: object, fault: str) -> SidrTypeError:
    dated = [
        name
        for name, other in obj.coords.variables.items()
        if name != dim and other.dims == (dim,) and (other.dtype.kind == "M" or first_date(other))
    ]
    cure = f"give the rule to {dated[0]!r}" if dated else "decode or assign its times"
    return SidrTypeError(
        f"{checks.shown(rule)} needs dates, but {dim!r} {fault}; {cure}, "
        "or pass an integer for tiles of that many cells"
    )


def bin_codes(dim: Hashable, rule: Any, times: pd.Index) -> tuple[np.ndarray, pd.Index]:
    resampler = rule.reset() if isinstance(rule, Resampler) else TimeResampler(rule)
    if isinstance(resampler, TimeResampler):
        _check_step(dim, resampler.freq, times)
    if isinstance(resampler, SeasonResampler) and isinstance(times, pd.DatetimeIndex) and times.tz:
        # xarray's seasons know no time zone, and need only the local day.
        codes, days = bin_codes(dim, rule, times.tz_localize(None).normalize())
        first = np.ones(len(days), bool)
        return codes, pd.DatetimeIndex(days).tz_localize(times.tz, first, "shift_forward")
    # xarray wants an index to have the name of its dimension.
    times = times.rename("time")
    try:
        groups = resampler.factorize(xr.DataArray(times, {"time": times}, "time", name="bins"))
    except _REFUSALS as error:
        raise _bad_frequency(dim, rule, error) from error
    return np.asarray(groups.codes), groups.full_index.rename(None)


def _check_step(dim: Hashable, frequency: Any, times: pd.Index) -> None:
    """Refuse a fixed step that would make endless bins, as 'ms' typed for 'MS' does."""
    if isinstance(frequency, str) and re.search(r"[a-z]\.[a-z]", frequency):
        # Older pandas warns of "time.month" before it refuses it.
        raise _bad_frequency(dim, frequency, ValueError("that names a part of a date"))
    # What pandas cannot read as a fixed step is judged by the resampler.
    try:
        seconds = pd.tseries.frequencies.to_offset(frequency).nanos / 1e9
    except (ValueError, TypeError, OverflowError):
        return
    if seconds <= 0:
        raise SidrValueError(f"the frequency of {dim!r} must be positive, not {frequency!r}")
    count = (times[-1] - times[0]) / datetime.timedelta(seconds=1) / seconds
    if count > len(times) + MAX_EMPTY_BINS:
        raise SidrValueError(
            f"the frequency {frequency!r} makes {count:,.0f} bins of the {len(times):,} steps of "
            f"{dim!r}, past the limit of {MAX_EMPTY_BINS:,} empty ones; pass a longer one "
            "('MS' is months, 'ms' milliseconds)"
        )


def _bad_frequency(dim: Hashable, rule: object, error: Exception) -> SidrValueError:
    part = rule.rpartition(".")[2] if isinstance(rule, str) else None
    cure = "pass a frequency such as '6h', 'D', '7D', 'MS', 'QS-DEC' or 'YS'"
    if part in ("dayofyear", "month", "season", "hour"):
        cure += f", or sidr.Cycle({part!r}) for a climatology"
    elif part is not None and part.isdigit():
        cure += f", or the integer {part} for tiles"
    cause = str(error).partition("\n")[0].partition(". Failed to parse")[0].rstrip(".")
    return SidrValueError(
        f"cannot bin {dim!r} by the frequency {checks.shown(rule)} ({cause}); {cure}"
    )


def cycle_codes(part: str, by_date: bool, times: pd.Index) -> tuple[np.ndarray, pd.Index]:
    # pandas is retiring the spelling "dayofyear", which is the only one in older xarray.
    days = "day_of_year" if isinstance(times, pd.DatetimeIndex) else "dayofyear"
    field = {"season": "month", "dayofyear": days}.get(part, part)
    values = np.asarray(getattr(times, field), dtype=np.int64)
    # A year of 360 days has dates that no leap year has, and all its years are alike.
    if part == "dayofyear" and by_date and getattr(times, "calendar", None) != "360_day":
        dates: Any = times
        values = _DAYS_BEFORE_MONTH[np.asarray(dates.month) - 1] + np.asarray(dates.day)
    if part == "season":
        present, codes = np.unique(_SEASON_OF_MONTH[values], return_inverse=True)
        return codes, pd.Index(_SEASONS[present], dtype=object)
    present, codes = np.unique(values, return_inverse=True)
    return codes, pd.Index(present)


def window_size(size: object) -> int | pd.Timedelta:
    """A number of cells, or a duration."""
    is_text = isinstance(size, str) and re.search("[A-Za-z]", size)
    if not is_text and not isinstance(size, datetime.timedelta | np.timedelta64):
        return checks.whole("Rolling's size", size, least=1)
    try:
        duration = pd.Timedelta(pd.tseries.frequencies.to_offset(size).nanos if is_text else size)
    except _REFUSALS:
        duration = pd.NaT
    if not duration > pd.Timedelta(0):
        raise SidrValueError(
            f"Rolling's size must be a whole number or a fixed, positive duration, not "
            f"{checks.shown(size)}; pass for example 31, '24h' or '30D'"
        )
    return duration


def windows(obj: Labelled, dim: Hashable, rule: object, span: pd.Timedelta, center: bool) -> Listed:
    """At each step, those in the ``span`` that ends there or is centred there, less its start."""
    times, positions = sorted_times(obj, dim, rule, durations=True)
    length = obj.sizes[dim]
    if not np.array_equal(positions, np.arange(length)):
        raise SidrValueError(
            f"{checks.shown(rule)} needs the times of {dim!r} in order and none missing; call "
            "sortby, or drop those steps"
        )
    ticks = pd.TimedeltaIndex(times - times[0]).to_numpy()
    unit = np.ones((), ticks.dtype)
    ticks, reach = ticks.view(np.int64), span.to_timedelta64() / unit
    before, after = (reach / 2, reach / 2) if center else (reach, None)
    starts = np.searchsorted(ticks, ticks - math.ceil(before), "right")
    stops = (
        np.arange(1, length + 1)
        if after is None
        else np.searchsorted(ticks, ticks + math.floor(after), "right")
    )
    return Listed(
        length, np.arange(length + 1), starts, stops, sliding=bool((stops - starts > 1).any())
    )


def members(
    length: int,
    n_out: int,
    codes: np.ndarray,
    positions: np.ndarray,
    reach: int = 0,
    times: pd.Index | None = None,
) -> Listed:
    """Return the axis on which each time brings to its group the ``reach`` times on either side.

    If the sorted ``times`` are given, that window ends where they jump.
    """
    steps = np.argsort(codes, kind="stable")
    steps = steps[codes[steps] >= 0]
    owners = codes[steps]
    jumps = jumps_in(times) if reach and times is not None else np.empty(0, np.int64)
    edges, stretch = np.r_[0, jumps, len(codes)], np.searchsorted(jumps, steps, "right")
    starts = np.maximum(steps - reach, edges[stretch])
    stops = np.minimum(steps + reach + 1, edges[stretch + 1])
    if not np.array_equal(positions, np.arange(len(positions))):
        owners, steps = _cell_by_cell(owners, starts, stops)
        starts, stops = positions[steps], positions[steps] + 1
    opens = np.ones(len(starts), bool)
    opens[1:] = (owners[1:] != owners[:-1]) | (starts[1:] != stops[:-1])
    ptr = np.searchsorted(owners[opens], np.arange(n_out + 1))
    return Listed(length, ptr, starts[opens], stops[np.roll(opens, -1)])


def _cell_by_cell(
    owners: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    sizes = stops - starts
    if (total := int(sizes.sum())) > MAX_WINDOW_CELLS:
        raise SidrValueError(
            f"the times are out of order or missing, and their groups hold {total:,} steps, past "
            f"the limit of {MAX_WINDOW_CELLS:,}; call sortby on the time dimension first"
        )
    return np.repeat(owners, sizes), np.arange(total) + np.repeat(stops - sizes.cumsum(), sizes)
