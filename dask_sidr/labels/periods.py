"""Refuses a statistic whose labels stand for other periods of time than a query's groups do."""

from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr.errors import SidrValueError
from dask_sidr.inspection import Labelled, data_variables
from dask_sidr.rules.intervals import period_of
from dask_sidr.rules.rule import Grouping

_CALENDARS = {"gregorian": "standard", "proleptic_gregorian": "standard", "julian": "standard"}
_CYCLE_KEYS = ("cycle_calendar", "cycle_leap")
# The shortest year of any calendar.
_YEAR = pd.Timedelta(days=360)


def check_days(what: str, ours: Mapping[Hashable, str], theirs: Mapping[Hashable, str]) -> None:
    """Raise if two ``dayofyear`` coordinates give different dates the same number.

    ``ours`` and ``theirs`` are the attributes of a query's coordinate and of another array's, which
    the error calls ``what``. Nothing is refused unless both record their calendar and their
    treatment of leap days.
    """
    recorded = all(key in attrs for key in _CYCLE_KEYS for attrs in (ours, theirs))
    if recorded and _numbering(ours) != _numbering(theirs):
        said, due = (
            f"leap={attrs['cycle_leap']!r} in the {attrs['cycle_calendar']} calendar"
            for attrs in (theirs, ours)
        )
        raise SidrValueError(
            f"{what} numbers its days by {said}, and this query by {due}, so one number "
            "means different dates; give both cycles the same leap. If the calendars differ, "
            "pass leap='date' to both, or call convert_calendar on one record first"
        )


def _numbering(attrs: Mapping[Hashable, str]) -> str:
    """Return the calendar whose days of the year a ``dayofyear`` coordinate's numbers follow.

    ``attrs`` are that coordinate's. Calendars that number their days alike give the same name.
    """
    calendar = attrs["cycle_calendar"]
    if attrs["cycle_leap"] == "date" and calendar != "360_day":
        return "all_leap"
    return _CALENDARS.get(calendar, calendar)


def check_frequency(
    dim: Hashable, ours: pd.Index, theirs: pd.Index, found: np.ndarray, cells: pd.Index
) -> None:
    """Raise if a statistic given to ``expand`` seems to have longer or shorter bins than the query.

    Monthly and yearly bins, for example, share some labels. ``ours`` and ``theirs`` label the bins
    of the query and of the statistic, and ``found`` has the position of each of ours among theirs,
    or -1. ``cells`` has the labels of the input.
    """
    if not (found >= 0).any() or not ours.is_monotonic_increasing:
        return
    step = ours.freq if isinstance(ours, pd.DatetimeIndex) else None
    spare = theirs[np.setdiff1d(np.arange(len(theirs)), found)]
    # A bin may be labelled by either of its ends, so the input's own labels show how far it goes.
    low, high = min(ours[0], cells.min()), max(ours[-1], cells.max())
    shorter = ((spare > low) & (spare < high)).any()
    neighbours = ((found[1:] >= 0) & (found[:-1] >= 0)).any()
    if not neighbours and step is not None:
        neighbours = theirs.isin([ours[0] - step, ours[-1] + step]).any()
    # Only among several of our groups, or of theirs at a known step, can a longer one be told.
    telling = len(ours) > 1 or (step is not None and len(theirs) > 1)
    longer = telling and not neighbours and not _is_one_of_our_bins(ours, theirs)
    if shorter or longer:
        raise SidrValueError(
            f"the statistic seems to be of {'shorter' if shorter else 'longer'} groups along "
            f"{dim!r} than the rule's; expand it with the rule that made it. If it is a selection "
            "from a result of this rule, reindex it to that result's labels"
        )


def _is_one_of_our_bins(ours: pd.Index, theirs: pd.Index) -> bool:
    """Return whether a statistic's time labels ``theirs`` may be just one of a query's ``ours``.

    A lone label may if it records the same frequency. If it records none, it is trusted only for
    bins of a year or more, since the statistic of a year could otherwise pass for that of its
    January.
    """
    if len(theirs) > 1 or not isinstance(ours, pd.DatetimeIndex | xr.CFTimeIndex):
        return False
    if theirs.freq is not None:
        return bool(theirs.freq == ours.freq)
    return bool(ours[1] - ours[0] >= _YEAR)


def check_lone_period(stat: Labelled, grouping: Grouping) -> None:
    """Raise if ``stat`` has one time label, but covers more than one of a query's calendar bins.

    Only bins of a year or longer are checked. A 30-year normal can have the label of its first
    year, so its metadata must tell: its bounds, the middle of them that ``sidr.open`` noted, or
    else CF's marks of a climatology.
    """
    dim, labels = grouping.dim, grouping.labels.get(grouping.out_dim)
    if labels is None or labels.size < 2 or stat.sizes.get(dim) != 1:
        return
    ours = labels.to_index()
    if not isinstance(ours, pd.DatetimeIndex | xr.CFTimeIndex) or ours[1] - ours[0] < _YEAR:
        return
    period = period_of(stat, dim)
    if period is None and _is_climatology(stat, dim):
        period = 2 * _YEAR
    # Years differ in length, and the steps at a bin's ends may hang over it.
    if period is not None and period > 1.1 * (ours[1] - ours[0]):
        raise SidrValueError(
            f"the statistic has one label along {dim!r}, and its bounds or attributes say that it "
            "covers more than one of the rule's bins. To give every step its value, drop that "
            f"dimension with squeeze({dim!r}, drop=True) and expand with the rule ... for {dim!r}"
        )


def _is_climatology(stat: Labelled, dim: Hashable) -> bool:
    """Return whether CF attributes say that a statistic was taken over several years."""
    arrays = data_variables(stat).values()
    over_years = any("over years" in str(array.attrs.get("cell_methods")) for array in arrays)
    return over_years or "climatology" in {*stat[dim].attrs, *stat[dim].encoding}
