"""A dimension that xarray returns in one chunk stays whole under ``accelerate``."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from dask_sidr.acceleration import engine
from dask_sidr.api.limits import budget_of
from tests.acceleration.comparison import both_ways

CALLS = {
    "resample": lambda x: x.resample(time="MS").mean(),
    "groupby": lambda x: x.groupby("time.month").max(),
    "rolling": lambda x: x.rolling(time=5).sum(),
    "coarsen": lambda x: x.coarsen(time=5, x=2).mean(),
    "weighted": lambda x: x.weighted(xr.ones_like(x.y, float)).mean("y"),
    "median": lambda x: x.median("y"),
    "arithmetic": lambda x: x.groupby("time.month") - x.groupby("time.month").mean(),
}


@pytest.fixture
def eager_to_cut(monkeypatch):
    """The engine cuts a small result as it would a large one."""
    monkeypatch.setattr(engine, "budget_of", lambda *limits: budget_of(None, 24))


def daily(values):
    days = xr.date_range("2001", periods=len(values))
    return xr.DataArray(values, {"time": days}, ("time", "y", "x"))


def whole_dims(array):
    return {dim for dim, chunks in array.chunksizes.items() if len(chunks) == 1}


@pytest.mark.parametrize(
    "chunks", [{"y": 2}, pytest.param({"time": 365}, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize("name", CALLS)
def test_every_kind_of_call(eager_to_cut, name, chunks):
    cells = daily(np.random.default_rng(0).random((730, 4, 6), "f4")).chunk(chunks)
    with xr.set_options(use_numbagg=False):  # It would spend half a minute compiling.
        found, expected = both_ways(lambda: CALLS[name](cells))
        assert whole_dims(found) >= whole_dims(expected)
        xr.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_function_of_whole_series_runs_on_yearly_quantiles(eager_to_cut):
    cells = daily(np.random.default_rng(0).random((1460, 4, 6), "f4")).chunk(time=365)

    def ranges(cells):
        yearly = cells.resample(time="YS").quantile(0.95)
        return xr.apply_ufunc(
            np.ptp, yearly, input_core_dims=[["time"]], kwargs={"axis": -1}, dask="parallelized"
        )

    # Without flox, xarray's own result has a chunk for each year, so it is computed in memory.
    with sidr.accelerate(force=True) as report:
        found = ranges(cells.chunk(time=-1))
    assert report.taken
    xr.testing.assert_allclose(found, ranges(cells.compute()))


@pytest.mark.parametrize("chunks", [(7300, 90, 180), (365, 360, 720), (365, 90, 720)])
@pytest.mark.parametrize("name", ["resample", "groupby", "rolling"])
@pytest.mark.slow
def test_large_results_keep_chunks_of_a_usual_size(name, chunks):
    cells = daily(da.zeros((7300, 360, 720), chunks=chunks, dtype="f4"))
    found, expected = both_ways(lambda: CALLS[name](cells))
    assert whole_dims(found) >= whole_dims(expected)
    assert np.prod(found.data.chunksize) <= np.prod(chunks)


def test_anomalies_have_the_even_chunks_of_their_input_and_are_read_through():
    cells = daily(da.zeros((7300, 360, 720), chunks=(100, 180, 720), dtype="f4"))
    with sidr.accelerate():
        anomalies = CALLS["arithmetic"](cells)
        largest = anomalies.resample(time="YS").max()
    assert anomalies.chunks == cells.chunks
    assert "expand" not in str(sidr.explain(largest))


def test_joined_chunks_leave_a_later_query_as_it_was(monkeypatch):
    cells = daily(da.zeros((7300, 360, 720), chunks=(7300, 90, 180), dtype="f4"))

    def plan():
        with sidr.accelerate():
            return sidr.explain(cells.rolling(time=5).sum().resample(time="YS").max())

    joined = plan()
    monkeypatch.setattr("dask_sidr.acceleration.reductions.rechunked", lambda ours, *rest: ours)
    assert (joined.n_splits, joined.bytes_moved) == (plan().n_splits, plan().bytes_moved)
