"""Forms groups from the dates along a dimension: calendar bins, cycles and windows of a duration.

A cycle has one group for each value of a part of the date, such as the month. A time's *code* is
the number of the group that it belongs to, or -1 if it belongs to none.
"""

import datetime
import math
import re
from collections.abc import Hashable
from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from xarray.groupers import Resampler, SeasonResampler, TimeResampler

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.inspection import Labelled, first_date
from dask_sidr.planner.axes import Listed
from dask_sidr.planner.groups import spread
from dask_sidr.rules.jumps import jumps_in

MAX_EMPTY_BINS = 2_000_000
MAX_WINDOW_CELLS = 100_000_000
"""Limits the cells of a windowed cycle whose times are out of order, or whose windows overlap."""
MAX_WINDOW = 100_001
"""Limits the steps in a cycle's window. That many minutes are ten weeks."""

# What pandas and xarray raise for a frequency that they cannot use.
REFUSALS = (ValueError, TypeError, IndexError, AttributeError, OverflowError, NotImplementedError)
_SEASONS = np.array(["DJF", "MAM", "JJA", "SON"], dtype=object)
_DAYS_BEFORE_MONTH = np.cumsum([0, 31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30])

Frequency: TypeAlias = str | datetime.timedelta | np.timedelta64 | pd.DateOffset | Resampler
"""What a user can give for calendar bins."""


def sorted_times(
    obj: Labelled, dim: Hashable, rule: object, durations: bool = False
) -> tuple[pd.Index, np.ndarray]:
    """Return the valid times of a dimension in ascending order, and their positions along it.

    Raise an error that names ``rule`` if the dimension has no dates. With ``durations``, a
    coordinate of time spans is accepted too.
    """
    values = obj[dim].to_index() if dim in obj.coords and obj[dim].dims == (dim,) else None
    if values is None or isinstance(values, pd.MultiIndex):
        raise _no_dates(obj, dim, rule, "has no coordinate of its own")
    positions = np.flatnonzero(values.notna())
    if not len(positions):
        raise SidrValueError(
            f"{checks.shown(rule)} needs dates, but {dim!r} (length {len(values)}) has none; "
            "check the selection that made this object"
        )
    times = values if len(positions) == len(values) else values[positions]
    if times.dtype == object and len(times) < len(values):
        # Without its missing values, an index of objects may turn out to hold dates.
        times = xr.IndexVariable("time", np.asarray(times)).to_index()
    spans = isinstance(times, pd.TimedeltaIndex) and durations
    if not spans and not isinstance(times, pd.DatetimeIndex | xr.CFTimeIndex):
        raise _no_dates(obj, dim, rule, f"holds {obj[dim].dtype}")
    if times.is_monotonic_increasing:
        return times, positions
    order = times.argsort(kind="stable")
    return times[order], positions[order]


def _no_dates(obj: Labelled, dim: Hashable, rule: object, fault: str) -> SidrTypeError:
    """Return the error for grouping by the calendar along a dimension that has no dates.

    ``fault`` says what the dimension has instead. The message suggests a coordinate that does hold
    dates, if there is one.
    """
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


def bin_codes(dim: Hashable, rule: Frequency, times: pd.Index) -> tuple[np.ndarray, pd.Index]:
    """Return the number of the calendar bin of each sorted time, and the labels of all bins.

    The bins are those of xarray's ``resample``, empty ones included.
    """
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
    except REFUSALS as error:
        raise _bad_frequency(dim, rule, error) from error
    return np.asarray(groups.codes), groups.full_index.rename(None)


