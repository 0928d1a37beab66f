"""Every kind of result goes through a job, into memory and into both outputs."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_sidr as sidr
from tests.cluster.trial import PATIENCE, on_scheduler, wait_for

RMS = sidr.Operator(
    partial=lambda v, axis: (np.sum(v**2, axis), np.isfinite(v).sum(axis)),
    combine=lambda a, b: (a[0] + b[0], a[1] + b[1]),
    finish=lambda state: np.sqrt(state[0] / state[1]),
    dtype="f8",
)


def sample():
    # Sums of these are exact, so the cluster's plan and the local one agree to the last bit.
    values = np.round(np.random.default_rng(0).normal(size=(120, 4)) * 1024) / 1024
    coords = {"time": pd.date_range("2001-01-01", periods=120), "y": [4, 3, 2, 1]}
    array = xr.DataArray(values, coords, name="v", attrs={"units": "K"})
    return array.assign_coords(height=("y", np.arange(4.0)), level=2.0).chunk(time=25)


def monthly(obj):
    return sidr.query(obj, time="MS", keyblocks=4)


RESULTS = {
    "count": lambda v: monthly(v).count(),
    "quantiles": lambda v: monthly(v).quantile([0.1, 0.9]),
    "histogram": lambda v: monthly(v).histogram([-9, 0, 9]),
    "sort": lambda v: monthly(v).sort(),
    "agg": lambda v: monthly(v).agg(avg="mean", p95=("quantile", 0.95)),
    "apply": lambda v: monthly(v).apply(np.ptp),
    "reduce": lambda v: monthly(v).reduce(RMS),
    "anomaly": lambda v: monthly(v).anomaly(),
    "rolling": lambda v: sidr.query(v, time=sidr.Rolling(40), keyblocks=3).median(),
    "cycle": lambda v: sidr.query(v, time=sidr.Cycle("season")).max(),
    "scalar": lambda v: sidr.query(v, time=..., y=...).mean(),
    "unnamed": lambda v: monthly(v.rename(None)).mean(),
    "dataset": lambda v: monthly(xr.Dataset({"a": v, "b": v, "c": v.height, "d": 1})).mean(),
    "derived": lambda v: (monthly(v).max() - monthly(v).min()).T > 4,
    "ragged": lambda v: monthly(v).anomaly().chunk(time=(7, 50, 63)),
    "pipeline": lambda v: sidr.query(monthly(v).max(), time=2, keyblocks=2).mean(),
}


@pytest.mark.parametrize("name", RESULTS)
def test_streamed_blocks_make_up_the_computed_result(client, name):
    lazy = RESULTS[name](sample())
    expected = lazy.compute(scheduler="sync")
    first = {dim: lazy[dim].values[-1] for dim in list(lazy.dims)[:1]}
    job = sidr.submit(lazy, client, first=first)
    cells = 0
    for block in job.as_completed():
        whole = expected[block.data.name] if isinstance(expected, xr.Dataset) else expected
        assert all(v.chunks is None for v in (block.data, *block.data.coords.values()))
        xr.testing.assert_identical(block.data, whole.isel(block.index))
        cells += block.data.size
    arrays = lazy.data_vars.values() if isinstance(lazy, xr.Dataset) else [lazy]
    assert cells == sum(array.size for array in arrays if array.chunks is not None)
    xr.testing.assert_identical(job.result(), expected)
    xr.testing.assert_equal(job.partial(), expected)
    assert any(array.chunks is not None for array in arrays)  # the user's object stays lazy


@pytest.mark.parametrize("suffix", ["zarr", "nc"])
@pytest.mark.parametrize("name", ["dataset", "ragged", "scalar", "unnamed"])
def test_outputs_hold_the_computed_result(client, tmp_path, name, suffix):
    lazy, path = RESULTS[name](sample()), tmp_path / f"out.{suffix}"
    expected = lazy.compute(scheduler="sync")
    job = sidr.submit(lazy, client, to=path)
    for block in job.as_completed():
        whole = expected[block.data.name] if isinstance(expected, xr.Dataset) else expected
        xr.testing.assert_equal(block.data, whole.isel(block.index))
    assert sidr.is_complete(path)
    with job.result() as written:
        xr.testing.assert_equal(written.compute(scheduler="sync"), expected)


@pytest.mark.parametrize("to", [None, "hits.zarr", "hits.nc"])
def test_a_filter_streams_its_hits(client, trial, tmp_path, to):
    lazy = sidr.query(trial.input, keyblocks=7).filter(above=1)
    job = sidr.submit(lazy, client, first={"t": 130}, paused=True, to=to and tmp_path / to)
    assert job.partial().sizes["hit"] == 0
    job.resume()
    for block in job.as_completed():
        part = trial.loaded.isel(block.index).values
        np.testing.assert_array_equal(block.data.v, part[part > 1])
    assert trial.reads()[0] >= 20
    with job.result() as hits:
        np.testing.assert_array_equal(hits.v, trial.loaded.values[trial.loaded.values > 1])
        xr.testing.assert_equal(job.partial(), hits.load())


def test_partial_has_nan_for_integers_that_are_not_final(client, trial, turnstile):
    trial.on_read(lambda chunk: chunk == 27 and turnstile())
    job = sidr.submit(sidr.query(trial.input, t=14, keyblocks=10).count(), client)
    wait_for(lambda: job.progress().keyblocks_done >= 5)
    assert set(np.nan_to_num(job.partial(), nan=-1).ravel()) == {14, -1}
    turnstile.allow()
    assert job.result(PATIENCE).dtype == np.int64


def test_priority_passes_upstream_through_a_pipeline(client, make_trial, turnstile):
    trial = make_trial(140)
    trial.on_read(lambda chunk: 70 <= chunk < 84 or turnstile())
    second = sidr.query(trial.lazy * 2, t=5, keyblocks=10).max()
    job = sidr.submit(second, client, first={"t": slice(350, 419)})
    wait_for(lambda: turnstile.waiting)
    assert set(trial.reads()[:12]) <= set(range(70, 84))
    turnstile.allow(12)
    wait_for(lambda: job.partial()[5].notnull().all())
    turnstile.allow()
    xr.testing.assert_allclose(job.result(PATIENCE), (trial.expected * 2).coarsen(t=5).max())
    assert trial.repeated() == 0


def test_a_peer_to_peer_rechunk_upstream_keeps_its_own_placement(client):
    data = da.arange(400.0).reshape(20, 20).rechunk((2, 20)).rechunk((20, 5), method="p2p")
    job = sidr.submit(sidr.query(xr.DataArray(data, dims=("t", "x")), t=...).sum(), client)
    np.testing.assert_array_equal(job.result(PATIENCE), np.arange(400).reshape(20, 20).sum(0))


def test_persisted_input_is_used_where_it_is(client, trial):
    kept = trial.input.copy(data=client.persist(trial.input.data))
    trial.check(sidr.submit(sidr.query(kept, t=14).mean(), client))
    assert sorted(trial.reads()) == list(range(28))


def test_a_store_is_resumed_and_a_finished_one_costs_nothing(client, trial, tmp_path):
    def fail(chunk):
        if chunk == 27:
            wait_for(lambda: job.progress().keyblocks_done >= 5)
            raise OSError("the last chunk is unreadable")

    trial.on_read(fail)
    job = sidr.submit(trial.lazy, client, to=tmp_path / "o.zarr", paused=True)
    job.resume()
    with pytest.raises(OSError, match="unreadable"):
        job.result(PATIENCE)
    assert not sidr.is_complete(tmp_path / "o.zarr")
    trial.on_read(lambda chunk: None)

    job = sidr.submit(trial.lazy, client, to=tmp_path / "o.zarr", paused=True, resume=True)
    missing = np.flatnonzero(job.partial().isnull().any("y"))
    assert job.progress().keyblocks_done == 10 - len(missing) >= 5
    before = len(trial.reads())
    job.resume()
    assert len(list(job.as_completed())) == 10
    assert set(trial.reads()[before:]) == set().union(*map(trial.cone, missing))

    before = len(trial.reads())
    trial.check(sidr.submit(trial.lazy, client, to=tmp_path / "o.zarr", resume=True))
    assert len(trial.reads()) == before


def test_a_cancelled_netcdf_job_leaves_no_file(client, trial, tmp_path):
    (tmp_path / "out").mkdir()
    job = sidr.submit(trial.lazy, client, to=tmp_path / "out" / "o.nc", paused=True)
    job.cancel()
    assert not list((tmp_path / "out").iterdir())
    assert job.partial().isnull().all()


def test_a_few_large_map_outputs_are_cut_up_where_they_are(client):
    """Dask would send a root task to any worker, and the map's whole output after it."""
    values = da.random.default_rng(1).normal(size=(1461, 2000), chunks=(366, -1))
    array = xr.DataArray(values, {"time": pd.date_range("2001", periods=1461)}, ("time", "x"))
    cycle = sidr.Cycle("dayofyear")
    lazy = sidr.query(array, time=cycle, memory="64MiB", keyblocks=4).mean()
    assert sidr.explain(lazy).n_splits == 4
    lazy = client.persist(lazy)
    xr.testing.assert_allclose(
        client.compute(lazy).result(), array.compute().groupby("time.dayofyear").mean()
    )

    def roots(scheduler):
        cuts = [task for task in scheduler.tasks.values() if task.prefix.name == "sidr-cut"]
        return [scheduler.is_rootish(task) for task in cuts]

    assert on_scheduler(client, roots) == [False] * 16
