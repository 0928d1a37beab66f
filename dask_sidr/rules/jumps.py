"""Finds where a time coordinate jumps, as it does from one summer to the next after a selection."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from dask_sidr.inspection import Labelled, holds_times, load_here
from dask_sidr.planner.axes import Axis, Listed
from dask_sidr.planner.groups import offsets, spread

# A month or a ten-day period is less than this many times as long as a usual one. A step that
# leaves out one cell is longer.
_LONGEST_STEP = 1.5
_DAY_SECONDS = 86_400


def jumps_along(obj: Labelled, dim: Hashable) -> np.ndarray:
    """Return the positions along ``dim`` that follow a gap in time, of over 1.5 usual steps.

    The times are the dimension's own coordinate or, if it has none, another one along it. A
    dimension without times has no gaps.
    """
    coords = obj.coords.variables
    candidates = [coords[dim]] if dim in coords else coords.values()
    for each in candidates:
        if each.dims == (dim,) and holds_times(each):
            times = each.to_index() if dim in coords else pd.Index(load_here(each))
            known = np.flatnonzero(times.notna())
            return known[jumps_in(times if len(known) == len(times) else times[known])]
    return np.empty(0, np.int64)


def jumps_in(times: pd.Index) -> np.ndarray:
    """Return the positions of the times that are more than 1.5 usual steps from the one before.

    A step that only leaves out 29 February is no jump. No time may be missing.
    """
    steps = steps_of(times)
    longest = _LONGEST_STEP * usual_step(steps)
    is_jump, rest = steps > longest, steps - _DAY_SECONDS
    if times.dtype.kind in "MO":
        for at in np.flatnonzero(is_jump & (rest > 0) & (rest <= longest)):
            is_jump[at] = not _skips_leap_day(times[at : at + 2])
    return np.flatnonzero(is_jump) + 1


def steps_of(times: pd.Index) -> np.ndarray:
    """Return the distance from each time to the next: in seconds, unless the times are numbers."""
    if times.dtype.kind in "iuf":
        return abs(np.diff(times.to_numpy(float)))
    spans = np.diff(in_utc(times))
    if spans.dtype == object:
        return abs(np.array([span.total_seconds() for span in spans]))
    return abs(spans / np.timedelta64(1, "s"))


def in_utc(times: pd.Index) -> np.ndarray:
    """Return the times as an array. Those with a zone are in UTC, which skips no hour."""
    zoned = isinstance(times, pd.DatetimeIndex) and times.tz
    return (times.tz_convert(None) if zoned else times).to_numpy()


def usual_step(steps: np.ndarray) -> float:
    """Return the typical distance between times: the lower quartile of the positive ``steps``.

    Neither many gaps nor a few short steps can move it. With no positive step it is infinite.
    """
    moving = steps[steps > 0]
    return float(np.quantile(moving, 0.25, method="lower")) if len(moving) else np.inf


def _skips_leap_day(pair: pd.Index) -> bool:
    """Return whether 29 February follows the earlier of two dates and is not the later."""
    earlier, later = sorted(pair)
    next_day = earlier + pd.Timedelta(days=1).to_pytimedelta()
    return (next_day.month, next_day.day) == (2, 29) and later.day != 29


def parted_at(axis: Axis, jumps: np.ndarray) -> Axis:
    """Return the same groups as ``axis`` lists, with their ranges of cells cut at gaps in time.

    ``jumps`` holds the positions that follow a gap. A run of consecutive values ends at such a cut.
    """
    if not len(jumps):
        return axis
    groups = axis.groups(0, axis.n_out)
    first = np.searchsorted(jumps, groups.starts, "right")
    pieces = np.maximum(np.searchsorted(jumps, groups.stops) - first, 0) + 1
    if (pieces == 1).all():
        return axis
    edges, stretch = np.concatenate(([0], jumps, [axis.n_in])), spread(first, pieces)
    starts = np.maximum(np.repeat(groups.starts, pieces), edges[stretch])
    stops = np.minimum(np.repeat(groups.stops, pieces), edges[stretch + 1])
    parted = Listed(axis.n_in, offsets(pieces)[groups.ptr], starts, stops, axis.sliding)
    parted.spelling = axis.spelling
    return parted
