"""Finds labels of a region along one dimension."""

from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr.errors import SidrValueError

Labels: TypeAlias = pd.Index | int
"""A dimension's labels, or its length if it has none."""


def in_region(axis: Labels, label: Any) -> np.ndarray:
    """As ``sel`` finds them, but a slice matches either way on descending labels."""
    cells = _select(axis, label)
    descending = not isinstance(axis, int) and axis.is_monotonic_decreasing
    if not cells.size and descending and isinstance(label, slice):
        return _select(axis, slice(label.stop, label.start, label.step))
    return cells


def _select(axis: Labels, label: Any) -> np.ndarray:
    positions = xr.DataArray(np.arange(axis if isinstance(axis, int) else len(axis)), dims="axis")
    if isinstance(axis, pd.MultiIndex):
        positions = positions.assign_coords(xr.Coordinates.from_pandas_multiindex(axis, "axis"))
    elif not isinstance(axis, int):
        positions = positions.assign_coords(axis=("axis", axis))
    try:
        return positions.sel(axis=label).values.ravel()
    except (LookupError, TypeError, ValueError):
        return np.empty(0, int)


def no_match(argument: str, dim: Hashable, label: Any, axis: Labels, whose: str) -> SidrValueError:
    labels = range(axis) if isinstance(axis, int) else axis
    span = f"runs from {labels[0]} to {labels[-1]}" if len(labels) else "is empty"
    return SidrValueError(
        f"{argument} has {dim}={label!r}, which matches nothing: {dim!r} {span} in the "
        f"{whose}; give one of its labels, or a slice that covers some."
    )
