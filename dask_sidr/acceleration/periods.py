"""Runs the functions that xclim maps over each period: spells, first and last runs, and seasons.

xclim builds a graph of its own for every period. Here a few queries serve all the periods.
A *place* is a position along the whole dimension, as a float, or NaN for none.
"""

import inspect
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dask_sidr.acceleration.calls import Call, Decline
from dask_sidr.acceleration.chunks import Dims, rechunked
from dask_sidr.acceleration.conditions import condition_of
from dask_sidr.acceleration.engine import expanded, looked_up, reduced, summed_up
from dask_sidr.acceleration.templates import filled, stand_in, template_of
from dask_sidr.compat import hooks
from dask_sidr.inspection import Labelled
from dask_sidr.operators.table import statistic_of
from dask_sidr.rules.maps import listed_axis
from dask_sidr.rules.rule import Grouping

Options = Mapping[str, Any]
"""The arguments of one of xclim's functions, by name."""


class Periods:
    """The periods into which xarray's ``resample`` divides a dimension.

    A query's calendar bins will not do here: unlike xclim, a query places steps by their time
    bounds, and ends a run where time jumps.

    Attributes
    ----------
    codes, starts, stops
        The period of each step, and each period's first position and the one past its last.
    dated
        Whether each period has the date that was asked for, if any.
    """

    def __init__(self, array: xr.DataArray, dim: Hashable, freq: str) -> None:
        """Divide ``dim`` into the periods of xarray's ``resample`` at the frequency ``freq``.

        Raise `Decline`, which leaves the call to xclim, if a period is empty or a time repeats.
        """
        (groups,) = hooks.groups_of(template_of(lambda: array.resample({dim: freq})))
        self.dim, self.times, self.labels = dim, array[dim], groups.labels
        self.codes, self.positions = groups.codes.values, np.arange(array.sizes[dim])
        sizes = np.bincount(self.codes, minlength=len(self.labels))
        if not sizes.all() or not array.indexes[dim].is_unique:
            raise Decline("some of its periods are empty, or some of its times repeat")
        self.stops = sizes.cumsum()
        self.starts, self.dated = self.stops - sizes, np.ones(len(sizes), bool)

    def along(self, values: np.ndarray) -> xr.Variable:
        """Wrap one value for each time step, or for each period, as a Variable along time."""
        return xr.Variable([self.dim], values)

    def within(self, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
        """Return a mask of the time steps from ``lows`` to before ``highs`` in each period.

        Both have a position along the whole dimension for each resampling period. The mask is false
        throughout a period that lacks the date last passed to the method `date`.
        """
        low, high = lows[self.codes], highs[self.codes]
        return self.dated[self.codes] & (low <= self.positions) & (self.positions < high)

    def rule(self, inside: np.ndarray | bool = True) -> Grouping:
        """Return a grouping of time steps by resampling period, with only those ``inside``.

        ``inside`` is a mask of the steps, or True for all.
        """
        codes = np.where(inside, self.codes, -1)
        return Grouping(self.dim, listed_axis(codes, len(self.labels)))

    def date(self, date: str | None, default: np.ndarray) -> np.ndarray:
        """Return the position of a date such as "07-01" in each period, or ``default`` for None.

        Positions count from the start of the whole time dimension. A resampling period that lacks
        the date gets its own first position, and is set to False in ``self.dated``.
        """
        if date is None:
            return default
        found = template_of(lambda: hooks.xclim_runs().index_of_date(self.times, date))
        counts = np.bincount(self.codes[found], minlength=len(self.labels))
        if counts.max() > 1:
            raise Decline(f"one of its periods has several steps on {date}")
        positions, self.dated = self.starts.copy(), counts > 0
        positions[self.dated] = found
        return positions

    def place(
        self, values: xr.Variable, measure: str, window: int = 1, inside: np.ndarray | bool = True
    ) -> xr.Variable:
        """Return where each resampling period's first run starts, or where its last run ends.

        ``measure`` is "start" or "end". A run is at least ``window`` true values in a row, among
        the steps of the mask ``inside``. The position is lazy, counts from the start of the whole
        dimension, and is NaN if there is no run.
        """
        places = self.along(self.positions.astype(float))
        return reduced(values, [self.rule(inside)], statistic_of("runs", measure, window), places)

    def named(self, places: xr.Variable, coord: object) -> xr.Variable:
        """Convert a time position for each period to a field of its date, such as "dayofyear".

        ``coord`` names the field. If it is false, return the positions counted from the start of
        their resampling periods instead. NaN stays NaN.
        """
        if not coord:
            return places - self.along(self.starts)
        if not isinstance(coord, str):
            raise Decline("it gives dates instead of numbers")
        table = np.append(getattr(self.times.dt, coord).values.astype(float), np.nan)
        return looked_up(table, places.fillna(-1).astype(int))


def take(call: Call, array: xr.DataArray) -> Labelled:
    """Run an intercepted call of xclim's ``resample_map`` lazily, for all its periods at once.

    Raise `Decline`, which leaves the call to xclim, unless the mapped function is a known one of
    spells, dates or seasons, with options that are supported.
    """
    given = call.arguments
    function, options = given["func"], dict(given["map_kwargs"] or {})
    name, home = getattr(function, "__name__", ""), str(getattr(function, "__module__", ""))
    # The rules of dates are those of xclim 1.
    is_known = home.startswith("xclim.compute." if name in _DATES else "xclim.")
    if not is_known or name not in (*_DATES, *_SPELLS):
        raise Decline(f"the engine has no equal of the function {name}")
    if given["resample_kwargs"] or options.pop("args", ()) or options.get("freq"):
        raise Decline("it has further options for its periods")
    if hooks.xclim_maps_blocks(given["map_blocks"]):
        raise Decline("the option resample_map_blocks changes its dtype")
    bound = template_of(lambda: inspect.signature(function).bind(array, **options))
    bound.apply_defaults()
    if bound.arguments.get("dim", "time") != given["dim"]:
        raise Decline("its function works along another dimension than its periods")
    periods = Periods(array, given["dim"], given["freq"])
    known = {**inspect.getclosurevars(function).nonlocals, **bound.arguments}
    ours = (_DATES | _SPELLS)[name](periods, array.variable, known)
    template = _template(call, array, periods, options)
    if name in _SPELLS:
        ours = ours.astype(template.dtype)
    return filled(template, lambda _: rechunked(ours, [array.variable]))


def _template(call: Call, array: xr.DataArray, periods: Periods, options: Options) -> xr.DataArray:
    """Return xclim's uncomputed result of ``resample_map``, for its labels and dtype.

    Those depend on whether a period lies in one chunk, and has the date. xclim builds a graph for
    each period, so it is run only on as many of the first periods as show every such case.
    """
    dim = periods.dim
    chunks = np.searchsorted(np.cumsum(array.chunksizes[dim]), periods.positions, "right")
    kinds = 2 * periods.dated + (chunks[periods.starts] == chunks[periods.stops - 1])
    last = np.unique(kinds, return_index=True)[1].max()
    if sum(dim in each.dims for each in array.coords.values()) > 1:
        last = len(kinds) - 1
    head = stand_in(array, [...], Dims(array.dims) - {dim}).isel({dim: slice(periods.stops[last])})
    changed = {"obj": head, "map_kwargs": dict(options)}
    found = template_of(lambda: call.original(**call.arguments | changed))
    labels = xr.Variable([dim], periods.labels, found[dim].attrs, found[dim].encoding)
    return found.isel({dim: np.arange(len(kinds)).clip(max=last)}).assign_coords({dim: labels})


def _spells(
    statistic: str | None, periods: Periods, values: xr.Variable, options: Options
) -> xr.Variable:
    """Return the "max", "mean", "sum" or "count" of the lengths of true runs in each time period.

    Runs shorter than the ``window`` in xclim's ``options`` are ignored, and a period without runs
    gives 0. If ``statistic`` is None, the options name it.
    """
    statistic = statistic or options.get("statistic", options.get("reducer"))
    condition = condition_of(values, may_be_masked=False)

    def runs(measure: str) -> xr.Variable:
        """Return the "longest", "total" or "count" of each period's runs of true time steps.

        Runs that are shorter than xclim's ``window`` are ignored.
        """
        wanted = statistic_of("runs", measure, options.get("window", 1))
        return reduced(condition, [periods.rule()], wanted)

    if statistic == "mean":
        return runs("total") / runs("count").clip(min=1)
    if statistic not in _MEASURES:
        raise Decline("it is not the longest, the mean, the number or the total of the runs")
    return runs(_MEASURES[statistic])


def _run(
    measure: str, periods: Periods, condition: xr.Variable, window: int, inside: np.ndarray
) -> xr.Variable:
    """Return where each time period's first run starts, or its last run ends, as xclim finds it.

    ``measure`` is "start" or "end". A run is at least ``window`` true steps among those of the mask
    ``inside``, and the position is NaN if there is none. As in xclim, a ``window`` of 1 finds no
    run in a period that is inside and true throughout.
    """
    if not inside.any():
        raise Decline("none of its periods has the date")
    found = periods.place(condition, measure, window, inside=inside)
    is_whole = np.logical_and.reduceat(inside, periods.starts)
    if window > 1 or not is_whole.any():
        return found
    # xclim finds no run of one step in a period that is true throughout.
    always = reduced(condition, [periods.rule(inside)], statistic_of("all"))
    return found.where(~(always & periods.along(is_whole)))


def _first_after(periods: Periods, values: xr.Variable, options: Options) -> xr.Variable:
    """Return when each time period's first run of true steps starts, from a date on.

    ``options`` are those of xclim's ``first_run`` or ``first_run_after_date``: any date, the run's
    least length, and whether to give a position or a field such as the day of the year.
    """
    inside = periods.within(periods.date(options.get("date"), periods.starts), periods.stops)
    found = _run("start", periods, condition_of(values, True), options["window"], inside)
    return periods.named(found, options["coord"])


def _last_before(periods: Periods, values: xr.Variable, options: Options) -> xr.Variable:
    """Return when each time period's last run of true steps ends, among the steps up to a date.

    ``options`` are those of xclim's ``last_run`` or ``last_run_before_date``: any date, the run's
    least length, and whether to give a position or a field such as the day of the year.
    """
    highs = periods.date(options.get("date"), periods.stops - 1) + 1
    inside = periods.within(periods.starts, highs)
    found = _run("end", periods, condition_of(values, True), options["window"], inside)
    return periods.named(found, options["coord"])


def _season(aspect: str, periods: Periods, values: xr.Variable, options: Options) -> xr.Variable:
    """Return the "start", "end" or "length" of each time period's season, as xclim defines it.

    A season starts with the first run of true ``values`` that begins before a date, and ends with
    the first run of false ones after both that start and the date. xclim's ``options`` give the
    date, if any, and the least length of a run.
    """
    window, date = options["window"], options.get("mid_date", options.get("date"))
    middles, condition = periods.date(date, periods.starts), condition_of(values, aspect == "start")
    highs = periods.stops if date is None else middles + window - 1
    if options.get("_beg") is not None or (date and (highs >= periods.stops)[periods.dated].any()):
        raise Decline("its start is given, or a period ends too soon after the date")
    start = _run("start", periods, condition, window, periods.within(periods.starts, highs))
    if aspect == "start":
        return periods.named(start, options["coord"])
    over, stops = ~condition, periods.along(periods.stops)
    if date is None:
        begun = expanded(start, periods.dim, periods.dim, periods.codes)
        over = over & (begun <= periods.along(periods.positions))
    inside = periods.within(middles, periods.stops)
    end = periods.place(over, "start", window, inside=inside)
    if aspect == "length":
        return (end.fillna(stops) - start).fillna(0)
    return periods.named(end.fillna(stops - 1).where(start.notnull()), options["coord"])


def _sum_reached(periods: Periods, values: xr.Variable, options: Options) -> xr.Variable:
    """Return the day of the year on which each time period's running sum passes a threshold.

    xclim's ``options`` give the threshold, the date from which to sum, and the result for a period
    that never gets there.
    """
    limit, never = options["sum_thresh"], options["never_reached"]
    if np.ndim(limit) or np.ndim(never) or limit < 0 or values.dtype.kind != "f":
        raise Decline("its threshold is an array or negative, or its data has no NaN")
    inside = periods.within(periods.date(options["after_date"], periods.starts), periods.stops)
    terms = values if inside.all() else values.where(periods.along(inside), 0)
    passed = terms.copy(data=summed_up(terms, periods.rule()).data > limit)
    place = periods.place(passed, "start")
    # As in `_run`. The terms are not negative, so a period that begins true is true throughout.
    found = periods.named(place.where(place != periods.along(periods.starts)), "dayofyear")
    if isinstance(never, str):
        day_of, times = hooks.xclim_calendar().doy_from_string, periods.times.dt
        years = times.year.values[periods.starts].tolist()
        never = periods.along(np.array([day_of(never, year, times.calendar) for year in years]))
    if never is None:
        return found
    return found.where(place.notnull() | periods.along(~periods.dated), never)


_MEASURES = {"max": "longest", "sum": "total", "count": "count"}
_Functions = dict[str, Callable[[Periods, xr.Variable, Options], xr.Variable]]
_SPELLS: _Functions = {
    "rle_statistics": partial(_spells, None),
    "longest_run": partial(_spells, "max"),
    "windowed_run_count": partial(_spells, "sum"),
    "windowed_run_events": partial(_spells, "count"),
}
_DATES: _Functions = {
    **dict.fromkeys(["first_run", "first_run_after_date"], _first_after),
    **dict.fromkeys(["last_run", "last_run_before_date"], _last_before),
    **dict.fromkeys(["season_start", "first_run_before_date"], partial(_season, "start")),
    "season_end": partial(_season, "end"),
    "season_length": partial(_season, "length"),
    "_exceedance_date": _sum_reached,
}
