"""Checks the weights of a sum or mean, and lines them up with the data."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import xarray as xr

from dask_sidr.api import checks
from dask_sidr.errors import SidrTypeError, SidrValueError


def checked_weights(weights: object, obj: xr.DataArray | xr.Dataset) -> xr.Variable | None:
    """The weights in the order of the object's labels."""
    if weights is None:
        return None
    if not isinstance(weights, xr.DataArray):
        raise SidrTypeError(
            f"weights must be a DataArray, not {checks.shown(weights)}; "
            "name its dimensions with xr.DataArray(weights, dims=...)"
        )
    if weights.dtype.kind not in "biuf":
        raise SidrTypeError(f"weights must be real numbers, not {weights.dtype}; convert them")
    aligned = weights
    for dim in weights.dims:
        aligned = _aligned(aligned, obj, dim)
    if aligned.chunks is None:
        return xr.Variable(aligned.dims, _without_nan(aligned.values))
    return xr.Variable(aligned.dims, aligned.data.map_blocks(_without_nan, dtype=aligned.dtype))


def _aligned(weights: xr.DataArray, obj: xr.DataArray | xr.Dataset, dim: Hashable) -> xr.DataArray:
    if dim not in obj.sizes:
        raise SidrValueError(
            f"weights have the dimension {dim!r}, which the data lack; "
            f"keep to {checks.listed(obj.sizes)}"
        )
    ours, theirs = obj.indexes.get(dim), weights.indexes.get(dim)
    if ours is not None and theirs is not None and not ours.equals(theirs):
        positions = theirs.get_indexer(ours) if theirs.is_unique else np.full(len(ours), -1)
        if (positions < 0).any():
            raise SidrValueError(
                f"weights must have each label of {dim!r} once, which fails at "
                f"{ours[np.argmax(positions < 0)]}; reindex them, or assign the data's labels"
            )
        return weights.isel({dim: positions})
    if weights.sizes[dim] != obj.sizes[dim]:
        raise SidrValueError(
            f"weights have length {weights.sizes[dim]} along {dim!r}, and the data "
            f"{obj.sizes[dim]}; give one weight for each position"
        )
    return weights


def _without_nan(weights: np.ndarray) -> np.ndarray:
    if np.isnan(weights).any():
        raise SidrValueError("weights cannot hold missing values; pass weights.fillna(0)")
    return weights