def _check_step(dim: Hashable, frequency: object, times: pd.Index) -> None:
    """Raise if a frequency is not positive, or would make millions of empty bins.

    That happens when 'ms' is typed for 'MS'.
    """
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
    """Return the error for a frequency that pandas or xarray refused, with a likely cure."""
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
    """Group times by a part of the date, and return each time's group number and the labels.

    The labels are the values of ``part`` that occur, sorted. With ``by_date``, days of the year
    are numbered as in a leap year, so that one number always means one month and day.
    """
    # pandas is retiring the spelling "dayofyear", which is the only one in older xarray.
    days = "day_of_year" if isinstance(times, pd.DatetimeIndex) else "dayofyear"
    field = {"season": "month", "dayofyear": days}.get(part, part)
    values = np.asarray(getattr(times, field), dtype=np.int64)
    if part == "season":
        values = _SEASONS[values % 12 // 3]
    # A year of 360 days has dates that no leap year has, and all its years are alike.
    elif part == "dayofyear" and by_date and getattr(times, "calendar", None) != "360_day":
        values = _DAYS_BEFORE_MONTH[np.asarray(times.month) - 1] + np.asarray(times.day)
    codes, present = pd.factorize(values, sort=True)
    return codes, pd.Index(present, dtype=values.dtype)


def window_size(size: object) -> int | pd.Timedelta:
    """Check the size of a rolling window, and return it as a number of cells or a duration."""
    is_text = isinstance(size, str) and re.search("[A-Za-z]", size)
    if not is_text and not isinstance(size, datetime.timedelta | np.timedelta64):
        return checks.whole("Rolling's size", size, least=1)
    try:
        duration = pd.Timedelta(pd.tseries.frequencies.to_offset(size).nanos if is_text else size)
    except REFUSALS:
        duration = pd.NaT
    if not duration > pd.Timedelta(0):
        raise SidrValueError(
            f"Rolling's size must be a whole number or a fixed, positive duration, not "
            f"{checks.shown(size)}; pass for example 31, '24h' or '30D'"
        )
    return duration


def windows(obj: Labelled, dim: Hashable, rule: object, span: pd.Timedelta, center: bool) -> Listed:
    """Return the range of positions in a rolling window of duration ``span`` at each time step.

    A window ends at its step, or with ``center`` is centred on it. As in pandas, it includes its
    end and not its start. Raise an error that names ``rule`` unless the times are in order and
    complete.
    """
    times, positions = sorted_times(obj, dim, rule, durations=True)
    length = obj.sizes[dim]
    if not np.array_equal(positions, np.arange(length)):
        raise SidrValueError(
            f"{checks.shown(rule)} needs the times of {dim!r} in order and none missing; call "
            "sortby, or drop those steps"
        )
    elapsed = pd.TimedeltaIndex(times - times[0]).to_numpy()
    ticks = elapsed.view(np.int64)
    reach = span.to_timedelta64() / np.ones((), elapsed.dtype) / (2 if center else 1)
    starts = np.searchsorted(ticks, ticks - math.ceil(reach), "right")
    stops = np.searchsorted(ticks, ticks + math.floor(reach), "right") if center else positions + 1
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
    """Return the ranges of positions in each of ``n_out`` groups, given each time step's group.

    ``codes`` has the group of each step in order of time, or -1 for none, and ``positions`` the
    place of that step along a dimension of ``length`` cells. Each step also brings the ``reach``
    steps on either side of it to its group. If the sorted ``times`` are given, that window ends at
    any gap in them.
    """
    steps = np.argsort(codes, kind="stable")
    steps = steps[codes[steps] >= 0]
    owners = codes[steps]
    jumps = jumps_in(times) if reach and times is not None else np.empty(0, np.int64)
    edges, stretch = np.r_[0, jumps, len(codes)], np.searchsorted(jumps, steps, "right")
    starts = np.maximum(steps - reach, edges[stretch])
    stops = np.minimum(steps + reach + 1, edges[stretch + 1])
    if not np.array_equal(positions, np.arange(len(positions))):
        # Neighbours in time need not be neighbours on the axis, so each cell is listed by itself.
        sizes = stops - starts
        if sizes.sum() > MAX_WINDOW_CELLS:
            raise SidrValueError(
                f"the times are out of order or missing, and their groups hold {sizes.sum():,} "
                f"steps, past the limit of {MAX_WINDOW_CELLS:,}; call sortby on the time "
                "dimension first"
            )
        owners = np.repeat(owners, sizes)
        starts = positions[spread(starts, sizes)]
        stops = starts + 1
    opens = np.ones(len(starts), bool)
    opens[1:] = (owners[1:] != owners[:-1]) | (starts[1:] != stops[:-1])
    ptr = np.searchsorted(owners[opens], np.arange(n_out + 1))
    return Listed(length, ptr, starts[opens], stops[np.roll(opens, -1)])
