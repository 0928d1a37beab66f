"""The benchmark's inputs, generated from a seed on first use."""

import shutil
from functools import cache
from pathlib import Path

import dask.array as da
import netCDF4
import numpy as np
import pandas as pd
import xarray as xr
import zarr

NAMES = {"wind": "wind.nc", "daily": "daily.zarr", "hourly": "hourly.nc", "flow": "flow.zarr"}
VARIANTS = {
    "packed": "daily-packed.nc",
    "time-last": "daily-time-last.zarr",
    "long-chunks": "daily-long-chunks.zarr",
    "small-files": "daily-small-files",
    "untuned": "untuned.nc",
}


def path_of(name, folder, scale=1.0):
    """The dataset's path, with ``scale`` times the record's length."""
    path = Path(folder) / f"x{scale:g}" / {**NAMES, **VARIANTS}[name]
    if not path.exists():
        draft = path.with_name("draft-" + path.name)
        shutil.rmtree(draft, ignore_errors=True)
        draft.parent.mkdir(parents=True, exist_ok=True)
        _WRITERS[name](draft, scale)
        draft.rename(path)
    return path


def _grid(n_lat, n_lon):
    return {"lat": np.linspace(-89.5, 89.5, n_lat), "lon": np.arange(n_lon) * 360 / n_lon}


def _by_step(path, file_format, coords, step, **storage):
    """Write the variable ``v`` one time step after another."""
    xr.Dataset(coords=coords).to_netcdf(path, format=file_format, unlimited_dims=["time"])
    with netCDF4.Dataset(path, "a") as file:
        variable = file.createVariable("v", "f4", tuple(coords), **storage)
        for t in range(len(coords["time"])):
            variable[t] = step(t)


def _wind(path, scale):
    rng = np.random.default_rng(1)
    time = pd.date_range("2000-01-01", periods=2 * max(round(12 * scale), 1), freq="h")
    coords = {"time": time, **_grid(360, 720), "lev": np.arange(50)}
    _by_step(path, "NETCDF3_64BIT", coords, lambda t: rng.standard_normal((360, 720, 50), "f4"))


def _hourly(path, scale):
    rng = np.random.default_rng(3)
    time = pd.date_range("2000-01-01", periods=round(960 * scale), freq="h")
    coords = {"time": time, **_grid(361, 720)}
    lat, lon = np.deg2rad(coords["lat"])[:, None], np.deg2rad(coords["lon"])

    def step(t):
        smooth = 260 + 35 * np.cos(lat) + 5 * np.sin(lon + 2 * np.pi * t / 24)
        return np.round((smooth + 0.5 * rng.standard_normal(smooth.shape, "f4")) * 512) / 512

    storage = {"zlib": True, "complevel": 1, "shuffle": True, "chunksizes": (1, 361, 720)}
    _by_step(path, "NETCDF4", coords, step, **storage)


def _flow(path, scale):
    time = pd.date_range("2000-01-01", periods=round(480 * scale), freq="h")
    coords = {"time": time, **_grid(361, 720)}
    lat, lon = np.deg2rad(coords["lat"])[:, None], np.deg2rad(coords["lon"])

    def step(hour, seed):
        smooth = 8 * np.cos(2 * lat + seed) + 4 * np.sin(3 * lon + 2 * np.pi * hour[0] / 96)
        noise = np.random.default_rng([seed, hour[0]]).standard_normal(smooth.shape, "f4")
        return (np.round((smooth + noise) * 64) / 64).astype("f4")[None]

    hours, shape = da.arange(len(time), chunks=1), {"new_axis": (1, 2), "chunks": (1, 361, 720)}
    fields = {
        name: (tuple(coords), hours.map_blocks(step, seed, dtype="f4", **shape))
        for name, seed in {"u": 4, "v": 5}.items()
    }
    _to_zarr(xr.Dataset(fields, coords), path)


def regions_of(daily):
    """A map of 200 patches, with NaN in the daily data's corner, on the cells of ``daily``."""
    return _regions().sel(lat=daily.lat, lon=daily.lon)


