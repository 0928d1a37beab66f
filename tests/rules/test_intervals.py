"""Calendar rules place each step at the middle of its bounds."""

import dask
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from xarray.groupers import SeasonGrouper, TimeResampler

import dask_sidr as sidr

MONTHS = sidr.Cycle("month")


@pytest.fixture(autouse=True)
def synchronous():
    with dask.config.set(scheduler="sync"):
        yield


def record(end=True, calendar="noleap", freq="MS", periods=24, start="2001"):
    """Each value is the number of the month in which its interval starts."""
    edges = xr.date_range(start, periods=periods + 1, freq=freq, calendar=calendar)
    bounds = np.stack([edges.values[:-1], edges.values[1:]], axis=1)
    time = ("time", bounds[:, int(end)], {"bounds": "edges"}, {"units": "hours since 2000-01-01"})
    values = np.asarray(edges.month[:-1], float)
    return xr.Dataset({"v": ("time", values), "edges": (("time", "nv"), bounds)}, {"time": time})


def assert_by_month(array):
    found = sidr.query(array, time=MONTHS).mean()
    assert_array_equal(found, found.month)


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
@pytest.mark.parametrize("end", [True, False])
def test_a_dataset_goes_by_its_bounds(calendar, end):
    ds = record(end, calendar)
    before = dict(ds.time.encoding)
    years = sidr.query(ds, time="YS").mean()
    assert_array_equal(years.v, [6.5, 6.5])
    assert_array_equal(years.time.dt.year, [2001, 2002])
    assert_array_equal(sidr.query(ds, time=MONTHS).mean().v, np.arange(1, 13))
    assert_array_equal(sidr.query(ds, time=SeasonGrouper(["JFM", "JAS"])).mean().v, [2, 8])
    closed = TimeResampler("YS", closed="right" if end else "left")
    assert_array_equal(sidr.query(ds, time=closed).mean().v, [6.5, 6.5])
    anomalies = sidr.query(ds, time="YS").anomaly()
    assert_array_equal(anomalies.v, ds.v - 6.5)
    assert_array_equal(anomalies.time, ds.time)
    assert ds.time.encoding == before


def test_a_week_belongs_to_the_month_of_its_middle():
    weeks = record(end=False, freq="7D", periods=6)  # The fifth starts on 29 January.
    assert_array_equal(sidr.query(weeks, time="MS").count().v, [4, 2])


@pytest.mark.parametrize("opener", [sidr.open, xr.open_dataset])
@pytest.mark.parametrize("end", [True, False])
@pytest.mark.parametrize("steps", [{}, {"freq": "D", "periods": 400, "calendar": "standard"}])
def test_a_variable_of_a_file_goes_by_the_files_bounds(tmp_path, opener, end, steps):
    record(end, **steps).to_netcdf(path := tmp_path / "v.nc")
    with opener(path) as ds:
        assert_array_equal(ds.time, record(end, **steps).time)
        for array in ds.v, (ds.v + 1)[1::5] - 1, ds.v.where(ds.v > 0).sel(time="2002"):
            assert_by_month(array)
        assert_by_month(sidr.query(ds.v, time="MS").mean())
        renamed = sidr.query(ds.v[3:].rename(time="t"), t=MONTHS).mean()
        assert_array_equal(renamed, renamed.month)


def test_results_can_be_queried_again():
    ds = record()
    assert_by_month(sidr.query(ds, time="MS").mean().v[1:])
    rolled = sidr.query(ds, time=sidr.Rolling(3)).last(min_count=1)
    assert_by_month(rolled.v)
    assert_array_equal(sidr.query(rolled, time=MONTHS).mean().v, np.arange(1, 13))


def test_bounds_that_overlap_or_miss_their_stamps_are_not_followed():
    windows = record(end=False, freq="D", periods=40)
    windows["edges"][5:, 0] = windows.edges.values[:-5, 0].copy()
    assert_array_equal(sidr.query(windows, time="MS").count().v, [31, 9])
    hours = record(end=False, calendar="standard", freq="h", periods=24)
    local = hours.assign_coords(time=hours.time.copy(data=hours.time + np.timedelta64(9, "h")))
    assert_array_equal(sidr.query(local, time="D").count().v, [15, 9])


@pytest.mark.parametrize("steps", [{}, {"freq": "D", "periods": 59}, {"freq": "h", "periods": 744}])
def test_end_stamps_without_their_bounds_are_refused(steps):
    data = record(**steps).v
    with pytest.raises(sidr.SidrError, match="ends of their intervals"):
        sidr.query(data, time="MS")
    stamped = data.assign_coords({"time": data["time"].values})
    assert_array_equal(sidr.query(stamped, time="MS").mean(), data.resample(time="MS").mean())
    assert_by_month(record(end=False, **steps).v)


def test_a_saved_variable_is_refused_and_not_misplaced(tmp_path):
    record().to_netcdf(tmp_path / "all.nc")
    sidr.open(tmp_path / "all.nc").v[4:9].to_netcdf(tmp_path / "some.nc")
    with pytest.raises(sidr.SidrError, match="ends of their intervals"):
        sidr.query(sidr.open(tmp_path / "some.nc").v, time=MONTHS)
