"""Runs a few functions of xclim on the engine. The rest of its indices is xarray's reductions."""

import functools
import inspect
import operator

import numpy as np
import xarray as xr

from dask_sidr.acceleration import periods
from dask_sidr.acceleration.calls import Call, Decline, is_plain
from dask_sidr.acceleration.chunks import Dims, rechunked
from dask_sidr.acceleration.engine import expanded, reduced, widened
from dask_sidr.acceleration.templates import filled, require_aligned, stand_in, template_of
from dask_sidr.api.limits import budget_of
from dask_sidr.compat import hooks
from dask_sidr.graph.lookups import exceedance_array
from dask_sidr.inspection import Labelled
from dask_sidr.operators.table import statistic_of
from dask_sidr.planner.axes import Regular
from dask_sidr.rules import calendars
from dask_sidr.rules.baselines import by_year
from dask_sidr.rules.definitions import Cycle
from dask_sidr.rules.groupings import resolve
from dask_sidr.rules.rule import Grouping

# NumPy's names for Hyndman and Fan's alpha and beta.
_METHODS = {
    (1, 1): "linear",
    (1 / 3, 1 / 3): "median_unbiased",
    (3 / 8, 3 / 8): "normal_unbiased",
    (0.5, 0.5): "hazen",
    (0, 0): "weibull",
    (0, 1): "interpolated_inverted_cdf",
}
# The indices that only count the days beyond a percentile.
_COUNTS = ("tg10p", "tg90p", "tn10p", "tn90p", "tx10p", "tx90p")


def take(call: Call) -> Labelled:
    """Return the lazy result of an intercepted call of an xclim function, run by dask_sidr.

    Raise `Decline` to leave the call to xclim.
    """
    if not isinstance(call.obj, xr.DataArray):
        raise Decline("it takes a Dataset")
    return _STEPS[call.name](call, call.obj)


def _template(call: Call, joined: Dims | None = None) -> xr.DataArray:
    """Return xclim's own uncomputed result of an intercepted call, for its labels and chunks.

    The call's first argument is replaced by a placeholder that has one chunk along the dimensions
    in ``joined``, which are all by default.
    """
    name, first = next(iter(call.arguments.items()))
    arguments = call.arguments | {name: stand_in(first, [...], joined)}
    return template_of(lambda: call.original(**arguments))


def _quantile_method(array: xr.DataArray, window: int, alpha: float, beta: float) -> str:
    """Return NumPy's quantile method for the ``alpha`` and ``beta`` of xclim's ``percentile_doy``.

    Raise `Decline`, which leaves the call to xclim, if there is none, the window is even, or the
    array does not hold floats.
    """
    if (alpha, beta) not in _METHODS or window % 2 == 0 or array.dtype.kind != "f":
        raise Decline("its window is even, its data has no NaN, or NumPy lacks its alpha and beta")
    return _METHODS[alpha, beta]


def _at_each_step(by_day: xr.DataArray, array: xr.DataArray) -> xr.Variable:
    """Return, for each time step of ``array``, the value of ``by_day`` for its day of the year."""
    positions = by_day.indexes["dayofyear"].get_indexer(array.time.dt.dayofyear.values)
    return expanded(widened(by_day.variable), "dayofyear", "time", positions)


