"""The task that makes a block also writes it."""

import threading

import dask
import numpy as np
import pytest
import xarray as xr
from distributed import Client, get_worker
from distributed.comm.tcp import TCP
from distributed.protocol import serialize, to_serialize

import dask_sidr as sidr
from dask_sidr.cluster.policy import balance
from dask_sidr.cluster.scheduler import waves
from dask_sidr.io.write.chunk_codec import ChunkCodec
from dask_sidr.io.write.chunks import BlockWriter
from dask_sidr.io.write.sink import BlockGrid
from tests.cluster.trial import PATIENCE, local_client
from tests.io.write.driver import start


@pytest.mark.parametrize("whole_tasks", [10, 1000])
@pytest.mark.parametrize("to", ["out.zarr", "out.nc"])
@pytest.mark.parametrize("names", [["a"], ["a", "twin"]])
def test_only_a_block_with_two_uses_waits_for_its_write(
    client, trial, tmp_path, monkeypatch, whole_tasks, to, names
):
    waited, to_stored = [], BlockGrid.to_stored

    def watched(grid, position, values):
        waited.append((trial.lazy.data.name, *position) in get_worker().data)
        return to_stored(grid, position, values)

    monkeypatch.setattr(BlockGrid, "to_stored", watched)
    monkeypatch.setattr(waves, "WHOLE_TASKS", whole_tasks)
    job = sidr.submit(xr.Dataset(dict.fromkeys(names, trial.lazy)), client, to=tmp_path / to)
    job.result(PATIENCE).close()
    with xr.open_dataset(tmp_path / to) as written:
        xr.testing.assert_allclose(written, xr.Dataset(dict.fromkeys(names, trial.expected)))
    assert waited == [len(names) > 1] * trial.blocks * len(names)
    assert job.progress().splits_done == job.progress().splits_total > 0


@pytest.mark.parametrize("seed", range(6))
def test_workers_compress_netcdf_chunks_of_any_shape(client, tmp_path, monkeypatch, seed):
    rng, encoded, encode = np.random.default_rng(seed), [], ChunkCodec.encode

    def watched(codec, block):
        encoded.append(get_worker())
        return encode(codec, block)

    monkeypatch.setattr(ChunkCodec, "encode", watched)
    cells = xr.DataArray(rng.random((120, 9, 14), "f4"), dims=("t", "y", "x"), name="v")
    expected = cells.coarsen(t=2).max()
    chunks = (60, 2, 3) if seed == 0 else tuple(rng.integers(4, expected.shape).tolist())
    lazy = sidr.query(cells.chunk(t=14, x=5), t=2, keyblocks=9).max()
    encoding = {"v": {"zlib": True, "chunksizes": chunks}}
    job = sidr.submit(lazy, client, to=tmp_path / "out.nc", encoding=encoding)
    with job.result(PATIENCE) as written:
        np.testing.assert_array_equal(written, expected)
        assert written.encoding["chunksizes"] == chunks
    assert len(encoded) == np.ceil(np.divide(expected.shape, chunks)).prod()
    assert seed or job.progress().keyblocks_total > 4


@pytest.mark.parametrize("by_address", [False, True])
@pytest.mark.parametrize("to", [None, "out.nc"])
def test_blocks_reach_the_client_in_split_and_compressed_frames(
    tmp_path, monkeypatch, to, by_address
):
    monkeypatch.setattr(TCP, "max_shard_size", 30_000)
    cells = xr.DataArray(np.arange(160_000.0).reshape(400, 400) // 99, dims=("t", "x"), name="v")
    lazy = sidr.query(cells.chunk(t=100), t=2, keyblocks=2).max()
    with (
        dask.config.set({"distributed.comm.compression": "zlib"}),
        local_client() as own,
        Client(own.scheduler.address, set_as_default=False) as other,
    ):
        job = sidr.submit(lazy, other if by_address else own, to=to and tmp_path / to)
        with job.result(PATIENCE) as found:
            np.testing.assert_array_equal(found, cells.coarsen(t=2).max())


def test_compressed_chunks_are_sent_without_a_copy(tmp_path):
    template = xr.Dataset({"v": ("t", np.arange(9000.0))}).chunk()
    sink = start(tmp_path / "out.nc", template)
    block = sink.worker_step("v")((0,), template.v.values)
    # The scheduler asks workers for this version of pickle, which copies arrays.
    _, frames = serialize(to_serialize([block]), context={"pickle-protocol": 4})
    assert any(np.shares_memory(np.frombuffer(f, "u1"), block["parts"][0]) for f in frames)
    sink.abort()


@pytest.mark.slow
def test_a_stalled_write_is_rescued_and_harms_nothing_when_it_wakes(trial, tmp_path, monkeypatch):
    stalled, over, woke, write = (
        {(8, 0)},
        threading.Event(),
        threading.Event(),
        BlockWriter.__call__,
    )

    def stall(writer, position, values):
        if position not in stalled:
            return write(writer, position, values)
        stalled.clear()
        over.wait(2 * PATIENCE)
        write(writer, position, values + 1)
        return woke.set()

    monkeypatch.setattr(BlockWriter, "__call__", stall)
    monkeypatch.setattr(balance, "COLD_SECONDS", 3.0)
    with local_client() as client:
        try:
            job = sidr.submit(trial.lazy, client, to=tmp_path / "out.zarr")
            trial.check(job)
        finally:
            over.set()
        assert woke.wait(PATIENCE)
        trial.check(job)
    assert sidr.is_complete(tmp_path / "out.zarr")
