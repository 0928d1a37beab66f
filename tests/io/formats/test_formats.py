"""Every layout gives the bytes that its library's own reader gives."""

import itertools
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

import dask_sidr as sidr
from dask_sidr.io.read import codecs, reader
from tests.io.samples import (
    LAYOUTS,
    assert_same,
    by_xarray,
    loaded,
    read_in_place,
    source_of,
    weather,
    write,
)

PACKED = {"dtype": "i2", "scale_factor": np.float32(0.01), "add_offset": np.float32(280)}


def random_box(rng, shape):
    ends = [sorted(rng.choice(n + 1, 2, replace=False).tolist()) for n in shape]
    return tuple(slice(*pair) for pair in ends)


@pytest.mark.parametrize("encoding", [{}, {**PACKED, "_FillValue": -32768}, {"dtype": "f8"}])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_box_of_any_layout(tmp_path, layout, encoding):
    if layout.startswith("v") and "scale_factor" in encoding:
        encoding = {**encoding, "scale_factor": 0.01, "add_offset": 280.0}
    path = write(weather(), tmp_path / "données [v2] 1", layout, **encoding)
    dataset, expected = sidr.open(path), by_xarray(path)
    assert_same(dataset, expected)
    rng = np.random.default_rng(0)
    with source_of(dataset.tas.data).reader() as read:
        for box in (random_box(rng, expected.tas.shape) for _ in range(12)):
            assert read(box).tobytes() == expected.tas.values[box].tobytes()


def test_boxes_of_a_variable_larger_than_the_staging_buffers(tmp_path):
    data = weather(shape=(3, 70, 5000)).assign(other=("time", np.arange(3, dtype="i2")))
    path = write(data, tmp_path / "a.nc", **PACKED, _FillValue=-1)
    expected, tas, rng = by_xarray(path).tas.values, sidr.open(path).tas, np.random.default_rng(1)
    with source_of(tas.data).reader() as read:
        for box in (random_box(rng, expected.shape) for _ in range(25)):
            assert read(box).tobytes() == expected[box].tobytes()
    np.testing.assert_array_equal(read_in_place(tas[:, ::-3, 1::7]), expected[:, ::-3, 1::7])


@pytest.mark.parametrize("layout", ["classic", "tiny-chunks", "v3-zstd"])
def test_steps_and_lists_of_a_grid_of_files_in_small_slabs(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(reader, "SLAB_CELLS", 300)
    monkeypatch.setattr(reader, "_GAP_CELLS", 500)
    data, rng = weather(), np.random.default_rng(0)
    for n, (time, x) in enumerate(itertools.product(np.s_[:4, 4:5, 5:], np.s_[:41, 41:])):
        tile = data.isel(time=time, x=x)
        write(tile, tmp_path / str(n), layout, **({"dtype": "f8"} if n % 2 else {}))
    whole = source_of(sidr.open(tmp_path / "*").tas.data)
    for _ in range(30):
        steps = tuple(slice(None, None, int(step)) for step in rng.choice([1, 1, -1, 3, -4], 3))
        source, expected = whole.select(steps), data.tas.values[steps]
        lists = [np.flatnonzero(rng.random(n) < rng.choice([0.3, 1])) for n in source.shape]
        with source.reader() as read:
            np.testing.assert_array_equal(read(lists), expected[np.ix_(*lists)])
        np.testing.assert_array_equal(source.load(), expected)


CODINGS = [
    ("i1", {"_Unsigned": "true"}),
    ("i1", {"_Unsigned": "true", "_FillValue": -1}),
    ("i2", {"_Unsigned": "true", "_FillValue": -2, "scale_factor": np.float32(0.3)}),
    ("u2", {"_Unsigned": "false", "_FillValue": 65535, "add_offset": 0.1}),
    ("i2", {"_FillValue": 1, "missing_value": np.array([2, 3], "i2"), "scale_factor": 0.1}),
    ("i2", {"scale_factor": np.float32(-0.7)}),
    ("i2", {"scale_factor": np.float32(0.7), "add_offset": 1e-3}),
    ("i2", {"scale_factor": np.int16(3)}),
    ("i2", {"_FillValue": 3}),
    ("i4", {"_FillValue": 3, "scale_factor": np.float32(0.1), "add_offset": np.float32(7)}),
    ("i8", {"missing_value": 3}),
    ("u8", {}),
    ("f4", {"_FillValue": 2, "missing_value": np.float32(3)}),
    ("f4", {"_FillValue": 2, "scale_factor": 0.1}),
    ("f8", {"_FillValue": 2, "scale_factor": np.float32(0.1)}),
    ("f8", {"_FillValue": 2, "units": "hours since 2000-01-01"}),
    ("i4", {"units": "days since 2000-01-01", "calendar": "360_day"}),
    ("i4", {"units": "hours", "dtype": "timedelta64[s]"}),
    ("i1", {"dtype": "bool"}),
]


@pytest.mark.filterwarnings("ignore:variable .* has multiple fill values")
@pytest.mark.parametrize("kind", ["NETCDF3_64BIT_DATA", "NETCDF4"])
def test_cf_decoding(tmp_path, kind):
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=kind) as file:
        file.createDimension("x", 200)
        for n, (dtype, attrs) in enumerate(CODINGS):
            variable = file.createVariable(f"v{n}", dtype, "x", fill_value=attrs.get("_FillValue"))
            variable.set_auto_maskandscale(False)
            variable[:] = np.arange(-100, 100).astype(dtype)
            variable.setncatts({k: v for k, v in attrs.items() if k != "_FillValue"})
    assert_same(sidr.open(tmp_path / "a.nc"), by_xarray(tmp_path / "a.nc"))