def _percentile_doy(call: Call, array: xr.DataArray) -> Labelled:
    """Run xclim's ``percentile_doy`` lazily: percentiles of a window around each day of year."""
    given = call.arguments
    method = _quantile_method(array, given["window"], given["alpha"], given["beta"])
    template = _template(call)
    days, codes = np.unique(array.time.dt.dayofyear.values, return_inverse=True)
    # xclim leaves out day 366, and then stretches the others over it.
    kept = days[days < 366]
    codes[codes == len(kept)] = -1
    steps = np.arange(len(codes))
    axis = calendars.members(len(codes), len(kept), codes, steps, given["window"] // 2)
    statistic = statistic_of("quantile", template["percentiles"].values / 100, method)
    by_day = Grouping("time", axis, "replaced", new_sizes={"dayofyear": len(kept)})
    values = reduced(widened(array.variable), [by_day], statistic)
    if values.dtype != array.dtype:
        # xclim declares the dtype of its input, but its chunks are float64. Rounding them would
        # move cells to the other side of a threshold.
        values = values.copy(data=values.data.map_blocks(np.asarray, dtype=array.dtype))
    found = xr.DataArray(values, {"dayofyear": kept}).rename(quantile="percentiles")
    if len(kept) < len(days):
        found = hooks.xclim_calendar().adjust_doy_calendar(found, array)
    ours = rechunked(found.variable, [array.variable], lambda dims: _template(call, dims).variable)
    return filled(template, lambda _: ours)


def _resample_doy(call: Call, array: xr.DataArray) -> Labelled:
    """Run xclim's ``resample_doy`` lazily, giving each time of ``array`` its day's threshold.

    The thresholds, one for each day of the year, are the call's first argument.
    """
    by_day, *_ = call.arguments.values()
    if not isinstance(by_day, xr.DataArray) or not is_plain(by_day.variable):
        raise Decline("its thresholds are not NumPy's real numbers")
    template = _template(call)
    by_day = hooks.xclim_calendar().adjust_doy_calendar(by_day, array)
    ours = _at_each_step(by_day, array)
    if widened(by_day.variable).dtype != by_day.dtype:
        template = template.copy(data=template.data.astype(np.float64))
    # xclim takes its chunks from lazy thresholds, and loaded ones must not cut the data later.
    steps = array.variable[{dim: 0 for dim in array.dims if by_day.chunks and dim != "time"}]
    return filled(template, lambda _: rechunked(ours, [steps, by_day.variable]))


def _spell_mask(call: Call, array: xr.DataArray) -> Labelled:
    """Run xclim's ``spell_mask`` lazily, marking the time steps that belong to a spell.

    A spell is a run of at least ``window`` steps that all meet the call's condition. A gap of fewer
    than ``min_gap`` steps after such a run counts as a part of it.
    """
    given = call.arguments
    data, limits, window, gap = (given[name] for name in ("data", "thresh", "window", "min_gap"))
    if given["weights"] is not None or given["var_reducer"] not in ("all", "any"):
        raise Decline("it has weights, or an unknown var_reducer")
    is_single = isinstance(data, xr.DataArray)
    # xclim's order of dimensions depends on whether time has one chunk or several.
    stand_ins = [
        stand_in(each, [...]).chunk(time=max(each.chunksizes["time"][0], each.sizes["time"] - 1))
        for each in ([array] if is_single else data)
    ]
    first = stand_ins[0] if is_single else stand_ins
    template = template_of(lambda: call.original(**given | {"data": first}))
    masks = []
    # xclim puts the thresholds of several variables in an array, which makes them float64.
    pairs = [(data, limits)] if is_single else zip(data, map(xr.DataArray, limits), strict=True)
    for each, limit in pairs:
        require_aligned(array, each, array.dims)
        alone = {"data": each, "thresh": limit, "window": 1, "min_gap": 1}
        masks.append(call.original(**given | alone).variable)
    mask = functools.reduce(operator.and_ if given["var_reducer"] == "all" else operator.or_, masks)
    ours = _in_long_run(mask, window)
    if gap > 1:
        ours = _any_of_last(ours, gap, array.sizes["time"]) & ~_in_long_run(~ours, gap)
    return filled(template, lambda _: rechunked(ours, [mask]))


def _in_long_run(mask: xr.Variable, window: int) -> xr.Variable:
    """Return a mask of the time steps that lie in a run of at least ``window`` true steps."""
    n = mask.sizes["time"]
    if window == 1:
        return mask
    if window > n:
        raise Decline("its window is longer than its data")
    windows = Grouping("time", Regular(n, n - window + 1, window, 1))
    return _any_of_last(reduced(mask, [windows], statistic_of("all")), window, n)


def _any_of_last(mask: xr.Variable, window: int, n: int) -> xr.Variable:
    """Return a trailing rolling ``any`` of ``window`` time steps, at the first ``n`` positions.

    ``mask`` may be shorter than ``n``, and counts as false beyond its ends.
    """
    windows = Grouping("time", Regular(mask.sizes["time"], n, window, 1, 1 - window))
    return reduced(mask, [windows], statistic_of("any"))


def _bootstrap(call: Call, array: xr.DataArray) -> Labelled:
    """Run xclim's bootstrap of an index such as ``tx90p`` lazily, or raise `Decline`.

    The result is each period's number of days beyond a day-of-year percentile. A year of the
    percentile's own baseline is compared with baselines in which each other year replaces it.
    """
    given = dict(call.arguments)
    index = given.pop("compute_index_func")
    if index.__name__ not in _COUNTS or not index.__module__.startswith("xclim.compute."):
        raise Decline(f"the engine has the bootstrap of {', '.join(_COUNTS)} only")
    name, by_day_name = list(inspect.signature(index).parameters)[:2]
    by_day, sign = given[by_day_name], given["condition"]
    if sign not in (">", "gt", "<", "lt") or "percentile_doy" not in by_day.attrs["history"]:
        raise Decline("it counts days that equal the threshold, or lacks percentile_doy's result")
    window = by_day.attrs["window"]
    method = _quantile_method(array, window, by_day.alpha, by_day.beta)
    unshared = {*by_day.dims} ^ {*array.dims}
    is_alike = by_day.units == array.units and unshared == {"dayofyear", "percentiles", "time"}
    if not is_alike or hooks.xclim_calendar().adjust_doy_calendar(by_day, array) is not by_day:
        raise Decline("its thresholds have other units, dimensions or days than its data")
    require_aligned(array, by_day, array.dims)
    groups, cells = periods.Periods(array, "time", given["freq"]), _baseline(array, by_day)
    new_years = np.flatnonzero(np.diff(array.time.dt.year.values)) + 1
    # xclim's bootstrap begins its years in the month that the frequency names, as in "QS-APR".
    *_, anchor = hooks.xclim_calendar().parse_offset(given["freq"])
    if anchor not in (None, "JAN", "DEC") or not np.isin(new_years, groups.starts).all():
        raise Decline("its periods do not follow calendar years")
    template = template_of(lambda: index(**given | {name: stand_in(array, [...])}))

    below, values = sign in ("<", "lt"), widened(array.variable)
    # xclim goes by the stamps, while a Cycle would follow any time bounds that they have noted.
    stamps = xr.Dataset(coords={"time": array.indexes["time"]})
    cycle = resolve(stamps, "time", Cycle("dayofyear", window, "interpolate"), "exact")
    base, owners = by_year(cycle, cells)
    axis, budget = array.get_axis_num("time"), budget_of(None, None)
    quantiles = [statistic_of("quantile", p / 100, method) for p in by_day.percentiles.values]
    each = [
        exceedance_array(values.data, axis, cells, base, owners, q, below, budget)
        for q in quantiles
    ]
    limits = _at_each_step(by_day, array)
    inside, total = np.isin(groups.positions, cells), statistic_of("sum")
    sums = [reduced(xr.Variable(values.dims, part), [groups.rule(inside)], total) for part in each]
    within = xr.Variable.concat(sums, "percentiles")
    beyond = reduced(values < limits if below else values > limits, [groups.rule(~inside)], total)
    # Each share is a whole number of replicas, so this undoes the rounding of float32.
    replicas = base.donors.shape[1] - 1
    ours = (within.fillna(0).astype(float) * replicas).round() / replicas + beyond.fillna(0)
    template = template.copy(data=template.data.astype(float))
    return filled(template, lambda _: rechunked(ours, [array.variable]))


def _baseline(array: xr.DataArray, by_day: xr.DataArray) -> np.ndarray:
    """Return the time positions in ``array`` of the years that the percentiles ``by_day`` are from.

    Raise `Decline`, which leaves the call to xclim, unless those are whole calendar years of daily
    steps, and not all the data.
    """
    times, calendar = array.indexes["time"], array.time.dt.calendar
    cells = np.arange(len(times))[times.slice_indexer(*by_day.attrs["climatology_bounds"])]
    if xr.infer_freq(times) != "D" or not 0 < len(cells) < len(times):
        raise Decline("its data is not daily, or its baseline is none or all of it")
    after = xr.date_range(times[cells[-1]], periods=2, calendar=calendar)[1]
    if {(each.month, each.day) for each in (times[cells[0]], after)} != {(1, 1)}:
        raise Decline("its baseline is not whole calendar years")
    return cells


_STEPS = {
    "percentile_doy": _percentile_doy,
    "resample_doy": _resample_doy,
    "resample_map": periods.take,
    "spell_mask": _spell_mask,
    "bootstrap_func": _bootstrap,
}
