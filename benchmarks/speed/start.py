"""The command line on a small file, from the start of its process to the end."""

import os
import subprocess
import sys
import time

import numpy as np
import xarray as xr

from benchmarks.report import table


def cold_start(session):
    source = session.path(".nc")
    days = xr.date_range("2001", periods=365)
    values = np.random.default_rng(0).standard_normal((365, 20, 30), "f4")
    xr.Dataset({"v": (("time", "y", "x"), values)}, {"time": days}).to_netcdf(source)

    def seconds(operator, cache):
        command = [
            "run",
            source,
            "--over",
            "time=MS",
            "--op",
            operator,
            "-o",
            session.path(".zarr"),
        ]
        start = time.perf_counter()
        environment = {**os.environ, "NUMBA_CACHE_DIR": str(cache)}
        subprocess.run(
            [sys.executable, "-m", "dask_sidr", *command],
            env=environment,
            check=True,
            capture_output=True,
        )
        return f"{time.perf_counter() - start:.1f} s"

    lines = []
    for operator in session.size(["mean", "quantile:0.95"], ["mean"]):
        cache = session.path(".cache")
        lines.append([f"`{operator}`", seconds(operator, cache), seconds(operator, cache)])
    return table(["Operator", "Empty compile cache", "Second run"], lines)
