"""Runs three functions of xclim on the engine. The rest of its indices is xarray's reductions."""

import inspect

import numpy as np
import xarray as xr

from dask_sidr.acceleration.calls import Call, Decline, is_plain
from dask_sidr.acceleration.chunks import Dims, rechunked
from dask_sidr.acceleration.engine import expanded, reduced, widened
from dask_sidr.acceleration.templates import filled, stand_in, template_of
from dask_sidr.compat import hooks
from dask_sidr.compat.dask import dtype_before_cast
from dask_sidr.inspection import Labelled
from dask_sidr.labels.variables import Along
from dask_sidr.operators.table import statistic_of
from dask_sidr.rules import calendars
from dask_sidr.rules.maps import listed_axis

# NumPy's names for Hyndman and Fan's alpha and beta.
_METHODS = {
    (1, 1): "linear",
    (1 / 3, 1 / 3): "median_unbiased",
    (3 / 8, 3 / 8): "normal_unbiased",
    (0.5, 0.5): "hazen",
    (0, 0): "weibull",
    (0, 1): "interpolated_inverted_cdf",
}
_MEASURES = {
    "longest_run": "longest",
    "windowed_run_count": "total",
    "windowed_run_events": "count",
    "max": "longest",
    "sum": "total",
    "count": "count",
}


def take(call: Call) -> Labelled:
    """Return the engine's result for a call of one of the three functions, or decline."""
    if not isinstance(call.obj, xr.DataArray):
        raise Decline("it takes a Dataset")
    return _STEPS[call.name](call, call.obj)


def _template(call: Call, joined: Dims | None = None) -> xr.DataArray:
    """Return xclim's own result for the call, with a stand-in as its first argument.

    The stand-in has one chunk along the dimensions in ``joined``, which are all by default.
    """
    bound = inspect.signature(call.original).bind(*call.args, **call.kwargs)
    name, first = next(iter(bound.arguments.items()))
    bound.arguments[name] = stand_in(first, [...], joined)
    return template_of(lambda: call.original(*bound.args, **bound.kwargs))


def _percentile_doy(call: Call, array: xr.DataArray) -> Labelled:
    """Return the percentiles of a window around each day of the year, as xclim does."""
    given = call.arguments
    method = _METHODS.get((given["alpha"], given["beta"]))
    if method is None or given["window"] % 2 == 0 or array.dtype.kind != "f":
        raise Decline("its window is even, its data has no NaN, or NumPy lacks its alpha and beta")
    template = _template(call)
    days, codes = np.unique(array.time.dt.dayofyear.values, return_inverse=True)
    # xclim leaves out day 366, and then stretches the others over it.
    kept = days[days < 366]
    codes[codes == len(kept)] = -1
    steps = np.arange(len(codes))
    axis = calendars.members(len(codes), len(kept), codes, steps, given["window"] // 2)
    statistic = statistic_of("quantile", template["percentiles"].values / 100, method)
    values = reduced(widened(array.variable), [Along(("time",), axis, "dayofyear")], statistic)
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
    """Return, for each time step of ``array``, the threshold of its day of the year."""
    by_day, *_ = call.arguments.values()
    if not isinstance(by_day, xr.DataArray) or not is_plain(by_day.variable):
        raise Decline("its thresholds are not NumPy's real numbers")
    template = _template(call)
    by_day = hooks.xclim_calendar().adjust_doy_calendar(by_day, array)
    if (wide := widened(by_day.variable)).dtype != by_day.dtype:
        template = template.copy(data=template.data.astype(wide.dtype))
    positions = by_day.indexes["dayofyear"].get_indexer(array.time.dt.dayofyear.values)
    ours = expanded(wide, "dayofyear", "time", positions)
    # xclim takes its chunks from lazy thresholds, and loaded ones must not cut the data later.
    steps = array.variable[{dim: 0 for dim in array.dims if by_day.chunks and dim != "time"}]
    return filled(template, lambda _: rechunked(ours, [steps, by_day.variable]))


def _resample_and_rl(call: Call, array: xr.DataArray) -> Labelled:
    """Return the longest run of true cells in each period, or the runs' number or total length."""
    given = dict(call.arguments)
    _, before, compute, args, freq, dim = map(
        given.pop, ("da", "resample_before_rl", "compute", "args", "freq", "dim")
    )
    options = template_of(lambda: inspect.signature(compute).bind(array, *args, **given).arguments)
    name = compute.__name__ if compute.__module__.startswith("xclim.") else None
    if name == "rle_statistics":
        name = options.get("statistic", options.get("reducer"))
    if name not in _MEASURES or not before or freq is None:
        raise Decline("it is not the longest, the number or the total of each period's runs")
    if not any(dtype == np.bool_ for dtype in (array.dtype, dtype_before_cast(array.data))):
        raise Decline("its condition may hold NaN, which xclim's runs treat in their own way")
    # These are xarray's periods. A query's own would follow the bounds, and end at gaps in time.
    (periods,) = hooks.groups_of(template_of(lambda: array.resample({dim: freq})))
    axis = listed_axis(periods.codes.values.reshape(1, -1), len(periods.labels))
    if not axis.smallest:
        raise Decline("some of its periods are empty")
    # xclim's dtype depends on whether a period lies in one chunk.
    template = _template(call, Dims(array.dims) - {dim})
    statistic = statistic_of("runs", _MEASURES[name], options.get("window", 1))
    # The condition is never NaN, so the result is whole numbers even if its dtype is a float.
    ours = reduced(array.variable, [Along((dim,), axis, dim)], statistic).astype(template.dtype)
    return filled(template, lambda _: rechunked(ours, [array.variable]))


_STEPS = {
    "percentile_doy": _percentile_doy,
    "resample_doy": _resample_doy,
    "resample_and_rl": _resample_and_rl,
}
