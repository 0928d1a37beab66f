"""xclim's indices are the same under ``accelerate``."""

import subprocess
import sys

import dask
import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr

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
        for name in "percentile_doy", "resample_doy", "resample_and_rl":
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
