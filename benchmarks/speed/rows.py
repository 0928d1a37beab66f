"""The eleven queries, each in our words and in every formulation of the peer that we know."""

from collections.abc import Callable
from dataclasses import dataclass, field

import dask
import numpy as np
import xarray as xr

import dask_sidr as sidr


@dataclass(frozen=True)
class Peer:
    """``query`` runs on xarray's own lazy array, opened with ``chunks`` and under ``options``."""

    query: Callable
    chunks: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Row:
    """``select`` narrows the input on both sides. ``cdo`` is the same query in CDO's words."""

    title: str
    dataset: str
    ours: Callable
    peers: dict[str, Peer]
    select: dict = field(default_factory=dict)
    cdo: str = ""
    own_chunks: dict = field(default_factory=dict)
    # A difference of two float32 numbers near 285 is no more exact than they are.
    atol: float = 1e-6
    # The ending of the output, if each side writes its result and does not bring it to the client.
    into: str = ""
    encoding: dict | None = None


NO_FLOX = {"use_flox": False}
PLAIN = {"use_flox": False, "use_numbagg": False, "use_bottleneck": False}
TILES = {"time": 2, "lat": 36, "lon": 36, "lev": 10}
WEEKS = {"time": 7, "lat": 5}


def by_period(frequency, array):
    return array.chunk(time=xr.groupers.TimeResampler(frequency))


def grouped(query, frequency):
    """With and without flox, on the stored chunks and on chunks aligned by hand."""
    return {
        "flox": Peer(query),
        "flox, aligned": Peer(lambda v: query(by_period(frequency, v))),
        "no flox": Peer(query, options=NO_FLOX),
        "no flox, aligned": Peer(lambda v: query(by_period(frequency, v)), options=NO_FLOX),
    }


def _hits_by_chunk(array):
    def hits(chunk):
        found = np.flatnonzero(chunk > 3)
        return found, chunk.ravel()[found]

    parts = [dask.delayed(hits)(chunk) for chunk in array.data.to_delayed().ravel()]
    return dask.delayed(lambda parts: np.concatenate([values for _, values in parts]))(parts)


def _percentile_doy(array):
    from xclim.core.calendar import percentile_doy

    return percentile_doy(array, window=5, per=90).squeeze("percentiles")


def _rolling(statistic):
    def query(v):
        return getattr(v.rolling(time=31, center=True), statistic)().sum("time")

    return {"default": Peer(query), "no accelerators": Peer(query, options=PLAIN)}


def _sliding(statistic):
    window = sidr.Rolling(31, center=True)
    return lambda v: sidr.query(getattr(sidr.query(v, time=window), statistic)(), time=...).sum()


ROWS = {
    1: Row(
        "wind: median of 2 x 36 x 36 x 10 tiles",
        "wind",
        lambda v: sidr.query(v, TILES).median(),
        {
            "np.median, aligned": Peer(lambda v: v.coarsen(TILES).reduce(np.median), {"time": 2}),
            "np.median, small chunks": Peer(
                lambda v: v.coarsen(TILES).reduce(np.median), {"time": 2, "lat": 72}
            ),
            "median, aligned": Peer(lambda v: v.coarsen(TILES).median(), {"time": 2}),
        },
        own_chunks={"time": 2},
    ),
    2: Row(
        "daily: mean of 7 x 5 x 1 tiles",
        "daily",
        lambda v: sidr.query(v, WEEKS, boundary="trim").mean(),
        {
            "stored chunks": Peer(lambda v: v.coarsen(WEEKS, boundary="trim").mean()),
            "aligned": Peer(lambda v: v.coarsen(WEEKS, boundary="trim").mean(), {"time": 700}),
        },
    ),
    3: Row(
        "daily: monthly mean",
        "daily",
        lambda v: sidr.query(v, time="MS").mean(),
        grouped(lambda v: v.resample(time="MS").mean(), "YS"),
        cdo="monmean",
    ),
    4: Row(
        "daily: monthly quantile 0.95",
        "daily",
        lambda v: sidr.query(v, time="MS").quantile(0.95),
        {
            "flox": Peer(lambda v: v.resample(time="MS").quantile(0.95)),
            "flox, aligned": Peer(lambda v: by_period("QS", v).resample(time="MS").quantile(0.95)),
            "no flox, aligned": Peer(
                lambda v: by_period("MS", v).resample(time="MS").quantile(0.95), options=NO_FLOX
            ),
        },
    ),
    5: Row(
        "hourly: daily mean",
        "hourly",
        lambda v: sidr.query(v, time="D").mean(),
        {
            "flox": Peer(lambda v: v.resample(time="D").mean()),
            "flox, aligned": Peer(lambda v: v.resample(time="D").mean(), {"time": 24}),
            "no flox, aligned": Peer(lambda v: v.resample(time="D").mean(), {"time": 24}, NO_FLOX),
        },
        cdo="daymean",
        own_chunks={"time": 24},
    ),
    6: Row(
        "wind: cells above 3",
        "wind",
        lambda v: sidr.query(v).filter(above=3),
        {f"flatnonzero, {n}-step chunks": Peer(_hits_by_chunk, {"time": n}) for n in (1, 2)},
        own_chunks={"time": 1},
    ),
    7: Row(
        "daily: mean by day of year",
        "daily",
        lambda v: sidr.query(v, time=sidr.Cycle("dayofyear")).mean(),
        grouped(lambda v: v.groupby("time.dayofyear").mean(), "YS"),
        cdo="ydaymean",
    ),
    8: Row(
        "daily: quantile 0.9 over all time",
        "daily",
        lambda v: sidr.query(v, time=...).quantile(0.9),
        {
            "rechunked": Peer(lambda v: v.chunk(time=-1, lat=10).quantile(0.9, "time")),
            "rechunked in time alone": Peer(lambda v: v.chunk(time=-1).quantile(0.9, "time")),
            "rechunked, no accelerators": Peer(
                lambda v: v.chunk(time=-1, lat=10).quantile(0.9, "time"), options=PLAIN
            ),
        },
    ),
    9: Row(
        "daily: rolling mean of 31",
        "daily",
        _sliding("mean"),
        _rolling("mean"),
        cdo="timsum -runmean,31",
    ),
    10: Row(
        "daily, 1,000 days: rolling median of 31",
        "daily",
        _sliding("median"),
        _rolling("median"),
        select={"time": slice(1000)},
        cdo="timsum -runpctl,50,31 -seltimestep,1/1000",
    ),
    11: Row(
        "daily, 30 rows: quantile 0.9 by day of year, window 5",
        "daily",
        lambda v: sidr.query(v, time=sidr.Cycle("dayofyear", 5, "interpolate")).quantile(
            0.9, method="median_unbiased"
        ),
        {"xclim": Peer(_percentile_doy)},
        select={"lat": slice(45, 75)},
    ),
}
