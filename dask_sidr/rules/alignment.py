"""Lines up another array with the data, by label: weights, a second variable or a map."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr.errors import SidrValueError
from dask_sidr.inspection import Labelled

_ROUNDING = float(np.finfo(np.float32).eps)


def aligned(what: str, array: xr.DataArray, obj: Labelled, dim: Hashable) -> xr.DataArray:
    """``array`` in the order of the labels of ``obj`` along ``dim``. ``what`` is a plural."""
    ours, theirs = obj.indexes.get(dim), array.indexes.get(dim)
    if ours is not None and theirs is not None and not ours.equals(theirs):
        positions = positions_in(ours, theirs) if theirs.is_unique else np.full(len(ours), -1)
        if (positions < 0).any():
            raise SidrValueError(
                f"{what} must have each label of {dim!r} once, which fails at "
                f"{ours[np.argmax(positions < 0)]}; reindex them, or assign the data's labels"
            )
        return array.isel({dim: positions})
    if array.sizes[dim] != obj.sizes[dim]:
        raise SidrValueError(
            f"{what} have length {array.sizes[dim]} along {dim!r}, and the data "
            f"{obj.sizes[dim]}; give one for each position"
        )
    return array


def positions_in(ours: pd.Index, theirs: pd.Index) -> np.ndarray:
    """Where each of our labels is in theirs, or -1. Numbers need agree only as float32 would."""
    exact = theirs.get_indexer(ours)
    kinds = {ours.dtype.kind, theirs.dtype.kind}
    if (exact >= 0).all() or "f" not in kinds or not kinds <= {*"iuf"} or theirs.empty:
        return exact
    wanted, offered = ours.to_numpy("f8"), theirs.to_numpy("f8")
    order = np.argsort(offered)[: np.count_nonzero(offered == offered)]
    nearest = order[pd.Index(offered[order]).get_indexer(wanted, method="nearest")]
    # A label that should be zero has no size of its own, so the grid's step stands in.
    steps = np.diff(np.unique(wanted))
    scale = np.maximum(abs(wanted), steps.min() if steps.size else 0)
    close = abs(offered[nearest] - wanted) <= _ROUNDING * scale
    # Labels too dense for float32 must not share one match.
    shared = pd.Index(nearest).duplicated() & ~ours.duplicated()
    return np.where(close & ~shared, nearest, -1)
