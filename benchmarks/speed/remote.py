"""Rows 5 and 13 behind a web server that answers after 50 ms."""

import itertools
from functools import partial
from statistics import median

import fsspec
import xarray as xr

import dask_sidr as sidr
from benchmarks.clusters import local_client
from benchmarks.datasets import path_of
from benchmarks.report import table
from benchmarks.server import serving
from benchmarks.speed.sides import Sides, check
from benchmarks.speed.stopwatch import timed
from benchmarks.speed.tables import WORKERS

_DELAY_SECONDS = 0.05
_ROWS = {5: "hourly", 13: "flow"}
_runs = itertools.count()


def _url(server, name):
    return f"http://127.0.0.1:{server.port.value}/{next(_runs)}/{name}"


def _narrow(sides, dataset):
    return dataset if sides.row.dataset == "flow" else dataset.v


def _ours(sides, server):
    return sides.row.ours(_narrow(sides, sidr.open(_url(server, sides.path.name)))).compute()


def _xarrays(sides, server):
    url, peer = _url(server, sides.path.name), sides.row.peers["no flox, aligned"]
    if sides.path.suffix == ".zarr":
        dataset = xr.open_zarr(url, chunks=peer.chunks, consolidated=False)
    else:
        stream = fsspec.open(url, cache_type="blockcache", block_size=4 << 20).open()
        dataset = xr.open_dataset(stream, engine="h5netcdf", chunks=peer.chunks)
    with xr.set_options(**peer.options):
        return peer.query(_narrow(sides, dataset)).compute()


def _counted(client, server, run):
    before = server.sent_bytes.value
    return timed(client, run), server.sent_bytes.value - before


def _line(client, server, sides, rounds):
    paths = [sides.path, *sides.path.rglob("*")]
    stored = sum(path.stat().st_size for path in paths if path.is_file())
    ours = partial(_ours, sides, server)
    expected = timed(client, sides.ours).value
    timed(client, ours)
    turns = [(timed(client, sides.ours), *_counted(client, server, ours)) for _ in range(rounds)]
    peer, peer_bytes = _counted(client, server, partial(_xarrays, sides, server))
    server.fail_every.value = 7
    faulty = timed(client, ours)
    server.fail_every.value = 0
    check(expected, peer.value, sides.row.atol)
    for run in turns[0][1], faulty:
        xr.testing.assert_allclose(run.value, expected)
    local, remote = (median(turn[n].seconds for turn in turns) for n in (0, 1))
    return [
        *(sides.row.title, f"{local:.2f} s", f"{remote:.2f} s"),
        f"{median(far.seconds / near.seconds for near, far, _ in turns):.2f}",
        *(f"{turns[0][2] / stored:.3f}", f"{faulty.seconds:.2f} s"),
        f"{peer.seconds:.2f} s, {peer_bytes / stored:.2f}",
    ]


def remote(session):
    lines = []
    for number, name in _ROWS.items():
        sides = Sides(number, path_of(name, session.data, session.size(1, 0.1)))
        with (
            serving(sides.path.parent, _DELAY_SECONDS) as server,
            local_client(WORKERS, processes=True) as client,
        ):
            lines.append(_line(client, server, sides, session.size(3, 1)))
    header = [
        "Query",
        "Local",
        "Remote",
        "Ratio",
        "Bytes",
        "Every 7th fails",
        "xarray: time, bytes",
    ]
    return table(header, lines)
