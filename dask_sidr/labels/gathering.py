"""Passes ``apply`` and ``transform`` to the engine, with the groups of any further queries.

The result has one position for each group or, with ``transform``, for each cell.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr.errors import SidrValueError
from dask_sidr.graph.gathering import gather_array
from dask_sidr.inspection import Labelled
from dask_sidr.labels.coordinates import relabelled
from dask_sidr.labels.reshaping import merged, unmerged
from dask_sidr.labels.variables import is_text
from dask_sidr.operators.group_names import GroupNames
from dask_sidr.operators.statistic import Statistic
from dask_sidr.operators.table import OPERATORS
from dask_sidr.planner.budget import Budget
from dask_sidr.rules.rule import Grouping, Groupings, flat_dims, result_dims


class Operand(NamedTuple):
    """One array whose groups a user's function gets.

    ``values`` has no attributes. ``obj`` is the DataArray or Dataset that it belongs to, and
    ``groupings`` are the groups of that object's query.
    """

    values: xr.Variable
    obj: Labelled
    groupings: Groupings


def gather_variable(
    operands: Sequence[Operand], statistic: Statistic, budget: Budget
) -> xr.Variable:
    """Return the lazy result of a function that gets the same group of every operand."""
    first, on_grid = operands[0], OPERATORS[statistic.name].per_cell
    flat = [merged(each.values, each.groupings, each.obj.sizes) for each in operands]
    dims, arrays = flat[0].dims, []
    for each, values in zip(operands, flat, strict=True):
        for dim in (dim for dim in values.dims if dim not in dims):
            raise SidrValueError(
                f"another query has the dimension {dim!r}, which the input lacks; select one "
                "position along it, or add it to the input with expand_dims"
            )
        sizes = {
            dim: each.groupings[dim].axis.n_in if dim in each.groupings else flat[0].sizes[dim]
            for dim in dims
        }
        arrays.append(values.set_dims(sizes).data)
    over = {a: first.groupings[dim] for a, dim in enumerate(dims) if dim in first.groupings}
    axes = {a: [each.groupings[g.dim].axis for each in operands] for a, g in over.items()}
    if len(operands) > 1:
        statistic = replace(statistic, operand_dtypes=tuple(array.dtype.str for array in arrays))
    drop = tuple(a for a, g in over.items() if g.dimension == "dropped" and not on_grid)
    data = gather_array(arrays, axes, statistic, budget, on_grid, drop)
    if on_grid:
        return unmerged(xr.Variable(dims, data), first.groupings, first.obj.sizes)
    return xr.Variable([*result_dims(dims, first.groupings), *statistic.new_dims], data)


def group_labels(obj: Labelled, grouping: Grouping) -> pd.Index:
    """Return the labels of a dimension's groups, under its new name, or else their positions."""
    indexes = [labels.to_index().rename(dim) for dim, labels in grouping.labels.items()]
    if indexes:
        return indexes[0] if len(indexes) == 1 else pd.MultiIndex.from_product(indexes)
    dim = grouping.dim
    if dim in obj.indexes and grouping.coords == "kept":
        return obj.get_index(dim)
    if dim in obj.indexes and grouping.coords != "dropped" and not is_text(obj[dim].variable):
        return relabelled(dim, obj[dim].variable, [grouping]).to_index().rename(dim)
    return pd.Index(np.arange(grouping.axis.n_out), name=dim)


def group_names(obj: Labelled, groupings: Groupings, dims: Sequence[Hashable]) -> GroupNames:
    """Return the labels of the groups of a variable of ``obj`` that has these dimensions."""
    return GroupNames(
        {
            a: group_labels(obj, groupings[dim]) if dim in groupings else obj.get_index(dim)
            for a, dim in enumerate(flat_dims(dims, groupings.values()))
            if dim not in groupings or groupings[dim].dimension != "dropped"
        }
    )
