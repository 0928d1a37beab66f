"""xclim's indices are the same under ``accelerate``."""

import inspect
import subprocess
import sys

import dask
import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from tests.acceleration.comparison import assert_same, both_ways

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def indices(tas, pr):
    from xclim.core.calendar import percentile_doy
    from xclim.indicators import atmos

    usual = percentile_doy(tas.sel(time=slice("2003", "2004")), per=[60, 90])
    found = [
        usual,
        atmos.tx90p(tas, usual.sel(percentiles=90)),
        atmos.warm_spell_duration_index(tas, usual.sel(percentiles=60).compute(), window=3),
        atmos.maximum_consecutive_dry_days(pr, freq="QS"),
    ]
    return [each if isinstance(each, xr.DataArray) else next(iter(each.values())) for each in found]


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_indices(calendar):
    pytest.importorskip("xclim")
    rng, time = np.random.default_rng(0), xr.date_range("2003", "2005-12-31", calendar=calendar)
    cells = xr.DataArray(rng.gamma(1, 2, (2, time.size)), {"time": time}, ("site", "time"))
    cells[0] = cells[0].where(~cells.time.dt.dayofyear.isin(range(100, 112)))
    tas, pr = (cells.chunk(time=400).assign_attrs(units=units) for units in ("K", "mm/d"))
    with dask.config.set(scheduler="sync"):
        expected = indices(tas, pr)
        with sidr.accelerate(force=True) as report:
            found = indices(tas, pr)
        for name in "percentile_doy", "resample_doy", "resample_map":
            assert name in str(report.taken) and name not in str(report.declined), report
        for ours, theirs in zip(found, expected, strict=True):
            assert (ours.dtype, ours.attrs.keys()) == (theirs.dtype, theirs.attrs.keys())
            xr.testing.assert_allclose(ours, theirs)


def test_xclim_may_be_imported_later():
    pytest.importorskip("xclim")
    script = """
import sys, dask_sidr as sidr, xarray as xr
report = sidr.accelerate()
assert "xclim" not in sys.modules
from xclim.core.calendar import percentile_doy
percentile_doy(xr.DataArray(range(9), {"time": xr.date_range("2001", periods=9)}) / 2)
assert "percentile_doy" in report.declined[0].call
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def tasmax():
    """Two years at three sites, of which one is always missing."""
    pytest.importorskip("xclim")
    days = xr.date_range("2001", "2002-12-31")
    values = np.random.default_rng(0).normal(304, 3, (days.size, 3))
    values[:, 0] = np.nan
    attrs = {"units": "K", "standard_name": "air_temperature", "cell_methods": "time: maximum"}
    return xr.DataArray(values, {"time": days}, ("time", "site"), "tasmax", attrs)


def test_functions_that_were_imported_earlier_are_taken_and_then_restored(tasmax):
    from xclim.core.calendar import percentile_doy, resample_doy

    def state():
        inner = map(inspect.unwrap, (percentile_doy, resample_doy))
        return [(f.__code__, f.__kwdefaults__, dict(vars(f))) for f in inner]

    before, cells = state(), tasmax.chunk()
    with sidr.accelerate(force=True) as report:
        found = resample_doy(percentile_doy(cells, per=90), cells)
    assert [each.split()[0] for each in report.taken] == [
        "xclim.percentile_doy",
        "xclim.resample_doy",
    ]
    assert state() == before
    assert_same(found, resample_doy(percentile_doy(cells, per=90), cells))
    assert len(found.chunksizes["site"]) == 1


def test_hot_spells_of_a_file_are_taken_and_reported_at_the_users_line(tasmax, tmp_path):
    from xclim.indicators import atmos

    tasmax.to_netcdf(tmp_path / "tasmax.nc")
    with xr.open_dataarray(tmp_path / "tasmax.nc", chunks={"time": 365}) as cells:
        expected = atmos.hot_spell_frequency(cells)
        with sidr.accelerate(force=True) as report:
            found = atmos.hot_spell_frequency(cells)
        xr.testing.assert_allclose(found, expected)
    assert "resample_map" in str(report.taken) and not report.declined, report
    assert all(" at test_xclim.py:" in each for each in report.taken), report


def summers(cells, path):
    return cells.sel(time=cells.time.dt.season == "JJA").chunk()


def stamped_at_the_end(cells, path):
    ends = cells.time + np.timedelta64(1, "D")
    bounds = np.stack([cells.time, ends], axis=1)
    stamps = ("time", ends.values, {"bounds": "time_bnds"}, {"units": "days since 2001-01-01"})
    ds = cells.assign_coords(time=stamps).to_dataset()
    ds.assign(time_bnds=(("time", "bnds"), bounds)).to_netcdf(path)
    return sidr.open(path).tasmax


@pytest.mark.parametrize("select", [summers, stamped_at_the_end])
def test_runs_and_windows_stay_xclims_where_a_querys_differ(tasmax, select, tmp_path):
    """xclim's runs and windows cross gaps in time, and a missing cell has runs of length 0."""
    from xclim.core.calendar import percentile_doy

    home = "compute" if "xclim.compute" in sys.modules else "indices"
    runs = pytest.importorskip(f"xclim.{home}.run_length")
    cells = select(tasmax, tmp_path / "tasmax.nc")
    # One such period holds the end of a summer and the start of the next.
    found, expected = both_ways(
        lambda: runs.resample_and_rl(cells > 290, True, runs.longest_run, freq="YS-AUG")
    )
    assert_same(found, expected)
    assert (found.isel(site=0) == 0).all() and found.max() >= 92
    assert_same(*both_ways(lambda: percentile_doy(cells, window=7, per=90)))
    assert_same(*both_ways(lambda: cells.resample(time="MS").mean()))
    assert_same(*both_ways(lambda: cells.groupby("time.month").max()))
    assert_same(*both_ways(lambda: cells.rolling(time=3).max()))


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_thresholds_of_float32_data_are_not_rounded(calendar):
    """The data takes neighbouring values, so a rounded threshold would equal one of them."""
    pytest.importorskip("xclim")
    from xclim.core.calendar import percentile_doy, resample_doy

    time = xr.date_range("2003", "2004-12-31", calendar=calendar)
    steps = np.random.default_rng(0).integers(0, 9, (time.size, 2))
    cells = xr.DataArray((300 + steps * 2.0**-15).astype("f4"), {"time": time}, ("time", "site"))
    cells = cells.chunk(time=400)
    found, expected = both_ways(lambda: percentile_doy(cells, per=90))
    assert_same(found, expected, rtol=1e-12)
    above = lambda: cells > resample_doy(percentile_doy(cells, per=90) + 2.0**-20, cells)  # noqa: E731
    assert_same(*both_ways(lambda: above().resample(time="YS").sum()))
