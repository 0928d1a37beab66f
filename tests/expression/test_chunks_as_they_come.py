"""Dask's chunks are never cast to the dtype that they declare, and their masks count."""

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import dask_sidr as sidr
from dask_sidr.expression.declared import declaring_step

INTEGERS = np.arange(24).reshape(6, 4)


def lazy(values):
    return xr.DataArray(values, dims=("t", "x")[-np.ndim(values) :]).chunk(x=2)


def tenth(array, dtype):
    def divided(values):
        return values.astype("f8") / 10

    return xr.apply_ufunc(divided, array, dask="parallelized", output_dtypes=[dtype])


@pytest.mark.parametrize("dtype", ["i8", "f4"])
def test_values_that_do_not_fit_are_refused_with_a_way_out(dtype):
    tenths = tenth(lazy(INTEGERS), dtype)
    with pytest.raises(sidr.SidrError, match=r"step 'divided'.*astype\('float64'\)"):
        sidr.query(tenths, t=...).max().compute()
    assert_array_equal(sidr.query(tenths.astype("f8"), t=...).max(), INTEGERS.max(0) / 10)


def test_values_that_fit_are_taken():
    assert_array_equal(sidr.query(tenth(lazy(INTEGERS * 10), "i8"), t=...).sum(), INTEGERS.sum(0))


def test_a_threshold_is_compared_in_its_own_dtype():
    cells = (INTEGERS % 4 / 10).astype("f4")
    threshold = tenth(lazy(np.arange(4)), "f4")
    expected = (cells > np.arange(4) / 10).sum(0)
    assert expected.any()
    assert_array_equal(sidr.query(lazy(cells) > threshold, t=...).sum(), expected)
    looked_up = sidr.query(lazy(cells), t=...).expand(threshold)
    assert_array_equal(sidr.query(lazy(cells) > looked_up, t=...).sum(), expected)


def test_a_ufunc_under_a_false_dtype_keeps_its_values():
    roots = lazy(INTEGERS).copy(data=lazy(INTEGERS).data.map_blocks(np.sqrt, dtype=int))
    assert_array_equal(sidr.query(roots, t=...).max(), np.sqrt(INTEGERS).max(0))
    hits = sidr.query(roots.rename("root")).filter(above=4.7).compute()
    assert_array_equal(hits.root, [np.sqrt(23)])


def test_parts_of_a_concatenation_keep_their_own_dtypes():
    joined = xr.concat([lazy(INTEGERS), tenth(lazy(INTEGERS), "i8")], "t") * 1.0
    assert_array_equal(sidr.query(joined, t=4).max(), joined.values.reshape(3, 4, 4).max(1))


def test_steps_in_a_concatenation_run_in_the_dtype_of_their_chunks():
    plain = lazy(INTEGERS)
    joined = xr.concat([plain, plain + tenth(plain, "i8")], "t") * 1.0
    assert_array_equal(sidr.query(joined, t=4).max(), joined.values.reshape(3, 4, 4).max(1))


def masked(dtype, meta):
    cells = lazy(np.where(INTEGERS % 5, 280, -999).astype(dtype))
    return cells.copy(data=cells.data.map_blocks(np.ma.masked_equal, -999, meta=meta(0, dtype)))


@pytest.mark.parametrize("meta", [np.empty, np.ma.empty])
def test_masked_cells_are_missing(meta):
    whole = sidr.query(masked("f4", meta), t=..., x=...)
    assert (whole.mean().values, whole.min().values, whole.count().values) == (280, 280, 19)


def test_the_step_that_declares_a_dtype_is_found():
    plain = lazy(INTEGERS)
    tenths = tenth(plain, "f4")
    delayed = da.from_delayed(dask.delayed(np.ones)(3), (3,), "f4")
    assert declaring_step((tenths[1:] - plain[1:]).data) == "divided"
    assert declaring_step(delayed) == "ones"
    settled = [
        (plain - plain.mean("t")).roll(x=1).chunk(x=3).T,
        plain.where(plain > tenths),
        tenths.astype("f8"),
        sidr.query(tenths, t=2).mean(),
        xr.DataArray(da.random.default_rng(0).normal(size=3) + da.zeros(3)),
        xr.concat([plain, plain], "t").isel(t=[3, 1, 7]).expand_dims(z=2).std("x"),
    ]
    assert [declaring_step(each.data) for each in settled] == [None] * len(settled)


def test_a_mean_takes_what_integers_cannot_hold():
    fractions = sidr.query(tenth(lazy(INTEGERS), "i8"), t=...).mean()
    np.testing.assert_allclose(fractions, INTEGERS.mean(0) / 10)
    assert sidr.query(masked("i2", np.empty), t=..., x=...).mean().values == 280


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_day_of_a_missing_date_is_missing():
    cells = lazy(np.where(INTEGERS % 4, INTEGERS, np.nan))
    dated = cells.assign_coords(t=xr.date_range("2001", periods=6))
    days = sidr.query(dated, t=...).idxmax().dt.dayofyear
    assert sidr.query(days, x=...).mean().values == 6
