"""Inputs on which tools of this kind go wrong, with the right values, under several chunkings."""

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dask_sidr as sidr
from tests import oracle
from tests.api.samples import line, refuse_to_compute, series

nan, inf = np.nan, np.inf


@pytest.fixture(params=[None, 1, 2, 4, 5], ids="chunks of {}".format)
def query(request):
    """``sidr.query``, on input in memory or in small chunks."""

    def chunked_query(data, **rules):
        length = request.param and request.param * (1 + max(data.sizes.values()) // 60)
        return sidr.query(data.chunk(length) if length else data, **rules)

    return chunked_query


@pytest.mark.parametrize("chunk", [20_000_000, 3_000_001])
def test_sums_accumulate_in_64_bits(chunk):
    ones = xr.DataArray(da.ones((20_000_000, 2), dtype="f4", chunks=(chunk, 2)), dims=("t", "x"))
    assert_array_equal(sidr.query(ones, t=..., memory="1GiB").mean(), [1, 1])


def test_variance_survives_a_large_offset(query):
    noise = np.random.default_rng(0).uniform(0, 0.01, 1200)
    result = query(series(1e6 + noise, freq="MS"), time=sidr.Cycle("month")).std()
    assert_allclose(result, noise.reshape(100, 12).std(axis=0), rtol=1e-6)


def test_windows_keep_no_residue(query):
    values = np.append(np.random.default_rng(0).uniform(1, 1e4, 200), np.zeros(6))
    rolling = query(line(values, "f4"), x=sidr.Rolling(3))
    assert_array_equal(rolling.sum()[-4:], 0)
    assert_array_equal(rolling.std()[-4:], 0)


def test_windows_recover_from_infinity(query):
    result = query(line([1, inf, 1, 1, 1]), x=sidr.Rolling(2)).mean()
    assert_array_equal(result, [nan, inf, inf, 1, 1])


def test_long_windows_have_no_spread_while_they_hold_infinity(query):
    rolling = query(line([inf, 1, 1, 1, 1, -inf, 1]), x=sidr.Rolling(4))
    assert_array_equal(rolling.var(min_count=1), [nan, nan, nan, nan, 0, nan, nan])


def test_booleans_sum_as_int64(query):
    result = query(line([True] * 31), x=...).sum().compute()
    assert (result.item(), result.dtype) == (31, "i8")


def test_all_nan_and_empty_bins(query):
    days = query(series([1, nan, 0, 2])[[0, 1, 3]], time="D")
    assert_array_equal(days.sum(), [1, 0, nan, 2])
    assert_array_equal(days.sum(min_count=1), [1, nan, nan, 2])
    assert_array_equal(days.count().values, np.array([1, 0, 0, 1]), strict=True)


def test_tiles_cross_chunks(query):
    assert_array_equal(query(line(range(12)), x=3).mean(), [1, 4, 7, 10])


def test_median_is_exact(query):
    assert query(line(range(12)), x=...).median().values == 5.5


@pytest.mark.parametrize(
    ("method", "value"), [("linear", 9.1), ("median_unbiased", 9.63333), ("inverted_cdf", 9)]
)
def test_quantile_definitions(query, method, value):
    assert_allclose(query(line(range(1, 11)), x=...).quantile(0.9, method), value, rtol=1e-6)


def test_leap_day_is_ordinal(query):
    days = series(np.zeros(731), "2003-01-01")
    first_of_march = days + ((days.time.dt.month == 3) & (days.time.dt.day == 1))
    cycle = query(first_of_march, time=sidr.Cycle("dayofyear"))
    assert_array_equal(cycle.sum().sel(dayofyear=[59, 60, 61, 62]), [0, 1, 1, 0])
    assert_array_equal(cycle.count().sel(dayofyear=[365, 366]), [2, 1])


def test_winter_crosses_the_year(query):
    seasons = query(series(np.arange(1, 25), freq="MS"), time="QS-DEC").mean()
    assert seasons.sel(time="2000-12-01").values == 13


def test_histogram_skips_nan(query):
    columns = xr.DataArray([[1, 1], [2, nan], [3, nan], [4, 4]], dims=("x", "column"))
    assert_array_equal(query(columns, x=...).histogram([0, 2, 4]), [[1, 3], [1, 1]])


def test_periodic_edge(query):
    result = query(line([1, 2, 3, 4]), x=sidr.Rolling(3, center=True, wrap=True)).mean()
    assert_allclose(result, [7 / 3, 2, 3, 8 / 3])


@pytest.mark.parametrize(("offset", "means"), [(0, [0.5, 2.5, 4]), (-1, [0, 1.5, 3.5])])
def test_tile_origin(query, offset, means):
    result = query(line(range(5)), x=sidr.Tiles(2, offset=offset), boundary="pad").mean()
    assert_array_equal(result, means)


def test_padding_does_not_go_through_float(query):
    result = query(line([1, 2, 2**53 + 1]), x=2, boundary="pad").max()
    assert_array_equal(result.values, np.array([2, 2**53 + 1]), strict=True)


def test_stride(query):
    assert_array_equal(query(line(range(8)), x=sidr.Tiles(4, 2)).mean(), [1.5, 3.5, 5.5])


@pytest.mark.parametrize("chunk", [365, 100])
def test_grouped_quantile(chunk):
    data = series(np.random.default_rng(0).normal(size=730), "2001-01-01")
    with oracle.plain_xarray():
        expected = data.groupby("time.month").quantile(0.9)
    result = sidr.query(data.chunk(chunk), time=sidr.Cycle("month")).quantile(0.9)
    xr.testing.assert_allclose(result, expected)


@pytest.mark.parametrize("name", ["mean", "median"])
def test_window_wider_than_a_chunk(name):
    maps = xr.DataArray(np.random.default_rng(0).normal(size=(400, 10, 10)), dims=("t", "y", "x"))
    # With a window dimension, the array would be 32 MB.
    rolling = sidr.query(maps.chunk(t=1), t=sidr.Rolling(100), memory="4MiB")
    with oracle.plain_xarray():
        xr.testing.assert_allclose(getattr(rolling, name)(), getattr(maps.rolling(t=100), name)())


def test_a_huge_climatology_makes_a_small_graph():
    cube = da.zeros((47_892, 833, 833), dtype="f4", chunks=(20_000, 10, 10))
    data = xr.DataArray(cube, {"time": xr.date_range("1900", periods=47_892)}, ("time", "y", "x"))
    with dask.config.set(scheduler=refuse_to_compute):
        result = sidr.query(data, time=sidr.Cycle("season")).mean()
        plan = sidr.explain(result)
    assert result.sizes == {"season": 4, "y": 833, "x": 833}
    assert plan.n_tasks <= 2 * cube.npartitions


def test_tiles_of_a_huge_axis_are_never_listed():
    data = xr.DataArray(da.zeros(10**13, dtype="u1", chunks=10**8), dims="x")
    assert sidr.query(data, x=10, memory="4GiB").max().shape == (10**12,)


def test_a_users_operator_can_be_computed_beside_another(query):
    total = sidr.Operator(
        lambda values, axis: (values.sum(axis),), lambda a, b: (a[0] + b[0],), sum, "f8"
    )
    tens = query(xr.DataArray(np.arange(20.0), dims="x"), x=10)
    sums, means = dask.compute(tens.reduce(total), tens.mean())
    assert_array_equal(sums, [45, 145])
    assert_array_equal(means, [4.5, 14.5])


def test_the_mode_needs_enough_valid_cells(query):
    threes = query(xr.DataArray([1, 1, nan, 2, 3, 3], dims="x"), x=3)
    assert_array_equal(threes.mode(), [1, 3])
    assert_array_equal(threes.mode(min_count=3), [nan, 3])
    assert_array_equal(threes.mode(skipna=False), [nan, 3])
