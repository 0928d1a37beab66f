"""Under ``accelerate``, ``weighted`` has xarray's precision and treats infinity as xarray does."""

import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from tests.acceleration.comparison import assert_same, both_ways

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
METHODS = ["sum", "mean", "var", "std"]


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("method", METHODS)
def test_narrow_data_has_the_precision_of_its_weights(dtype, method):
    rng = np.random.default_rng(0)
    cells = xr.DataArray(rng.normal(280, 9, (3, 50)).astype(dtype), dims=("t", "x")).chunk(x=20)
    areas = xr.DataArray(rng.uniform(1e9, 2e9, 50), dims="x")
    assert_same(*both_ways(lambda: getattr(cells.weighted(areas), method)("x")), rtol=1e-12)


def infinite_rows():
    """Each row has infinite cells in other places. Columns 1 and 38 have no weight."""
    rows = np.random.default_rng(0).normal(9, 3, (7, 40))
    rows[0, 1] = rows[1, 5] = rows[2, 5] = rows[3, 38] = np.inf
    rows[2, 9], rows[4:6], rows[5, 7] = -np.inf, np.nan, np.inf
    weights = np.where(np.isin(np.arange(40), [1, 38]), 0, 1.5)
    return xr.DataArray(rows, dims=("row", "x")), xr.DataArray(weights, dims="x")


@pytest.mark.parametrize("order", [("row", "x"), ("x", "row")])
@pytest.mark.parametrize("method", METHODS)
def test_infinite_cells(order, method):
    cells, weights = infinite_rows()
    cells = cells.transpose(*order).chunk()
    for each in weights, weights + 1, weights - 1:
        weighted = getattr(cells.weighted(each), method)
        with sidr.accelerate(force=True) as report:
            found = getattr(cells.weighted(each), method)("x")
        assert report.taken
        assert_same(found, weighted("x"))


def test_a_query_weighs_infinite_cells_as_xarray_does():
    cells, weights = infinite_rows()
    assert_same(sidr.query(cells, x=...).mean(weights=weights), cells.weighted(weights).mean("x"))


def test_a_spread_takes_lazy_weights():
    cells, weights = infinite_rows()
    assert_same(*both_ways(lambda: cells.chunk().weighted(weights.chunk(9)).std("x", skipna=False)))


@pytest.mark.parametrize(
    ("cells", "weights"), [([True, True, False], [True, True, True]), ([np.nan, 2], [np.inf, 1])]
)
def test_other_arithmetic_is_left_to_xarray(cells, weights):
    weighted = xr.DataArray(cells).chunk().weighted(xr.DataArray(weights))
    with sidr.accelerate(force=True):
        found = weighted.mean()
    assert_same(found, weighted.mean())
