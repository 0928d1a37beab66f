"""Many small blocks are computed a box at a time, and arrive as if each had a task."""

import numpy as np
import pytest
import xarray as xr
from distributed import get_task_stream
from numpy.testing import assert_array_equal

import dask_sidr as sidr
from dask_sidr.api.request import Request
from dask_sidr.cluster.client.graph import JobGraph
from dask_sidr.cluster.scheduler import waves
from tests.cluster.trial import PATIENCE, plugin_of

VALUES = np.random.default_rng(0).normal(size=(46, 38, 12)).astype("f4")
TILES = {"band": 2, "day": 2}
PEAKS = VALUES.reshape(23, 2, 19, 2, 12).max(axis=(1, 3))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles")
    coords = {"band": np.arange(46.0), "height": ("day", np.arange(38) * 2.0)}
    array = xr.DataArray(VALUES, coords, ("band", "day", "probe"), name="flux")
    array.to_netcdf(folder / "plain.nc", format="NETCDF3_64BIT")
    array.chunk(band=5).to_zarr(folder / "chunked.zarr", consolidated=False)
    return {path.stem: sidr.open(path).flux for path in folder.iterdir()}


def peaks(array):
    return sidr.query(array, TILES, keyblocks=300).max()


def n_keys(lazy, first=(), missing=slice(None)):
    result = Request(lazy, None).open()[0].job_result
    graph = JobGraph(result, ~result.block_map.all_but(range(len(result.block_map))[missing]))
    graph.bundle(first)
    return len(graph.whole())


@pytest.mark.parametrize("name", ["plain", "chunked"])
def test_each_block_arrives_once_from_far_fewer_tasks(client, files, name):
    lazy = peaks(files[name])
    plan, seen = sidr.explain(lazy), np.zeros(PEAKS.shape, int)
    with get_task_stream(client) as stream:
        job = sidr.submit(lazy, client)
        blocks = list(job.as_completed())
    for block in blocks:
        box = tuple(block.index.values())
        assert_array_equal(block.data, PEAKS[box])
        assert_array_equal(block.data.band, lazy.band[box[0]])
        seen[box] += 1
    assert len(blocks) == plan.n_keyblocks and (seen == 1).all()
    assert 0 < len(stream.data) < plan.n_keyblocks / 3
    assert job.progress().splits_done == job.progress().splits_total == plan.n_splits
    assert_array_equal(job.result(), PEAKS)


def test_a_bundle_that_finishes_while_its_future_is_polled_arrives_whole(client, files):
    class Finishing:
        key, asked = "bundle", 0

        @property
        def status(self):
            self.asked += 1
            return "finished" if self.asked > 6 else "pending"

    job = sidr.submit(peaks(files["plain"]), client)
    job.result(PATIENCE)
    runner = job._runner
    runner._futures = dict.fromkeys(range(4), Finishing())
    assert [runner._poll_futures(), runner._poll_futures()] == [{}, {"bundle": [0, 1, 2, 3]}]


def test_extra_and_dropped_dimensions(client, files):
    lazy = sidr.query(files["plain"], day=..., keyblocks=200).quantile([0.2, 0.7])
    assert n_keys(lazy) < lazy.data.npartitions / 2
    found = sidr.submit(lazy, client).result(PATIENCE).transpose("quantile", ...)
    assert_array_equal(found, np.quantile(VALUES.astype("f8"), [0.2, 0.7], axis=1))


@pytest.mark.parametrize("keyblocks", [100, 700])
def test_hits_go_to_their_own_blocks(client, files, keyblocks):
    lazy = sidr.query(files["plain"], keyblocks=keyblocks).filter(above=2)
    assert n_keys(lazy) < 64
    job = sidr.submit(lazy, client)
    for block in job.as_completed():
        inside = VALUES[tuple(block.index.values())]
        assert_array_equal(block.data.flux, inside[inside > 2])
    assert_array_equal(job.result().flux, VALUES[VALUES > 2])


