"""The indices of docs/recipes.md are xclim's."""

import warnings

import dask
import numpy as np
import pytest

from tests.test_docs import ROOT, python_of

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore:Use `@` matmul")  # between regionmask's own libraries
def test_each_index_is_xclims():
    page = {}
    with dask.config.set(scheduler="sync"):
        exec(python_of(ROOT / "docs" / "recipes.md"), page)
    east = page["tas"].isel(lat=0, lon=[1, 2]).mean("lon")
    np.testing.assert_allclose(page["by_region"].sel(region=1), east)
    with warnings.catch_warnings(action="ignore"):
        expected = xclims(page)
    assert expected.keys() == page["indices"].keys()
    for name, theirs in expected.items():
        ours = page["indices"][name]
        assert ours.std() > 0, name
        np.testing.assert_allclose(ours, theirs.transpose(*ours.dims), atol=1e-9, err_msg=name)


def test_each_index_is_missing_over_the_sea():
    code, page = python_of(ROOT / "docs" / "recipes.md"), {}
    weather, _, recipes = code.partition("import regionmask")[0].partition("base = ")
    exec(weather, page)
    for name in "tx", "tn", "pr":
        page[name][:, 0, 0] = np.nan
    page["pr"].loc["2002", 50, 0] = 0
    for name in "tx", "tn":
        page[name].loc["2001", 50, 0], page[name].loc["2002", 50, 0] = 9, -9
    with dask.config.set(scheduler="sync"):
        exec(f"base = {recipes}", page)
    indices = page["indices"]
    assert len(indices) == 27
    for name, index in indices.items():
        assert index.isel(lat=0, lon=0).isnull().all(), name
        assert index.isel(lon=[1, 2]).notnull().all(), name
    assert indices.GSL.sel(lat=50, lon=0).values[-2:].tolist() == [365, 0]
    drought = indices.sel(lat=50, lon=0).isel(time=-1)
    assert [drought[name] for name in ("PRCPTOT", "R95p", "CWD", "CDD")] == [0, 0, 0, 365]


def xclims(page):
    xclim = pytest.importorskip("xclim")
    atmos = pytest.importorskip("xclim.indicators.atmos")
    from xclim.core.calendar import percentile_doy

    tx, tn = (page[name].assign_attrs(units="degC") for name in ("tx", "tn"))
    pr, base = page["pr"].assign_attrs(units="mm/d"), page["base"]

    def index(name, *args, **options):
        with xclim.set_options(check_missing="skip", as_dataset=True):
            (found,) = getattr(atmos, name)(*args, freq="YS", **options).data_vars.values()
        is_kelvin = found.attrs.get("units") == "K" and name != "daily_temperature_range"
        return found - 273.15 * is_kelvin

    def usual(x, per):
        return percentile_doy(x.sel(base), window=5, per=per).sel(percentiles=per)

    def very_wet(q):
        limit = pr.where(pr >= 1).sel(base).quantile(q, "time").assign_attrs(units="mm/d")
        return wet * index("fraction_over_precip_thresh", pr, limit, thresh="1 mm/d")

    wet = index("wet_precip_accumulation", pr, thresh="1 mm/d")
    return {
        "FD": index("frost_days", tn, thresh="0 degC"),
        "SU": index("tx_days_above", tx, thresh="25 degC"),
        "ID": index("ice_days", tx, thresh="0 degC"),
        "TR": index("tn_days_above", tn, thresh="20 degC"),
        "GSL": index("growing_season_length", ((tx + tn) / 2).assign_attrs(units="degC"), window=6),
        "TXx": index("tx_max", tx),
        "TNx": index("tn_max", tn),
        "TXn": index("tx_min", tx),
        "TNn": index("tn_min", tn),
        "DTR": index("daily_temperature_range", tn, tx),
        "TX90p": index("tx90p", tx, usual(tx, 90), bootstrap=True),
        "TX10p": index("tx10p", tx, usual(tx, 10), bootstrap=True),
        "TN90p": index("tn90p", tn, usual(tn, 90), bootstrap=True),
        "TN10p": index("tn10p", tn, usual(tn, 10), bootstrap=True),
        "WSDI": index("warm_spell_duration_index", tx, usual(tx, 90), window=6),
        "CSDI": index("cold_spell_duration_index", tn, usual(tn, 10), window=6),
        "Rx1day": index("max_1day_precipitation_amount", pr),
        "Rx5day": index("max_n_day_precipitation_amount", pr, window=5),
        "SDII": index("daily_pr_intensity", pr, thresh="1 mm/d"),
        "R10mm": index("wetdays", pr, thresh="10 mm/d"),
        "R20mm": index("wetdays", pr, thresh="20 mm/d"),
        "Rnnmm": index("wetdays", pr, thresh="25 mm/d"),
        "CDD": index("maximum_consecutive_dry_days", pr, thresh="1 mm/d"),
        "CWD": index("maximum_consecutive_wet_days", pr, thresh="1 mm/d"),
        "R95p": very_wet(0.95),
        "R99p": very_wet(0.99),
        "PRCPTOT": wet,
    }
