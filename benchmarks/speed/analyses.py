"""Whole analyses: expressions, climatologies and several indices at once, with their peers."""

import numpy as np
import xarray as xr

import dask_sidr as sidr
from benchmarks.datasets import regions_of
from benchmarks.speed.rows import NO_FLOX, Peer, Row, by_period, grouped

BASELINE = {"time": slice("1991", "2010")}
DAYS = sidr.Cycle("dayofyear", 5, "interpolate")


def _cold_on_land(v):
    return (v - 273.15 < 10).where(regions_of(v) % 3 > 0)


def _speed(flow):
    return np.hypot(flow.u, flow.v)


def tx90p(v):
    p90 = sidr.query(v.sel(BASELINE), time=DAYS).quantile(0.9, method="median_unbiased")
    return sidr.query(v > sidr.query(v, time=DAYS).expand(p90), time="YS").sum()


def xclims_tx90p(v, margin=0):
    from xclim.core.calendar import percentile_doy
    from xclim.indicators.atmos import tx90p

    v = v.assign_attrs(units="K")
    p90 = percentile_doy(v.sel(BASELINE), window=5, per=90).sel(percentiles=90)
    # The bare computation, without the indicator's checks and its mask of missing values.
    return tx90p.compute(v, p90.copy(data=p90.data + margin) if margin else p90, freq="YS")


def _largest_anomaly(v):
    anomalies = sidr.query(v, time=sidr.Cycle("month")).anomaly(BASELINE, standardize=True)
    return sidr.query(anomalies, time="YS").max()


def _xarrays_largest_anomaly(v):
    months, month = v.sel(BASELINE).groupby("time.month"), v.time.dt.month
    anomalies = (v - months.mean().sel(month=month)) / months.std().sel(month=month)
    return anomalies.resample(time="YS").max()


def _xarrays_grouped_anomaly(v):
    months = v.sel(BASELINE).groupby("time.month")
    anomalies = (v.groupby("time.month") - months.mean()).groupby("time.month") / months.std()
    return anomalies.resample(time="YS").max()


def _eddy_flux(flow):
    return sidr.query(sidr.query(flow.u, lon=...).cov(flow.v, ddof=0), time="D").mean()


def _xarrays_eddy_flux(flow):
    deviations = flow - flow.mean("lon")
    return (deviations.u * deviations.v).mean("lon").resample(time="D").mean()


def xclims_warm_spell(v):
    from xclim import set_options
    from xclim.indicators.atmos import maximum_consecutive_warm_days

    with set_options(check_missing="skip", as_dataset=True):
        found = maximum_consecutive_warm_days(v.assign_attrs(units="K"), thresh="293 K", freq="YS")
    return next(iter(found.values()))


def _area(v):
    return np.cos(np.deg2rad(v.lat))


def _floxs_regions(v):
    from flox.xarray import xarray_reduce

    regions, area = regions_of(v).rename("region"), _area(v).astype("f4")
    parts = xr.Dataset({"total": v * area, "area": v.notnull() * area})
    sums = xarray_reduce(parts, regions, func="nansum")
    return sums.total / sums.area


def _trend_by_dot(v):
    days = (v.time - v.time[0]) / np.timedelta64(1, "D")
    days = days - days.mean()
    return xr.dot(v, days) / (days**2).sum()


def _indices(years):
    def query(v):
        return xr.Dataset(
            {
                "average": years(v).mean(),
                "highest": years(v).max(),
                "spread": years(v).std(),
                "p90": years(v).quantile(0.9).drop_vars("quantile"),
                "frost_days": years(v < 273.15).sum(),
                "degree_days": years((v - 283.15).clip(min=0)).sum(),
            }
        )

    return query


_xarrays_indices = _indices(lambda v: v.resample(time="YS"))

ANALYSES = {
    12: Row(
        "daily: cold days a year on land",
        "daily",
        lambda v: sidr.query(_cold_on_land(v), time="YS").sum(),
        grouped(lambda v: _cold_on_land(v).resample(time="YS").sum(), "YS"),
    ),
    13: Row(
        "flow: daily maximum of `hypot(u, v)`",
        "flow",
        lambda flow: sidr.query(_speed(flow), time="D").max(),
        {
            name: Peer(lambda flow: _speed(flow).resample(time="D").max(), {"time": 24}, options)
            for name, options in {"flox, aligned": {}, "no flox, aligned": NO_FLOX}.items()
        },
        own_chunks={"time": 24},
    ),
    14: Row(
        "daily, 30 rows: days a year above the baseline's row 11 (TX90p)",
        "daily",
        tx90p,
        {"xclim": Peer(xclims_tx90p)},
        select={"lat": slice(45, 75)},
    ),
    15: Row(
        "daily: yearly maximum of standardised anomalies",
        "daily",
        _largest_anomaly,
        {
            "sel, aligned": Peer(lambda v: _xarrays_largest_anomaly(by_period("YS", v))),
            "groupby, aligned": Peer(lambda v: _xarrays_grouped_anomaly(by_period("YS", v))),
        },
        atol=1e-3,
    ),
    16: Row(
        "flow: daily mean of the covariance along longitude",
        "flow",
        _eddy_flux,
        {"product of deviations": Peer(_xarrays_eddy_flux, {"time": 24})},
        own_chunks={"time": 24},
        atol=1e-3,
    ),
    17: Row(
        "daily: each year's longest run above 293",
        "daily",
        lambda v: sidr.query(v > 293, time="YS").runs("longest"),
        {"xclim": Peer(xclims_warm_spell)},
    ),
    18: Row(
        "daily: mean of each region, weighted by area",
        "daily",
        lambda v: sidr.query(v, region=regions_of(v)).mean(weights=_area(v)),
        {"flox": Peer(_floxs_regions)},
    ),
    19: Row(
        "daily: each cell's trend",
        "daily",
        lambda v: sidr.query(v, time=...).slope(),
        {"`xr.dot`, which skips no gaps": Peer(_trend_by_dot)},
    ),
    20: Row(
        "daily: six yearly indices in one Dataset",
        "daily",
        _indices(lambda v: sidr.query(v, time="YS")),
        {
            "flox, aligned": Peer(lambda v: _xarrays_indices(by_period("YS", v))),
            "no flox, aligned": Peer(
                lambda v: _xarrays_indices(by_period("YS", v)), options=NO_FLOX
            ),
        },
        atol=1e-3,
    ),
}
