"""Long series: further files are compared with earlier ones, and workers help to read them."""

import contextlib
import gc
import io
import logging
import threading

import netCDF4
import numpy as np
import pytest
import xarray as xr
from distributed import Client

import dask_sidr as sidr
from dask_sidr.io.files import File
from dask_sidr.io.formats import hdf5
from dask_sidr.io.formats.hdf5_series import Series
from dask_sidr.io.formats.scanning import read_header
from dask_sidr.io.opening import headers
from dask_sidr.io.read.header import OpenRequest
from dask_sidr.io.remote.stream import RemoteStream


def write(folder, n, change=lambda file: None, steps=1, engine="netcdf4"):
    """Write day ``n``, with its own epoch, packing and history, and too large to come whole."""
    values = np.random.default_rng(n).integers(0, 999, (steps, 200, 300)) * (n + 1.0)
    time = np.datetime64("2000-01-01", "ns") + np.timedelta64(1, "h") * (24 * n + np.arange(steps))
    coords = {"time": time, "y": np.arange(200.0), "x": np.arange(300.0), "height": 2.0}
    data = xr.Dataset({"v": (("time", "y", "x"), values, {"units": "K"})}, coords)
    data.attrs["history"] = "made " + "again " * n
    packing = {"dtype": "i4", "scale_factor": n + 1.0, "_FillValue": -1 - n}
    path = folder / f"{n}.nc"
    data.to_netcdf(path, engine=engine, encoding={"v": packing}, unlimited_dims=["time"])
    with netCDF4.Dataset(path, "a") if engine == "netcdf4" else contextlib.nullcontext() as file:
        change(file)
    return data


def facts(header):
    entries = [
        (name, e.dims, e.attrs, e.encoding, e.layout, np.asarray(e.values).dtype)
        for name, e in header.entries.items()
    ]
    values = [np.asarray(e.values).tolist() for e in header.entries.values()]
    return repr((entries, values, header.attrs, sorted(header.unlimited), header.file.stamp))


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_the_library_reads_one_file_of_each_form(tmp_path, server, monkeypatch, engine):
    parts = [write(tmp_path, n, steps=1 + n % 2, engine=engine) for n in range(6)]
    opened, open_store = [], hdf5._open_store
    monkeypatch.setattr(hdf5, "_open_store", lambda *a: opened.append(a) or open_store(*a))
    monkeypatch.setattr(headers, "concurrently", map)
    dataset = sidr.open(f"{server.url}/*.nc")
    assert len(opened) == 2
    xr.testing.assert_identical(dataset.compute(), xr.concat(parts, "time"))


def test_no_garbage_is_collected_while_h5py_waits_for_bytes(tmp_path, server, monkeypatch):
    """Freeing an h5py object on the thread that receives the bytes would deadlock."""
    written, collecting, read = write(tmp_path, 0, steps=2), set(), RemoteStream.readinto
    dataset = sidr.open(f"{server.url}/0.nc")
    monkeypatch.setattr(
        RemoteStream, "readinto", lambda *a: collecting.add(gc.isenabled()) or read(*a)
    )
    xr.testing.assert_identical(dataset.compute(), written)
    assert collecting == {False}
    assert gc.isenabled()


def big_endian(file):
    file.createVariable("row", ">i4", ("y",), endian="big")[:] = np.arange(200) + len(file.history)
    file["v"].coordinates = "row"


def labelled(file):
    file.createVariable("label", str, ("y",))[:] = np.array([file.history] * 200, object)


