"""The periods of time that the labels of calendar bins and cycles stand for.

A result has the variables that xarray's would have, and a DataArray cannot hold bounds. So the
periods travel in the encoding of the new coordinate, and become CF bounds when it is written. They
are looked up by label, which keeps them true under any selection.
"""

import datetime
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from xarray.groupers import SeasonResampler, TimeResampler

from dask_sidr.rules.calendars import REFUSALS, Frequency
from dask_sidr.rules.jumps import in_utc

_INITIALS = "JFMAMJJASOND" * 2


@dataclass(frozen=True, eq=False)
class Periods:
    """The start and end dates of the period that each label of a result stands for, as a month."""

    labels: pd.Index
    edges: np.ndarray
    # Whether each is a climatology: a part of every year or day between its two dates.
    recurring: bool = False

    def of(self, labels: pd.Index) -> np.ndarray | None:
        """Return the start and end date of each label's period, or None if those are not sure.

        They are not if a label is unknown. Also, xarray's ``coarsen`` keeps the encoding that holds
        this table, and its labels can be those of every n-th period. So a subset of the labels
        counts only if two of them are neighbours.
        """
        calendars = {getattr(each, "calendar", None) for each in (labels, self.labels)}
        if len(calendars) > 1 or (places := self.labels.get_indexer(labels)).min(initial=0) < 0:
            return None
        has_neighbours = (np.diff(np.sort(places)) == 1).any()
        return self.edges[places] if has_neighbours or len(places) == len(self.labels) else None


def of_bins(
    rule: Frequency, labels: pd.Index, times: pd.Index, codes: np.ndarray
) -> Periods | None:
    """Return the dates at which each calendar bin of the frequency ``rule`` begins and ends.

    ``labels`` are those of the bins, ``times`` the sorted steps, and ``codes`` the bin of each
    step. Return None if the dates cannot be worked out, or if some step lies outside those of its
    bin.
    """
    if not isinstance(labels, pd.DatetimeIndex | xr.CFTimeIndex) or not len(labels):
        return None
    try:
        sides = _seasons(rule, labels) if isinstance(rule, SeasonResampler) else _bins(rule, labels)
    except REFUSALS:  # A resampler of the user's own has no frequency.
        return None
    edges = np.stack([in_utc(side) for side in sides], axis=1)
    steps = np.unique(np.r_[0, -1, (new := np.flatnonzero(np.diff(codes))), new + 1])
    steps = steps[codes[steps] >= 0]
    dates, (lower, upper) = in_utc(times[steps]), edges[codes[steps]].T
    return Periods(labels, edges) if ((lower <= dates) & (dates <= upper)).all() else None


def _bins(rule: Frequency, labels: pd.Index) -> tuple[pd.Index, pd.Index]:
    """Return the start dates and the end dates of the ``resample`` bins with these ``labels``."""
    resampler = rule if isinstance(rule, TimeResampler) else TimeResampler(rule)
    offset = pd.tseries.frequencies.to_offset(resampler.freq)
    step = offset.freqstr if isinstance(labels, xr.CFTimeIndex) else offset
    # Weeks, and the ends of months, quarters and years, are named for a last day, which they hold.
    name = offset.rule_code.partition("-")[0]
    usual = "right" if name in ("W", "ME", "QE", "YE", "BME", "BQE", "BYE") else "left"
    if (resampler.label or usual) == "left":
        edges = labels.append(labels[-1:].shift(1, step))
    else:
        edges = labels[:1].shift(-1, step).append(labels)
    if usual == (resampler.closed or usual) == "right":
        edges = type(labels)(edges).shift(1, "D")
    return edges[:-1], edges[1:]


def _seasons(rule: SeasonResampler, labels: pd.Index) -> tuple[pd.Index, pd.Index]:
    """Return the start dates and the end dates of seasons such as "JJAS".

    ``labels`` has the first day of each season.
    """
    ends = []
    for n, month in enumerate(labels.month):
        length = max(len(s) for s in rule.seasons if _INITIALS.startswith(s, month - 1))
        ends.append(labels[n : n + 1].shift(length, "MS"))
    return labels, ends[0].append(ends[1:])


def of_cycle(part: str, labels: pd.Index, times: pd.Index, codes: np.ndarray) -> Periods:
    """Return CF's climatology bounds for times that are grouped by a ``part`` such as "month".

    They run from the start of a group's first hour, day, month or season to the end of its last.
    ``labels`` names the groups, ``times`` are the sorted steps, and ``codes`` has the group of
    each.
    """
    groups, first = np.unique(codes, return_index=True)
    last = len(codes) - 1 - np.unique(codes[::-1], return_index=True)[1]
    sides = [
        type(times)([_edge(part, date, later) for date in times[steps]])
        for later, steps in enumerate([first, last])
    ]
    return Periods(labels[groups], np.stack(list(map(in_utc, sides)), axis=1), recurring=True)


def _edge(part: str, date: datetime.datetime, later: int) -> datetime.datetime:
    """Return the start of a date's hour, day, month or season, or its end if ``later`` is 1."""
    date = date.replace(minute=0, second=0, microsecond=0)
    if part == "hour":
        return date + datetime.timedelta(hours=later)
    if part == "dayofyear":
        # From noon, a step of 24 hours reaches the next day even if the clocks change.
        return (date.replace(hour=12) + datetime.timedelta(days=later)).replace(hour=0)
    length = 3 if part == "season" else 1
    years, month = divmod(date.month - date.month % length + later * length - 1, 12)
    year = date.year + years
    # Some calendars have no year 0.
    year += years * (year == 0 and not getattr(date, "has_year_zero", True))
    return date.replace(year=year, month=month + 1, day=1, hour=0)
