"""NetCDF output appears only when whole, and other tools read it."""

import os
import shutil
import subprocess

import dask.array as da
import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from dask_sidr.api.outputs import is_complete
from dask_sidr.errors import SidrError
from dask_sidr.io.write.encoding import WriteOptions
from dask_sidr.io.write.netcdf import NetCDFSink
from tests.io.write.driver import disk_full, fill, load, start, ten_blocks, write


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.nc"


def test_the_name_appears_at_commit(out):
    out.with_name(f".out.nc.{'0' * 32}.partial").write_text("left by a killed run")
    sink = start(out, ten_blocks())
    fill(sink, ten_blocks())
    assert not out.exists()
    sink.commit()
    assert os.listdir(out.parent) == ["out.nc"]


def test_abort_keeps_the_old_file(out):
    write(out, ten_blocks())
    sink = start(out, ten_blocks() + 1, overwrite=True)
    fill(sink, ten_blocks() + 1, 5)
    sink.abort()
    assert os.listdir(out.parent) == ["out.nc"]
    xr.testing.assert_identical(load(out), ten_blocks().compute())
    with pytest.raises(SidrError, match="was discarded"):
        sink.read("tas", (0, 0))


def test_a_file_that_appears_meanwhile_is_kept(out):
    sink = start(out, ten_blocks())
    fill(sink, ten_blocks())
    out.write_text("someone else's")
    with pytest.raises(FileExistsError):
        sink.commit()
    assert out.read_text() == "someone else's"


def test_the_blocks_of_a_file_that_replaced_the_output_are_never_given(out):
    first = write(out, ten_blocks())
    write(out, ten_blocks() + 1, overwrite=True)
    with pytest.raises(SidrError, match="has changed"):
        first.read("tas", (0, 0))


def test_a_cut_copy_is_not_complete(out):
    write(out, ten_blocks())
    os.truncate(out, out.stat().st_size - 8)
    assert not is_complete(out)


def test_a_full_disk_is_named(out):
    template = xr.Dataset({"a": ("x", da.ones(2**18, chunks=2**16))})
    sink = start(out, template)
    with disk_full(after_bytes=2**20):
        with pytest.raises(SidrError, match=r"out\.nc.*File too large"):
            fill(sink, template)
            sink.commit()
        sink.abort()
    assert os.listdir(out.parent) == []


@pytest.mark.parametrize(
    ("limits", "kept"),
    [({"valid_range": [0.0, 50.0]}, set()), ({"valid_min": 0.0, "valid_max": 50.0}, {"valid_min"})],
)
def test_inherited_limits_mask_no_result(out, limits, kept):
    template = ten_blocks()
    template.tas.attrs = limits
    write(out, template)
    with netCDF4.Dataset(out) as file:
        np.testing.assert_array_equal(file["tas"][:].filled(np.nan), template.tas)
    assert set(load(out).tas.attrs) == kept


PACKED = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32768}


@pytest.mark.parametrize(
    ("dtype", "settings", "on_workers"),
    [
        ("f4", {}, True),
        ("f4", {"zlib": True, "complevel": 1}, True),
        ("f8", {"compression": "zlib", "complevel": 1}, True),
        ("f8", {"zlib": True, "complevel": 9, "shuffle": False, "fletcher32": False}, True),
        ("f8", {"zlib": True, **PACKED, "chunksizes": (2, 7)}, True),
        ("f8", {"zlib": True, "dtype": "f4", "complevel": 0}, True),
        ("?", {"zlib": True}, True),
        ("M8[ns]", {"zlib": True}, True),
        ("f4", {"chunksizes": None, "fletcher32": False}, False),
        ("f4", {"zlib": True, "least_significant_digit": 1}, False),
        ("f4", {"zlib": True, "significant_digits": 3}, False),
        ("f4", {"zlib": True, "chunksizes": (5, 7)}, False),
    ],
)
def test_encoded_chunks_read_as_those_of_the_library(out, dtype, settings, on_workers):
    values = np.random.default_rng(0).normal(280, 5, (15, 33)).round(3)
    values[2] = np.nan if dtype[0] == "f" else 0
    values = values.astype("i8").astype(dtype) if dtype[0] == "M" else values.astype(dtype)
    name = "te\N{COMBINING ACUTE ACCENT}"
    template = xr.Dataset({name: (("t", "x"), values), "one": 1.5}).chunk(t=6, x=14)
    sink = start(out, template, options=WriteOptions({name: settings}))
    assert bool(sink.worker_step(name).codec) == on_workers
    fill(sink, template)
    unfinished = sink.read(name, (2, 2))
    sink.commit()
    template.compute().to_netcdf(out.with_name("theirs.nc"), encoding={name: settings})
    theirs = load(out.with_name("theirs.nc"))
    # Quantisation by significant digits rounds up and down in turn, so it depends on the blocks.
    rtol = 1e-3 * ("significant_digits" in settings)
    for ours in load(out), xr.load_dataset(out, engine="h5netcdf"), sidr.open(out).compute():
        xr.testing.assert_allclose(ours, theirs, rtol=rtol, atol=0)
    np.testing.assert_array_equal(unfinished, load(out)["t\xe9"][12:, 28:])


