"""Arrays that xarray opened are read in place, but only while that gives xarray's values."""

import contextlib
import math

import numpy as np
import psutil
import pytest
import xarray as xr
import zarr

import dask_sidr as sidr
from tests.io.samples import source_of

ENCODINGS = {
    "plain": {},
    "masked": {"_FillValue": -9.0},
    "packed": {"dtype": "i2", "scale_factor": 0.01, "add_offset": 3.0, "_FillValue": -32768},
    "packed as float32": {"dtype": "i2", "scale_factor": np.float32(0.1), "_FillValue": 7},
    "scaled floats": {"scale_factor": np.float32(0.5), "_FillValue": None},
    "masked integers": {"dtype": "i1", "_FillValue": -1},
}
SELECTIONS = {
    "whole": lambda v: v.chunk(t=4),
    "sliced first": lambda v: v[3:17:2, 1].chunk(t=3),
    "sliced after": lambda v: v.chunk(t=4)[::-1, 2:].T,
}


def sample(steps=20, seed=0):
    values = np.random.default_rng(seed).normal(0, 9, (steps, 5)).astype("f4")
    values[4, 1] = np.nan
    return xr.Dataset({"v": (("t", "x"), values)})


def write(path, encoding=None, zarr_format=3, steps=20):
    dataset = sample(steps)
    options = {"v": {"chunks": (6, 3), **(encoding or {})}}
    dataset.to_zarr(path, mode="w", zarr_format=zarr_format, consolidated=False, encoding=options)
    return path


def opened(store, **options):
    return xr.open_zarr(store, consolidated=False, **options).v


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("decoded", [True, False])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_values_are_xarrays_bit_for_bit(tmp_path, encoding, decoded, zarr_format):
    store = write(tmp_path / "a.zarr", ENCODINGS[encoding], zarr_format)
    for select in SELECTIONS.values():
        array = select(opened(store, chunks=None, mask_and_scale=decoded))
        np.testing.assert_array_equal(source_of(array.data).load(), array.values, strict=True)


def test_a_query_has_none_of_xarrays_tasks(tmp_path):
    array = opened(write(tmp_path / "a.zarr"))
    result = sidr.query(array, t=5).max()
    assert all(name.startswith("sidr") for name in result.data.dask.layers)
    np.testing.assert_array_equal(result, array.coarsen(t=5).max())


class OwnStore(zarr.storage.LocalStore):
    """It could return anything."""


def changed_in_memory(store):
    array = opened(store, chunks=None)
    array[0, 0] = 99
    return array.chunk()


def rewritten(store):
    array = opened(store)
    write(store, steps=30)
    return array


@pytest.mark.parametrize(
    "make",
    [
        lambda store: opened(OwnStore(store)),
        lambda store: opened(store, chunks=None)[[3, 1, 2]].chunk(),
        lambda store: opened(store) + 1,
        changed_in_memory,
        rewritten,
    ],
)
def test_anything_else_is_read_through_its_chunks(tmp_path, make):
    array = make(write(tmp_path / "a.zarr"))
    assert source_of(array.data) is None
    np.testing.assert_array_equal(sidr.query(array, t=...).max(), array.max("t"))


NETCDF = {
    "classic": ({"format": "NETCDF3_64BIT", "unlimited_dims": ["t"]}, {}),
    "contiguous": ({}, {}),
    "deflated, in a group": ({"group": "a/b"}, {"zlib": True, "chunksizes": (6, 3)}),
}


@pytest.mark.parametrize("layout", NETCDF)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_netcdf_values_are_xarrays_bit_for_bit(tmp_path, encoding, layout):
    path, (options, storage) = tmp_path / "a.nc", NETCDF[layout]
    sample().to_netcdf(path, encoding={"v": ENCODINGS[encoding] | storage}, **options)
    with xr.open_dataset(path, group=options.get("group"), cache=False) as dataset:
        for select in SELECTIONS.values():
            array = select(dataset.v)
            np.testing.assert_array_equal(source_of(array.data).load(), array.values, strict=True)


@pytest.mark.parametrize("reopened", [False, True])
@pytest.mark.parametrize("kind", ["NETCDF3_64BIT", "NETCDF4"])
@pytest.mark.parametrize("fate", ["unlink", "rename"])
def test_a_netcdf_file_that_lost_its_path_keeps_its_values(tmp_path, fate, kind, reopened):
    path = tmp_path / "a.nc"
    sample().to_netcdf(path, format=kind)
    with xr.open_dataset(path, chunks={}) as old:
        path.unlink() if fate == "unlink" else path.rename(tmp_path / "old.nc")
        sample(seed=1).to_netcdf(path, format=kind)
        with xr.open_dataset(path, chunks={}) if reopened else contextlib.nullcontext():
            np.testing.assert_array_equal(sidr.query(old.v, t=...).max(), sample().v.max("t"))


def test_a_file_that_is_open_twice_is_read_in_place_unless_its_folder_was_swapped(
    tmp_path, monkeypatch
):
    for seed, folder in enumerate(["current", "next"]):
        (tmp_path / folder).mkdir()
        sample(seed=seed).to_netcdf(tmp_path / folder / "a.nc")
    monkeypatch.setattr(psutil.Process, "create_time", lambda _: math.inf)  # the files are older
    path = tmp_path / "current" / "a.nc"
    with xr.open_dataset(path, chunks={}) as old, xr.open_dataset(path, chunks={}):
        assert source_of(old.v.data) is not None
        path.parent.rename(tmp_path / "previous")
        (tmp_path / "next").rename(path.parent)
        with xr.open_dataset(path, chunks={}):
            np.testing.assert_array_equal(sidr.query(old.v, t=...).max(), sample().v.max("t"))


@pytest.mark.parametrize("select", SELECTIONS)
def test_a_netcdf3_file_that_grew_gives_the_records_that_xarray_has(tmp_path, select):
    path, options = tmp_path / "a.nc", {"format": "NETCDF3_64BIT", "unlimited_dims": ["t"]}
    sample().to_netcdf(path, **options)
    with xr.open_dataset(path, cache=False) as dataset:
        array = SELECTIONS[select](dataset.v)
        path.write_bytes(sample(30).to_netcdf(engine="scipy", **options))
        expected = SELECTIONS[select](sample().v).values
        np.testing.assert_array_equal(sidr.query(array, t=1).max(), expected)


@pytest.mark.parametrize("through", ["the same object", "another"])
def test_a_zarr_array_that_grew_gives_the_steps_that_xarray_has(tmp_path, through):
    store = write(tmp_path / "a.zarr")
    backend = xr.backends.ZarrStore.open_group(store, mode="r+", consolidated=False)
    array = xr.open_dataset(backend, engine="store", chunks={}).v
    stored = backend.members["v"] if through == "the same object" else zarr.open_array(store / "v")
    stored.append(np.ones((4, 5), "f4"))
    np.testing.assert_array_equal(sidr.query(array, t=1).max(), sample().v)
