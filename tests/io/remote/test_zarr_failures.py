"""Ordinary remote Zarr stores are read, and a failure is never taken for missing data."""

import json
import shutil

import dask
import fsspec
import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr

import dask_sidr as sidr
from tests.io.remote.test_requests import synchronous

__all__ = ["synchronous"]
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
DATA = xr.Dataset({"v": (("t", "x"), np.arange(1.0, 25).reshape(6, 4))}, {"t": np.arange(1, 7)})


def write(path, version=2, consolidated=True, **encoding):
    encoding = {"v": {"chunks": (2, 4), **encoding}}
    DATA.to_zarr(path, mode="w", zarr_format=version, consolidated=consolidated, encoding=encoding)


def assert_read(ds):
    xr.testing.assert_equal(sidr.query(ds.v, t=2).max().compute().drop_vars("t"), _highest())


def _highest():
    return DATA.v.drop_vars("t").coarsen(t=2).max()


@pytest.mark.parametrize("options", [{}, {"version": 3}, {"compressors": numcodecs.LZ4()}])
def test_an_array_whose_folder_is_gone_is_an_error(server, tmp_path, options):
    write(path := tmp_path / "in.zarr", **options)
    shutil.rmtree(path / "v")
    with pytest.raises(FileNotFoundError, match=r"'v' of .* was removed"):
        sidr.open(f"{server.url}/in.zarr").v.compute()
    shutil.rmtree(path / "t")
    with pytest.raises(FileNotFoundError, match=r"'t' of .* was removed"):
        sidr.open(f"local://{path}")


def test_an_unconsolidated_store_with_a_query_string(server, tmp_path):
    write(tmp_path / "in.zarr", consolidated=False)
    server.fault = lambda _, request: None if request.path.endswith("?token=abc") else 403
    assert_read(sidr.open(f"{server.url}/in.zarr?token=abc"))
    assert list(sidr.open(f"{server.url}/in.zarr/v?token=abc")) == ["v"]


@pytest.mark.parametrize("status", [200, 403, 404])
def test_a_folder_that_is_not_listed_is_not_empty(server, tmp_path, status):
    write(tmp_path / "in.zarr", consolidated=False)
    server.fault = lambda _, request: status if request.path.endswith("/") else None
    with pytest.raises(sidr.SidrError, match="consolidate_metadata"):
        sidr.open(f"{server.url}/in.zarr")
    assert sidr.open(f"{server.url}/in.zarr/v/").v.sum() == DATA.v.sum()


def test_a_failing_parent_does_not_rename_an_array(server, tmp_path):
    write(tmp_path / "in.zarr")
    server.fault = lambda _, request: 503 if request.path == "/in.zarr/.zgroup" else None
    with dask.config.set({"sidr.retries": 0}), pytest.raises(sidr.SidrError, match="503"):
        sidr.open(f"{server.url}/in.zarr/v/")


@pytest.mark.parametrize("way", ["http", "store"])
def test_version_2_without_dimension_names(server, tmp_path, way):
    path = tmp_path / "in.zarr"
    zarr.open_group(path, zarr_format=2).create_array("v", data=DATA.v.values)
    wrapped = zarr.storage.WrapperStore(zarr.storage.LocalStore(path))
    source = f"{server.url}/in.zarr" if way == "http" else wrapped
    xr.testing.assert_equal(sidr.open(source).v, xr.DataArray(DATA.v.values))
    metadata = json.loads((path / "v/.zarray").read_text())
    metadata["_NCZARR_ARRAY"] = {"dimrefs": ["/t", "/x"]}
    (path / "v/.zarray").write_text(json.dumps(metadata))
    assert sidr.open(source).v.dims == sidr.open(path).v.dims == ("t", "x")


@pytest.mark.parametrize(("version", "name"), [(2, "in.zarr"), (3, "in")])
def test_a_bucket_that_cannot_be_listed(server, through, options, tmp_path, version, name):
    write(path := tmp_path / name, version)
    (path / ".zattrs").unlink(missing_ok=True)  # Zarr 2 wrote none for a group without attributes.
    root = f"/inputs/{tmp_path.name}/{name}"
    files = {
        f"{root}/{p.relative_to(path)}": p.read_bytes() for p in path.rglob("*") if p.is_file()
    }
    fsspec.filesystem("s3", **options).pipe({key[1:]: data for key, data in files.items()})
    # Such a bucket also denies access to every key that does not exist.
    server.fault = lambda _, request: None if request.path in files else 403
    assert_read(sidr.open(f"s3:/{root}", storage_options=through))
    del files[f"{root}/v/{'c/1/0' if version == 3 else '1.0'}"]
    with pytest.raises(sidr.SidrError, match="403"):
        sidr.open(f"s3:/{root}", storage_options=through).v.compute()


def test_denied_attributes_are_not_taken_for_none(server, tmp_path):
    write(tmp_path / "in.zarr", consolidated=False, scale_factor=0.5)
    server.fault = lambda _, request: 403 if request.path.endswith("v/.zattrs") else None
    with pytest.raises(sidr.SidrError, match="403"):
        sidr.open(f"{server.url}/in.zarr")


def test_a_store_behind_a_cache(server, tmp_path):
    write(tmp_path / "in.zarr")
    assert_read(sidr.open(f"simplecache::{server.url}/in.zarr"))
    zarr.open_array(tmp_path / "in.zarr/v")[:] = 7
    np.testing.assert_array_equal(sidr.open(f"simplecache::{server.url}/in.zarr").v, 7)