CHANGES = {
    "text": lambda file: file["v"].setncattr("units", "degC"),
    "empty text": lambda file: file["v"].setncattr("units", ""),
    "one letter": lambda file: file["v"].setncattr("units", "m"),
    "accent": lambda file: file["time"].setncattr("calendar", "é"),
    "string": lambda file: file["v"].setncattr_string("units", "degC"),
    "other type": lambda file: file["v"].setncattr("scale_factor", np.float32(3)),
    "array": lambda file: file["v"].setncattr("scale_factor", [1.0, 2.0]),
    "new attribute": lambda file: file["v"].setncattr("add_offset", 5.0),
    "no attribute": lambda file: file["v"].delncattr("units"),
    "other coordinates": lambda file: file["v"].setncattr("coordinates", "y x"),
    "other values": lambda file: file["x"].__setitem__(7, -1.0),
    "renamed": lambda file: file.renameVariable("v", "w"),
    "longer record": lambda file: file["v"].__setitem__(1, 0),
    "group": lambda file: file.createGroup("more"),
    "strings": labelled,
    "big-endian": big_endian,
    "dimension": lambda file: file.createVariable("a", "f4", (file.createDimension("k", 2),)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_header_is_the_same_in_a_series_as_alone(tmp_path, server, change):
    series, request = Series(), OpenRequest()
    for n in range(3):  # The second file differs from its model, and the third is like the second.
        write(tmp_path, n, *[CHANGES[change]][:n])
        file = File(f"{server.url}/{n}.nc")
        together = read_header(file, request, True, series)
        assert not n or facts(together) == facts(read_header(file, request, True))


def test_swapped_dimensions_of_one_length_are_seen(tmp_path, server):
    for n, dims in enumerate([("time", "y", "x"), ("time", "x", "y")]):
        coords = {"time": [n], "y": np.arange(200), "x": np.arange(200)}
        xr.Dataset({"v": (dims, np.ones((1, 200, 200)))}, coords).to_netcdf(tmp_path / f"{n}.nc")
    with pytest.raises(sidr.SidrError, match="different grids"):
        sidr.open(f"{server.url}/*.nc")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("screen", "quiet", "shown"),
    [(Terminal, 0, True), (Terminal, 60, False), (io.StringIO, 0, False)],
)
def test_a_bar_is_shown_on_a_terminal_after_a_while(tmp_path, monkeypatch, screen, quiet, shown):
    for n in range(3):
        write(tmp_path, n)
    monkeypatch.setattr(headers, "_QUIET_SECONDS", quiet)
    monkeypatch.delitem(headers.sys.modules, "ipykernel", raising=False)
    with contextlib.redirect_stderr(screen()) as text:
        sidr.open(tmp_path / "*.nc")
    assert "/3 " in text.getvalue() if shown else not text.getvalue()


@pytest.fixture
def client(monkeypatch):
    """A cluster that is given files 2 to 5, and delivers before the client reads the second."""
    monkeypatch.setattr(headers, "_BATCH_FILES", 2)
    monkeypatch.setattr(headers, "_FEWEST_FOR_CLUSTER", 2)
    options = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=1, processes=False, **options) as client:
        client.sent, client.read_here = [], []
        submit, progress, delivered = client.submit, headers._progress, threading.Semaphore(0)

        def submitting(*args, **kwargs):
            client.sent.append(future := submit(*args, **kwargs))
            add = future.add_done_callback
            future.add_done_callback = lambda f: add(lambda done: (f(done), delivered.release()))
            return future

        def after_delivery(total):
            assert all(delivered.acquire(timeout=30) for _ in client.sent)
            return progress(total)

        def reading(file, *args, **kwargs):
            client.read_here += [file.name[-4]] if args else []
            return read_header(file, *args, **kwargs)

        monkeypatch.setattr(client, "submit", submitting)
        monkeypatch.setattr(headers, "_progress", after_delivery)
        monkeypatch.setattr(headers, "read_header", reading)
        yield client


@pytest.mark.parametrize("remote", [False, True])
def test_workers_read_headers(tmp_path, server, client, remote):
    parts = [write(tmp_path, n) for n in range(6)]
    dataset = sidr.open(f"{server.url if remote else tmp_path}/*.nc")
    assert client.read_here == ["0", "1"]
    xr.testing.assert_identical(dataset.compute(scheduler="sync"), xr.concat(parts, "time"))


def test_a_file_that_the_worker_saw_otherwise_is_read_again(tmp_path, client, monkeypatch):
    parts, progress = [write(tmp_path, n) for n in range(6)], headers._progress

    def replacing(total):
        bar = progress(total)
        parts[5] = write(tmp_path, 5, steps=2)
        return bar

    monkeypatch.setattr(headers, "_progress", replacing)
    dataset = sidr.open(tmp_path / "*.nc")
    assert client.read_here == ["0", "1", "5"]
    xr.testing.assert_identical(dataset.compute(scheduler="sync"), xr.concat(parts, "time"))


def test_a_fault_is_raised_by_the_client_without_secrets(tmp_path, server, client, caplog):
    for n in range(6):
        write(tmp_path, n)
    server.fault = lambda _, request: 403 if request.path[1] in "35" else None
    urls = [f"{server.url}/{n}.nc?token=hunter2" for n in range(6)]
    with caplog.at_level(logging.INFO), pytest.raises(sidr.SidrError, match=r"3\.nc") as raised:
        sidr.open(urls, storage_options={"headers": {"X-Key": "hunter2"}})
    scheduler = client.cluster.scheduler
    shown = raised.value, caplog.text, client.get_worker_logs(), list(scheduler.transition_log)
    assert len(client.sent) == 2
    assert "hunter2" not in str(shown)


def test_a_cluster_without_workers_is_not_asked(tmp_path, client):
    for n in range(4):
        write(tmp_path, n)
    client.retire_workers(list(client.nthreads()))
    assert sidr.open(tmp_path / "*.nc").sizes["time"] == 4
    assert not client.sent
