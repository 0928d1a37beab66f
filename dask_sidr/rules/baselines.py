"""Sorts the time steps of a cycle's baseline by group, year and date, for the bootstrap."""

import numpy as np
import pandas as pd

from dask_sidr.errors import SidrValueError
from dask_sidr.kernels.bootstrap import Baseline
from dask_sidr.planner.groups import offsets
from dask_sidr.rules.calendars import cycle_codes
from dask_sidr.rules.rule import Grouping


def by_year(cycle: Grouping, cells: np.ndarray) -> tuple[Baseline, np.ndarray]:
    """Return index tables of a reference period's time steps, sorted by group and by year.

    The groups are those of a `Cycle`, such as days of the year. With the tables, the bootstrap of
    ``exceeds`` replaces one year by another. ``cells`` has the period's ascending positions, all of
    which must have a time. The second result says which threshold each step of the whole record is
    compared with, or -1 for none.
    """
    assert cycle.steps is not None
    times = cycle.steps.times[pd.Index(cycle.steps.positions).get_indexer(cells)]
    years, labels = pd.factorize(np.asarray(times.year), sort=True)
    n_years, n_groups = len(labels), cycle.axis.n_out
    if n_years < 2:
        raise SidrValueError(
            "the bootstrap replaces each year of the baseline by the others, so exceeds needs two "
            f"years or more there, not {n_years}; pass a longer baseline"
        )
    owners, places = cycle.owners(), np.arange(n_groups, dtype=float)
    # As for the baseline's own quantiles, days are stretched only if it has a day 366 itself.
    if cycle.stretch_to and owners[cells].max() == n_groups:
        places = np.arange(cycle.stretch_to) * (n_groups - 1) / (cycle.stretch_to - 1)
    owners = owners.clip(max=len(places) - 1)

    def listed(steps: np.ndarray, groups: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Sort time steps by group and then by year, and return them with each pair's offset.

        ``groups`` has the group of each step, out of ``n``. The offsets say where the steps of each
        (group, year) begin in the sorted list.
        """
        keys = groups * n_years + years[steps]
        ordered = steps[np.argsort(keys, kind="stable")]
        return ordered.astype(np.int32), offsets(np.bincount(keys, minlength=n * n_years))

    groups, steps = cycle.among(cells).groups(0, n_groups), np.arange(len(cells))
    members = groups.members()[: groups.tally], np.repeat(groups.outputs, groups.sizes)
    dates = _dates(times, years)
    donors = np.full((dates.max() + 1, n_years), len(cells), np.int32)
    donors[dates, years] = steps
    judged = listed(steps, owners[cells], len(places))
    return Baseline(*listed(*members, n_groups), *judged, places, dates, donors), owners


def _dates(times: pd.Index, years: np.ndarray) -> np.ndarray:
    """Number each time's date within its year, so that matching steps of all years share a number.

    ``years`` numbers each time's year. Dates match if they are closer than any two steps of one
    year, as the middles of Februaries are.
    """
    codes, days = cycle_codes("dayofyear", True, times)
    hours, minutes, seconds = (np.asarray(getattr(times, n)) for n in ("hour", "minute", "second"))
    clock = ((days.to_numpy()[codes] * 24 + hours) * 60 + minutes) * 60 + seconds
    order = np.lexsort((clock, years))
    gaps = np.diff(clock[order])[np.diff(years[order]) == 0]
    closest, distinct = gaps[gaps > 0].min(initial=2**31), np.unique(clock)
    firsts = [distinct[0]]
    for moment in distinct.tolist():
        if moment >= firsts[-1] + closest:
            firsts.append(moment)
    return (np.searchsorted(firsts, clock, "right") - 1).astype(np.int32)
