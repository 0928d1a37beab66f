"""Weights, maps, second operands and statistics are matched to the data by one rule."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import dask_sidr as sidr

EAST = np.arange(0.1, 360, 45)


def test_longitudes_are_matched_on_the_circle():
    cells = xr.DataArray(np.ones((365, 8)), {"day": range(365), "lon": EAST})
    west = ((EAST + 180) % 360 - 180).astype("f4")
    operand = xr.DataArray(np.arange(8) / 8, {"lon": west}).sortby("lon")
    days = sidr.query(cells, day=...)
    assert_array_equal(sidr.query(cells > days.expand(operand), day=...).sum(), [365] * 8)
    assert_array_equal(days.sum(weights=operand), 365 * np.arange(8) / 8)
    assert_array_equal(sidr.query(cells[0, 5:], zone=operand).sum().zone, [5 / 8, 6 / 8, 7 / 8])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_statistic_may_cover_a_part(dtype):
    lat = np.arange(200, 600) / 10
    cells = xr.DataArray(np.ones((2, 400)), {"lat": lat}, ("day", "lat"))
    stat = xr.DataArray(np.arange(400.0), {"lat": lat.astype(dtype)})[101:300]
    expected = np.r_[[np.nan] * 101, 101:300, [np.nan] * 100]
    assert_array_equal(sidr.query(cells, day=...).expand(stat)[0], expected)


@pytest.mark.parametrize("lat", [np.arange(0.5, 10), np.arange(0, 10, 2.5)])
def test_a_statistic_on_another_grid_is_refused(lat):
    cells = xr.DataArray(np.ones((2, 10)), {"lat": np.arange(10.0)}, ("day", "lat"))
    with pytest.raises(sidr.SidrError, match="another grid"):
        sidr.query(cells, day=...).expand(xr.DataArray(lat, {"lat": lat}))


def curvilinear():
    y, x = np.mgrid[:4, :3]
    coords = {"lat": (("y", "x"), 10.1 * y + x), "lon": (("y", "x"), 170 + 10.1 * x + y)}
    return xr.DataArray(3.0 * y + x, coords, ("y", "x"))


def test_curvilinear_grids_are_matched_by_their_coordinates():
    cells = curvilinear()
    flipped = (cells >= 6).astype(int)[::-1]
    flipped["lon"] = (flipped.lon - 360).astype("f4")
    assert_array_equal(sidr.query(cells, zone=flipped).sum(), [15, 51])
    record = sidr.query(cells.expand_dims(day=2), day=...)
    assert_array_equal(record.expand(cells[2:0:-1])[0], cells.where((cells >= 3) & (cells < 9)))
    with pytest.raises(sidr.SidrError, match="'lat' of weights contradicts"):
        sidr.query(cells, y=...).sum(weights=cells.assign_coords(lat=cells.lat + 1))
    labelled = {"y": range(4), "x": range(3)}
    with pytest.raises(sidr.SidrError, match="contradicts"):
        sidr.query(cells.assign_coords(labelled), zone=flipped.assign_coords(labelled))


def test_stations_are_matched_by_a_coordinate_that_is_no_index():
    cells = xr.DataArray([1.0, 2, 4], {"code": ("site", [71, 12, 40])}, "site")
    assert sidr.query(cells, site=...).sum(weights=cells[::-1]).values == 21


def record(calendar="standard", end="2004-12-30"):
    days = xr.date_range("2003", end, calendar=calendar)
    return xr.DataArray(100.0 * days.month + days.day, {"time": days})


def days(cells, leap):
    return sidr.query(cells, time=sidr.Cycle("dayofyear", leap=leap))


def test_days_of_the_year_must_be_numbered_alike():
    cells, common = record(), record("noleap")
    for stat in days(cells, "date").max(), days(common, "ordinal").max():
        with pytest.raises(sidr.SidrError, match="different dates"):
            days(cells, "ordinal").expand(stat)
    assert_array_equal(days(common, "date").expand(days(cells, "date").max()), common)


def test_an_interpolated_statistic_of_common_years_has_a_day_366():
    cells = record(end="2004-12-31")
    stat = days(cells.sel(time="2003"), "interpolate").mean()
    assert days(cells, "interpolate").expand(stat)[-1].values == 1231


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
@pytest.mark.parametrize("end", ["2003-12-30", "2004-12-30"])
def test_a_statistic_of_another_frequency_is_refused(calendar, end):
    cells = record(calendar, end)
    for made, used in ("MS", "YS"), ("YS", "MS"), ("QS", "MS"), ("ME", "YE"):
        with pytest.raises(sidr.SidrError, match="groups along 'time'"):
            sidr.query(cells, time=used).expand(cells.resample(time=made).max())


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_a_statistic_of_the_same_frequency_may_cover_more_or_less(calendar):
    cells = record(calendar)
    years, months = sidr.query(cells, time="YS"), sidr.query(cells, time="MS")
    assert (sidr.query(cells.sel(time="2003"), time="YS").expand(years.min()) == 101).all()
    assert years.expand(years.min()[:1]).count() == 365
    assert months.expand(months.min()[5:8]).count() == 92


def lone_mean(calendar, years):
    """Return a Dataset with one mean, labelled 2003, whose bounds span some years."""
    edges = xr.date_range("2003", periods=2, freq=f"{years}YS", calendar=calendar).values
    time = ("time", edges[:1].copy(), {"bounds": "time_bnds"})
    mean = xr.Dataset(
        {"t": ("time", [7.0]), "time_bnds": (("time", "nv"), [edges])}, {"time": time}
    )
    mean.time.encoding["units"] = "days since 2000-01-01"
    return mean


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_a_lone_normal_does_not_pass_for_its_first_year(calendar, tmp_path):
    years = sidr.query(record(calendar), time="YS")
    normal = lone_mean(calendar, 30)
    normal.to_netcdf(tmp_path / "normal.nc")
    linked = normal.t.assign_coords(time=normal.time.assign_attrs(climatology="spans"))
    described = normal.t.assign_attrs(cell_methods="time: mean within years time: mean over years")
    for stat in normal, sidr.open(tmp_path / "normal.nc").t, linked, described:
        with pytest.raises(sidr.SidrError, match="more than one of the rule's bins"):
            years.expand(stat)
    everywhere = sidr.query(record(calendar), time=...).expand(normal.t.squeeze("time", drop=True))
    assert (everywhere == 7).all()
    lone_mean(calendar, 1).to_netcdf(tmp_path / "year.nc")
    assert years.expand(lone_mean(calendar, 1).set_coords("time_bnds")).t.count() == 365
    assert years.expand(sidr.open(tmp_path / "year.nc").t).count() == 365
