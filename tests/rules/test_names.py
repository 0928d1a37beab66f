"""Rules find their dimension under any name, by a coordinate too, and in any kind of time."""

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from xarray.groupers import SeasonResampler, TimeResampler

import dask_sidr as sidr
from tests import oracle
from tests.api.samples import refuse_to_compute, series

DAILY = series([0.0, 1, 2, 3], "2020-01-30")
NAMES = ["valid_time", "t", "bins", "month", "season", "quantile", "group", "year", "a b"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_time_by_another_name(name, calendar):
    days = series([0.0, 1, 2, 3], "2020-01-30", calendar=calendar).rename(time=name)
    seasons = SeasonResampler(["NDJ", "FMA"], drop_incomplete=False)
    for rule in "MS", TimeResampler("ME"), seasons, sidr.Cycle("month"), 2:
        result = sidr.query(days, {name: rule}).mean()
        assert result.dims == ("month" if isinstance(rule, sidr.Cycle) else name,)
        assert_array_equal(result, [0.5, 2.5])


@pytest.mark.parametrize("name", [7, (1, 2)], ids=str)
def test_a_dimension_whose_name_is_no_string(name):
    cells = xr.Dataset({"v": ([name], [0.0, 1, 2, 3])})
    for obj in cells, cells.v, xr.DataTree(cells):
        for rule, means in (2, [0.5, 2.5]), (..., 1.5), (sidr.Rolling(4), [np.nan] * 3 + [1.5]):
            result = sidr.query(obj, {name: rule}).mean()
            assert_array_equal(getattr(result, "v", result), means)


def wrf():
    return xr.DataArray(DAILY.values, {"XTIME": ("Time", DAILY.time.values)}, "Time", name="v")


@pytest.mark.parametrize(
    "rule", ["MS", 2, sidr.Rolling(2), sidr.Cycle("month"), sidr.Repeat(2), ...], ids=str
)
@pytest.mark.parametrize("dress", [lambda a: a, lambda a: a.chunk(3).to_dataset()])
def test_a_coordinate_stands_for_its_dimension(rule, dress):
    given = dress(wrf())
    with dask.config.set(scheduler=refuse_to_compute):
        result = given.sidr.query(XTIME=rule).mean()
    xr.testing.assert_identical(
        result, sidr.query(given.swap_dims(Time="XTIME"), XTIME=rule).mean()
    )
    assert "XTIME" not in given.dims


def test_a_level_of_a_multiindex_stands_for_its_dimension():
    stacked = xr.concat([DAILY, DAILY + 10], "member").stack(sample=("member", "time"))
    assert_array_equal(sidr.query(stacked, time="MS").sum(), [22, 30])


def test_weights_follow_a_coordinate_that_stands_for_its_dimension():
    data = wrf().assign_coords(Time=[10, 11, 12, 13])
    weights = data.copy(data=[1.0, 3, 1, 0])
    for each in (
        weights.drop_vars("XTIME")[::-1],
        weights.drop_vars("Time")[::-1],
        weights.drop_vars(["Time", "XTIME"]),
        weights.swap_dims(Time="XTIME")[::-1],
    ):
        assert_array_equal(sidr.query(data, XTIME="MS").mean(weights=each), [0.75, 2])


def test_a_dimension_without_dates_points_to_the_coordinate_that_has_them():
    with pytest.raises(sidr.SidrError, match="give the rule to 'XTIME'"):
        sidr.query(wrf(), Time="D")


@pytest.mark.parametrize("rule", ["1D", "24h", np.timedelta64(1, "D"), TimeResampler("1D")])
@pytest.mark.parametrize("unit", ["s", "ns"])
def test_lead_times(rule, unit):
    step = pd.timedelta_range(0, periods=8, freq="6h").as_unit(unit)
    ds = xr.Dataset(
        {"v": ("step", np.arange(8.0))},
        {"step": step, "valid_time": ("step", pd.Timestamp("2020") + step)},
    )
    result = sidr.query(ds, step=rule).mean()
    assert_array_equal(result.v, [1.5, 5.5])
    assert_array_equal(result.step, pd.to_timedelta([0, 1], "D"))
    assert_array_equal(sidr.query(ds, valid_time="D").mean().v, [1.5, 5.5])


def test_lead_times_have_no_months():
    lead = xr.DataArray([1.0, 2], {"step": pd.to_timedelta([0, 40], "D")})
    for rule in "MS", sidr.Cycle("month"), SeasonResampler(["DJF"]):
        with pytest.raises(sidr.SidrError, match="'step'"):
            sidr.query(lead, step=rule)


@pytest.mark.parametrize(
    ("zone", "start"),
    [
        ("Europe/Berlin", "2021-03-26"),
        ("Europe/Berlin", "2021-10-29"),
        ("America/Sao_Paulo", "2017-10-13"),
        ("Australia/Lord_Howe", "2021-03-31"),
    ],
)
@pytest.mark.parametrize("tidy", [True, False])
def test_bins_and_cycles_are_in_local_time(zone, start, tidy):
    local = pd.Series(np.arange(120.0), pd.date_range(start, periods=120, freq="h", tz=zone))
    if not tidy:
        local = local.set_axis(local.index.where(local != 7)).sample(frac=1, random_state=0)
    data = xr.DataArray(local.rename_axis("when"))
    local = local[local.index.notna()].sort_index()
    for rule in "D", "6h", "MS":
        result, expected = sidr.query(data, when=rule).mean(), local.resample(rule).mean()
        assert_array_equal(result, expected)
        assert result.indexes["when"].equals(expected.index)
    for part, field in ("hour", "hour"), ("dayofyear", "day_of_year"):
        expected = local.groupby(getattr(local.index, field)).mean()
        assert_array_equal(sidr.query(data, when=sidr.Cycle(part)).mean(), expected)


def test_seasons_are_in_local_time():
    hours = pd.date_range("2021-02-28 22:00", periods=4, freq="h", tz="Asia/Tokyo")
    data = xr.DataArray([1.0, 2, 4, 8], {"t": hours})
    seasons = SeasonResampler(["DJF", "MAM"], drop_incomplete=False)
    assert_array_equal(sidr.query(data, t=seasons).sum(), [3, 12])
    assert_array_equal(sidr.query(data, t=sidr.Cycle("season")).sum(), [3, 12])


def test_end_stamps_are_found_in_local_time():
    edges = pd.date_range("2021-01-01", periods=49, freq="h", tz="Asia/Tokyo")
    utc = edges.tz_convert(None).values
    ds = xr.Dataset(
        {"v": ("t", np.ones(48)), "b": (("t", "nv"), np.stack([utc[:-1], utc[1:]], 1))},
        {"t": edges[1:]},
    )
    ds.t.attrs["bounds"] = "b"
    assert_array_equal(sidr.query(ds, t="D").sum().v, [24, 24])


@pytest.mark.parametrize("ours, theirs", [("f8", "f4"), ("f4", "f8")])
def test_weights_match_labels_to_float32_precision(ours, theirs):
    lat = np.array([-0.1, 0, 0.1, 60.3])
    data = xr.DataArray([1.0, 2, 4, 8], {"lat": lat.astype(ours)})
    weights = xr.DataArray([1.0, 2, 3, 4], {"lat": (lat + 1e-14).astype(theirs)})
    with oracle.plain_xarray():
        assert sidr.query(data, lat=...).sum(weights=weights[::-1]) == 49


@pytest.mark.parametrize(("lat", "shift"), [([0.0, 1, 2], 1e-3), ([1e9, 1e9 + 1, 1e9 + 2], 1)])
def test_weights_on_another_grid_are_refused(lat, shift):
    data = xr.DataArray([1.0, 2, 4], {"lat": lat})
    with pytest.raises(sidr.SidrError, match="each label of 'lat'"):
        sidr.query(data, lat=...).sum(weights=data.assign_coords(lat=data.lat + shift))
