"""The commands, on a real cluster on loopback."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client, LocalCluster

import dask_sidr as sidr

QUERY = "tas_*.nc --var tas --over time=MS --op max"


@pytest.fixture
def cluster(request):
    workers = getattr(request, "param", 1)
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=workers, threads_per_worker=2, processes=False, **options
    ) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def on(cluster, sh):
    return lambda line: sh(f"{line} --scheduler {cluster.scheduler_address}")


def assert_monthly_maxima(path, ds):
    assert sidr.is_complete(path)
    written = xr.load_dataset(path)
    np.testing.assert_array_equal(written.tas, ds.tas.resample(time="MS").max())
    assert set(written.data_vars) == {"tas", "lat_bnds", "crs"}


def assert_refused(done, words):
    (message,) = done.stderr.splitlines()
    assert done.exit_code != 0 and words in message


@pytest.mark.parametrize("output", ["out.zarr", "out.nc"])
def test_run_replaces_only_with_overwrite(ds, on, output):
    other = f"run tas_2003.nc tas_2004.nc --var pr --over lat=2 --op min -o {output}"
    assert on(other).stdout.startswith(f"{output} is complete")
    assert_refused(on(f"run {QUERY} -o {output}"), "--overwrite")
    np.testing.assert_array_equal(xr.load_dataset(output).pr, ds.pr.coarsen(lat=2).min())
    done = on(f"run {QUERY} -o {output} --overwrite --first time=2004-03 --first lat=0..30")
    assert (done.exit_code, done.stderr) == (0, "")
    assert_monthly_maxima(output, ds)


def test_run_writes_tables_and_shards(ds, sh):
    expected = ds.tas.resample(time="MS").max()
    assert sh(f"run {QUERY} -o out.csv").exit_code == 0
    np.testing.assert_allclose(pd.read_csv("out.csv").tas, expected.values.ravel(), rtol=1e-6)
    line = f"run {QUERY} -o out.zarr --zarr-format 3 --chunks time=2,lat=2"
    assert_refused(sh(f"{line} --shards time=5"), "whole chunks")
    assert_refused(sh(f"{line} --shards tim=6"), "'tim'")
    assert sh(f"{line} --shards time=6,lat=-1 --compress").exit_code == 0
    assert_monthly_maxima("out.zarr", ds)
    encoding = xr.open_zarr("out.zarr").tas.encoding
    assert (encoding["chunks"][:2], encoding["shards"][:2]) == ((2, 2), (6, ds.lat.size))
    assert_refused(sh(f"run {QUERY} -o out.zarr"), "--zarr-format 3")


def test_run_finishes_its_own_store(ds, on):
    line = f"run {QUERY} --keyblocks 4 -o out.zarr"
    on(line)
    lost, *kept = Path("out.zarr/tas").glob("[0-9]*")
    lost.unlink()
    inodes = [chunk.stat().st_ino for chunk in kept]
    assert on(line).exit_code == 0
    assert kept and [chunk.stat().st_ino for chunk in kept] == inodes
    assert_monthly_maxima("out.zarr", ds)


@pytest.mark.parametrize("output", ["hits.zarr", "hits.nc"])
def test_run_writes_a_filter(ds, on, output):
    assert on(f"run tas_*.nc --var tas --op filter:above=2.5 -o {output}").exit_code == 0
    hits, where = xr.load_dataset(output), np.nonzero(ds.tas.values > 2.5)
    np.testing.assert_array_equal(hits.tas, ds.tas.values[where])
    np.testing.assert_array_equal(hits.time, ds.time.values[where[0]])
    np.testing.assert_array_equal(hits.site, ds.site.values[where[2]])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("-o tas_2004.nc --overwrite", "overlaps the input"),
        ("-o out.txt", ".zarr"),
        ("-o tas_2004.nc/out.zarr", "tas_2004.nc"),
        ("-o out.zarr --first time=1999", "1999"),
        ("-o out.zarr --first height=2", "height"),
        ("-o out.zarr --workers 2", "--scheduler"),
    ],
)
def test_run_refuses_before_writing(ds, on, options, words):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert_refused(on(f"run {QUERY} {options}"), words)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.filterwarnings("default")
def test_help_is_whole_and_a_warning_is_one_line(ds, sh):
    assert "Commands:\n" in sh("").output and "Commands:\n" in sh("-h").stdout
    ds.assign(note=("lat", list("abcd"))).to_netcdf("noted.nc")
    (message,) = sh("explain noted.nc --over lat=2 --op mean").stderr.splitlines()
    assert message.startswith("Warning: ") and "'note'" in message


def test_bad_sources_and_commands(ds, sh):
    Path("page.nc").write_text("<html>Not found</html>")
    assert_refused(sh("explain page.nc --over time=MS --op max"), "page.nc")
    assert_refused(sh("explain 'pr_*.nc' --over time=MS --op max"), "pr_*.nc")
    assert_refused(sh("frobnicate"), "frobnicate")


@pytest.mark.parametrize("address", ["nonsense://127.0.0.1", "127.0.0.1", "127.0.0.1:port"])
def test_a_bad_address_leaves_no_client_open(sh, address):
    before = set(threading.enumerate())
    done = sh(f"jobs --scheduler {address}")  # Its traceback keeps the client from being collected.
    assert_refused(done, "cannot reach a scheduler")
    assert "IO loop" not in {thread.name for thread in set(threading.enumerate()) - before}


def test_steering(ds, client, on):
    assert_refused(on("pause"), "no unfinished job")
    query = sidr.query(sidr.open("tas_*.nc").tas, time="MS", keyblocks=8)
    one = sidr.submit(query.max(), client, paused=True)
    two = sidr.submit(query.min(), client, paused=True)
    rows = [line.split()[:2] for line in on("jobs").stdout.splitlines()[1:]]
    assert sorted(rows) == sorted([[one.id, "paused"], [two.id, "paused"]])
    assert_refused(on("cancel"), one.id)
    assert_refused(on("cancel nonsense"), "'nonsense'")
    assert on(f"cancel {two.id}").stdout == f"{two.id} cancelled\n"

    assert on(f"pause {one.id[:-1]}").stdout == f"{one.id} paused\n"
    assert_refused(on("prioritize time=1999"), "1999")
    assert on(f"prioritize {one.id} time=2004-06 lat=20..50 site=007").exit_code == 0
    assert on("resume").exit_code == 0
    np.testing.assert_array_equal(one.result(), ds.tas.resample(time="MS").max())


@pytest.mark.slow
def test_every_entry_point_reaches_the_commands(ds):
    scripts = Path(sys.executable).parent
    for program in ([scripts / "dask-sidr"], [scripts / "dask", "sidr"]):
        done = subprocess.run([*program, "run", "tas_2003.nc"], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (
            2,
            "Error: Missing option '-o' / '--output'. See --help.\n",
        )


def test_a_small_job_runs_and_resumes_without_a_cluster(ds, sh):
    line = f"run {QUERY} --keyblocks 4 -o out.zarr"
    command = [sys.executable, "-X", "importtime", "-m", "dask_sidr", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "dask_sidr.graph" in done.stderr and "dask_sidr.cluster.client.runner" not in done.stderr
    lost, *kept = Path("out.zarr/tas").glob("[0-9]*")
    lost.unlink()
    inodes = [chunk.stat().st_ino for chunk in kept]
    assert sh(line).exit_code == 0
    assert kept and [chunk.stat().st_ino for chunk in kept] == inodes
    assert_monthly_maxima("out.zarr", ds)


@pytest.mark.slow
def test_run_on_its_own_cluster(ds):
    command = [sys.executable, "-m", "dask_sidr", "run", *QUERY.split(), "-o", "out.zarr"]
    done = subprocess.run([*command, "--workers", "1"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert_monthly_maxima("out.zarr", ds)


@pytest.mark.slow
def test_a_failing_task_prints_one_line(ds):
    ds[["pr"]].drop_vars("site").to_zarr("in.zarr", zarr_format=2)
    Path("in.zarr/pr/0.0.0").write_bytes(b"damaged")
    line = "-m dask_sidr run in.zarr --over time=MS --op max -o out.nc"
    done = subprocess.run([sys.executable, *line.split()], capture_output=True, text=True)
    (message,) = done.stderr.splitlines()
    assert done.returncode == 1 and "in.zarr" in message
    assert not list(Path().glob("*out.nc*"))


@pytest.mark.parametrize("cluster", [0], indirect=True)
@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_ctrl_c_cancels(ds, cluster, client):
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 200))
    command = [sys.executable, "-m", "dask_sidr", "run", *QUERY.split(), "-o", "out.zarr"]
    process = subprocess.Popen(
        [*command, "--scheduler", cluster.scheduler_address],
        stderr=terminal,
        # A background shell starts its children with this signal ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(terminal)
    try:
        shown = read_until(screen, b"waiting for workers: ")
        process.send_signal(signal.SIGINT)
        shown += read_until(screen, b"to finish out.zarr")
        assert process.wait() == 130
    finally:
        process.kill()
        process.wait()
        os.close(screen)
    assert b"Traceback" not in shown
    assert not sidr.is_complete("out.zarr")
    assert sidr.jobs(client) == []


def read_until(screen, text):
    shown = b""
    while text not in shown:
        shown += os.read(screen, 4096)
    return shown


@pytest.mark.parametrize("output", ["out.nc", "out.zarr"])
@pytest.mark.parametrize("query", ["--over time=MS --op max", "--op filter:above=1"])
def test_compression_and_history(ds, sh, output, query):
    line = f"run 'tas_*.nc' --var tas {query} -o {output} --compress"
    assert sh(line).exit_code == 0
    written = xr.load_dataset(output)
    assert written.history.endswith(f"Z: dask-sidr {line}")
    if output.endswith(".nc"):
        assert written.tas.encoding["zlib"]
    else:
        assert written.tas.encoding["compressors"][0].cname == "zstd"
        assert sh(f"{line} --workers 1").exit_code == 0
        assert xr.open_zarr(output).history == written.history