@pytest.mark.parametrize(
    "options", [{"to": "o.zarr"}, {"to": "o.zarr", "detach": True}, {"to": "o.nc"}]
)
def test_outputs_get_every_block(client, files, tmp_path, options):
    lazy = peaks(files["plain"])
    job = sidr.submit(lazy, client, **options | {"to": tmp_path / options["to"]})
    with job.result(PATIENCE) as found:
        assert_array_equal(found, PEAKS)
    assert job.progress().keyblocks_done == lazy.data.npartitions


@pytest.mark.parametrize("to", [None, "o.zarr", "o.nc"])
def test_bundles_go_in_waves(client, files, tmp_path, monkeypatch, to):
    for name, value in {"WHOLE_TASKS": 4, "WAVE_TASKS": 3, "AHEAD": 6}.items():
        monkeypatch.setattr(waves, name, value)
    lazy = peaks(files["plain"])
    job = sidr.submit(lazy, client, first={"band": slice(20, 21)}, to=to and tmp_path / to)
    assert plugin_of(client)._known[job.id].feeder
    with job.result(PATIENCE) as found:
        assert_array_equal(found, PEAKS)
    assert len(list(job.as_completed())) == lazy.data.npartitions


def test_urgent_and_missing_blocks_keep_their_own_tasks(client, files):
    lazy = peaks(files["plain"])
    assert n_keys(lazy) < n_keys(lazy, first=[7]) < lazy.data.npartitions / 2
    assert n_keys(lazy) < n_keys(lazy, missing=slice(1, None)) < lazy.data.npartitions / 2
    job = sidr.submit(lazy, client, first={"band": slice(20, 21)})
    assert_array_equal(job.result(PATIENCE), PEAKS)
    assert job.progress().splits_total == sidr.explain(lazy).n_splits


def test_nothing_is_bundled_that_would_be_read_twice_or_whose_cost_is_unknown(files):
    query = sidr.query(files["plain"], TILES, keyblocks=300)
    assert n_keys(lazy := query.apply(np.max)) == sidr.explain(lazy).n_keyblocks
    both = xr.Dataset({"a": query.max(), "b": query.min()})
    assert n_keys(both) < both.a.data.npartitions
    assert n_keys(both, first=[7, 400]) == 2 * both.a.data.npartitions
    lazy = peaks(files["chunked"])
    assert n_keys(lazy, first=[7]) == lazy.data.npartitions


def test_changing_a_block_leaves_the_result_alone(client, files):
    for array in files["plain"], files["plain"].drop_vars("height"):
        lazy = sidr.query(array, band=2, keyblocks=4).max()
        job = sidr.submit(lazy, client)
        for block in job.as_completed():
            block.data.values[...] = 0
            block.data.attrs["note"] = block.data.band.attrs["note"] = "mine"
            if "height" in block.data.coords:
                block.data.height.values[...] = 0
        xr.testing.assert_identical(job.result(), lazy.compute(scheduler="sync"))
        assert not any("note" in b.data.attrs | b.data.band.attrs for b in job.as_completed())


def test_hits_are_stored_by_block(client, files, tmp_path):
    lazy = sidr.query(files["plain"], keyblocks=300).filter(below=-2)
    with sidr.submit(lazy, client, to=tmp_path / "o.zarr").result(PATIENCE) as found:
        assert_array_equal(found.flux, VALUES[VALUES < -2])


def test_a_store_resumes_with_just_its_missing_blocks(client, files, tmp_path):
    lazy, store = peaks(files["plain"]), tmp_path / "o.zarr"
    sidr.submit(lazy, client, to=store).result(PATIENCE).close()
    (store / ".sidr/complete").unlink()
    chunks = sorted((store / "flux").glob("[0-9]*"))
    for chunk in chunks[5:]:
        chunk.unlink()
    kept = [chunk.stat().st_mtime_ns for chunk in chunks[:5]]
    (store / ".sidr/final/flux").mkdir(parents=True, exist_ok=True)
    for chunk in chunks[:5]:
        (store / ".sidr/final/flux" / chunk.name).touch()
    job = sidr.submit(lazy, client, to=store)
    with job.result(PATIENCE) as found:
        assert_array_equal(found, PEAKS)
    assert job.progress().splits_total == len(chunks) - 5
    assert kept == [chunk.stat().st_mtime_ns for chunk in chunks[:5]]
