"""Groups with no valid cell, with part of their cells or with no spread give NaN."""

import numpy as np
import pytest
import xarray as xr
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal

import dask_sidr as sidr


def test_runs_need_valid_cells():
    cells = xr.DataArray([[nan] * 4, [1, 1, nan, 1], [0, 0, 0, 0]], dims=("x", "day")).chunk(1)
    query = sidr.query(cells, day=...)
    assert_array_equal(query.runs("longest"), [nan, 2, 0])
    assert_array_equal(query.runs("count", min_count=4), [nan, nan, 0])
    assert_array_equal(query.runs("total", min_count=0), [0, 3, 0], strict=True)


def test_runs_of_truths_are_integers_unless_a_group_is_short():
    days = xr.date_range("2001-01-30", "2001-03-03")
    true = xr.DataArray(np.ones(len(days), bool), {"time": days})
    assert_array_equal(sidr.query(true, time="MS").runs("longest"), [2, 28, 3], strict=True)
    assert_array_equal(sidr.query(true, time="MS").runs("longest", min_count=3), [nan, 28, 3])
    assert_array_equal(sidr.query(true[days.month != 2], time="MS").runs("total"), [2, nan, 3])


def test_valid_cells_are_counted_across_splits():
    cells = np.where(np.arange(6000) % 3, 1.0, nan)
    query = sidr.query(xr.DataArray(cells, dims="x").chunk(50), x=..., memory="128KiB")
    found = query.agg(
        a=("runs", "count", {"min_count": 4000}), b=("runs", "count", {"min_count": 4001})
    )
    assert sidr.explain(found).n_splits > 1
    assert_array_equal(found.to_array(), [2000, nan])


@pytest.mark.parametrize("width", [8, 6])
@pytest.mark.parametrize("operator", ["sum", "median"])
def test_a_window_beside_another_rule_needs_all_its_cells(width, operator):
    cells = np.random.default_rng(0).normal(size=(14, width))
    cells[7, 0] = nan
    query = sidr.query(xr.DataArray(cells, dims=("t", "x")), t=sidr.Rolling(5), x=4, boundary="pad")
    expected = np.full((14, 2), nan)
    for t in range(4, 14):
        expected[t] = [getattr(np, operator)(cells[t - 4 : t + 1, x : x + 4]) for x in (0, 4)]
    assert_allclose(getattr(query, operator)(), expected)
    assert getattr(query, operator)(min_count=1).notnull().all()


def test_a_window_of_integers_beside_months():
    ones = xr.DataArray(
        np.ones((59, 4), int), {"time": xr.date_range("2001", periods=59)}, ("time", "x")
    )
    found = sidr.query(ones, time="MS", x=sidr.Rolling(3, center=True)).sum()
    assert_array_equal(found, [[nan, 93, 93, nan], [nan, 84, 84, nan]])


@pytest.mark.parametrize("constant", [-1.8, 273.15])
def test_a_constant_has_no_spread(constant):
    rng = np.random.default_rng(0)
    ice = xr.DataArray(np.full((365, 3), constant), dims=("t", "x")).chunk(t=50)
    other, query = ice.copy(data=rng.random(ice.shape)), sidr.query(ice, t=..., memory="256KiB")
    for zero in query.std(), query.std(weights=other), query.cov(other), query.slope(other):
        assert_array_equal(zero, 0)
    for undefined in query.corr(other), sidr.query(other, t=...).slope(ice):
        assert_array_equal(undefined, nan)
    assert_array_equal(query.anomaly(standardize=True), nan)
    thawing = sidr.query(ice.where(ice.t < 300, 5).astype("f4"), t=...)
    assert_array_equal(thawing.anomaly({"t": slice(0, 200)}, standardize=True), nan)


@pytest.mark.parametrize("drop", [True, False])
def test_every_winter_day_has_a_threshold(drop):
    days = xr.date_range("2001", "2005-12-31")
    tas = xr.DataArray(np.where(days.month == 12, 3.0, 7.0), {"time": days})
    winters = tas.where(tas.time.dt.season == "DJF", drop=drop)
    query = sidr.query(winters, time=sidr.Cycle("dayofyear", leap="interpolate"))
    threshold = query.quantile(0.9)
    assert_array_equal(threshold.sel(dayofyear=[1, 60, 200, 335, 366]), [7, 7, nan, 3, 3])
    assert query.expand(threshold)[winters.notnull()].notnull().all()