@cache
def _regions():
    rows, columns = np.indices((120, 240))
    centres = np.random.default_rng(6).random((2, 200)) * [[120], [240]]
    distances = np.hypot(rows[..., None] - centres[0], columns[..., None] - centres[1])
    patches = distances.argmin(-1).astype("f8")
    patches[:30, :60] = np.nan
    return xr.DataArray(patches, _grid(120, 240))


def _daily_values(scale):
    time = pd.date_range("1991-01-01", periods=round(10958 * scale), freq="D")

    def block(day):
        noise = np.random.default_rng([2, day[0]]).standard_normal((len(day), 120, 240), "f4")
        season = (285 + 10 * np.sin(2 * np.pi * day / 365.25)).astype("f4")
        values = np.round((season[:, None, None] + 3 * noise) * 128) / 128
        values[:, :30, :60] = np.nan
        return values

    days = da.arange(len(time), chunks=100)
    data = days.map_blocks(block, new_axis=(1, 2), chunks=(*days.chunks, 120, 240), dtype="f4")
    return xr.Dataset({"v": (("time", "lat", "lon"), data)}, {"time": time, **_grid(120, 240)})


def _to_zarr(dataset, path):
    codec = {name: {"compressors": [zarr.codecs.ZstdCodec()]} for name in dataset}
    dataset.to_zarr(path, zarr_format=3, consolidated=False, encoding=codec)


def _packed(path, scale):
    packing = {"scale_factor": np.float32(1 / 128), "add_offset": np.float32(285)}
    storage = {"zlib": True, "complevel": 1, "shuffle": True, "chunksizes": (100, 120, 240)}
    encoding = {"dtype": "i2", "_FillValue": -32768, **packing, **storage}
    _daily_values(scale).to_netcdf(path, encoding={"v": encoding})


def _small_files(path, scale):
    path.mkdir()
    daily = _daily_values(scale).isel(time=slice(round(1000 * scale))).load()
    for t in range(daily.sizes["time"]):
        daily.isel(time=[t]).to_netcdf(path / f"{t:05}.nc", unlimited_dims=["time"])


def _untuned(path, scale):
    """Ten model years, packed, with longitude first and north on top. ``scale`` thins the grid."""
    rng, n_lat = np.random.default_rng(8), round(90 * scale**0.5)
    time = xr.date_range("2001-01-01 12:00", periods=3650, calendar="noleap", use_cftime=True)
    lat = 90 - (np.arange(n_lat) + 0.5) * 180 / n_lat
    lon = (np.arange(2 * n_lat) + 0.5) * 180 / n_lat - 180
    values = 3 * rng.standard_normal((time.size, lon.size, n_lat), "f4")
    values += 285 + 8 * np.sin(np.arange(time.size, dtype="f4") * 2 * np.pi / 365)[:, None, None]
    values[:, : n_lat // 3, : n_lat // 4] = np.nan
    fields = {
        "v": (("time", "lon", "lat"), values),
        "pattern": (("lat", "lon"), rng.standard_normal((n_lat, lon.size), "f4")),
        "area": (("lat", "lon"), np.outer(np.cos(np.deg2rad(lat)), np.ones(lon.size))),
    }
    packing = {"dtype": "i2", "_FillValue": -32768, "scale_factor": np.float32(1 / 128)}
    chunks = tuple(map(min, (97, 67, 41), values.shape))
    storage = {"add_offset": np.float32(285), "zlib": True, "complevel": 1, "chunksizes": chunks}
    dataset = xr.Dataset(fields, {"time": time, "lon": lon, "lat": lat})
    dataset.to_netcdf(path, encoding={"v": packing | storage})


_WRITERS = {
    "wind": _wind,
    "hourly": _hourly,
    "flow": _flow,
    "daily": lambda path, scale: _to_zarr(_daily_values(scale), path),
    "packed": _packed,
    "time-last": lambda path, scale: _to_zarr(_daily_values(scale).transpose(..., "time"), path),
    "long-chunks": lambda path, scale: _to_zarr(
        _daily_values(scale).chunk(time=-1, lat=15, lon=20), path
    ),
    "small-files": _small_files,
    "untuned": _untuned,
}
