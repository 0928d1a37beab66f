"""The command line on a small file, from the start of its process to the end."""

import os
import subprocess
import sys
import time
from statistics import median

import numpy as np
import xarray as xr

from benchmarks.report import table

_SCRIPT = """
import sys, xarray as xr
{options}
xr.open_dataset(sys.argv[1]{engine}).resample(time="MS").mean().to_netcdf(sys.argv[2])
"""
_PLAIN = _SCRIPT.format(options="", engine="")
# Spares the import of flox and numbagg, and the search for other readers.
_LEAN = _SCRIPT.format(
    options="xr.set_options(use_flox=False, use_numbagg=False)", engine=", engine='netcdf4'"
)


def _seconds(*arguments, **environment):
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, env=os.environ | environment, check=True, capture_output=True)
    return time.perf_counter() - start


def cold_start(session):
    source, days = session.path(".nc"), xr.date_range("2001", periods=730)
    values = np.random.default_rng(0).standard_normal((730, 50, 70), "f4")
    xr.Dataset({"v": (("time", "y", "x"), values)}, {"time": days}).to_netcdf(source)

    def ours(operator, **environment):
        query = ["--over", "time=MS", "--op", operator, "-o", session.path(".nc")]
        return _seconds("-m", "dask_sidr", "run", source, *query, **environment)

    ours("mean")
    sides = {
        "`dask-sidr run`, monthly mean": lambda: ours("mean"),
        "an xarray script": lambda: _seconds("-c", _PLAIN, source, session.path(".nc")),
        "the same, with its engine named and no accelerators": lambda: _seconds(
            "-c", _LEAN, source, session.path(".nc")
        ),
        "`dask-sidr --help`": lambda: _seconds("-m", "dask_sidr", "--help"),
    }
    turns = [[side() for side in sides.values()] for _ in range(session.size(3, 1))]
    times = dict(zip(sides, map(median, zip(*turns, strict=True)), strict=True))
    for operator in session.size(["mean", "quantile:0.95"], []):
        cache = str(session.path(".cache"))
        times[f"`{operator}` with an empty compile cache"] = ours(operator, NUMBA_CACHE_DIR=cache)
    return table(["Command", "Time"], [[name, f"{each:.2f} s"] for name, each in times.items()])
