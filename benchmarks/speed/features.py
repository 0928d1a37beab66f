"""One query of every kind, as Python, as unchanged xarray code and as a command."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

import dask_sidr as sidr
from benchmarks.speed.regridding import tiling_polygons

_HOT = 296
_BASELINE = {"time": slice("2001", "2003")}
_TARGET = xr.Dataset(coords={"lat": np.arange(-87.5, 90, 5), "lon": np.arange(2.5, 360, 5)})
_PLACES = np.random.default_rng(7).uniform((-80, -170), (80, 170), (500, 2)).round(2)
_STATIONS = pd.DataFrame(_PLACES, pd.Index([f"s{n}" for n in range(500)], name="station"))
_STATIONS.columns = ["lat", "lon"]


@dataclass(frozen=True)
class Feature:
    """``ours`` and ``unchanged`` take the opened Dataset, and ``command`` has ``run``'s options.

    A command finds the files of ``write_operands`` in ``{folder}``.
    """

    ours: Callable
    command: str = ""
    unchanged: Callable | None = None


def write_operands(folder):
    """Write the files that the commands name."""
    _TARGET.to_netcdf(folder / "grid.nc")
    _STATIONS.to_csv(folder / "stations.csv")
    tiling_polygons().reset_index(names="number").to_file(folder / "shapes.geojson")


def _monthly(array):
    return sidr.query(array, time="MS")


def _months(ds):
    return sidr.query(ds.v, time=sidr.Cycle("month"))


def _series(ds):
    return sidr.query(ds.v, time=...)


def _roughness(series):
    return np.abs(np.diff(series)).mean(-1)


def _standardised(series, axis):
    return (series - series.mean(axis, keepdims=True)) / series.std(axis, keepdims=True)


def _at_points(ds):
    places = {name: xr.DataArray(_STATIONS[name].values, dims="point") for name in _STATIONS}
    return ds.v.sel(places, method="nearest")


def _spells(ds):
    return sidr.query((ds.v > _HOT).where(ds.v.notnull()), time="YS").runs("longest")


def _exceeding(ds):
    hot = sidr.query(ds.v, time=sidr.Cycle("dayofyear", 5)).exceeds(0.9, _BASELINE)
    return sidr.query(hot, time="YS").sum()


def _regridded(ds):
    return _monthly(sidr.query(ds.v, sidr.Weights.regrid(ds, _TARGET)).mean()).max()


def _correlation(ds):
    return sidr.query(ds.v, lat=..., lon=...).corr(ds.pattern, weights=ds.area)


FEATURES = {
    "mean": Feature(
        lambda ds: _monthly(ds.v).mean(),
        "--var v --over time=MS --op mean",
        lambda ds: ds.v.resample(time="MS").mean(),
    ),
    "quantile": Feature(
        lambda ds: _series(ds).quantile(0.9),
        "--var v --over time=all --op quantile:0.9",
        lambda ds: ds.v.quantile(0.9, "time"),
    ),
    "rolling": Feature(
        lambda ds: sidr.query(ds.v, time=sidr.Rolling(15)).mean(),
        "--var v --over time=rolling:15 --op mean",
        lambda ds: ds.v.rolling(time=15).mean(),
    ),
    "anomaly": Feature(
        lambda ds: _months(ds).anomaly(),
        "--var v --over time=month --op anomaly",
        lambda ds: ds.v.groupby("time.month") - ds.v.groupby("time.month").mean(),
    ),
    "filter": Feature(
        lambda ds: sidr.query(ds.v).filter(above=301), "--var v --op filter:above=301"
    ),
    "rechunk": Feature(
        lambda ds: sidr.rechunk(ds.v, time=-1, lon=12, lat=-1),
        "--var v --chunks time=-1,lon=12,lat=-1",
    ),
    "apply": Feature(
        lambda ds: _series(ds).apply(_roughness),
        unchanged=lambda ds: xr.apply_ufunc(
            _roughness, ds.v.chunk(time=-1), input_core_dims=[["time"]], dask="parallelized"
        ),
    ),
    "transform": Feature(
        lambda ds: _months(ds).transform(_standardised, dtype="f4", vectorized=True)
    ),
    "cumsum": Feature(
        lambda ds: sidr.query(ds.v, time="YS").cumsum(), "--var v --over time=YS --op cumsum"
    ),
    "runs": Feature(_spells, f"--expr v=v>{_HOT} --over time=YS --op runs:longest"),
    "events": Feature(
        lambda ds: sidr.query(ds.v > _HOT, time=...).events(3, of=ds.v),
        f"--expr hot=v>{_HOT} --over time=all --op events:3:of=v",
    ),
    "exceeds": Feature(
        _exceeding,
        "--var v --over time=dayofyear:5 --op exceeds:0.9:baseline=time=2001..2003 "
        "--then --over time=YS --op sum",
    ),
    "regridding": Feature(_regridded, "--var v --regrid {folder}/grid.nc --over time=MS --op max"),
    "polygons": Feature(
        lambda ds: sidr.query(ds.v, sidr.Weights.polygons(ds, tiling_polygons())).mean(),
        "--var v --by region={folder}/shapes.geojson:number --op mean",
    ),
    "stations": Feature(
        lambda ds: sidr.query(ds.v, sidr.Weights.regrid(ds, _STATIONS, "bilinear")).mean(),
        "--var v --at {folder}/stations.csv",
    ),
    "points": Feature(
        lambda ds: _monthly(_at_points(ds)).mean(),
        unchanged=lambda ds: _at_points(ds).resample(time="MS").mean(),
    ),
    "weighted corr": Feature(
        _correlation, "--var v --over lat=all --over lon=all --op corr:other=pattern:weights=area"
    ),
}
