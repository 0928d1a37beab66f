"""A user's functions of whole series, as we run them and as the peers do."""

import numba
import numpy as np
import xarray as xr

import dask_sidr as sidr

N_QUANTILES = 50


def roughness(series):
    """The mean absolute difference of neighbouring steps."""
    return np.abs(np.diff(series)).mean(-1)


def roughness_by_dask(v):
    series = v.chunk(time=-1, lat=10, lon=20)
    return xr.apply_ufunc(
        roughness, series, input_core_dims=[["time"]], dask="parallelized", output_dtypes=["f4"]
    )


@numba.njit
def _quantiles(ordered):
    """Missing values are last."""
    n, found = np.searchsorted(ordered, np.nan), np.full(N_QUANTILES, np.nan)
    for k in range(N_QUANTILES if n else 0):
        place = (k + 0.5) / N_QUANTILES * (n - 1)
        low, high = ordered[int(place)], ordered[min(int(place) + 1, n - 1)]
        found[k] = low + (high - low) * (place - int(place))
    return found


@numba.njit
def _adjust(series, observed, trained):
    own = _quantiles(trained)
    bias, nearest = _quantiles(observed) - own, np.zeros(series.size, np.int32)
    for k in range(1, N_QUANTILES):
        border = (own[k - 1] + own[k]) / 2
        for i in range(series.size):
            nearest[i] += series[i] > border
    for i in range(series.size):
        series[i] += bias[nearest[i]]


def map_quantiles(series, observed, trained):
    """Add the bias at the nearest quantile, which is xsdba's default."""
    # NumPy sorts several times as fast as numba does.
    observed.sort()
    trained.sort()
    _adjust(series, observed, trained)
    return series


def _training(v):
    """Made-up observations and the model, over the first half of the record."""
    trained = v.isel(time=slice(v.sizes["time"] // 2))
    return 1.125 * trained - 32, trained


def adjusted_mean(v):
    model, *others = (sidr.query(x, time=sidr.Cycle("month")) for x in (v, *_training(v)))
    return sidr.query(model.transform(map_quantiles, *others, dtype="f4"), time=...).mean()


def adjusted_mean_by_xsdba(v):
    import xsdba  # Only this row needs it, and it takes seconds to import.

    v = v.chunk(time=-1, lat=10, lon=20)
    model, observed, trained = (x.assign_attrs(units="K") for x in (v, *_training(v)))
    mapping = xsdba.EmpiricalQuantileMapping.train(
        observed, trained, nquantiles=N_QUANTILES, group="time.month"
    )
    return mapping.adjust(model).mean("time")
