"""Opening a long series of NetCDF4 files, on disk and behind a web server that answers late."""

import itertools
import time
from contextlib import nullcontext
from statistics import median

import dask_sidr as sidr
from benchmarks.clusters import local_client
from benchmarks.datasets import path_of
from benchmarks.report import table
from benchmarks.server import serving

_DELAY_SECONDS = 0.05
_WORKERS = 2
_runs = itertools.count()


def _measured(server, folder, remote, expected):
    """Return the seconds of one opening, this process's CPU seconds, and the requests made."""
    url = f"http://127.0.0.1:{server.port.value}/{next(_runs)}/{folder.name}"
    before = time.perf_counter(), time.process_time(), server.requests.value
    dataset = sidr.open(f"{url if remote else folder}/*.nc")
    after = time.perf_counter(), time.process_time(), server.requests.value
    assert dataset.coords.identical(expected.coords)
    assert dataset.v.isel(time=-1).compute(scheduler="sync").identical(expected.v.isel(time=-1))
    return [end - start for start, end in zip(before, after, strict=True)]


def many_files(session):
    folder = path_of("small-files", session.data, session.size(1, 0.01))
    expected, lines = sidr.open(f"{folder}/*.nc").load(), []
    count = expected.sizes["time"]
    for workers in 0, _WORKERS:
        with (
            serving(folder.parent, _DELAY_SECONDS) as server,
            local_client(workers, processes=True) if workers else nullcontext() as client,
            client.as_current() if client else nullcontext(),
        ):
            for place, remote in ("local", False), ("remote", True):
                turns = [
                    _measured(server, folder, remote, expected) for _ in range(session.size(3, 1))
                ]
                seconds, cpu, requests = map(median, zip(*turns, strict=True))
                each = f"{1000 * cpu / count:.1f} ms", f"{requests / count:.1f}"
                lines.append([f"{count:,} {place}", workers or "none", f"{seconds:.1f} s", *each])
    header = ["Files", "Workers", "Opening", "Client's CPU for each file", "Requests for each file"]
    return table(header, lines)
