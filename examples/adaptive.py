"""A cluster that grows from nothing for one job, and shrinks back, without repeating a task.

Reads sleep and workers are threads, so that a laptop can stand for a batch system. With
dask-jobqueue, only the line that makes the cluster differs. Writes weekly.zarr.
"""

import time

import dask.array as da
import xarray as xr
from distributed import Client, LocalCluster

import dask_sidr as sidr


def read(chunk):
    time.sleep(0.1)
    return chunk


data = da.random.default_rng(0).normal(size=(700, 50), chunks=(5, 50))
series = xr.DataArray(data.map_blocks(read, meta=data), dims=("day", "station"), name="tas")
weekly = sidr.query(series, day=7, keyblocks=50).mean()

threads = {"processes": False, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
with LocalCluster(n_workers=0, **threads) as cluster, Client(cluster) as client:
    cluster.adapt(minimum=0, maximum=6, interval="200ms", target_duration="1s")
    job = sidr.submit(weekly, client, to="weekly.zarr", overwrite=True)
    while job.progress().status in ("waiting", "running"):
        print(job.progress())
        time.sleep(0.5)
    print(job.result())
    print(f"{job.progress().recomputed} tasks ran twice")