def test_missing_cells_of_a_count_of_days_are_nan(tmp_path):
    days = xr.Dataset({"frost": ("x", [3.0, np.nan], {"units": "days"})})
    days.to_netcdf(tmp_path / "a.nc", encoding={"frost": {"dtype": "i2", "_FillValue": -1}})
    np.testing.assert_array_equal(sidr.open(tmp_path / "a.nc").frost, [3, np.nan])


@pytest.mark.parametrize("layout", ["classic", "chunked", "v2-blosc"])
def test_strings_scalars_and_bounds(tmp_path, layout):
    data = weather().assign(crs=np.int32(4), label=("x", [f"é{n}" for n in range(53)]))
    data["code"] = "time", np.array([b"a" * (n % 3 + 1) for n in range(11)])
    data["time_bnds"] = ("time", "nv"), np.stack([data.time.values, data.time.values], 1)
    data.time.attrs["bounds"], data.time.encoding["units"] = "time_bnds", "days since 1999-01-01"
    path = write(data.assign_coords(height=2.0), tmp_path / "a", layout)
    assert_same(sidr.open(path), by_xarray(path))
    for options in {"decode_times": False}, {"decode_coords": "all", "drop_variables": "code"}:
        assert_same(sidr.open(path, **options), by_xarray(path, **options))
    assert sidr.open(path).chunks["time"] == (11,)


def test_a_lone_record_variable_is_not_padded(tmp_path):
    data = xr.Dataset({"tas": (("time", "x"), np.arange(15, dtype="i1").reshape(5, 3))})
    assert_same(sidr.open(write(data, tmp_path / "a.nc")), data)


@pytest.mark.parametrize("layout", ["classic", "zlib", "v3-zstd"])
def test_empty_dimension(tmp_path, layout):
    path = write(weather().isel(time=slice(0)), tmp_path / "a", layout)
    assert_same(sidr.open(path), by_xarray(path))


@pytest.mark.parametrize("chunks", [(1, 5), (1, 6000)])
def test_netcdf4_chunks_and_records_that_were_never_written(tmp_path, chunks):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("t", None)
        file.createDimension("x", 6000)
        for name, row in ("gappy", 2), ("short", 0):
            options = {"zlib": True, "chunksizes": chunks, "fill_value": -9, "endian": "big"}
            file.createVariable(name, ">f4", ("t", "x"), **options)[row, :10] = np.arange(10)
        file.createVariable("unwritten", "i2", "x")
        file.createGroup("g").createVariable("inner", "f4", "x")[:] = np.arange(6000)
    assert_same(sidr.open(tmp_path / "a.nc"), by_xarray(tmp_path / "a.nc"))
    assert_same(sidr.open(tmp_path / "a.nc", group="/g"), by_xarray(tmp_path / "a.nc", group="g"))


def test_netcdf4_with_a_filter_that_only_netcdf_has(tmp_path):
    path = write(weather(), tmp_path / "a.nc", "chunked", compression="zstd")
    assert_same(sidr.open(path), by_xarray(path))


@pytest.mark.parametrize("layout", ["v2-blosc", "v3-zstd", "v3-sharded"])
def test_missing_zarr_chunks_are_fill(tmp_path, layout):
    data = weather()
    data.tas[:8, :30] = data.tas[8:] = np.nan
    path = write(data, tmp_path / "a.zarr", layout)
    array = zarr.open_array(path / "tas")
    assert array.nchunks_initialized < array.nchunks
    assert_same(sidr.open(path), data)