@pytest.mark.parametrize("settings", [{}, {"zlib": True, "complevel": 1}])
def test_a_changed_byte_is_noticed(out, settings):
    write(out, ten_blocks(), options=WriteOptions({"tas": settings}))
    with h5py.File(out) as file:
        chunk = file["tas"].id.get_chunk_info(0)
    data = bytearray(out.read_bytes())
    data[chunk.byte_offset + chunk.size // 2] ^= 1
    out.write_bytes(data)
    with pytest.raises(RuntimeError, match="HDF error"):
        load(out)


def test_a_job_sends_its_client_compressed_chunks(out, monkeypatch):
    sizes, original = [], NetCDFSink._write

    def measured(sink, variable, position, values):
        sizes.append(values.__sizeof__())
        original(sink, variable, position, values)

    monkeypatch.setattr(NetCDFSink, "_write", measured)
    ones = xr.DataArray(da.ones(2**16, chunks=2**14), dims="x", name="a")
    with sidr.submit(ones, to=out, encoding={"a": {"zlib": True}}).result() as result:
        assert (result.values == 1).all()
    assert len(sizes) == 4 and sum(sizes) < ones.nbytes / 100


def tool(name, *arguments):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    done = subprocess.run([name, *arguments], check=True, capture_output=True, text=True)
    assert "warning" not in done.stderr.lower()
    return done.stdout


@pytest.fixture(params=[{}, {"zlib": True, "complevel": 1}])
def monthly(out, request):
    edges = xr.date_range("2000-01-01", periods=4, freq="MS", calendar="360_day").values
    values = np.arange(12, dtype="f4").reshape(3, 2, 2)
    values[0, 0, 0] = np.nan
    dataset = xr.Dataset(
        {
            "tas": (("time", "lat", "lon"), values, {"units": "K", "cell_methods": "time: mean"}),
            "time_bnds": (("time", "bnds"), np.stack([edges[:-1], edges[1:]], axis=1)),
        },
        {
            "time": ("time", edges[:-1], {"bounds": "time_bnds"}),
            "lat": ("lat", [-10.0, 10.0], {"units": "degrees_north", "bounds": "absent"}),
            "lon": ("lon", [0.0, 10.0], {"units": "degrees_east"}),
        },
    )
    write(out, dataset.chunk(time=2), options=WriteOptions({"tas": request.param}))
    return out


def test_ncdump_reads_it(monthly):
    text = tool("ncdump", "-t", monthly)
    assert 'time = "2000-01-01", "2000-02-01", "2000-03-01"' in text
    assert 'tas:cell_methods = "time: mean"' in text
    assert "_, 1," in text


def test_cdo_reads_it(monthly):
    dates = tool("cdo", "-s", "showdate", monthly)
    assert dates.split() == ["2000-01-01", "2000-02-01", "2000-03-01"]
    assert tool("cdo", "-s", "output", "-fldsum", monthly).split() == ["6", "22", "38"]
    assert "gridtype  = lonlat" in tool("cdo", "-s", "griddes", monthly)
    assert "Bounds = true" in tool("cdo", "-s", "sinfo", monthly)
