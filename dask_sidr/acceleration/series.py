"""Builds the results of xarray's calls that follow one dimension: running sums, and extremes."""

from collections.abc import Hashable

import numpy as np
import xarray as xr

from dask_sidr.acceleration.calls import Call, Decline
from dask_sidr.acceleration.chunks import chunked_like
from dask_sidr.acceleration.engine import (
    looked_up,
    reduced_by_chunk,
    require_plain_gain,
    summed_up,
    whole,
)
from dask_sidr.operators.table import statistic_of
from dask_sidr.rules.maps import listed_axis
from dask_sidr.rules.rule import Grouping


def running_sums(call: Call, name: Hashable, values: xr.Variable) -> xr.Variable | None:
    """Return one variable's lazy result of an intercepted ``cumsum``, ungrouped or in groups.

    Return None if the variable lacks the dimension that is summed along.
    """
    is_plain = call.kind == "plain"
    own = list(call.obj.dims if is_plain else call.groups.codes.dims)
    dims = call.dims(own, call.obj.dims)
    if len(dims) != 1 or not (is_plain or dims == own):
        raise Decline("it does not follow one dimension, or not that of its groups")
    (dim,) = dims
    if dim not in values.dims:
        return None
    _require_gain(call, values)
    if is_plain:
        return summed_up(values, *whole({dim: values.sizes[dim]}))
    codes = call.groups.codes.values
    # flox returns groups of one cell as they are, and carries sums in the input's own integers.
    is_narrow = values.dtype.kind in "iu" and values.dtype.itemsize < 8
    if is_narrow or (codes < 0).any() or np.bincount(codes).max() == 1:
        raise Decline("its integers or groups are too small, or some cells are in no group")
    return summed_up(values, Grouping(dim, listed_axis(codes, len(call.groups.labels))))


def _require_gain(call: Call, values: xr.Variable) -> None:
    """Raise `Decline` if a call does not skip NaN in ``values``, or Dask would run it as quickly.

    The intercepted call is then left to xarray.
    """
    if values.dtype.kind == "f" and call.arguments.get("skipna") not in (None, True):
        raise Decline("it does not skip NaN")
    require_plain_gain(values, call.force)


def extremes(call: Call, name: Hashable, values: xr.Variable) -> xr.Variable | None:
    """Return one variable's lazy result of ``idxmin``, ``idxmax``, ``argmin`` or ``argmax``.

    Return None if the variable lacks the dimension that the intercepted call names.
    """
    dim = call.arguments["dim"]
    # With any other dim, argmax warns or returns a dict.
    if not isinstance(dim, str):
        raise Decline("it does not name one dimension")
    if dim not in values.dims:
        return None
    _require_gain(call, values)
    if not call.force and values.dims[-1] == dim:
        raise Decline("NumPy is faster along the last dimension")
    found = _positions(values, dim, call.name[3:])
    if call.name.startswith("idx"):
        return looked_up(_labels(call, dim, values), found)
    if values.dtype.kind != "f":
        return found
    # Dask raises only if a chunk with a series of NaN is computed, so the chunks must be its own.
    found = chunked_like(found, [values])
    return found.copy(data=found.data.map_blocks(_all_found, dtype=found.dtype))


def _positions(values: xr.Variable, dim: Hashable, extreme: str) -> xr.Variable:
    """Return the lazy index of the first "min" or "max" along ``dim``, or -1 where all is NaN."""
    length = values.sizes[dim]
    rules, steps = whole({dim: length}), xr.Variable([dim], np.arange(length))
    found = reduced_by_chunk(values, rules, statistic_of(f"idx{extreme}"), steps)
    if values.dtype.kind == "f":
        # NumPy puts the worst value in place of NaN, so the first cell wins if none is better.
        best = reduced_by_chunk(values, rules, statistic_of(extreme))
        found = found.where(best != (np.inf if extreme == "min" else -np.inf), 0).fillna(-1)
    return found.astype(np.intp)


def _labels(call: Call, dim: Hashable, values: xr.Variable) -> np.ndarray:
    """Return the coordinate along ``dim``, as a table to look up ``idxmin`` or ``idxmax`` in.

    If NaN is skipped, the call's ``fill_value`` is appended, so that the index -1 gives it.
    """
    labels, fill = call.obj[dim].variable.to_base_variable(), call.arguments["fill_value"]
    if labels.chunks is not None or not isinstance(labels.dtype, np.dtype) or np.ndim(fill):
        raise Decline("its labels are not NumPy's, or its fill_value is an array")
    if values.dtype.kind != "f" and not call.arguments["skipna"]:
        return labels.values
    steps = xr.Variable([dim], np.append(np.arange(labels.size), -1))
    return labels[steps].where(steps >= 0, fill).values


def _all_found(positions: np.ndarray) -> np.ndarray:
    """Return a chunk of ``argmin`` or ``argmax`` unchanged, or raise if it holds a -1.

    That marks a slice of only NaN, for which Dask raises the same ValueError.
    """
    if np.any(positions < 0):
        raise ValueError("All NaN slice encountered")
    return positions
