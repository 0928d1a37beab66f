"""Spreads a statistic of groups back over the input's cells, for ``expand``.

Nothing of the input's size is built. The result selects from the statistic through one `Lookup` for
each dimension, which gives every cell's position in the statistic.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import xarray as xr

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.graph.lookups import Lookup, expand_array
from dask_sidr.graph.wide_lookups import paced_by_input
from dask_sidr.inspection import Labelled, bounds_owners, data_variables, is_longitude
from dask_sidr.labels.frame import Frame
from dask_sidr.labels.metadata import result_encoding
from dask_sidr.labels.node import NodeQuery, Variables
from dask_sidr.labels.periods import check_days, check_frequency, check_lone_period
from dask_sidr.labels.reshaping import joined, unmerged
from dask_sidr.labels.variables import bare
from dask_sidr.rules.alignment import Positions, matched
from dask_sidr.rules.rule import Grouping, flat_dims


def expanded(node: NodeQuery, stat: object) -> Labelled:
    """Broadcast ``stat``, which has one value for each group, to the cells of a query's input.

    Each cell gets its own group's value. The result is lazy, and is a DataArray or a Dataset, as
    ``stat`` is.
    """
    if not isinstance(stat, Labelled):
        raise SidrTypeError(
            f"expand takes a DataArray or Dataset with one value for each group, not "
            f"{checks.shown(stat)}; pass a result of this query, such as its mean()"
        )
    for grouping in node.groupings.values():
        check_lone_period(stat, grouping)
    obj, labels = node.obj, Frame(node).coords
    if isinstance(stat, xr.DataArray):
        return _expanded(node, labels, stat)
    # Bounds and grid mappings are no statistics, and those of the input are still true.
    passed = data_variables(obj).keys() - node.inputs.keys()
    owners = {name: owner for name, owner in bounds_owners(stat).items() if owner in stat.coords}
    arrays = {
        name: obj[name] if name in passed else _expanded(node, labels, array)
        for name, array in stat.data_vars.items()
        if name in passed or name not in owners
    }
    result = xr.Dataset(arrays, attrs=(obj if isinstance(obj, xr.Dataset) else stat).attrs)
    # The statistic's own bounds stay true only for the coordinates that it alone brings.
    brought = result.coords.keys() - obj.coords.keys()
    return result.assign({n: stat.variables[n] for n in stat.data_vars if owners.get(n) in brought})


def _grid_dims(node: NodeQuery, stat: xr.DataArray) -> Sequence[Hashable]:
    """Return the dimensions of a query's input to which the per-group ``stat`` is broadcast.

    They are those of a DataArray, or of a Dataset's variable with the statistic's name. Otherwise
    they are the grouped ones and the statistic's own, in the order of the variable with the most
    dimensions.
    """
    name = node.obj.name if isinstance(node.obj, xr.DataArray) else stat.name
    if name in node.inputs:
        return node.inputs[name].dims
    widest = sorted(node.inputs.values(), key=lambda variable: -variable.ndim)
    ordered = dict.fromkeys(dim for each in widest for dim in each.dims) | dict(node.obj.sizes)
    return [dim for dim in ordered if dim in node.groupings or dim in stat.dims]


def _expanded(node: NodeQuery, labels: Variables, stat: xr.DataArray) -> xr.DataArray:
    """Return a lazy array on a query's input grid, where each cell has its group's ``stat``.

    ``labels`` holds the coordinates that a result of the query would have. Dimensions that only the
    statistic has, such as ``quantile``, come last.
    """
    checks.unwrapped("the statistic", stat.variable)
    checks.holds("the statistic", stat.dtype, "biufcmM", "numbers, dates or durations")
    obj, groupings, dims = node.obj, node.groupings, _grid_dims(node, stat)
    for grouping in groupings.values():
        for dim, own in grouping.labels.items():
            theirs = stat.coords[dim].attrs if dim in stat.coords else {}
            check_days("the statistic", own.attrs, theirs)
        if len(grouping.labels) > 1:
            stat = _with_parts_joined(stat, grouping)
    outer = [g.dim for g in groupings.values() if not set(g.merged).isdisjoint(dims)]
    flat = flat_dims(dict.fromkeys([*dims, *outer]), groupings.values())
    found = _positions(node, flat, labels, stat)
    lookups = [_lookup(node, dim, stat, found) for dim in flat]
    used = {stat.dims[each.axis] for each in lookups if each.axis is not None}
    added = [dim for dim in stat.dims if dim not in used]
    for dim in (dim for dim in added if dim in dims or (dim in obj.coords and obj[dim].ndim)):
        raise SidrValueError(
            f"the statistic has the dimension {dim!r}, which the groups do not; pass one value "
            "for each group, or rename that dimension"
        )
    lookups += [Lookup(stat.sizes[dim], stat.dims.index(dim)) for dim in added]
    data = expand_array(bare(stat.variable, node.budget), lookups, node.budget)
    cells = obj if isinstance(obj, xr.DataArray) else obj.get(stat.name)
    if added and cells is not None and list(cells.dims) == flat:
        data = paced_by_input(data, bare(cells.variable, node.budget), node.budget)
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
    """Flatten the two dimensions of a climatology, such as month and hour, into one.

    That dimension has the first one's name, and one position for each group of ``grouping``. Raise
    if ``stat`` lacks an index for either.
    """
    parts = tuple(grouping.labels)
    if not set(parts) <= set(stat.indexes):
        raise SidrValueError(
            f"the statistic needs labelled dimensions {checks.listed(parts)}, along which the "
            f"groups of {grouping.dim!r} lie; compute it with the same rule"
        )
    stat = stat.reindex({dim: labels.values for dim, labels in grouping.labels.items()})
    coords = {n: c.variable for n, c in stat.coords.items() if set(c.dims).isdisjoint(parts)}
    return xr.DataArray(joined(stat.variable, parts), coords, name=stat.name, attrs=stat.attrs)


def _positions(
    node: NodeQuery, dims: Sequence[Hashable], labels: Variables, stat: xr.DataArray
) -> Positions:
    """Match a query's groups to ``stat`` by label, and return their indexes in it, by dimension.

    Along those of the input's ``dims`` that are not grouped, cells are matched instead. ``labels``
    holds the coordinates that a result of the query would have. No match gives -1, and a dimension
    is left out if the positions are the same in both. Raise if the statistic is not of these
    groups.
    """
    sizes = {dim: node.obj.sizes[dim] for dim in dims if dim not in node.groupings}
    grouped = [
        each for dim, each in node.groupings.items() if dim in dims and each.dimension != "dropped"
    ]
    for grouping in grouped:
        if grouping.out_dim not in stat.dims:
            raise SidrValueError(
                f"the statistic lacks the dimension {grouping.out_dim!r}, along which the groups "
                f"of {grouping.dim!r} lie; it has {checks.listed(stat.dims)}. Compute it with the "
                "same rule, or rename one"
            )
        sizes[grouping.out_dim] = grouping.stretch_to or grouping.axis.n_out
    # A coordinate that also spans a grouped dimension is not in the result, but still places cells.
    relabelled = {grouping.dim for grouping in grouped if grouping.out_dim == grouping.dim}
    placing = {
        name: coordinate
        for name, coordinate in node.obj.coords.variables.items()
        if coordinate.ndim > 1 and relabelled.isdisjoint(coordinate.dims)
    }
    positions = matched("the statistic", stat, {**placing, **labels}, sizes)
    for grouping in grouped:
        dim = grouping.out_dim
        if dim not in positions or dim not in stat.indexes or dim not in labels:
            continue
        ours = grouping.labels.get(dim, labels[dim]).to_index()
        if grouping.dimension == "kept" and not is_longitude(dim, labels[dim]):
            check_frequency(dim, ours, stat.indexes[dim], positions[dim], node.obj.indexes[dim])
        elif stat[dim].attrs.get("cycle_leap") == "interpolate" and 366 not in stat.indexes[dim]:
            # Days that were not stretched end on the year's last day, which is then day 366 too.
            positions[dim][ours == 366] = stat.indexes[dim].get_indexer([365])
    return positions


def _lookup(node: NodeQuery, dim: Hashable, stat: xr.DataArray, found: Positions) -> Lookup:
    """Return the index into the per-group ``stat`` for each position of the input's ``dim``.

    ``found`` has, by dimension, where the query's groups or ungrouped cells lie in ``stat``. If
    ``stat`` does not vary along ``dim``, the result only says to broadcast it.
    """
    length, grouping = node.obj.sizes[dim], node.groupings.get(dim)
    if grouping is None and dim in stat.dims:
        return Lookup(length, stat.dims.index(dim), found.get(dim))
    if grouping is None or grouping.dimension == "dropped":
        return Lookup(length)
    name, owners = grouping.out_dim, grouping.owners()
    if name in found:
        owners = np.append(found[name], -1)[owners]
    return Lookup(len(owners), stat.dims.index(name), owners)
