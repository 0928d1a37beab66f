"""Plans for stores with the shape of ERA5 and CMIP, on a laptop and on a large cluster.

The stores have metadata and no chunks. ``python -m graphs.archives`` prints the table that
``plans/archives.txt`` keeps, and the seconds that planning took.
"""

import tempfile
import time
from pathlib import Path
from unittest import mock

import dask
import numpy as np
import xarray as xr
import zarr
from dask.utils import format_bytes, format_time

import dask_sidr as sidr

TABLE = Path(__file__).parent / "plans" / "archives.txt"
ERA5 = {"lat": 721, "lon": 1440}
# Each archive's first and last day, its step, its other dimensions and the maps in a chunk.
ARCHIVES = {
    "era5-daily": ("1940", "2024-12-31", "D", ERA5, 1),
    "era5-hourly": ("1940", "2024-12-31 23:00", "h", ERA5, 1),
    "cmip": ("1850", "2100-12-31", "D", {"lat": 192, "lon": 288}, 600),
    "levels": ("1940", "2024-12-31 23:00", "h", {"level": 37, **ERA5}, 1),
}
CLUSTERS = {
    "laptop": {"n_workers": 1, "threads_per_worker": 8, "memory_limit": "16GiB"},
    "large": {"n_workers": 250, "threads_per_worker": 4, "memory_limit": "16GiB"},
}
QUERIES = {
    "monthly mean": lambda v: sidr.query(v, time="MS").mean(),
    "time mean": lambda v: sidr.query(v, time=...).mean(),
    "global mean": lambda v: sidr.query(v, lat=..., lon=...).mean(
        weights=np.cos(np.deg2rad(v.lat))
    ),
    "longest run": lambda v: sidr.query(v > 300, time="YS").runs("longest"),
    "largest anomaly": lambda v: sidr.query(
        sidr.query(v, time=sidr.Cycle("month")).anomaly(), time="YS"
    ).max(),
    "median": lambda v: sidr.query(v, time=...).median(),
    "quantile 0.99": lambda v: sidr.query(v, time=...).quantile(0.99),
    "day-of-year 0.9": lambda v: sidr.query(v, time=sidr.Cycle("dayofyear", 5)).quantile(0.9),
}


def blank_archive(name, folder):
    """Write an archive's metadata and coordinates, and open it."""
    first, last, step, sizes, maps = ARCHIVES[name]
    coords = {"time": xr.date_range(first, last, freq=step)}
    coords |= {dim: np.linspace(-90, 90, n) for dim, n in sizes.items()}
    path = Path(folder, f"{name}.zarr")
    xr.Dataset(coords=coords).to_zarr(path, zarr_format=3, consolidated=False)
    shape, chunks = (len(coords["time"]), *sizes.values()), (maps, *sizes.values())
    zarr.create_array(
        path, name="v", shape=shape, chunks=chunks, dtype="f4", dimension_names=[*coords]
    )
    return sidr.open(path).v


def plans(archives=ARCHIVES, queries=QUERIES):
    """Yield each archive, query and cluster with the input, the plan and the time to make it."""
    # The user's own Dask settings and the size of the machine must not reach a snapshot.
    machine = mock.patch("dask_sidr.cluster.client.size.machine_size", return_value=(8, 2**34))
    with (
        tempfile.TemporaryDirectory() as folder,
        machine,
        dask.config.set({"sidr.scratch": folder}),
    ):
        for archive in archives:
            array = blank_archive(archive, folder)
            for query in queries:
                start = time.process_time()
                result = QUERIES[query](array)
                written = time.process_time() - start
                for cluster in ["large"] if archive == "levels" else CLUSTERS:
                    start = time.process_time()
                    plan = sidr.explain(result, **CLUSTERS[cluster])
                    seconds = written + time.process_time() - start
                    yield archive, query, cluster, array, plan, seconds


def row_of(archive, query, cluster, array, plan):
    """Return one line of the table."""
    return (
        f"{archive:<12}{query:<16}{cluster:<7}{plan.n_splits:>8,} splits{plan.n_tasks:>10,} tasks"
        f"{plan.bytes_read / array.nbytes:>5.2f} reads"
        f"{format_bytes(plan.peak_task_bytes):>11} a task"
        f"{format_bytes(plan.peak_held_bytes):>11} held{format_bytes(plan.bytes_staged):>11} staged"
        f"{format_time(plan.seconds):>11}"
    )


if __name__ == "__main__":
    for *case, seconds in plans():
        print(f"{row_of(*case)}  planned in {seconds:.1f} s", flush=True)
