"""The way back from groups to cells: ``expand``, and the baseline of an anomaly."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.graph.lookups import Lookup, expand_array
from dask_sidr.inspection import Labelled
from dask_sidr.labels.frame import Frame
from dask_sidr.labels.matching import in_region, no_match
from dask_sidr.labels.metadata import result_encoding
from dask_sidr.labels.reshaping import joined, unmerged
from dask_sidr.labels.variables import bare
from dask_sidr.planner.budget import Budget
from dask_sidr.rules.alignment import positions_in
from dask_sidr.rules.rule import Grouping, Groupings


def expanded(obj: Labelled, groupings: Groupings, stat: object, budget: Budget) -> Labelled:
    """``stat`` on the grid of ``obj``. It is a DataArray or a Dataset, as ``stat`` is."""
    if not isinstance(stat, Labelled):
        raise SidrTypeError(
            f"expand takes a DataArray or Dataset with one value for each group, not "
            f"{checks.shown(stat)}; pass a result of this query, such as its mean()"
        )
    frame, labels = Frame.unchanged(obj, groupings), Frame.grouped(obj, groupings).coords

    def spread(name: Hashable, array: xr.DataArray) -> xr.DataArray:
        own = frame.inputs.get(obj.name if isinstance(obj, xr.DataArray) else name)
        dims = own.dims if own is not None else _grid_dims(frame, groupings, array)
        return _expanded(obj, dims, groupings, labels, array, budget)

    if isinstance(stat, xr.DataArray):
        return spread(stat.name, stat)
    # Bounds and grid mappings are no statistics, and those of the input are still true.
    passed = {name: obj[name] for name in stat.data_vars if name in frame.others}
    arrays = {n: passed[n] if n in passed else spread(n, a) for n, a in stat.data_vars.items()}
    return xr.Dataset(arrays, attrs=dict(obj.attrs if isinstance(obj, xr.Dataset) else stat.attrs))


def _grid_dims(frame: Frame, groupings: Groupings, stat: xr.DataArray) -> list[Hashable]:
    """For a statistic that is named after none of a Dataset's variables."""
    widest = sorted(frame.inputs.values(), key=lambda variable: -variable.ndim)
    ordered = dict.fromkeys(
        [*(dim for variable in widest for dim in variable.dims), *frame.obj.dims]
    )
    return [dim for dim in ordered if dim in groupings or dim in stat.dims]


def _expanded(
    obj: Labelled,
    dims: Sequence[Hashable],
    groupings: Groupings,
    labels: Mapping[Hashable, xr.Variable],
    stat: xr.DataArray,
    budget: Budget,
) -> xr.DataArray:
    checks.unwrapped("the statistic", stat.variable)
    if not isinstance(stat.dtype, np.dtype) or stat.dtype.kind not in "biufcmM":
        raise SidrTypeError(
            f"expand takes numbers, dates or durations, not {stat.dtype}; convert them"
        )
    for grouping in groupings.values():
        if grouping.inner_labels is not None:
            stat = _with_parts_joined(stat, grouping)
    inner = {dim for grouping in groupings.values() for dim in grouping.merged}
    outer = [g.dim for g in groupings.values() if not set(g.merged).isdisjoint(dims)]
    flat = list(dict.fromkeys(dim for dim in (*dims, *outer) if dim not in inner))
    lookups = [_lookup(obj, dim, groupings, labels, stat) for dim in flat]
    matched = {stat.dims[each.axis] for each in lookups if each.axis is not None}
    added = [dim for dim in stat.dims if dim not in matched]
    for dim in (dim for dim in added if dim in dims or (dim in obj.coords and obj[dim].ndim)):
        raise SidrValueError(
            f"the statistic has the dimension {dim!r}, which the groups do not; pass one value "
            "for each group, or rename that dimension"
        )
    lookups += [Lookup(stat.sizes[dim], stat.dims.index(dim)) for dim in added]
    data = expand_array(bare(stat.variable, budget), lookups, budget)
    variable = unmerged(xr.Variable([*flat, *added], data), groupings, obj.sizes)
    variable = variable.transpose(*dims, ...)
    variable.attrs, variable.encoding = stat.attrs, result_encoding(stat.variable, data.dtype)
    grid = obj.coords.to_dataset()
    grid = grid.drop_dims([dim for dim in grid.dims if dim in added or dim not in variable.dims])
    extra = {n: c.variable for n, c in stat.coords.items() if c.dims and set(c.dims) <= set(added)}
    coords = grid.drop_vars([*extra, *added], errors="ignore").assign_coords(extra).coords
    result = xr.DataArray(variable, coords)
    result.name, result.encoding = stat.name, variable.encoding
    return result


def _with_parts_joined(stat: xr.DataArray, grouping: Grouping) -> xr.DataArray:
    """The statistic of a cycle of two parts, with one value for each group along the first."""
    parts = tuple(grouping.all_labels)
    if not set(parts) <= set(stat.indexes):
        raise SidrValueError(
            f"the statistic needs labelled dimensions {checks.listed(parts)}, along which the "
            f"groups of {grouping.dim!r} lie; compute it with the same rule"
        )
    stat = stat.reindex({dim: labels.values for dim, labels in grouping.all_labels.items()})
    coords = {n: c.variable for n, c in stat.coords.items() if set(c.dims).isdisjoint(parts)}
    return xr.DataArray(joined(stat.variable, parts), coords, name=stat.name, attrs=stat.attrs)


def _lookup(
    obj: Labelled,
    dim: Hashable,
    groupings: Groupings,
    labels: Mapping[Hashable, xr.Variable],
    stat: xr.DataArray,
) -> Lookup:
    length, grouping = obj.sizes[dim], groupings.get(dim)
    if grouping is None:
        if dim not in stat.dims:
            return Lookup(length)
        found = _matched(obj.indexes.get(dim), length, stat, dim)
        return Lookup(length, stat.dims.index(dim), found)
    if grouping.dimension == "dropped":
        return Lookup(length)
    name, owners = grouping.out_dim, grouping.owners()
    if name not in stat.dims:
        raise SidrValueError(
            f"the statistic lacks the dimension {name!r}, along which the groups of {dim!r} lie; "
            f"it has {checks.listed(stat.dims)}. Compute it with the same rule, or rename one"
        )
    own = labels[name].to_index() if name in labels and labels[name].dims == (name,) else None
    found = _matched(own, grouping.stretch_to or grouping.axis.n_out, stat, name)
    if found is not None:
        owners = np.append(found, -1)[owners]
    return Lookup(len(owners), stat.dims.index(name), owners)


def _matched(ours: Any, length: int, stat: xr.DataArray, dim: Hashable) -> np.ndarray | None:
    """Where each of our labels is in the statistic, or -1. None if each is in its own place."""
    theirs = stat.indexes.get(dim)
    if ours is None or theirs is None:
        if stat.sizes[dim] != length:
            raise SidrValueError(
                f"the statistic has length {stat.sizes[dim]} along {dim!r} where {length} is due, "
                "and there are no labels to match; give both a coordinate"
            )
        return None
    if ours.equals(theirs):
        return None
    if not theirs.is_unique:
        raise SidrValueError(f"the statistic has a label of {dim!r} twice; keep one of each")
    return positions_in(ours, theirs)


def baseline_cells(obj: Labelled, baseline: object) -> dict[Hashable, np.ndarray]:
    """The ascending positions that a region selects, along each dimension that it names."""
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
