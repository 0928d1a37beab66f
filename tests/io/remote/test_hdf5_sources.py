"""HDF5 datasets whose values are in other files are read rightly, or refused."""

import os

import h5py
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import dask_sidr as sidr
from dask_sidr.errors import SidrError

VALUES = np.arange(1.0, 7.0)
KINDS = ["virtual", "nested", "link", "soft link", "raw"]


def write_source(folder, kind, values):
    if kind == "raw":
        values.tofile(folder / "source")
    else:
        with h5py.File(folder / "source", "w") as file:
            file["v"] = values
    os.utime(folder / "source", (values[0], values[0]))


def add_virtual(file, source, name="v"):
    layout = h5py.VirtualLayout((6,), "f8")
    layout[:3], layout[3:] = (h5py.VirtualSource(source, name, (6,))[n : n + 3] for n in (0, 3))
    file.create_virtual_dataset("v", layout)


def write(folder, kind, padding=1):
    write_source(folder, kind, VALUES)
    with h5py.File(folder / "middle", "w") as file:
        add_virtual(file, "source")
    with h5py.File(folder / "a.h5", "w") as file:
        file["own"] = np.ones(padding)
        if kind in ("virtual", "nested"):
            add_virtual(file, "source" if kind == "virtual" else "middle")
        elif kind == "raw":
            file.create_dataset("v", (6,), "f8", external=str(folder / "source"))
        elif kind == "link":
            file["v"] = h5py.ExternalLink("source", "v")
        else:
            file["g/root"] = h5py.ExternalLink("source", "/")
            file["v"] = h5py.SoftLink("g/root/v")
    return folder / "a.h5"


def sums(path):
    v = sidr.open(path).v
    return sidr.query(v, {v.dims[0]: 3}).sum()


@pytest.mark.parametrize("kind", KINDS)
def test_a_source_counts_in_the_version(tmp_path, kind):
    path, store = write(tmp_path, kind), tmp_path / "out.zarr"
    before = sums(path)
    assert_array_equal(sidr.submit(before, to=store).result(), [6, 15])
    write_source(tmp_path, kind, 2 * VALUES)
    with pytest.raises(SidrError, match="source' has changed"):
        before.compute()
    with pytest.raises(FileExistsError):
        sidr.submit(sums(path), to=store)
    assert_array_equal(sums(path), [12, 30])


@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_source_is_an_error(tmp_path, kind):
    path = write(tmp_path, kind)
    before = sums(path)
    (tmp_path / "source").unlink()
    for read in before.compute, lambda: sums(path).compute():
        with pytest.raises(SidrError, match="source', which is missing"):
            read()


@pytest.mark.parametrize("kind", ["virtual", "raw"])
def test_a_short_source_is_an_error_for_its_variable_alone(tmp_path, kind):
    path = write(tmp_path, kind)
    write_source(tmp_path, kind, VALUES[:4])
    assert sidr.open(path).own.values == [1]
    with pytest.raises(SidrError, match=r"part of 'v'|cut short"):
        sums(path).compute()


@pytest.mark.parametrize("padding", [1, 10_000])
@pytest.mark.parametrize("kind", KINDS)
def test_sources_of_a_remote_file_are_refused(server, tmp_path, kind, padding):
    write(tmp_path, kind, padding)
    with pytest.raises(SidrError, match="download both"):
        sums(f"{server.url}/a.h5").compute()


def test_a_source_within_a_remote_file_is_read(server, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["own"] = VALUES
        add_virtual(file, ".", "own")
    assert_array_equal(sums(f"{server.url}/a.h5"), [6, 15])


def test_a_virtual_dataset_that_was_added_to_a_netcdf_file_is_refused(tmp_path):
    write_source(tmp_path, "virtual", VALUES)
    xr.Dataset({"own": ("x", VALUES)}).to_netcdf(tmp_path / "a.nc")
    with h5py.File(tmp_path / "a.nc", "r+") as file:
        add_virtual(file, "source")
    with pytest.raises(SidrError, match="open that file instead"):
        sums(tmp_path / "a.nc").compute()


@pytest.mark.parametrize("fill", [None, -1.0, np.nan])
def test_a_virtual_coordinate_of_a_netcdf_file_needs_its_source(tmp_path, fill):
    write_source(tmp_path, "virtual", VALUES)
    xr.Dataset({"own": ("x", VALUES, {"coordinates": "v"})}).to_netcdf(tmp_path / "a.nc")
    with h5py.File(tmp_path / "a.nc", "r+") as file:
        layout = h5py.VirtualLayout((6,), "f8")
        layout[:] = h5py.VirtualSource("source", "v", (6,))
        file.create_virtual_dataset("v", layout, fill).dims[0].attach_scale(file["x"])
    assert_array_equal(sidr.open(tmp_path / "a.nc").v, VALUES)
    (tmp_path / "source").unlink()
    with pytest.raises(SidrError, match="source', which is missing"):
        sidr.open(tmp_path / "a.nc")
