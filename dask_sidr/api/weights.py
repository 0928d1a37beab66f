"""Checks the weights of a sum or mean, and lines them up with the data."""

from collections.abc import Hashable

import numpy as np
import xarray as xr

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.inspection import Labelled
from dask_sidr.labels.matching import positions_in
from dask_sidr.labels.results import NodeQuery
from dask_sidr.rules.groupings import swapped


def checked_weights(weights: object, node: NodeQuery) -> xr.Variable | None:
    """The weights in the order of the node's labels. One with only coordinates needs none."""
    if weights is None or (isinstance(node.given, xr.Dataset) and not node.inputs):
        return None
    if not isinstance(weights, xr.DataArray):
        raise SidrTypeError(
            f"weights must be a DataArray, not {checks.shown(weights)}; "
            "name its dimensions with xr.DataArray(weights, dims=...)"
        )
    checks.unwrapped("weights", weights.variable)
    if not isinstance(weights.dtype, np.dtype) or weights.dtype.kind not in "biuf":
        raise SidrTypeError(
            f"weights must be NumPy's real numbers, not {weights.dtype}; convert them with astype"
        )
    labelled = {
        dim: name
        for dim, name in node.swaps.items()
        if name in weights.coords and weights.coords[name].dims == (dim,)
    }
    aligned = swapped(weights, labelled)
    assert isinstance(aligned, xr.DataArray)
    for dim in aligned.dims:
        aligned = _aligned(aligned, node.given if dim in node.swaps else node.obj, dim)
    dims = [node.swaps.get(dim, dim) for dim in aligned.dims]
    if aligned.chunks is None:
        return xr.Variable(dims, _without_nan(aligned.values))
    return xr.Variable(dims, aligned.data.map_blocks(_without_nan, dtype=aligned.dtype))


def _aligned(weights: xr.DataArray, obj: Labelled, dim: Hashable) -> xr.DataArray:
    if dim not in obj.sizes:
        raise SidrValueError(
            f"weights have the dimension {dim!r}, which the data lack; "
            f"keep to {checks.listed(obj.sizes)}"
        )
    ours, theirs = obj.indexes.get(dim), weights.indexes.get(dim)
    if ours is not None and theirs is not None and not ours.equals(theirs):
        positions = positions_in(ours, theirs) if theirs.is_unique else np.full(len(ours), -1)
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


# So lazy weights are traced, and read in place.
_without_nan.is_cellwise = True  # type: ignore[attr-defined]
