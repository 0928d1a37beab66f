"""NetCDF output appears only when whole, and other tools read it."""

import os
import shutil
import subprocess

import dask.array as da
import netCDF4
import numpy as np
import pytest
import xarray as xr

from dask_sidr.api.outputs import is_complete
from dask_sidr.errors import SidrError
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


def tool(name, *arguments):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    done = subprocess.run([name, *arguments], check=True, capture_output=True, text=True)
    assert "warning" not in done.stderr.lower()
    return done.stdout


@pytest.fixture
def monthly(out):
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
    write(out, dataset.chunk(time=2))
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
