"""Ten years of global daily maps, 15 GB, on two workers of 2 GiB."""

import os
from functools import cache, partial

import numpy as np
import xarray as xr
import zarr
from dask.utils import format_bytes
from distributed import KilledWorker
from xclim.core.calendar import percentile_doy

import dask_sidr as sidr
from benchmarks.clusters import local_client
from benchmarks.report import table
from benchmarks.speed.stopwatch import timed
from benchmarks.speed.tables import WORKERS

_DAYS, _DIFFERENT_MAPS, _PEER_SECONDS = 3653, 97, 600
CELLS = {"lat": slice(2, 4), "lon": slice(5, 9)}


def _series(v, rows=6):
    """Whole series in chunks of about 128 MB, as xarray needs them for a quantile."""
    return v.chunk(time=-1, lat=rows) if v.chunks else v


# Our query, and the peer's.
QUERIES = {
    "mean": (lambda v: sidr.query(v, time=...).mean(), lambda v: v.mean("time")),
    "median": (lambda v: sidr.query(v, time=...).median(), lambda v: _series(v).median("time")),
    "quantile 0.99": (
        lambda v: sidr.query(v, time=...).quantile(0.99),
        lambda v: _series(v).quantile(0.99, "time"),
    ),
    "quantile 0.9 by day of year, window 5": (
        lambda v: sidr.query(v, time=sidr.Cycle("dayofyear", 5)).quantile(0.9),
        lambda v: percentile_doy(_series(v, rows=1), 5, 90, alpha=1, beta=1),
    ),
}


def record(session, times=1):
    """Return the path of a store whose chunks are hard links to a few different maps."""
    days, shape = times * session.size(_DAYS, 800), session.size((721, 1440), (8, 12))
    path = session.data / f"decade-{days}x{shape[0]}.zarr"
    if path.exists():
        return path
    draft, rng = path.with_suffix(".draft"), np.random.default_rng(7)
    xr.Dataset(coords={"time": xr.date_range("2011", periods=days)}).to_zarr(
        draft, mode="w", zarr_format=3, consolidated=False
    )
    layout = {"shape": (days, *shape), "chunks": (1, *shape), "dtype": "f4", "fill_value": np.nan}
    maps = zarr.create_array(
        draft, name="v", dimension_names=["time", "lat", "lon"], attributes={"units": "K"}, **layout
    )
    for day in range(_DIFFERENT_MAPS):
        maps[day] = np.round((285 + 8 * rng.standard_normal(shape, "f4")) * 128) / 128
    for day in range(_DIFFERENT_MAPS, days):
        link = draft / f"v/c/{day}/0/0"
        link.parent.mkdir(parents=True)
        os.link(draft / f"v/c/{rng.integers(_DIFFERENT_MAPS)}/0/0", link)
    return draft.rename(path)


def ours(session, path, name):
    """Return one run with its plan and the number of workers restarted. The values are checked."""
    query, peer = QUERIES[name]
    with local_client(WORKERS, processes=True, memory_limit="2GiB") as client, client.as_current():
        before = set(client.nthreads())
        for _ in range(2):  # Both workers load the kernels.
            sidr.submit(query(sidr.open(path).v[:40]), client).result()
        store = session.path(".zarr")
        run = timed(
            client, lambda: sidr.submit(query(sidr.open(path).v), client, to=store).result()
        )
        plan, restarted = sidr.explain(query(sidr.open(path).v)), before - set(client.nthreads())
    _check(run.value.isel(CELLS).compute(scheduler="sync"), strip_of(path), peer)
    return run, plan, len(restarted)


@cache
def strip_of(path):
    """Return the whole series of a few cells, for which each different map is read once."""
    v = xr.open_dataset(path, engine="zarr", consolidated=False).v
    files = [(path / f"v/c/{day}/0/0").stat().st_ino for day in range(len(v))]
    _, days, places = np.unique(files, return_index=True, return_inverse=True)
    return v.isel(time=days, **CELLS).astype("f8").load()[places].assign_coords(time=v.time)


def _check(found, strip, peer):
    with xr.set_options(use_numbagg=False):
        if "dayofyear" in found.dims:  # xclim leaves out the leap day, and stretches the others.
            days = np.flatnonzero(strip.time.dt.dayofyear == 100)[:, None] + np.arange(-2, 3)
            found, expected = found.sel(dayofyear=100), strip[days.ravel()].quantile(0.9, "time")
        else:
            expected = peer(strip)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def _peers(session, path, name):
    """Return the peer's time on the same workers, or why it has none."""
    with local_client(WORKERS, processes=True, memory_limit="2GiB") as client, client.as_current():
        result = QUERIES[name][1](xr.open_zarr(path, consolidated=False, chunks={"time": 16}).v)
        write = partial(result.drop_attrs().to_zarr, session.path(".zarr"), consolidated=False)
        try:
            run = timed(client, write, _PEER_SECONDS)
        except KilledWorker:
            return "workers killed"
    return f"{run.seconds:.0f} s" if run else f"over {_PEER_SECONDS} s"


def decade(session, times=1, with_peer=True):
    path, lines = record(session, times), []
    for name in QUERIES:
        run, plan, restarted = ours(session, path, name)
        if name == "mean":
            mean_seconds = run.seconds
        times_taken = f"{run.seconds:.1f} s", f"{run.seconds / mean_seconds:.2f}"
        costs = f"{plan.seconds:.0f} s", format_bytes(max(run.peaks)), restarted
        peer = [_peers(session, path, name)] if with_peer else []
        lines.append([name, *times_taken, *costs, *peer])
    header = ["Query", "Time", "Over the mean's", "`Plan.seconds`", "A worker's peak", "Restarts"]
    return table([*header, *["xarray"] * with_peer], lines)


three_decades = partial(decade, times=3, with_peer=False)
