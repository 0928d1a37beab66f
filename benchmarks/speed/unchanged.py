"""Scripts in plain xarray and xclim, each beside itself under ``sidr.accelerate()``."""

import subprocess
import sys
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
