"""Runs and the windows of cycles end where time jumps, and nowhere else."""

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dask_sidr as sidr


@pytest.fixture(autouse=True)
def synchronous():
    with dask.config.set(scheduler="sync"):
        yield


def summers(calendar="standard"):
    """Ten dry days end the first summer, and seven start the second."""
    days = xr.date_range("2001-01-01", "2002-12-30", calendar=calendar)
    dry = xr.DataArray(np.zeros(len(days), bool), {"time": days})
    dry = dry.sel(time=dry.time.dt.season == "JJA").copy()
    half = dry.size // 2
    dry[half - 10 : half + 7] = True
    return dry


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
@pytest.mark.parametrize("rule", [..., "10YS", sidr.Cycle("season"), 120, sidr.Rolling(30)])
def test_a_run_ends_with_its_summer(calendar, rule):
    query = sidr.query(summers(calendar).chunk(23), time=rule, boundary="pad", memory="128KiB")
    found = query.agg(longest=("runs", "longest"), count=("runs", "count")).max().compute()
    assert (found["longest"], found["count"]) == (10, 2)
    assert found["longest"].dtype == "i8"


def test_times_may_be_reversed_undecoded_or_beside_the_dimension():
    dry = summers()
    days = ("time", (dry.time - dry.time[0]).dt.days.values, {"units": "days since 2001-06-01"})
    beside = xr.DataArray(dry.values, {"XTIME": ("time", dry.time.values)}, "time")
    for each in dry[::-1], dry.assign_coords(time=days), beside:
        assert sidr.query(each, time=...).runs("longest") == 10
    assert sidr.query(dry.drop_vars("time"), time=...).runs("longest") == 17


def without_leap_day(times):
    return times[(times.month != 2) | (times.day != 29)]


UNBROKEN = {
    "months": xr.date_range("2000", periods=40, freq="MS"),
    "months without leap years": xr.date_range("2000", periods=40, freq="ME", calendar="noleap"),
    "years": xr.date_range("1990", periods=20, freq="YS"),
    "days": without_leap_day(xr.date_range("2000", "2005")),
    "cftime days": without_leap_day(xr.date_range("2000", "2001", use_cftime=True)),
    "hours": without_leap_day(xr.date_range("2000-02-27", "2000-03-02", freq="h")),
    "local days": pd.date_range("2021-03-20", periods=20, tz="Europe/Paris"),
    "local hours": pd.date_range("2021-03-27", periods=72, freq="h", tz="Europe/Paris"),
    "composites": pd.date_range("2001", periods=46, freq="8D").append(
        pd.date_range("2002", periods=46, freq="8D")
    ),
    "lead times": pd.timedelta_range("0h", periods=20, freq="6h"),
}


@pytest.mark.parametrize("times", UNBROKEN.values(), ids=UNBROKEN)
def test_uneven_steps_are_no_jumps_but_a_missing_step_is(times):
    true = xr.DataArray(np.ones(len(times), bool), {"time": times})
    assert sidr.query(true, time=...).runs("longest") == len(times)
    assert sidr.query(true.drop_isel(time=2), time=...).runs("longest") == len(times) - 3


def test_a_cycles_window_ends_with_its_summer():
    days = xr.date_range("2001", "2003-12-31")
    year = xr.DataArray(np.random.default_rng(0).normal(size=len(days)), {"time": days})
    summer = year.time.dt.season == "JJA"
    windows = year.where(summer).rolling(time=5, center=True).construct("near")[summer]
    expected = windows.groupby("time.dayofyear").mean(...)
    cycle = sidr.Cycle("dayofyear", window=5)
    assert_allclose(sidr.query(year[summer], time=cycle).mean(), expected)
    found = sidr.query(year, time=cycle).anomaly({"time": days[summer.values]})[summer]
    assert_allclose(found, year[summer].groupby("time.dayofyear") - expected)


def test_rolling_counts_cells_as_xarray_does_and_a_duration_goes_by_time():
    dry = summers().astype(float)
    assert_array_equal(sidr.query(dry, time=sidr.Rolling(20)).sum(), dry.rolling(time=20).sum())
    assert sidr.query(dry, time=sidr.Rolling("20D")).sum().max() == 10
