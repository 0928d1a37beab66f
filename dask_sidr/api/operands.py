"""Checks an operator's *operand*, which is its second array, and aligns it with the data.

The operand is the ``weights`` of a mean, the ``other`` of a covariance or slope, or the coordinate
from which ``idxmax`` takes its labels.
"""

from collections.abc import Callable
from dataclasses import replace

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr import checks
from dask_sidr.api.requirements import only_grouping
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.inspection import first_date
from dask_sidr.labels.node import NodeQuery
from dask_sidr.labels.variables import is_text, to_spans
from dask_sidr.operators.arguments import WeightedOther
from dask_sidr.operators.reducer import float_like
from dask_sidr.operators.statistic import Statistic
from dask_sidr.operators.table import OPERATORS
from dask_sidr.rules.alignment import aligned
from dask_sidr.rules.groupings import swapped


def with_operand(statistic: Statistic, node: NodeQuery) -> Statistic:
    """Return the statistic with its second array checked, and aligned with a query's data.

    That array is the weights, the second variable, or the labels that ``idxmax`` picks from. An
    operator that needs one and was given none gets the queried coordinate.
    """
    spec, given = OPERATORS[statistic.name].as_called(statistic), statistic.operand
    if not node.inputs:
        return replace(statistic, operand=None)
    if isinstance(given, WeightedOther):
        unweighted = with_operand(replace(statistic, operand=given.other), node)
        return _with_weights(unweighted, _lined_up("weights", given.weights, node))
    if given is not None:
        operand = _lined_up(str(spec.operand), given, node)
    elif spec.operand in ("other", "labels"):
        operand = coordinate_of(spec.name, node)
    else:
        return statistic
    if spec.operand == "other":
        operand = _in_days(operand)
    if spec.operand != "labels":
        checks.holds(str(spec.operand), operand.dtype, "biuf", "real numbers")
    if spec.operand == "weights":
        operand = _with_check(operand, _without_nan if spec.in_place else _not_negative)
    return replace(statistic, operand=operand)


def _with_weights(statistic: Statistic, weights: xr.DataArray) -> Statistic:
    """Return a covariance, correlation or slope with weights added to its second variable.

    A statistic has room for only one array besides the data, so that becomes the complex array
    ``other + 1j * weights``, which tasks form as they read the two. The statistic records the dtype
    of ``other``, which the result's follows.
    """
    checks.holds("weights", weights.dtype, "biuf", "real numbers")
    given = statistic.operand, _with_check(weights, _not_negative)
    try:
        other, weights = xr.align(
            *(each.copy(data=da.asarray(each.data).astype(float)) for each in given), join="exact"
        )
    except ValueError as error:
        raise SidrValueError(
            f"other and weights differ along a dimension that the input lacks ({error}); give "
            "both the same labels there"
        ) from error
    packed = (other + 1j * weights).drop_attrs(deep=False).assign_attrs(other.attrs)
    return replace(statistic, operand=packed, dtype=float_like(given[0].dtype.newbyteorder("=")))


def coordinate_of(operator: str, node: NodeQuery) -> xr.DataArray:
    """Return the coordinate of the one queried dimension, or the positions if it has none.

    Times with a zone are converted to UTC. Text and complex numbers are refused, with an error that
    names the ``operator``.
    """
    dim = only_grouping(operator, node).dim
    labels = node.obj[dim].variable
    values = labels.to_index()
    if isinstance(values, pd.DatetimeIndex) and values.tz:
        return xr.DataArray(values.tz_convert(None).to_numpy(), dims=[dim])
    if is_text(labels) or labels.dtype.kind == "c":
        raise SidrTypeError(
            f"{operator} needs numbers or times along {dim!r}, which holds {labels.dtype}; "
            f"call drop_vars({dim!r}) to use positions"
        )
    return xr.DataArray(labels.values, dims=[dim], attrs=labels.attrs)


def _lined_up(what: str, given: object, node: NodeQuery) -> xr.DataArray:
    """Return a user's second array, such as weights, reordered to match a query's data by label.

    It gets the query's dimension names, and keeps only the coordinates of dimensions that the data
    lacks. ``what`` names the argument in errors.
    """
    if not isinstance(given, xr.DataArray):
        raise SidrTypeError(
            f"{what} must be a DataArray, not {checks.shown(given)}; "
            f"name its dimensions with xr.DataArray({what}, dims=...)"
        )
    checks.unwrapped(what, given.variable)
    labelled = {
        dim: name
        for dim, name in node.swaps.items()
        if name in given.coords and given.coords[name].dims == (dim,)
    }
    array = swapped(given, labelled)
    grid = swapped(node.given, {d: name for d, name in node.swaps.items() if d not in array.dims})
    array = aligned("weights" if what == "weights" else f"{what}'s values", array, grid)
    dims = [node.swaps.get(dim, dim) for dim in array.dims]
    added = {dim for dim in dims if dim not in node.obj.sizes}
    coords = {n: c.variable for n, c in array.coords.items() if c.dims and set(c.dims) <= added}
    return xr.DataArray(array.data, coords, dims, attrs=array.attrs)


def _in_days(array: xr.DataArray) -> xr.DataArray:
    """Convert dates and durations to numbers of days, and return other arrays as they are.

    The date that is counted from is arbitrary, since it changes no covariance or slope.
    """
    if (origin := first_date(array.variable)) is not None:
        array = array.copy(data=to_spans(array.values, origin))
    if not isinstance(array.dtype, np.dtype) or array.dtype.kind not in "mM":
        return array
    if array.dtype.kind == "M":
        # Counted from a date among them, days keep small steps exact.
        dates = array.values[~np.isnat(array.values)] if array.chunks is None else []
        array = array.copy(data=array.data - (dates[0] if len(dates) else np.datetime64(0, "s")))
    return xr.DataArray(
        array.data / np.timedelta64(1, "D"), array.coords, array.dims, attrs={"units": "day"}
    )


def _with_check(weights: xr.DataArray, check: Callable) -> xr.DataArray:
    """Return the weights passed through ``check``: now if loaded, else lazily for each chunk."""
    if weights.chunks is None:
        return weights.copy(data=check(weights.values))
    return weights.copy(data=weights.data.map_blocks(check, dtype=weights.dtype))


def _without_nan(weights: np.ndarray) -> np.ndarray:
    """Return the weights, or raise an error if any is NaN."""
    if np.isnan(weights).any():
        raise SidrValueError("weights cannot hold missing values; pass weights.fillna(0)")
    return weights


def _not_negative(weights: np.ndarray) -> np.ndarray:
    """Return the weights, or raise an error if any is negative or NaN."""
    if (_without_nan(weights) < 0).any():
        raise SidrValueError("the weights of a spread cannot be negative; pass weights.clip(min=0)")
    return weights


# This mark lets a query see through the checks, and read lazy weights straight from their files.
_without_nan.is_cellwise = _not_negative.is_cellwise = True  # type: ignore[attr-defined]
