"""Ordinary commands run, advice names flags that work, and no secret is shown or kept."""

import re

import numpy as np
import pytest
import xarray as xr

from tests.cli.test_inputs import run
from tests.cli.test_syntax import computed

MOONS = {"units": "moons since 2000-01-01"}


@pytest.mark.parametrize(
    "extra",
    [
        {"snow": lambda d: d.tas * 2},
        {"seen": ("lat", [1, 2, 3, 4], MOONS)},
        {"seen": ("lat", [1, 2, 3, 4], {"units": "months since 2000-13-01"})},
        {"area": ("lat", [9.0, 9, 9, 9])},
        {"tide": ("moon", [1.0, 2]), "moon": ("moon", [0, 1], MOONS)},
    ],
)
@pytest.mark.parametrize("choice", ["--var tas", "--expr tas=tas*1"])
def test_a_fault_in_another_variable_does_not_matter(ds, extra, choice):
    ds.sel(time="2004").assign(extra).to_netcdf("tas_2004.nc")
    found = computed(f"{choice} --over time=YS --op max")
    np.testing.assert_array_equal(found.tas, ds.tas.resample(time="YS").max())
    assert {"crs", "lat_bnds"} <= set(found)


def test_a_fault_in_the_chosen_variable_or_its_grid_still_does(ds, sh):
    late = ds.sel(time="2004")
    for part, words in (late.drop_vars("tas"), "has 'tas'"), (late.isel(site=[1, 0]), "'site'"):
        part.to_netcdf("tas_2004.nc")
        assert words in sh("explain tas_*.nc --var tas --over time=YS --op max").stderr


@pytest.mark.parametrize(
    "extra", [{"snow": lambda d: d.tas}, {"seen": ("lat", [1, 2, 3, 4], MOONS)}]
)
def test_advice_names_a_flag_that_works(ds, sh, extra):
    ds.sel(time="2004").assign(extra).to_netcdf("tas_2004.nc")
    message = sh("explain tas_*.nc --over time=YS --op max").stderr
    assert not re.search(r"\w_\w+=|sidr\.", message)
    flag = re.search(r"--drop-variables '\w+'", message)[0]
    found = computed(f"{flag} --over time=YS --op max")
    np.testing.assert_array_equal(found.pr, ds.pr.resample(time="YS").max())


def test_the_whole_dimension(ds, sh):
    np.testing.assert_array_equal(computed("--over time=... --op max").tas, ds.tas.max("time"))
    assert "'all'" in sh("explain tas_*.nc --over time=whole --op max").stderr


@pytest.mark.parametrize("stamp", [{}, {"time": [np.datetime64("1850-01-01", "ns")]}, {"z": [0]}])
@pytest.mark.parametrize(("lat", "rows"), [("", [0, 1]), ("--sel lat=10", [1])])
def test_a_map_follows_the_selection(ds, sh, stamp, lat, rows):
    lon = np.arange(0.0, 360, 30)
    values = np.random.default_rng(0).normal(size=(3, 2, 12))
    coords = {"time": ds.time[:3], "lat": [-10.0, 10], "lon": lon}
    xr.Dataset({"v": (tuple(coords), values)}, coords).to_netcdf("globe.nc")
    zone = xr.DataArray(np.tile(lon // 180, (2, 1)), {"lat": coords["lat"], "lon": lon})
    zone.expand_dims(stamp).to_dataset(name="zone").to_netcdf("map.nc")
    out = run(sh, f"globe.nc --sel lon=-70..70 {lat} --by zone=map.nc:zone --op sum")
    expected = [values[:, rows][..., cells].sum((1, 2)) for cells in ([0, 1, 2], [10, 11])]
    np.testing.assert_allclose(out["v"].transpose("zone", "time"), expected)


@pytest.mark.parametrize("typed", ["time=2003..2003", "time=2003", "time=..2003-12,site=007.."])
def test_the_baseline_of_an_anomaly(ds, typed):
    found = computed(f"--var tas --over time=all --op anomaly:baseline={typed}")
    np.testing.assert_allclose(found.tas, ds.tas - ds.tas[:365].mean("time"), atol=1e-12)


@pytest.mark.parametrize(
    "url", ["http://me:hunter/2x@127.0.0.1:9/a.zarr", "http://127.0.0.1:9/a.zarr?hunter'2x"]
)
@pytest.mark.parametrize(
    "line",
    [
        '"{}"',
        'jobs "{}" --scheduler none',
        'explain tas_*.nc --op max --by "zone={}"',
        'explain tas_*.nc --op max --over time=YS --keyblocks "{}"',
        'explain tas_*.nc --op max --over time=YS --var "{}"',
    ],
)
def test_no_error_shows_a_secret(ds, sh, url, line):
    done = sh(line.format(url))
    assert done.exit_code and "hunter" not in done.output and "2x" not in done.output


def test_days_below_a_bootstrapped_percentile(ds):
    found = computed(
        "--var tas --over time=month --op exceeds:0.1:baseline=time=2003..2004:below=true "
        "--then --over time=YS --op sum"
    )
    # Of two years, each is judged by the other one taken twice. January has no leap day.
    own, other = (ds.tas.sel(time=f"{year}-01").values for year in (2003, 2004))
    daily = computed("--var tas --over time=month --op exceeds:0.1:baseline=time=2003..2004")
    limit = np.quantile(np.concatenate([other, other]), 0.1, axis=0)
    np.testing.assert_array_equal(daily.tas[:31], own > limit)
    above = daily.tas.resample(time="YS").sum()
    np.testing.assert_array_equal(found.tas, above.time.dt.days_in_year - above)
