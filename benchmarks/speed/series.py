"""Work that needs each cell's whole series, from data stored as maps, with its peers."""

import numpy as np

import dask_sidr as sidr
from benchmarks.speed.rows import Peer, Row, by_period

_SERIES_CHUNKS = {"time": -1, "lat": 10, "lon": 20}


def _degree_days_date(v):
    warmth = sidr.query((v - 283).clip(min=0), time="YS").cumsum()
    dates = sidr.query(warmth > 500, time="YS").runs("start")
    return (dates - dates.time) / np.timedelta64(1, "D") + 1


def _xclims_degree_days_date(v):
    from xclim.indicators.atmos import degree_days_exceedance_date

    # The bare computation, without the indicator's checks and its mask of missing values.
    return degree_days_exceedance_date.compute(v.assign_attrs(units="K"), "283 K", "500 K days")


SERIES = {
    21: Row(
        "daily: rechunk to all time x 10 x 20, into Zarr",
        "daily",
        lambda v: sidr.rechunk(v, _SERIES_CHUNKS),
        {"Dask's `rechunk`": Peer(lambda v: v.chunk(_SERIES_CHUNKS))},
        atol=0,
        into_zarr=True,
    ),
    24: Row(
        "daily: the day on which each year passes 500 degree days above 283",
        "daily",
        _degree_days_date,
        {
            "xclim": Peer(_xclims_degree_days_date),
            "xclim, aligned": Peer(lambda v: _xclims_degree_days_date(by_period("YS", v))),
        },
        # xclim adds up in float32, so a sum within rounding of the limit may pass a day apart.
        atol=1,
    ),
}
