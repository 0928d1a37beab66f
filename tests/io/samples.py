"""Small files in every layout, and the ways that tests read them."""

import warnings

import numpy as np
import pandas as pd
import xarray as xr
from zarr.codecs import BloscCodec, BytesCodec, GzipCodec, TransposeCodec

from dask_sidr.expression.nodes import View
from dask_sidr.expression.tracing import trace
from dask_sidr.io.read.stored import StoredSource
from dask_sidr.positions import as_indexer

ZLIB = {"zlib": True, "shuffle": True}
CHUNKS = (4, 30, 40)
NETCDF = {
    "classic": ("NETCDF3_CLASSIC", {}),
    "offset64": ("NETCDF3_64BIT_OFFSET", {}),
    "cdf5": ("NETCDF3_64BIT_DATA", {}),
    "contiguous": ("NETCDF4", {"contiguous": True}),
    "chunked": ("NETCDF4", {"chunksizes": (9, 30, 40)}),
    "zlib": ("NETCDF4", {**ZLIB, "chunksizes": (9, 30, 40)}),
    "zlib-unshuffled": ("NETCDF4", {"zlib": True, "shuffle": False, "chunksizes": CHUNKS}),
    "tiny-chunks": ("NETCDF4", {**ZLIB, "chunksizes": (2, 9, 11)}),
    "checksummed": ("NETCDF4", {**ZLIB, "fletcher32": True, "chunksizes": CHUNKS}),
}
ZARR = {
    "v2-blosc": (2, {}),
    "v2-raw": (2, {"compressors": None}),
    "v3-zstd": (3, {}),
    "v3-gzip-big-endian": (3, {"compressors": GzipCodec(), "serializer": BytesCodec(endian="big")}),
    "v3-sharded": (3, {"compressors": BloscCodec(), "shards": (8, 60, 40)}),
    "v3-transposed": (3, {"filters": TransposeCodec(order=(2, 0, 1))}),
}
LAYOUTS = [*NETCDF, *ZARR]


def source_of(array):
    """The stored data that a Dask array is, if it is an opened variable, sliced or transposed."""
    view = trace(array.dask, array.name, array.dtype, array.chunks)
    if not (isinstance(view, View) and isinstance(view.source, StoredSource)) or None in view.axes:
        return None
    if not all(isinstance(along, range) for along in view.positions):
        return None
    index = [as_indexer(at) if a in view.axes else at[0] for a, at in enumerate(view.positions)]
    return view.source.select(index).transpose([sorted(view.axes).index(a) for a in view.axes])


def weather(start="2000-01-01", shape=(11, 37, 53), seed=0, calendar=None):
    values = np.random.default_rng(seed).normal(280, 5, shape).astype("f4")
    values[values > 288] = np.nan
    if calendar:
        time = xr.date_range(start, periods=shape[0], calendar=calendar, use_cftime=True)
    else:
        time = pd.date_range(start, periods=shape[0], unit="ns")
    coords = {"time": time, "y": np.linspace(60, 20, shape[1]), "x": np.arange(shape[2]) * 2.0}
    return xr.Dataset({"tas": (("time", "y", "x"), values, {"units": "K"})}, coords, {"id": "é"})


def write(dataset, path, layout="classic", **encoding):
    if layout in ZARR:
        version, storage = ZARR[layout]
        encoding = {"tas": {"chunks": CHUNKS, **storage, **encoding}}
        dataset.to_zarr(path, mode="w", zarr_format=version, consolidated=False, encoding=encoding)
    else:
        kind, storage = NETCDF[layout]
        records = [] if layout == "contiguous" else ["time"]
        encoding = {"tas": {**storage, **encoding}}
        dataset.to_netcdf(
            path, format=kind, engine="netcdf4", unlimited_dims=records, encoding=encoding
        )
    return path


def by_xarray(path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return xr.load_dataset(path, engine="zarr" if path.is_dir() else "netcdf4", **options)


def loaded(dataset):
    return dataset.compute(scheduler="sync")


def assert_same(found, expected):
    """Identical in labels, attributes, values and types."""
    found = loaded(found)
    xr.testing.assert_identical(found, expected)
    for name, variable in expected.variables.items():
        assert found[name].dtype == variable.dtype.newbyteorder("="), name


def read_in_place(variable):
    source = source_of(variable.data)
    with source.reader() as read:
        return read(tuple(slice(0, n) for n in source.shape)).copy()
