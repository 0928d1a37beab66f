"""The reference queries. Their inputs have a shape and chunks, but no data to read."""

import tempfile
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import dask.array as da
import xarray as xr
import zarr

import dask_sidr as sidr


@dataclass(frozen=True)
class Grid:
    """A float32 array, in chunks. With ``stored`` it is a Zarr store that maps read in place."""

    sizes: dict[str, int]
    chunks: dict[str, int]
    frequency: str = "D"
    stored: bool = False

    def __str__(self):
        sizes = ", ".join(f"{dim} {n}" for dim, n in self.sizes.items())
        chunks = " x ".join(map(str, self.chunk_shape))
        return f"{sizes}; {'Zarr' if self.stored else 'Dask'} chunks of {chunks}"

    @property
    def chunk_shape(self):
        return tuple({**self.sizes, **self.chunks}.values())

    def lazy(self):
        data = da.zeros(tuple(self.sizes.values()), dtype="f4", chunks=self.chunk_shape)
        time = xr.date_range("1991-01-01", periods=self.sizes["time"], freq=self.frequency)
        return xr.DataArray(data, {"time": time}, tuple(self.sizes), name="v")

    @contextmanager
    def opened(self):
        if not self.stored:
            yield self.lazy()
            return
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "empty.zarr")
            lazy = self.lazy()
            lazy.coords.to_dataset().to_zarr(path, zarr_format=3, consolidated=False)
            layout = {"shape": lazy.shape, "chunks": self.chunk_shape, "dtype": lazy.dtype}
            zarr.create_array(path, name="v", dimension_names=lazy.dims, **layout)
            yield sidr.open(path).v


@dataclass(frozen=True)
class Reference:
    """A query. A ``small`` one also gets a picture, and its dependencies are listed."""

    title: str
    grid: Grid
    query: Callable
    small: bool = False


WIND = Grid({"time": 7200, "lat": 360, "lon": 720, "lev": 50}, {"time": 3}, "h")
WIND_TILES = {"time": 2, "lat": 36, "lon": 36, "lev": 10}
DAILY = Grid({"time": 10958, "lat": 120, "lon": 240}, {"time": 100}, stored=True)
REANALYSIS = Grid({"time": 87660, "lat": 721, "lon": 1440}, {"time": 1}, "h", stored=True)
YEAR = Grid({"time": 365, "lat": 360, "lon": 720}, {"time": 20})
PATCHES = Grid({"time": 336, "lat": 720, "lon": 1440}, {"time": 48, "lat": 240})

REFERENCES = {
    "paper-query-1": Reference(
        "SIDR's Query 1: the median of 2 x 36 x 36 x 10 tiles, in 528 keyblocks",
        WIND,
        lambda v: sidr.query(v, WIND_TILES, keyblocks=528).median(),
    ),
    "paper-query-2": Reference(
        "SIDR's Query 2: the cells above 3, in 176 keyblocks",
        WIND,
        lambda v: sidr.query(v, keyblocks=176).filter(above=3),
    ),
    "monthly-quantile": Reference(
        "The 0.95 quantile of each month",
        DAILY,
        lambda v: sidr.query(v, time="MS").quantile(0.95),
    ),
    "climatology": Reference(
        "The mean by day of year",
        DAILY,
        lambda v: sidr.query(v, time=sidr.Cycle("dayofyear")).mean(),
    ),
    "windowed-percentile": Reference(
        "The 0.9 quantile by day of year, with a window of 5",
        DAILY,
        lambda v: sidr.query(v, time=sidr.Cycle("dayofyear", 5)).quantile(0.9),
    ),
    "record-median": Reference(
        "The median over all time",
        DAILY,
        lambda v: sidr.query(v, time=...).median(),
    ),
    "record-median-64mib": Reference(
        "The median over all time, with memory='64MiB'",
        DAILY,
        lambda v: sidr.query(v, time=..., memory="64MiB").median(),
    ),
    "record-median-tiled": Reference(
        "The median over all time, from chunks that are long in time",
        Grid(DAILY.sizes, {"lat": 15, "lon": 20}, stored=True),
        lambda v: sidr.query(v, time=...).median(),
    ),
    "hot-days": Reference(
        "Two stages: daily maxima of ten years of hours, then their 0.9 quantile by month",
        REANALYSIS,
        lambda v: sidr.query(sidr.query(v, time="D").max(), time="MS").quantile(0.9),
    ),
    "small-tiles": Reference(
        "Means of 7 x 5 tiles, which cross the chunks in time",
        PATCHES,
        lambda v: sidr.query(v, time=7, lat=5, keyblocks=12).mean(),
        small=True,
    ),
    "small-months": Reference(
        "The median of each month",
        YEAR,
        lambda v: sidr.query(v, time="MS", keyblocks=12).median(),
        small=True,
    ),
    "small-rolling": Reference(
        "A centred rolling mean of 31 steps",
        YEAR,
        lambda v: sidr.query(v, time=sidr.Rolling(31, center=True), keyblocks=12).mean(),
        small=True,
    ),
    "small-gaps": Reference(
        "The maximum of 10 steps in every 90; the chunks in between are not read",
        YEAR,
        lambda v: sidr.query(v, time=sidr.Tiles(10, 90), boundary="trim", keyblocks=4).max(),
        small=True,
    ),
}
