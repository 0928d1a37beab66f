"""Passes ``apply`` and ``transform`` to the engine, with the groups of any further queries.

The result has one position for each group or, with ``transform``, for each cell.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import xarray as xr

from dask_sidr.graph.gathering import gather_array
from dask_sidr.labels.node import NodeQuery
from dask_sidr.labels.others import group_labels, other_values
from dask_sidr.labels.reshaping import merged, unmerged
from dask_sidr.operators.group_names import GroupNames
from dask_sidr.operators.statistic import Statistic
from dask_sidr.operators.table import OPERATORS
from dask_sidr.rules.rule import flat_dims, result_dims


def gather_variable(
    node: NodeQuery,
    name: Hashable,
    values: xr.Variable,
    statistic: Statistic,
    others: Sequence[NodeQuery],
) -> xr.Variable:
    """Return the lazy result of calling a user's function on each whole group of one variable.

    ``values`` are those of the variable ``name`` of the query ``node``, and ``statistic`` holds the
    function. It also gets the same group of each of the queries ``others``.
    """
    flat, on_grid = (
        merged(values, node.groupings, node.obj.sizes),
        OPERATORS[statistic.name].per_cell,
    )
    arrays = [flat.data, *(other_values(node, other, name, flat.sizes) for other in others)]
    over = {a: node.groupings[dim] for a, dim in enumerate(flat.dims) if dim in node.groupings}
    axes = {a: [each.groupings[g.dim].axis for each in (node, *others)] for a, g in over.items()}
    if others:
        statistic = replace(statistic, operand_dtypes=tuple(array.dtype.str for array in arrays))
    drop = tuple(a for a, g in over.items() if g.dimension == "dropped" and not on_grid)
    data = gather_array(arrays, axes, statistic, node.budget, on_grid, drop)
    if on_grid:
        return unmerged(xr.Variable(flat.dims, data), node.groupings, node.obj.sizes)
    return xr.Variable([*result_dims(flat.dims, node.groupings), *statistic.new_dims], data)


def group_names(node: NodeQuery, dims: Sequence[Hashable]) -> GroupNames:
    """Return the labels with which an error in a user's function can name the group at fault.

    They are listed by axis number, for a variable of the query's input that has these ``dims``.
    """
    return GroupNames(
        {
            a: group_labels(node, dim)
            for a, dim in enumerate(flat_dims(dims, node.groupings.values()))
            if dim not in node.groupings or node.groupings[dim].dimension != "dropped"
        }
    )
