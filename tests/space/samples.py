"""Grids for the tests of weights, and a plain way to apply weights that needs no query."""

import functools

import numpy as np
import xarray as xr
from scipy import sparse


def grid(lat, lon, seed=0):
    """Random values at these centres."""
    coords = {
        "lat": ("lat", np.asarray(lat), {"units": "degrees_north"}),
        "lon": ("lon", np.asarray(lon), {"units": "degrees_east"}),
    }
    values = np.random.default_rng(seed).uniform(1, 2, (len(lat), len(lon)))
    return xr.Dataset({"v": (("lat", "lon"), values)}, coords)


def between(lat_edges, lon_edges):
    """A grid with these edges as its bounds."""
    pairs = [np.c_[edges[:-1], edges[1:]] for edges in (lat_edges, lon_edges)]
    ds = grid(*(pair.mean(axis=1) for pair in pairs))
    return ds.assign(lat_bnds=(("lat", "nv"), pairs[0]), lon_bnds=(("lon", "nv"), pairs[1]))


def globe(step, west=0):
    return grid(np.arange(-90 + step / 2, 90, step), np.arange(west + step / 2, west + 360, step))


def matrix_of(weights):
    return sparse.csr_array(functools.reduce(sparse.kron, weights.factors))


def mean(weights, field):
    """The weighted mean of one field's valid cells."""
    matrix, values = matrix_of(weights), field.transpose(*weights.over).values.ravel()
    with np.errstate(invalid="ignore"):
        means = (matrix @ np.nan_to_num(values)) / (matrix @ np.isfinite(values))
    return means.reshape(tuple(weights.sizes.values()))
