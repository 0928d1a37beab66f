"""SIDR's Table 2: what one reducer's write costs, when its keys are scattered or contiguous."""

import os
import shutil
import time

import dask
import dask.array as da
import numpy as np
import xarray as xr
from distributed import get_task_stream

import dask_sidr as sidr
from benchmarks.clusters import local_client
from benchmarks.papers.partitions import milliseconds
from benchmarks.report import table
from benchmarks.trials.runs import OURS

# For each number of reducers, the paper's seconds and megabytes with sentinels.
PAPER = {20: (6, 494), 40: (11.4, 988), 80: (24.2, 1976)}
PAPER_DENSE = 0.3, 24.8
RUNS = 5


def output(session):
    cells, rows = session.size(620_000, 1000), []
    for reducers, paper in PAPER.items():
        measured = {
            "sentinels": (_scattered(session, _sentinels, cells, reducers), paper),
            "coordinate and value pairs": (_scattered(session, _pairs, cells, reducers), None),
            f"dense, {OURS}": (_dense(session, cells, reducers), PAPER_DENSE),
        }
        for layout, ((seconds, size), theirs) in measured.items():
            quoted = "{:g} s, {:g} MB".format(*theirs) if theirs else ""
            rows.append([layout, reducers, quoted, milliseconds(seconds), f"{size / 1e6:.3g} MB"])
    header = ["Layout", "Reducers", "Paper", "Time, mean (standard deviation)", "Size"]
    rows.sort(key=lambda row: row[0], reverse=True)
    return f"Real: {cells * 4 / 1e6:g} MB of values for each reducer.\n\n{table(header, rows)}"


def _sentinels(values, reducers):
    whole = np.full(len(values) * reducers, np.nan, values.dtype)
    whole[::reducers] = values
    return {"v": ("x", whole)}


def _pairs(values, reducers):
    return {"v": ("cell", values), "x": ("cell", np.arange(len(values)) * reducers)}


def _scattered(session, layout, cells, reducers):
    """One reducer's NetCDF file, flushed to disk as our blocks are."""
    values, path, seconds = np.random.default_rng(0).random(cells, "f4"), session.path(".nc"), []
    for _ in range(RUNS):
        start = time.perf_counter()
        xr.Dataset(layout(values, reducers)).to_netcdf(path)
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        seconds.append(time.perf_counter() - start)
        size = path.stat().st_size
        path.unlink()
    return seconds, size


def _dense(session, cells, reducers):
    """The write tasks of a real job, and the size of its store for each of them."""
    data = da.random.default_rng(0).random((reducers, 2, cells), "f4", chunks=(1, -1, -1))
    array = xr.DataArray(data, dims=("block", "pair", "x"), name="v")
    store = session.path(".zarr")
    apart = dask.config.set({"optimization.fuse.active": False})  # so that writes only write
    with apart, local_client(1) as client, get_task_stream(client) as log:
        sidr.submit(
            sidr.query(array, pair=..., keyblocks=reducers).max(), client, to=store
        ).result()
    writes = [task["startstops"][-1] for task in log.data if "sidr-write" in str(task["key"])]
    size = sum(path.stat().st_size for path in store.rglob("*") if path.is_file())
    shutil.rmtree(store)
    return [span["stop"] - span["start"] for span in writes], size / len(writes)
