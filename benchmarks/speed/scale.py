"""A longer record, too little memory, and queries far larger than any machine."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import dask.array as da
import numpy as np
import psutil
import xarray as xr
from dask.utils import format_bytes

import dask_sidr as sidr
from benchmarks.clusters import local_client
from benchmarks.datasets import path_of
from benchmarks.report import table
from benchmarks.speed.analyses import tx90p, xclims_tx90p
from benchmarks.speed.rows import ROWS, TILES
from benchmarks.speed.sides import Sides
from benchmarks.speed.stopwatch import peak_bytes, timed
from benchmarks.speed.tables import WORKERS

# The others hold every value of a record, or of a fixed part of it.
_STREAMING_ROWS = (1, 2, 3, 4, 5, 6, 7, 9)


def growth(session):
    scales, lines = session.size((0.5, 5), (0.01, 0.1)), []
    for number in session.size(_STREAMING_ROWS, [3]):
        paths = (path_of(ROWS[number].dataset, session.data, scale) for scale in scales)
        both = [Sides(number, path) for path in paths]
        with local_client(WORKERS, processes=True) as client:
            for sides in both:
                timed(client, sides.floor)
            timed(client, partial(both[0].submitted, client))
            turns = [[_measure(client, sides) for sides in both] for _ in range(3)]
            (short, low), (long, high) = np.median(turns, axis=0)
            lines.append(
                [
                    *(number, f"{short:.2f} s", f"{long:.2f} s"),
                    f"{long / short:.1f}",
                    *(f"{low / 1e6:.0f} MB", f"{high / 1e6:.0f} MB"),
                    f"{high / low:.2f}",
                ]
            )
    sizes = [f"{scale:g} x the record" for scale in scales]
    return table(["#", *sizes, "Time ratio", *sizes, "Memory ratio"], lines)


def _measure(client, sides):
    run = timed(client, partial(sides.submitted, client))
    return run.seconds, max(run.peaks)


def hot_days(session):
    lines = []
    for scale in session.size((1, 10), (0.1,)):
        path = path_of("daily", session.data, scale)
        with local_client(WORKERS, processes=True, memory_limit="1GiB") as client:
            before = set(client.nthreads())
            with client.as_current():  # The plan follows the cluster's memory.
                small, days = tx90p(sidr.open(path).v[:1096, :, :36]), tx90p(sidr.open(path).v)
            sidr.submit(small, client).result()
            store = session.path(".zarr")
            run = timed(client, lambda: sidr.submit(days, client, to=store).result())  # noqa: B023
            restarted = len(before - set(client.nthreads()))
        cells = {"lat": slice(29, 31), "lon": slice(58, 62)}
        strip = xr.open_zarr(path, consolidated=False).v.isel(cells).load()
        # xclim's thresholds are float32, so a day that equals one may fall on either side.
        least, most = (xclims_tx90p(strip, margin) for margin in (1e-4, -1e-4))
        assert ((least <= run.value.isel(cells)) & (run.value.isel(cells) <= most)).all()
        cost = f"{run.seconds:.1f} s", format_bytes(max(run.peaks)), restarted
        lines.append([f"{30 * scale:g} years", *cost])
    return table(["Record", "Time", "A worker's peak", "Workers restarted"], lines)


def tight_memory(session):
    path = path_of("daily", session.data, session.size(1, 0.1))
    median = sidr.query(sidr.open(path).v, time=..., memory="64MiB").median()
    with local_client(WORKERS, processes=True, memory_limit="600MiB") as client:
        before = set(client.nthreads())
        run = timed(client, lambda: sidr.submit(median, client).result())
        restarted = len(before - set(client.nthreads()))
    strip = xr.open_zarr(path, consolidated=False).v[:, 28:32].values
    np.testing.assert_array_equal(run.value[28:32], np.median(strip, axis=0))
    line = sidr.explain(median).strategy, f"{run.seconds:.1f} s", format_bytes(max(run.peaks))
    return table(["Strategy", "Time", "A worker's peak", "Workers restarted"], [[*line, restarted]])


def _paper():
    data = da.zeros((7200, 360, 720, 50), dtype="f4", chunks=(3, -1, -1, -1))
    return xr.DataArray(data, dims=tuple(TILES))


def _petabyte():
    data = da.zeros((350_640, 18_000, 40_000), dtype="f4", chunks=(240, 500, 500))
    time = xr.date_range("1981", periods=len(data), freq="h")
    return xr.DataArray(data, {"time": time}, ("time", "lat", "lon"))


def _mapped():
    data = da.zeros((3650, 3600, 7200), dtype="f4", chunks=(1, 900, 1800))
    rows, columns = np.ogrid[:3600, :7200]
    # Wavy borders, so that no two rows of the map are alike.
    rows, columns = rows + columns // 7 % 5, columns + rows % 6
    regions = (rows // 18 % 200 * 250 + columns * 250 // 7200 % 250).astype("f4")
    return xr.DataArray(data, {"region": (("y", "x"), regions)}, ("time", "y", "x"))


_HUGE = {
    "mean of 50,000 regions of a 3,600 x 7,200 map": (
        _mapped,
        lambda v: sidr.query(v, region=v.region).mean(),
    ),
    "the paper's Query 1, 528 keyblocks": (
        _paper,
        lambda v: sidr.query(v, TILES, keyblocks=528).median(),
    ),
    "monthly mean": (_petabyte, lambda v: sidr.query(v, time="MS").mean()),
    "daily quantile of 10 x 10 tiles": (
        _petabyte,
        lambda v: sidr.query(v, time="D", lat=10, lon=10).quantile(0.9),
    ),
    "mean by day of year": (
        _petabyte,
        lambda v: sidr.query(v, time=sidr.Cycle("dayofyear")).mean(),
    ),
}


def _plan(name):
    make, query = _HUGE[name]
    sidr.explain(sidr.query(xr.DataArray([1.0]), dim_0=1).median())  # imports
    array, seconds = make(), []
    before = psutil.Process().memory_info().rss
    for _ in range(3):
        start = time.perf_counter()
        plan = sidr.explain(query(array))
        str(plan)
        seconds.append(time.perf_counter() - start)
    counts = (f"{n:,}" for n in (plan.n_splits, plan.n_keyblocks, plan.n_edges))
    cost = f"{statistics.median(seconds):.2f} s", f"{(peak_bytes() - before) / 1e6:.0f} MB"
    return [name, f"{array.nbytes / 1e12:,.1f} TB", *counts, *cost]


def planning(session):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        lines = list(pool.map(_plan, session.size(_HUGE, [*_HUGE][1:2])))
    return table(["Query", "Input", "Splits", "Keyblocks", "Edges", "Time", "Memory"], lines)