def test_plain_hdf5(tmp_path):
    values = np.arange(24000).reshape(120, 200)
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["linked"] = values + 1
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        file["a/b/big_endian"] = values.astype(">f8")
        file["a/b/half"] = (values % 99).astype("f2")
        file["a/b/linked"] = h5py.ExternalLink("other.h5", "linked")
        file.create_dataset("a/b/lzf", data=values, compression="lzf", chunks=(50, 200))
        file.create_dataset("a/b/gzip", data=values.astype(">i4"), compression=1, chunks=(50, 200))
    dataset = loaded(sidr.open(tmp_path / "a.h5", group="a/b"))
    with h5py.File(tmp_path / "a.h5") as file:
        assert set(dataset) == set(file["a/b"])
        for name, stored in file["a/b"].items():
            np.testing.assert_array_equal(dataset[name], stored[...])
    with pytest.raises(sidr.SidrError, match=r"group='c'.*a\.h5.*\['a'\]"):
        sidr.open(tmp_path / "a.h5", group="c")


def test_fits_cube_and_extension(tmp_path):
    fits = pytest.importorskip("astropy.io.fits")
    cube = np.random.default_rng(0).integers(0, 65535, (2, 600, 500)).astype("u2")
    error = fits.ImageHDU(np.arange(12.0).reshape(3, 4), name="ERR")
    fits.HDUList([fits.PrimaryHDU(cube), error]).writeto(tmp_path / "a.fits")
    dataset = loaded(sidr.open(tmp_path / "a.fits"))
    assert (dataset.image.dims, dataset.image.dtype) == (("z", "y", "x"), cube.dtype)
    np.testing.assert_array_equal(dataset.image, cube)
    np.testing.assert_array_equal(dataset.err, error.data)


@pytest.mark.parametrize(
    ("start", "module", "extra"),
    [(b"GRIB\0\0\0\2", "cfgrib", "grib"), (b"SIMPLE  =", "astropy.io", "fits")],
)
def test_missing_extra_is_named(tmp_path, monkeypatch, start, module, extra):
    (tmp_path / "a").write_bytes(start)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"dask-sidr\[{extra}\]") as refusal:
        sidr.open(tmp_path / "a")
    assert isinstance(refusal.value, sidr.SidrError)


@pytest.mark.parametrize("layout", ["zlib", "tiny-chunks", "checksummed"])
def test_eight_threads_on_one_netcdf4_file_beside_xarray(tmp_path, layout):
    data = weather()
    path = write(data, tmp_path / "a.nc", layout)
    with (
        xr.open_dataset(path, engine="netcdf4", cache=False) as other,
        ThreadPoolExecutor(8) as pool,
    ):
        jobs = [lambda: read_in_place(sidr.open(path).tas), lambda: other.tas.values] * 12
        for values in pool.map(lambda job: job(), jobs):
            np.testing.assert_array_equal(values, data.tas)


def test_parts_of_a_chunk_decode_it_once_and_opening_decodes_none(tmp_path, monkeypatch):
    path, calls = write(weather(), tmp_path / "a.nc", "zlib"), []
    decode = codecs.decode_chunk
    monkeypatch.setattr(codecs, "decode_chunk", lambda *args: calls.append(decode(*args)))
    with source_of(sidr.open(path).tas.data).reader() as read:
        assert not calls
        for step in range(9):
            read((slice(step, step + 1), slice(0, 30), slice(0, 40)))
    assert len(calls) == 1


def by_library(path):
    if path.suffix == ".fits":
        image = pytest.importorskip("astropy.io.fits").getdata(path)
        return xr.Dataset({"image": (("y", "x"), image)})
    if path.suffix.startswith(".grib"):
        pytest.importorskip("cfgrib")
        dataset = xr.load_dataset(path, engine="cfgrib", indexpath="")
        return dataset.assign_attrs(history=dataset.history[len("2000-01-01T00:00 ") :])
    if path.suffix == ".hdf":
        return xr.load_dataset(path, engine="h5netcdf", group="dataset1/data1", phony_dims="sort")
    return by_xarray(path)


@pytest.mark.parametrize("pattern", ["*.nc", "*.zarr", "*.hdf", "*.grib*", "*.fits"])
def test_real_files(data_dir, pattern):
    before, paths = os.listdir(data_dir), sorted(data_dir.glob(pattern))
    assert paths
    for path in paths:
        expected = by_library(path)
        dataset = sidr.open(path, group="dataset1/data1" if path.suffix == ".hdf" else None)
        assert all(variable.chunks is not None for variable in dataset.values())
        assert_same(dataset.drop_attrs() if path.suffix == ".fits" else dataset, expected)
    assert os.listdir(data_dir) == before


def test_a_grib_variable_goes_to_workers_without_its_coordinates(data_dir):
    pytest.importorskip("cfgrib")
    t2m = sidr.open(data_dir / "lambert.grib2").t2m
    assert len(pickle.dumps(t2m.data)) < t2m.latitude.nbytes / 10
