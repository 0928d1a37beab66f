"""Valid files that few programs write: odd HDF5 storage, months as units, groups, bare Zarr."""

import ctypes

import cftime
import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

import dask_sidr as sidr
from tests.io.samples import assert_same, loaded, read_in_place, weather

VALUES = np.random.default_rng(0).integers(0, 1000, (100, 150))
DONT_FILTER_PARTIAL_CHUNKS = 2


def create(file, settings, kind=h5py.h5t.IEEE_F32LE):
    space = h5py.h5s.create_simple(VALUES.shape)
    h5py.Dataset(h5py.h5d.create(file.id, b"v", kind, space, settings))[...] = VALUES


def chunked():
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_chunk((64, 128))
    settings.set_shuffle()
    return settings


def unfiltered_edges(file, deflate=False):
    settings = chunked()
    if deflate:
        settings.set_deflate(1)
    # h5py has no binding for this, but its extension modules link to the function.
    set_options = ctypes.CDLL(h5py.h5p.__file__).H5Pset_chunk_opts
    assert set_options(ctypes.c_int64(settings.id), DONT_FILTER_PARTIAL_CHUNKS) == 0
    create(file, settings)


def twelve_bits(file):
    kind = h5py.h5t.STD_U16LE.copy()
    kind.set_precision(12)
    kind.set_offset(3)
    create(file, chunked(), kind)


def compact(file):
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_layout(h5py.h5d.COMPACT)
    create(file, settings)


def virtual(file):
    with h5py.File(f"{file.filename}.source", "w") as source:
        layout = h5py.VirtualLayout(VALUES.shape, "i8")
        layout[:50] = h5py.VirtualSource(source.create_dataset("rows", data=VALUES[50:]))
    file.create_virtual_dataset("v", layout, fillvalue=7)


def skipped_filter(file):
    dataset = file.create_dataset("v", data=VALUES, chunks=(50, 150), shuffle=True, compression=1)
    dataset.id.write_direct_chunk((50, 0), VALUES[:50].tobytes(), filter_mask=3)


STORAGE = {
    "unfiltered edges": unfiltered_edges,
    "unfiltered edges, deflated": lambda file: unfiltered_edges(file, deflate=True),
    "twelve bits": twelve_bits,
    "compact": compact,
    "virtual": virtual,
    "skipped filter": skipped_filter,
    "external": lambda f: f.create_dataset("v", data=VALUES, external=f"{f.filename}.raw"),
    "contiguous": lambda f: f.create_dataset("v", data=VALUES.astype(">f8")),
    "unwritten": lambda f: f.create_dataset("v", VALUES.shape, "f4", fillvalue=3),
    "half floats": lambda f: f.create_dataset(
        "v", data=VALUES.astype(">f2"), shuffle=True, chunks=(99, 99)
    ),
    "scale-offset": lambda f: f.create_dataset("v", data=VALUES, scaleoffset=0, chunks=(64, 64)),
}


@pytest.mark.parametrize("user_block", [0, 8192])
@pytest.mark.parametrize("storage", STORAGE)
def test_hdf5_storage_gives_h5pys_values(tmp_path, storage, user_block):
    with h5py.File(
        path := tmp_path / "a.h5", "w", libver="latest", userblock_size=user_block
    ) as file:
        STORAGE[storage](file)
    with open(path, "r+b") as file:
        file.write(b"<?xml GRIB...\x01"[:user_block])
    with h5py.File(path) as file:
        np.testing.assert_array_equal(read_in_place(sidr.open(path).v), file["v"][...])


def monthly(values, units, calendar="standard"):
    attrs = {"units": units, "calendar": calendar, "bounds": "span"}
    spans = np.stack([values, np.add(values, 1)], 1)
    variables = {"v": ("time", np.array(values, float)), "span": (("time", "nv"), spans)}
    return xr.Dataset(variables, {"time": ("time", values, attrs)})


def dates(array):
    return array.compute().dt.strftime("%Y-%m-%d %H:%M:%S").values.tolist()


@pytest.mark.parametrize("calendar", ["standard", "noleap", "all_leap", "julian", "360_day"])
def test_months_since_in_a_series(tmp_path, calendar):
    for year in 1979, 1980:
        data = monthly(np.arange(12), f"months since {year}-01-01", calendar)
        data.assign(v=data.v + 12 * (year - 1979)).to_netcdf(tmp_path / f"{year}.nc")
    dataset = sidr.open(tmp_path / "19*.nc")
    starts = [f"{1979 + n // 12}-{n % 12 + 1:02}-01 00:00:00" for n in range(25)]
    assert dates(dataset.time) == starts[:-1]
    assert dates(dataset.span[:, 1]) == starts[1:]
    yearly = sidr.query(dataset, time="YS").mean()
    np.testing.assert_array_equal(yearly.v, [5.5, 17.5])
    for n, result in enumerate([dataset, yearly]):
        loaded(result).to_netcdf(tmp_path / f"out{n}.nc")
        xr.testing.assert_equal(xr.load_dataset(tmp_path / f"out{n}.nc"), loaded(result))


