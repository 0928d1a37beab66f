"""Work that needs each cell's whole series, from data stored as maps, with its peers."""

import numpy as np

import dask_sidr as sidr
from benchmarks.speed import functions
from benchmarks.speed.analyses import DAYS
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


def _first_third(v):
    """Ten of the 30 years, and at least the two that a bootstrap needs."""
    years = sorted(set(v.indexes["time"].year))
    return {"time": slice(str(years[0]), str(years[max(len(years) // 3, 2) - 1]))}


def bootstrapped_tx90p(v, baseline):
    hot = sidr.query(v, time=DAYS).exceeds(0.9, baseline, "median_unbiased")
    return sidr.query(hot, time="YS").sum().assign_attrs(units="days")


def _xclims_bootstrapped_tx90p(v):
    from xclim.core.calendar import percentile_doy
    from xclim.indicators.atmos import tx90p

    v = v.assign_attrs(units="K")
    # On Dask arrays, xclim's bootstrap fails unless the dimension of percentiles is kept.
    p90 = percentile_doy(v.sel(_first_third(v)), window=5, per=90)
    return tx90p.compute(v, p90, freq="YS", bootstrap=True).squeeze("percentiles")


SERIES = {
    21: Row(
        "daily: rechunk to all time x 10 x 20, into Zarr",
        "daily",
        lambda v: sidr.rechunk(v, _SERIES_CHUNKS),
        {"Dask's `rechunk`": Peer(lambda v: v.chunk(_SERIES_CHUNKS))},
        atol=0,
        into=".zarr",
    ),
    22: Row(
        "daily: a NumPy function of each cell's series, the mean absolute difference",
        "daily",
        lambda v: sidr.query(v, time=...).apply(functions.roughness, dtype="f4"),
        {"rechunk, `apply_ufunc`": Peer(functions.roughness_by_dask)},
    ),
    23: Row(
        "daily, 30 rows: quantile mapping by month, 50 quantiles, trained on 15 years; the mean",
        "daily",
        functions.adjusted_mean,
        {"xsdba": Peer(functions.adjusted_mean_by_xsdba)},
        select={"lat": slice(30)},
        # In a wide gap between quantiles, xsdba takes the nearest one of a neighbouring month.
        atol=5e-3,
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
    25: Row(
        "daily, 2 rows: TX90p with the bootstrap, on a baseline of 10 years",
        "daily",
        lambda v: bootstrapped_tx90p(v, _first_third(v)),
        {"xclim": Peer(_xclims_bootstrapped_tx90p)},
        select={"lat": slice(59, 61)},
    ),
}
