"""Rules give the groups and labels that the oracle and xarray give."""

import datetime
import itertools

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from xarray.groupers import SeasonResampler, TimeResampler

import dask_sidr as sidr
from dask_sidr.rules.groupings import resolve
from tests import oracle
from tests.api.samples import CALENDARS, line, series


def members(array, dim, rule, boundary="exact"):
    axis = resolve(array, dim, rule, boundary).axis
    groups = axis.groups(0, axis.n_out)
    return [
        [cell for k in range(lo, hi) for cell in range(groups.starts[k], groups.stops[k])]
        for lo, hi in itertools.pairwise(groups.ptr)
    ]


@pytest.mark.parametrize("boundary", ["exact", "trim", "pad"])
def test_every_small_tiling(boundary):
    for n, size, stride, offset in itertools.product(range(8), *[range(1, 6)] * 2, range(-6, 9)):
        rule = sidr.Tiles(size, stride, offset)
        expected = oracle.tiles(n, rule, boundary)
        if expected is None:
            with pytest.raises(sidr.SidrError, match="boundary='trim' or 'pad'"):
                members(line(range(n)), "x", rule, boundary)
        else:
            assert members(line(range(n)), "x", rule, boundary) == expected, (n, rule)


@pytest.mark.parametrize("calendar", CALENDARS)
@pytest.mark.parametrize(
    "rule",
    [
        "MS",
        "ME",
        "QS-DEC",
        "YE",
        "10D",
        "36h",
        datetime.timedelta(days=4),
        TimeResampler("48h", closed="right", label="right", offset="6h"),
        SeasonResampler(["DJF", "MAM", "JJA", "SON"]),
        SeasonResampler(["JJAS", "ON"], drop_incomplete=False),
    ],
    ids=lambda rule: str(rule).partition(" object at")[0],
)
def test_bins_are_those_of_resample(calendar, rule):
    data = series(np.arange(220.0), "1999-10-17T12", "3D", calendar)
    with oracle.plain_xarray():
        expected = data.resample(time=rule).mean()
    xr.testing.assert_equal(sidr.query(data, time=rule).mean().compute(), expected)


@pytest.mark.parametrize("calendar", CALENDARS[:3])
@pytest.mark.parametrize("part", ["dayofyear", "month", "season", "hour"])
def test_cycles_are_those_of_groupby(calendar, part):
    data = series(np.arange(300.0), "2003-03-01", "61h", calendar)
    with oracle.plain_xarray():
        expected = data.groupby(f"time.{part}").mean()
    result = sidr.query(data, time=sidr.Cycle(part)).mean()
    xr.testing.assert_equal(result.compute(), expected)
    assert result[part].dtype == expected[part].dtype


@pytest.mark.parametrize("size", [1, 2, 3, 4, 12])
@pytest.mark.parametrize("center", [False, True])
def test_windows_are_those_of_rolling(size, center):
    data = series([3, 1, np.nan, 4, 1, 5, 9, 2, 6])
    with oracle.plain_xarray():
        expected = data.rolling(time=size, center=center).sum()
    xr.testing.assert_equal(sidr.query(data, time=sidr.Rolling(size, center)).sum(), expected)


def test_unsorted_repeated_and_missing_times():
    times = pd.to_datetime(["2000-03-01", "2000-01-09", None, "2000-01-02", "2000-03-01"])
    data = xr.DataArray([1.0, 2, 4, 8, 16], {"time": times})
    assert members(data, "time", "MS") == [[3, 1], [], [0, 4]]
    assert members(data, "time", sidr.Cycle("month", window=3)) == [[3, 1, 3, 1], [0, 4, 0, 4]]
    np.testing.assert_array_equal(sidr.query(data, time="MS").sum(), [10, np.nan, 17])


def test_time_zones_and_lead_times():
    local = xr.DataArray(
        np.ones(48), {"time": pd.date_range("2000", periods=48, freq="h", tz="EST")}
    )
    lead = xr.DataArray(np.ones(48), {"time": pd.timedelta_range(0, periods=48, freq="h")})
    for data in local, lead:
        with oracle.plain_xarray():
            xr.testing.assert_equal(sidr.query(data, time="D").sum(), data.resample(time="D").sum())


@pytest.mark.parametrize("size", [4, 4.0, np.int16(4), sidr.Tiles(np.float32(4))])
def test_a_tile_size_however_it_is_typed(size):
    assert members(line(range(8)), "x", size) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_an_empty_dimension():
    empty = xr.DataArray(np.zeros((0, 2)), {"x": np.zeros(0)}, ("x", "y"))
    assert sidr.query(empty, x=3).mean().compute().shape == (0, 2)
    assert sidr.query(empty, y=2).median().compute().shape == (0, 1)
    assert sidr.query(empty, x=sidr.Rolling(3)).max().compute().shape == (0, 2)
    assert sidr.query(empty, x=...).count().values.tolist() == [0, 0]
    assert sidr.query(empty).filter(above=0).compute().sizes == {"hit": 0}


def test_interpolated_leap_day_leaves_other_calendars_alone():
    data = series(np.arange(730.0), calendar="noleap")
    plain, stretched = (
        sidr.query(data, time=sidr.Cycle("dayofyear", leap=leap)).mean()
        for leap in ("ordinal", "interpolate")
    )
    xr.testing.assert_identical(plain, stretched)
