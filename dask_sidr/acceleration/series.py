"""Runs the calls of xarray that follow one dimension: running sums, and the places of extremes."""

from collections.abc import Hashable
from functools import partial

import numpy as np
import xarray as xr

from dask_sidr.acceleration.calls import Call, Decline
from dask_sidr.acceleration.chunks import chunked_like, cut_within
from dask_sidr.acceleration.engine import reduced_by_chunk, require_plain_gain, summed_up, whole
from dask_sidr.acceleration.reductions import call_xarray, reduced_dims, require_options
from dask_sidr.acceleration.templates import filled, stand_in
from dask_sidr.compat import hooks
from dask_sidr.inspection import Labelled
from dask_sidr.operators.table import statistic_of
from dask_sidr.rules.maps import listed_axis
from dask_sidr.rules.rule import Grouping


def take_sums(call: Call) -> Labelled:
    """Return the result of a ``cumsum``, plain or in groups, or decline."""
    require_options(call, ("dim", "skipna"))
    groups = _all_cells(call) if call.kind == "plain" else _grouped_cells(call)
    chosen = _series_along(call, groups.dim)
    template = call_xarray(call, partial(stand_in, names=chosen))
    return filled(template, lambda name: cut_within(summed_up(chosen[name], groups), chosen[name]))


def _all_cells(call: Call) -> Grouping:
    """Return one group of all the cells along the one dimension of a plain call, or decline."""
    dim, *others = reduced_dims(call, call.obj.dims, call.obj.dims) or [None]
    if others or dim not in call.obj.dims:
        raise Decline("it does not follow one dimension")
    return whole({dim: call.obj.sizes[dim]})[0]


def _grouped_cells(call: Call) -> Grouping:
    """Return the groups of a grouped call, or decline unless they lie along one dimension."""
    groups, *others = hooks.groups_of(call.args[0])
    codes = groups.codes
    if others or codes.chunks is not None or codes.ndim != 1 or (codes.values < 0).any():
        raise Decline("its groups are lazy, leave cells out, or span dimensions or variables")
    (dim,) = codes.dims
    if dim not in call.obj.dims or reduced_dims(call, [dim], call.obj.dims) != [dim]:
        raise Decline("it does not follow the dimension of its groups")
    # flox returns groups of one cell as they are, and carries sums in the input's own integers.
    is_narrow = any(v.dtype.kind in "iu" and v.dtype.itemsize < 8 for v in call.variables.values())
    if is_narrow or np.bincount(codes.values).max() == 1:
        raise Decline("its integers or its groups are so small that xarray's own paths differ")
    return Grouping(dim, listed_axis(codes.values, len(groups.labels)))


def _series_along(call: Call, dim: Hashable) -> dict[Hashable, xr.Variable]:
    """Return the variables that the engine follows along ``dim``, or decline the call."""
    chosen = {name: values for name, values in call.variables.items() if dim in values.dims}
    if not chosen:
        raise Decline("no large variable has the dimension that it follows")
    for values in chosen.values():
        if values.dtype.kind == "f" and call.arguments.get("skipna") not in (None, True):
            raise Decline("it does not skip NaN")
        require_plain_gain(values, call.force)
    return chosen


def take_places(call: Call) -> Labelled:
    """Return the result of ``idxmax``, ``idxmin``, ``argmax`` or ``argmin``, or decline."""
    require_options(call, ("dim", "skipna", "fill_value"))
    dim = call.arguments["dim"]
    # With any other dim, argmax warns or returns a dict.
    if not isinstance(dim, str) or dim not in call.obj.dims:
        raise Decline("it does not name one dimension")
    chosen = _series_along(call, dim)
    if not call.force and any(values.dims[-1] == dim for values in chosen.values()):
        raise Decline("NumPy is faster along the last dimension")
    template = call_xarray(call, partial(stand_in, names=chosen))

    def places(name: Hashable) -> xr.Variable:
        """Return the position or the label of each series' first extreme in one variable."""
        values = chosen[name]
        found = _positions(values, dim, call.name[3:])
        if call.name.startswith("idx"):
            found, labels = cut_within(found, values), _labels(call, dim, values)
            meta = np.empty((0,) * found.ndim, labels.dtype)
            return found.copy(data=found.data.map_blocks(partial(_picked, labels), meta=meta))
        if values.dtype.kind != "f":
            return cut_within(found, values)
        # Dask raises only if a chunk with such a series is computed, so the chunks must be its own.
        found = chunked_like(found, [values])
        return found.copy(data=found.data.map_blocks(_all_found, dtype=found.dtype))

    return filled(template, places)


def _positions(values: xr.Variable, dim: Hashable, extreme: str) -> xr.Variable:
    """Return the position of each series' first "min" or "max", or -1 if it is all NaN."""
    length = values.sizes[dim]
    rules, steps = whole({dim: length}), xr.Variable([dim], np.arange(length))
    found = reduced_by_chunk(values, rules, statistic_of(f"idx{extreme}"), steps)
    if values.dtype.kind == "f":
        # NumPy puts the worst value in place of NaN, so the first cell wins if none is better.
        best = reduced_by_chunk(values, rules, statistic_of(extreme))
        found = found.where(best != (np.inf if extreme == "min" else -np.inf), 0).fillna(-1)
    return found.astype(np.intp)


def _labels(call: Call, dim: Hashable, values: xr.Variable) -> np.ndarray:
    """Return the labels along ``dim``. If NaN is skipped, the call's ``fill_value`` comes last."""
    labels, fill = call.obj[dim].variable.to_base_variable(), call.arguments["fill_value"]
    if labels.chunks is not None or not isinstance(labels.dtype, np.dtype) or np.ndim(fill):
        raise Decline("its labels are not NumPy's, or its fill_value is an array")
    if values.dtype.kind != "f" and not call.arguments["skipna"]:
        return labels.values
    steps = xr.Variable([dim], np.append(np.arange(labels.size), -1))
    return labels[steps].where(steps >= 0, fill).values


def _picked(labels: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the labels at these positions, as an array even if there is only one."""
    return labels[np.ravel(positions)].reshape(np.shape(positions))


def _all_found(positions: np.ndarray) -> np.ndarray:
    """Return the positions, or raise Dask's error if some series has no extreme."""
    if np.any(positions < 0):
        raise ValueError("All NaN slice encountered")
    return positions
