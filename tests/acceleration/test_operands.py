"""Under ``accelerate``, operands count as they are at the call, and chunks as Dask makes them."""

import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from tests.acceleration.comparison import assert_same, both_ways

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def cells():
    days = xr.date_range("2001", periods=120)
    values = np.random.default_rng(0).normal(280, 9, (120, 3))
    return xr.DataArray(values, {"time": days}, ("time", "x")).chunk(time=50)


def test_a_statistic_that_changes_later(cells):
    def anomalies():
        normal = cells.groupby("time.month").mean().compute()
        result = cells.groupby("time.month") - normal
        normal -= 273.15
        return result

    assert_same(*both_ways(anomalies), rtol=1e-9)


def test_weights_that_change_later(cells):
    def means():
        weights = xr.DataArray([1.0, 2, 3], dims="x")
        result = cells.weighted(weights).mean("x")
        weights[0] = 100
        return result

    assert_same(*both_ways(means))


def declared(function, values, dtype):
    return xr.apply_ufunc(function, values, dask="parallelized", output_dtypes=[dtype])


STEPS = {
    "fractions as integers": lambda x: declared(lambda v: v / 10, x.astype(int), int),
    "float64 as float32": lambda x: declared(lambda v: v / 3, x, "f4"),
    "float32 as float64": lambda x: declared(lambda v: v.astype("f4"), x, "f8"),
    "days of missing dates": lambda x: x.time.chunk(time=50).where(x > 270).dt.dayofyear,
    "a comparison": lambda x: declared(lambda v: v / 10, x.astype(int), int) > 28,
}
CALLS = {
    "resample": lambda x: x.resample(time="MS").mean(),
    "coarsen": lambda x: x.coarsen(time=10).sum(),
    "weighted": lambda x: x.weighted(xr.ones_like(x.x, float)).mean("x"),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("step", STEPS)
def test_chunks_that_are_not_as_declared(cells, step, call):
    values = STEPS[step](cells)
    with xr.set_options(use_flox=False):
        with sidr.accelerate(force=True):
            found = CALLS[call](values)
        assert_same(found, CALLS[call](values))


def test_masked_cells_do_not_count(cells):
    def masked(values):
        return np.ma.masked_array(np.where(values > 290, -999, values), values > 290)

    values = cells.copy(data=cells.data.map_blocks(masked, meta=np.empty((0, 0))))
    with sidr.accelerate(force=True):
        found = values.resample(time="MS").mean()
    assert_same(found, cells.compute().where(lambda x: x <= 290).resample(time="MS").mean())


def test_a_threshold_that_is_not_as_declared(cells):
    """Such are icclim's percentiles. Rounded to float32, this one would equal the largest cell."""
    rain = cells.astype("f4")
    limit = declared(lambda v: v.astype("f8") - 1e-9, rain.max("time"), "f4")
    found, expected = both_ways(lambda: (rain > limit).resample(time="YS").sum())
    assert_same(found, expected)
    assert (found == 1).all()
