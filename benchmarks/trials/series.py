"""Ten years of global maps turned into series on two small workers, some of which leave."""

import hashlib
import os
import shutil
import signal
import sys
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from functools import partial

import dask
import numba
import numpy as np
import xarray as xr
from dask.utils import format_bytes
from distributed import KilledWorker

import dask_sidr as sidr
from benchmarks.clusters import local_client, resize, retire, size, wait_for
from benchmarks.report import table
from benchmarks.speed.decade import CELLS, record, strip_of
from benchmarks.speed.stopwatch import cancelling, peak_bytes

_WORKERS, _LIMIT_SECONDS = 2, 600
_CHUNKS = {"time": -1, "lat": 3}
# The record's third year stands for observations, and its first for the model's past.
_OBSERVED, _PAST = {"time": "2013"}, {"time": "2011"}


def _map_quantiles(values, observed, past):
    return np.interp(values, np.sort(past), np.sort(observed))


def _rechunked(client, path, store):
    sidr.submit(sidr.rechunk(sidr.open(path).v, _CHUNKS), client, to=store).result(_LIMIT_SECONDS)


def _peer_to_peer(client, path, store):
    maps = xr.open_zarr(path, consolidated=False, chunks={"time": 16}).v.drop_encoding()
    # A worker that starts meanwhile gets a copy of the settings, so they cannot hold the client.
    settings = {"array.rechunk.method": "p2p", "scheduler": "distributed"}
    with dask.config.set(settings), cancelling(client, _LIMIT_SECONDS):
        maps.chunk(_CHUNKS).to_zarr(store, zarr_format=2)


def _mapped(client, path, store):
    v, months = sidr.open(path).v, partial(sidr.query, time=sidr.Cycle("month"))
    others = months(v.sel(_OBSERVED)), months(v.sel(_PAST))
    adjusted = months(v).transform(numba.njit(_map_quantiles), *others, dtype="f4")
    sidr.submit(adjusted, client, to=store).result(_LIMIT_SECONDS)


def _mapped_by_numpy(strip):
    expected = strip.copy()
    for month in range(1, 13):
        days = strip.time.dt.month == month
        values = strip.sel(time=days)
        operands = values, values.sel(_OBSERVED), values.sel(_PAST)
        for y, x in np.ndindex(strip.shape[1:]):
            series = (each.values[:, y, x] for each in operands)
            expected.values[days.values, y, x] = _map_quantiles(*series)
    return expected


# What writes the store, and what gives the right values of a few cells.
WORK = {
    "`sidr.rechunk`": (_rechunked, xr.DataArray.copy),
    "Dask's peer-to-peer rechunk": (_peer_to_peer, xr.DataArray.copy),
    "Quantile mapping by month, with `transform`": (_mapped, _mapped_by_numpy),
}


def decade_series(session):
    path, lines = record(session), []
    for name, (write, right) in WORK.items():
        run = partial(_run, session, partial(write, path=path), right(strip_of(path)))
        calm = run()
        disturbed = run(calm["seconds"]) if "digest" in calm else {}
        same = "yes" if disturbed.get("digest") == calm.get("digest") else "no"
        lines.append(
            [
                *(name, _outcome(calm), calm["peak"], calm["restarts"]),
                *(disturbed.get("changes", ""), _outcome(disturbed)),
                same if "digest" in disturbed else "",
            ]
        )
    calm = ["Time", "A worker's peak", "Restarts"]
    return table(["Work", *calm, "Disturbances", "Time with those", "Same bytes"], lines)


def _outcome(run):
    return run.get("failure") or (f"{run['seconds']:.0f} s" if run else "")


def _run(session, write, expected, calm_seconds=None):
    """Write one store and check it. Given the time of a calm run, disturb this one."""
    store, found = session.path(".zarr"), {}
    with (
        local_client(_WORKERS, processes=True, memory_limit="2GiB") as client,
        ThreadPoolExecutor(1) as pool,
    ):
        before, start = set(client.nthreads()), time.monotonic()
        written = pool.submit(_seconds_of, client, partial(write, client, store=store))
        if calm_seconds:
            found["changes"] = ", ".join(_disturb(client, written, calm_seconds)) or "none in time"
        try:
            found["seconds"] = written.result()
        except (CancelledError, KilledWorker, RuntimeError, TimeoutError) as error:
            is_late = time.monotonic() - start > _LIMIT_SECONDS
            failure = f"fails with `{type(error).__name__}`"
            found["failure"] = f"over {_LIMIT_SECONDS} s" if is_late else failure
        wait_for(lambda: size(client) == _WORKERS)
        found["restarts"] = len(before - set(client.nthreads()))
        found["peak"] = format_bytes(max(client.run(peak_bytes).values()))
    if "seconds" in found:
        stored = xr.open_dataset(store, engine="zarr", consolidated=False).v.isel(CELLS)
        np.testing.assert_allclose(stored, expected, rtol=1e-6)
        found["digest"] = _digest(store / "v")
    shutil.rmtree(store, ignore_errors=True)
    print(_outcome(found), found["peak"], found.get("changes", ""), file=sys.stderr, flush=True)
    return found


def _seconds_of(client, write):
    start = time.perf_counter()
    with client.as_current():
        write()
    return time.perf_counter() - start


def _disturb(client, written, calm_seconds):
    """Yield what befell the workers while the work ran: one is retired, and later the other killed.

    Each is replaced. The second blow comes half of a calm run's time after the start.
    """
    start, (_, other) = time.monotonic(), client.cluster.workers.values()
    if not wait([written], calm_seconds / 4).done:
        retire(client, 1)
        resize(client, _WORKERS)
        yield "one retired"
    if not wait([written], max(start + calm_seconds / 2 - time.monotonic(), 0)).done:
        address = other.worker_address
        os.kill(other.pid, signal.SIGKILL)
        wait_for(lambda: address not in client.cluster.scheduler.workers)
        yield "one killed"


def _digest(folder):
    """Return a hash of each stored chunk of an array."""
    chunks = (file for file in folder.iterdir() if not file.name.startswith("."))
    return {file.name: hashlib.sha1(file.read_bytes()).digest() for file in chunks}
