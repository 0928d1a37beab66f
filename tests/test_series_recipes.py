"""The recipes of docs/recipes.md that take whole series agree with xsdba, xclim and SciPy."""

import re
import warnings

import dask
import numpy as np
import pytest
import xarray as xr
from scipy import integrate, optimize, stats

from tests.test_docs import BLOCK, ROOT

pytestmark = pytest.mark.slow
SECTIONS = "Quantile mapping", "The standardised precipitation", "Return levels", "Sen's slope"


@pytest.fixture(scope="module")
def page():
    """The page's names, for weather with gaps, a cell over the sea and one with dry seasons."""
    weather, *sections = re.split(r"^## ", (ROOT / "docs" / "recipes.md").read_text(), flags=re.M)
    names = {"base": {"time": slice("1991", "2000")}}
    exec(BLOCK.findall(weather)[0][1], names)
    names["yearly"] = lambda x: names["sidr"].query(x, time="YS")
    for name in "tas", "tx", "tn", "pr":
        names[name][:, 0, 0] = names[name][400:410, 1, 1] = np.nan
    names["pr"].loc["1993-03":"1993-09", 50, 0] = 0
    with dask.config.set(scheduler="sync"), warnings.catch_warnings(action="ignore"):
        for section in (each for each in sections if each.startswith(SECTIONS)):
            exec("\n".join(code for _, code in BLOCK.findall(section)), names)
        results = {n: names[n].compute() for n in ("adjusted", "spi3", "extremes", "per_year")}
    for result in results.values():
        assert result.isel(lat=0, lon=0).isnull().all()
    return names | results


@pytest.mark.filterwarnings("ignore")
def test_quantile_mapping_is_xsdbas(page):
    xsdba = pytest.importorskip("xsdba")
    for month in 1, 2, 7:
        model, observed, ours = (
            page[name].sel(time=page["tx"].time.dt.month == month).assign_attrs(units="K")
            for name in ("tx", "tn", "adjusted")
        )
        trained = xsdba.EmpiricalQuantileMapping.train(
            observed.sel(page["base"]), model.sel(page["base"]), nquantiles=50, group="time"
        )
        theirs = trained.adjust(model, interp="linear").transpose(*ours.dims)
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.filterwarnings("ignore")
def test_spi_is_xclims(page):
    xclim = pytest.importorskip("xclim")
    atmos = pytest.importorskip("xclim.indicators.atmos")
    # Running sums leave a residue where no rain fell, which xclim would take for rain.
    exact = xr.set_options(use_bottleneck=False, use_numbagg=False)
    with exact, xclim.set_options(check_missing="skip", as_dataset=True):
        (theirs,) = atmos.standardized_precipitation_index(
            page["pr"].assign_attrs(units="mm/d"),
            freq="MS",
            window=3,
            dist="gamma",
            method="ML",
            fitkwargs={"floc": 0},
            cal_start="1991-01-01",
            cal_end="2000-12-31",
        ).data_vars.values()
    np.testing.assert_allclose(page["spi3"], theirs.transpose(*page["spi3"].dims), atol=1e-4)


def test_return_levels_are_those_of_the_distribution_with_the_samples_l_moments(page):
    # The distribution's L-moments are integrals of its quantiles, so no closed form is shared.
    def moments(shape):
        weights = [lambda p: 1, lambda p: 2 * p - 1, lambda p: 6 * p * p - 6 * p + 1]
        gev = stats.genextreme(shape)
        return [integrate.quad(lambda p, w=w: gev.ppf(p) * w(p), 0, 1)[0] for w in weights]

    maxima = page["pr"].resample(time="YS").max()
    for cell in {"lat": 1, "lon": 1}, {"lat": 0, "lon": 2}:
        l1, l2, t3 = stats.lmoment(maxima.isel(cell).values, [1, 2, 3])
        shape = optimize.brentq(lambda k, t3=t3: np.divide(*moments(k)[:0:-1]) - t3, -0.6, 0.9)
        mean, spread, _ = moments(shape)
        due = l1 + (stats.genextreme.ppf([0.95, 0.99], shape) - mean) * l2 / spread
        np.testing.assert_allclose(page["extremes"].isel(cell).sel(period=[20, 100]), due, 2e-3)


def test_sens_slope_is_scipys(page):
    means = page["tas"].resample(time="YS").mean().isel(lon=[1, 2])
    theirs = xr.apply_ufunc(
        lambda y: stats.theilslopes(y).slope, means, input_core_dims=[["time"]], vectorize=True
    )
    np.testing.assert_allclose(page["per_year"].isel(lon=[1, 2]), theirs)