@pytest.mark.parametrize(
    ("units", "calendar", "values", "expected"),
    [
        ("months since 2000-1-31 06:00", "standard", [-2, 1], ["1999-11-30 06", "2000-02-29 06"]),
        ("months since 1960-01", "standard", [0.5, 1.5], ["1960-01-16 12", "1960-02-15 12"]),
        ("months since 1960-01-01", "360", [0.5, 13.5], ["1960-01-16 00", "1961-02-16 00"]),
        ("years since 1850", "360_day", [0, 150], ["1850-01-01 00", "2000-01-01 00"]),
        (
            "Years since 1900-7-1",
            "noleap",
            np.float32([1 / 12, 100 + 7 / 12]),
            ["1900-08-01 00", "2001-02-01 00"],
        ),
    ],
)
def test_months_and_years_as_people_write_them(tmp_path, units, calendar, values, expected):
    data = monthly(values, units, calendar)
    data["onset"] = (
        ("time", "x"),
        np.reshape(values, (2, 1)),
        {"units": units, "calendar": calendar},
    )
    data.to_netcdf(tmp_path / "a.nc")
    dataset = sidr.open(tmp_path / "a.nc")
    assert dates(dataset.time) == dates(dataset.onset[:, 0]) == [f"{d}:00:00" for d in expected]
    assert isinstance(
        dataset.time.values[0], np.datetime64 if calendar == "standard" else cftime.datetime
    )
    np.testing.assert_array_equal(sidr.open(tmp_path / "a.nc", decode_times=False).time, values)


@pytest.mark.parametrize("name", ["{}.nc", "{}.zarr", "{}.v2.zarr"])
def test_a_group_inherits_indexes_as_in_a_tree(tmp_path, name):
    whole = weather(shape=(4, 3, 2))
    for n, data in enumerate([whole.isel(time=slice(2, 4)), whole.isel(time=slice(2))]):
        nodes = {
            "/": xr.Dataset({"other": data.tas[:, 0, 0].drop_vars(["x", "y"])}),
            "a": xr.Dataset(coords={"y": data.y}),
            "a/b": data.drop_vars(["time", "y"]),
        }
        tree, path = xr.DataTree.from_dict(nodes), tmp_path / name.format(n)
        if name.endswith("nc"):
            tree.to_netcdf(path, engine="netcdf4")
        else:
            tree.to_zarr(path, consolidated=False, zarr_format=2 if "v2" in name else 3)
        assert_same(sidr.open(path, group="a/b"), data)
    assert_same(sidr.open(tmp_path / name.format("*"), group="/a/b"), whole)


def test_a_groups_own_dimension_hides_its_parents(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as root:
        for group, name, length in (root, "x", 3), (root.createGroup("a"), "v", 2):
            group.createDimension("x", length)
            group.createVariable(name, "f4", "x")[:] = range(length)
    assert list(sidr.open(tmp_path / "a.nc", group="a").variables) == ["v"]


@pytest.mark.parametrize("version", [2, 3])
def test_bare_zarr_arrays(tmp_path, version):
    for n in 0, 1:
        zarr.create_array(
            tmp_path / f"{n}.zarr", data=VALUES * n, chunks=(30, 70), zarr_format=version
        )
    dataset = sidr.open(tmp_path / "0.zarr")
    assert_same(dataset, xr.Dataset({"data": (("dim_0", "dim_1"), VALUES * 0)}))
    stacked = sidr.open(tmp_path / "*.zarr", concat_dim="z")["data"]
    np.testing.assert_array_equal(read_in_place(stacked), [VALUES * 0, VALUES])


@pytest.mark.parametrize("version", [2, 3])
def test_zarr_arrays_of_a_group(tmp_path, version):
    data = weather(shape=(2, 3, 4))
    data.to_zarr(store := tmp_path / "a.zarr", consolidated=False, zarr_format=version)
    assert_same(sidr.open(store / "tas"), data.drop_vars(data.coords).drop_attrs(deep=False))
    for name, values in ("b", VALUES[:5]), ("a", VALUES):
        zarr.open_group(store).create_array(name, data=values)
    dataset = sidr.open(store)
    assert (dataset.a.dims, dataset.b.dims) == (("dim_0", "dim_1"), ("dim_0_5", "dim_1"))


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_ome_zarr_levels(tmp_path, version):
    axes = [{"name": name, "type": "space"} for name in "yx"]
    image = {"multiscales": [{"axes": axes, "datasets": [{"path": "0"}, {"path": "1"}]}]}
    attrs, zarr_format = (image, 2) if version == "0.4" else ({"ome": image}, 3)
    store = tmp_path / "cells.ome.zarr"
    root = zarr.create_group(store, attributes=attrs, zarr_format=zarr_format)
    levels = {"0": VALUES.astype("u2"), "1": VALUES[::2, ::2].astype("u2")}
    for name, values in levels.items():
        names = {"dimension_names": ("y", "x")} if version == "0.5" else {}
        root.create_array(name, data=values, chunks=(32, 32), fill_value=0, **names)
    for name, dataset in (
        ("0", sidr.open(store)),
        ("1", sidr.open(store / "1")),
        ("1", sidr.open(store, group="1")),
    ):
        assert_same(dataset.drop_attrs(), xr.Dataset({name: (("y", "x"), levels[name])}))
        np.testing.assert_array_equal(read_in_place(dataset[name]), levels[name])
