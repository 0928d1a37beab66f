"""Finds the cells that a user's labels or slices select along one dimension.

A baseline, the region of a job and the command line's selections are all looked up here.
"""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.inspection import Labelled

Labels: TypeAlias = pd.Index | int
"""A dimension's labels, or its length if it has none."""


def in_region(axis: Labels, label: object) -> np.ndarray:
    """Return the positions that a label, a list or a slice selects along a dimension, as 1-d.

    ``axis`` is the dimension's index, or its length if it has none. No match gives an empty array.
    """
    return positions_of(axis, label).ravel()


def positions_of(axis: Labels, label: object) -> np.ndarray:
    """Return the positions that ``sel`` finds for a label, a list or a slice, or none if it fails.

    ``axis`` is the dimension's index, or its length if it has none. A single label gives a 0-d
    array. On descending labels, a slice may have its ends in either order.
    """
    positions = xr.DataArray(np.arange(axis if isinstance(axis, int) else len(axis)), dims="axis")
    if isinstance(axis, pd.MultiIndex):
        positions = positions.assign_coords(xr.Coordinates.from_pandas_multiindex(axis, "axis"))
    elif not isinstance(axis, int):
        positions = positions.assign_coords(axis=("axis", axis))
    attempts = [label]
    if isinstance(label, slice) and isinstance(axis, pd.Index) and axis.is_monotonic_decreasing:
        attempts.append(slice(label.stop, label.start, label.step))
    for attempt in attempts:
        with suppress(LookupError, TypeError, ValueError):
            if (cells := positions.sel(axis=attempt).values).size:
                return cells
    return np.empty(0, int)


def no_match(
    argument: str, dim: Hashable, label: object, axis: Labels, whose: str
) -> SidrValueError:
    """Return the error for a label of ``argument`` that selects nothing along ``dim``.

    ``whose`` names what was searched: "input" or "result".
    """
    labels = range(axis) if isinstance(axis, int) else axis
    span = f"runs from {labels[0]} to {labels[-1]}" if len(labels) else "is empty"
    return SidrValueError(
        f"{argument} has {dim}={label!r}, which matches nothing: {dim!r} {span} in the "
        f"{whose}; give one of its labels, or a slice that covers some."
    )


def baseline_cells(obj: Labelled, baseline: object) -> dict[Hashable, np.ndarray]:
    """Return the ascending positions in ``obj`` of a reference period or region, by dimension.

    ``baseline`` maps dimensions or 1-d coordinates to labels or slices. None gives an empty dict.
    Raise if it selects nothing.
    """
    if baseline is None:
        return {}
    if not isinstance(baseline, Mapping):
        raise SidrTypeError(
            f"baseline is {checks.shown(baseline)}, but a region maps dimensions to labels or "
            "slices; write it like {'time': slice('1961', '1990')}"
        )
    cells: dict[Hashable, np.ndarray] = {}
    for name, label in baseline.items():
        if name not in obj.sizes and (name not in obj.coords or obj[name].ndim != 1):
            raise SidrValueError(
                f"baseline names {name!r}{checks.suggestion(name, obj.sizes)}, which is not a "
                f"dimension of the input; choose from {checks.listed(obj.sizes)}"
            )
        (dim,) = obj[name].dims
        labels = obj[name].to_index() if name in obj.coords else obj.sizes[dim]
        found = np.unique(in_region(labels, label))
        cells[dim] = np.intersect1d(cells.get(dim, found), found)
        if not cells[dim].size:
            raise no_match("baseline", name, label, labels, "input")
    return cells
