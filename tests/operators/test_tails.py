"""High and low quantiles from merged ends, against NumPy on whole groups."""

import warnings

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import dask_sidr as sidr
from dask_sidr.kernels.ranks import METHODS
from tests.graph.cases import stages_of
from tests.kernels.test_kernels import awkward

STEPS = 6000


def chunked(values, dims=("step", "site")):
    array = xr.DataArray(values, dims=("step", "site")).transpose(*dims)
    return array.copy(data=np.ascontiguousarray(array.values)).chunk(step=700)


def merged(lazy):
    """The result, from a plan that sends state."""
    assert not stages_of(
        *(v.data for v in lazy.values()) if isinstance(lazy, xr.Dataset) else [lazy.data]
    )[0].plan.raw
    return lazy.compute(scheduler="sync")


def numpys(function, values, q, **options):
    with warnings.catch_warnings(action="ignore"):
        return function(values.astype("f8"), q, **options)


@pytest.fixture(scope="module")
def values():
    return np.hstack([awkward(np.random.default_rng(5), STEPS)] * 16)


@pytest.mark.parametrize("method", [method for method in METHODS if method != "median"])
@pytest.mark.parametrize("q", [[0, 0.004, 0.01], [0.99, 1]])
def test_every_method_gives_numpys_bits(values, method, q):
    lazy = sidr.query(chunked(values), step=...).quantile(q, method)
    found = merged(lazy).transpose("quantile", ...)
    assert_array_equal(found, numpys(np.nanquantile, values, q, axis=0, method=method))


@pytest.mark.parametrize("dtype", ["f4", ">f8", "i2"])
@pytest.mark.parametrize("dims", [("step", "site"), ("site", "step")])
@pytest.mark.parametrize("q", [0.005, 0.995])
def test_any_type_and_order_and_groups_across_both_axes(values, dtype, dims, q):
    values = (np.nan_to_num(values, posinf=9, neginf=-9) if dtype == "i2" else values).astype(dtype)
    array = chunked(values, dims)
    found = merged(sidr.query(array, step=...).quantile(q))
    assert_array_equal(found, numpys(np.nanquantile, values, q, axis=0))
    found = merged(sidr.query(array, step=..., site=4).quantile(q))
    assert_array_equal(found, numpys(np.nanquantile, values.reshape(STEPS, -1, 4), q, axis=(0, 2)))


def test_gaps_are_counted(values):
    query = sidr.query(chunked(values), step=...)
    expected = numpys(np.nanquantile, values, 0.99, axis=0)
    valid = np.count_nonzero(~np.isnan(values), axis=0)
    found = merged(query.quantile(0.99, min_count=3000))
    assert_array_equal(found, np.where(valid >= 3000, expected, np.nan))
    found = merged(query.quantile(0.99, skipna=False))
    assert_array_equal(found, np.where(valid == STEPS, expected, np.nan))


def test_beside_other_statistics_and_of_another_query():
    values = np.random.default_rng(6).normal(size=(STEPS, 300))
    both = merged(sidr.query(chunked(values), step=...).agg(top=("quantile", 0.99), low="min"))
    assert_array_equal(both.top, np.quantile(values, 0.99, axis=0))
    assert_array_equal(both.low, values.min(axis=0))
    peaks = sidr.query(chunked(values), step=sidr.Rolling(2)).max()
    found = sidr.query(peaks, step=...).quantile(0.999).compute(scheduler="sync")
    assert_array_equal(found, np.quantile(np.maximum(values[1:], values[:-1]), 0.999, axis=0))


def test_ends_move_little_and_are_not_kept_where_nothing_would_move(values):
    array = chunked(values)
    assert sidr.explain(sidr.query(array, step=...).quantile(0.999)).bytes_moved < array.nbytes / 10
    whole = sidr.query(array.compute().chunk(site=16), step=...).quantile(0.999)
    assert stages_of(whole.data)[0].plan.raw


def test_a_group_larger_than_memory_is_read_once(tmp_path):
    values = np.random.default_rng(7).normal(size=(STEPS, 300))
    chunked(values).chunk(step=50).rename("v").to_zarr(tmp_path / "v.zarr", consolidated=False)
    query = sidr.query(sidr.open(tmp_path / "v.zarr").v, step=..., site=..., memory="4MiB")
    assert sidr.explain(query.quantile(0.999)).bytes_read == values.nbytes
    assert merged(query.quantile(0.999)) == np.quantile(values, 0.999)


@pytest.mark.parametrize("q", [0.1, 0.9, [0.88, 0.95]])
@pytest.mark.slow
def test_a_tenth_is_merged_where_two_splits_keep_the_threads_busy(tmp_path, monkeypatch, q):
    rng = np.random.default_rng(8)
    rain = rng.gamma(0.2, size=(STEPS, 500)) * (rng.random((STEPS, 500)) < 0.4)
    trend = rng.normal(size=(STEPS, 500)) + np.linspace(0, 9, STEPS)[:, None]
    values = np.hstack([awkward(rng, STEPS), rain, trend, -trend, trend.round()]).astype("f4")
    chunked(values).chunk(step=100).rename("v").to_zarr(tmp_path / "v.zarr", consolidated=False)
    lazy, n_splits = {}, {}
    for threads in 2, 16:
        monkeypatch.setattr(
            "dask_sidr.cluster.client.size.machine_size", lambda n=threads: (n, 2**34)
        )
        query = sidr.query(sidr.open(tmp_path / "v.zarr").v, step=..., memory="24MiB")
        lazy[threads] = query.quantile(q)
        n_splits[threads] = sidr.explain(lazy[threads]).n_splits
    assert n_splits[2] == 2 < n_splits[16]
    assert lazy[2].data.name == lazy[16].data.name
    expected = numpys(np.nanquantile, values, q, axis=0)
    assert_array_equal(merged(lazy[2]).transpose(..., "site"), expected)
    assert_array_equal(lazy[16].transpose(..., "site").compute(scheduler="sync"), expected)


def test_ends_that_do_not_fit_in_one_task_together_still_share_their_read(tmp_path, monkeypatch):
    values = np.random.default_rng(9).normal(size=(STEPS, 2000)).astype("f4")
    chunked(values).chunk(step=100).rename("v").to_zarr(tmp_path / "v.zarr", consolidated=False)
    monkeypatch.setattr("dask_sidr.cluster.client.size.machine_size", lambda: (2, 2**34))
    query = sidr.query(sidr.open(tmp_path / "v.zarr").v, step=..., memory="20MiB")
    ends = {f"p{q}": query.quantile(q).drop_vars("quantile") for q in (0.1, 0.9, 0.91)}
    assert not any(stages_of(end.data)[0].plan.raw for end in ends.values())
    assert sidr.explain(xr.Dataset(ends)).bytes_read == values.nbytes
    found = xr.Dataset(ends).compute(scheduler="sync").to_array()
    assert_array_equal(found, numpys(np.quantile, values, [0.1, 0.9, 0.91], axis=0))
