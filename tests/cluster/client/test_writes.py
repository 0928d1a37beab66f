"""The task that makes a block also writes it."""

import threading

import pytest
import xarray as xr
from distributed import get_worker

import dask_sidr as sidr
from dask_sidr.cluster.policy import balance
from dask_sidr.cluster.scheduler import waves
from dask_sidr.io.write.chunks import BlockWriter
from dask_sidr.io.write.sink import BlockGrid
from tests.cluster.trial import PATIENCE, local_client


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
