"""Scripts in plain xarray and xclim, each beside itself under ``sidr.accelerate()``."""

import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import nullcontext
from functools import partial
from statistics import median

import numpy as np
import xarray as xr

import dask_sidr as sidr
from benchmarks.clusters import local_client
from benchmarks.datasets import path_of
from benchmarks.report import table
from benchmarks.speed.analyses import xclims_tx90p, xclims_warm_spell
from benchmarks.speed.sides import check
from benchmarks.speed.stopwatch import timed
from benchmarks.speed.tables import WORKERS

_LONG_SECONDS = 15


def _difference(flow):
    return ((flow.u - flow.v) / (abs(flow.u) + abs(flow.v))).groupby("time.hour").mean()


def _summers(daily):
    summers = daily.v.where(daily.time.dt.season == "JJA")
    return summers.chunk(time=xr.groupers.TimeResampler("YS")).resample(time="YS").quantile(0.95)


def _yearly(daily):
    years, frost = daily.v.resample(time="YS"), (daily.v < 273.15).resample(time="YS")
    return xr.Dataset(
        {"mean": years.mean(), "frost": frost.sum(), "range": years.max() - years.min()}
    )


def _climatology(daily):
    """The mean of each day of the year, smoothed with a triangular window of 61 days."""
    means = daily.v.groupby("time.dayofyear").mean().pad(dayofyear=30, mode="wrap")
    weights = xr.DataArray(np.bartlett(63)[1:-1] / 31, dims="window")
    windows = means.chunk(dayofyear=-1, lat=8).rolling(dayofyear=61, center=True)
    return windows.construct("window").dot(weights).isel(dayofyear=slice(30, -30))


def _zones(flow):
    """The mean of each of several hundred regions, at each time."""
    regions = (flow.lat + 90) // 10 * 100 + (flow.lon + flow.lat / 4) % 360 // 15
    return flow.u.groupby(regions.rename("region")).mean()


def _circulation(flow):
    """Daily zonal means, with the eddies' flux of momentum and their energy."""
    zonal = flow.mean("lon")
    eddy = flow - zonal
    products = xr.Dataset({"flux": eddy.u * eddy.v, "energy": (eddy.u**2 + eddy.v**2) / 2})
    return zonal.merge(products.mean("lon")).resample(time="D").mean()


def _rechunking(daily):
    """Maps rewritten as whole series, of which one is read back."""
    with tempfile.TemporaryDirectory() as folder:
        series = daily.drop_encoding().chunk(time=-1, lat=10, lon=20)
        series.to_zarr(folder, mode="w", consolidated=False)
        return xr.open_zarr(folder, consolidated=False).v.isel(lat=7, lon=7).compute()


def _regridding(flow):
    """Means over cells four times as wide, by one matrix of weights for each dimension."""
    wind = flow.u
    for dim in "lat", "lon":
        targets = np.arange(flow.sizes[dim]) // 4
        overlaps = xr.DataArray(np.eye(targets[-1] + 1, dtype="f4")[targets], dims=(dim, "new"))
        wind = xr.dot(wind, overlaps / overlaps.sum(dim), dim=dim).rename(new=f"coarse_{dim}")
    return wind


def _degree_days(daily):
    sums = (daily.v - 283).clip(min=0).resample(time="YS").cumsum()
    return sums.resample(time="MS").mean()


SCRIPTS = {
    "flow: normalised difference of `u` and `v`, by hour": _difference,
    "daily: yearly maximum of five-day sums": lambda daily: (
        daily.v.rolling(time=5).sum().resample(time="YS").max()
    ),
    "daily: yearly quantile 0.95 of masked summers": _summers,
    "daily: a Dataset of yearly mean, frost days and range": _yearly,
    "daily, 30 rows: xclim's `percentile_doy` and `tx90p`": lambda daily: xclims_tx90p(
        daily.v.isel(lat=slice(45, 75))
    ),
    "daily: xclim's longest warm spell": lambda daily: xclims_warm_spell(daily.v),
    "daily: mean and spread over all time": lambda daily: xr.Dataset(
        {"mean": daily.v.mean("time"), "spread": daily.v.std("time")}
    ),
    "daily: day of the year of each cell's record": lambda daily: (
        daily.v.idxmax("time").dt.dayofyear
    ),
    "daily: monthly means of each year's running degree days": _degree_days,
    "daily: smoothed climatology by day of the year": _climatology,
    "flow: averages over zones": _zones,
    "flow: atmospheric circulation": _circulation,
    "daily: rechunking into Zarr": _rechunking,
    "flow: regridding by `dot`": _regridding,
}
_SMALL = """
import numpy as np, xarray as xr
days = xr.date_range("2001", periods=3650)
cells = xr.DataArray(np.ones((3650, 900), "f4"), {"time": days}, ("time", "x")).chunk(time=365)
cells.resample(time="YS").mean().compute(), cells.rolling(time=5).max().compute()
"""


def _run(script, path, context, corner=()):
    with context(), warnings.catch_warnings(action="ignore"):
        return script(xr.open_zarr(path, consolidated=False).isel(dict(corner))).compute()


def _line(client, title, path):
    plain = partial(_run, SCRIPTS[title], path, nullcontext)
    corner = {"time": slice(48 if "flow" in title else 1096), "lon": slice(36)}
    timed(client, partial(plain, corner))
    timed(client, partial(_run, SCRIPTS[title], path, partial(sidr.accelerate, force=True), corner))
    before, after = [], []
    for _ in range(3):
        if not before or before[0].seconds < _LONG_SECONDS:
            before.append(timed(client, plain))
        after.append(timed(client, partial(_run, SCRIPTS[title], path, sidr.accelerate)))
    check(after[0].value, before[0].value, 1e-3)
    return _cells(title, *([run.seconds for run in runs] for runs in (before, after)))


def _cells(title, before, after):
    slow, quick = median(before), median(after)
    print(title, before, after, file=sys.stderr, flush=True)
    return [title, f"{slow:.2f} s", f"{quick:.2f} s", f"{slow / quick:.2f}"]


def _process_seconds(*command):
    start = time.perf_counter()
    subprocess.run([sys.executable, *command], check=True, capture_output=True)
    return time.perf_counter() - start


def unchanged(session):
    lines = []
    for title in session.size(SCRIPTS, [*SCRIPTS][3:4]):
        path = path_of(title.split(":")[0].split(",")[0], session.data, session.size(1, 0.1))
        with local_client(WORKERS, processes=True) as client:
            lines.append(_line(client, title, path))
    (script := session.path(".py")).write_text(_SMALL)
    ways = [script], ["-m", "dask_sidr", "accelerate", script]
    turns = [[_process_seconds(*way) for way in ways] for _ in range(session.size(5, 1))]
    lines.append(_cells("13 MB, as a whole process: two declined calls", *np.transpose(turns)))
    return table(["Script", "As it is", "With the line", "Speed-up"], lines)
