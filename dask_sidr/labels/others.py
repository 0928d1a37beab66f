"""Checks that another query has the input's groups, and puts its values on the input's grid."""

from collections.abc import Hashable, Mapping

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr import checks
from dask_sidr.errors import SidrValueError
from dask_sidr.labels.coordinates import relabelled
from dask_sidr.labels.node import NodeQuery
from dask_sidr.labels.periods import check_days
from dask_sidr.labels.reshaping import merged
from dask_sidr.labels.variables import bare, is_text
from dask_sidr.operators.table import require_matrix
from dask_sidr.rules.alignment import aligned


def other_values(
    node: NodeQuery, other: NodeQuery, name: Hashable, sizes: Mapping[Hashable, int]
) -> np.ndarray | da.Array:
    """Return the data of the query ``other``, aligned with the variable ``name`` of query ``node``.

    This lets a user's function get matching groups of both. The data get that variable's
    dimensions, whose ``sizes`` are those after any that are grouped jointly have been flattened.
    Along the dimensions that are not queried, they are reordered to match it.
    """
    obj = other.obj
    if isinstance(obj, xr.Dataset) and name not in obj.data_vars:
        raise SidrValueError(
            f"another query is of a Dataset that lacks {name!r}; give its variable that name, or "
            f"query one of {checks.listed(obj.data_vars)}"
        )
    array = obj[name] if isinstance(obj, xr.Dataset) else obj
    checks.holds("another query's data", array.dtype, "biufc", "numbers")
    # The queried dimensions have their own cells, so they are hidden from the matching.
    queried = other.groupings.keys()
    coords = {n: c for n, c in array.coords.items() if c.dims and queried.isdisjoint(c.dims)}
    dims = [f"queried {dim}" if dim in queried else dim for dim in array.dims]
    hidden = xr.DataArray(bare(array.variable, node.budget), coords, dims)
    values = xr.Variable(array.dims, aligned("another query's values", hidden, node.obj).data)
    flat = merged(values, other.groupings, obj.sizes)
    for dim in flat.sizes.keys() - sizes.keys():
        raise SidrValueError(
            f"another query has the dimension {dim!r}, which the input lacks; select one "
            "position along it, or add it to the input with expand_dims"
        )
    own = {dim: each.axis.n_in for dim, each in other.groupings.items() if dim in sizes}
    return flat.set_dims({**sizes, **own}).data


def check_same_groups(node: NodeQuery, other: NodeQuery) -> None:
    """Raise unless two queries group the same dimensions into groups with the same labels.

    Also raise if ``other`` has `Weights`, which a user's function would ignore.
    """
    if any(each.weights for each in other.groupings.values()):
        require_matrix("a further query")
    if {g.dims for g in node.groupings.values()} != {g.dims for g in other.groupings.values()}:
        raise SidrValueError(
            f"another query has rules for {checks.listed(other.groupings)}, and this one for "
            f"{checks.listed(node.groupings)}; give both rules that span the same dimensions"
        )
    for dim, grouping in node.groupings.items():
        due, got = group_labels(node, dim), group_labels(other, dim)
        if due.names != got.names or not _are_equal(due, got):
            raise SidrValueError(
                f"another query groups {dim!r} into {_summary(got)}, and this one into "
                f"{_summary(due)}; give both groups with the same labels"
            )
        for name, labels in grouping.labels.items():
            check_days("another query", labels.attrs, other.groupings[dim].labels[name].attrs)


def group_labels(node: NodeQuery, dim: Hashable) -> pd.Index:
    """Return an index with a label for each group that a query makes of the dimension ``dim``.

    The index is named as in the result, and holds positions if the groups have no labels. A
    dimension that is not grouped keeps the labels of its cells.
    """
    obj, grouping = node.obj, node.groupings.get(dim)
    if grouping is None or grouping.coords == "kept":
        return obj.get_index(dim)
    if indexes := [labels.to_index().rename(name) for name, labels in grouping.labels.items()]:
        return indexes[0] if len(indexes) == 1 else pd.MultiIndex.from_product(indexes)
    if dim in obj.indexes and grouping.coords != "dropped" and not is_text(obj[dim].variable):
        return relabelled(dim, obj[dim].variable, [grouping]).to_index().rename(dim)
    return pd.Index(np.arange(grouping.axis.n_out), name=dim)


def _are_equal(ours: pd.Index, theirs: pd.Index) -> bool:
    """Return whether two lists of labels are equal. Floats need agree only to float32 precision."""
    if ours.dtype.kind == theirs.dtype.kind == "f" and len(ours) == len(theirs):
        return np.allclose(ours, theirs, np.finfo(np.float32).eps, 0, equal_nan=True)
    return getattr(ours, "calendar", None) == getattr(theirs, "calendar", None) and ours.equals(
        theirs
    )


def _summary(labels: pd.Index) -> str:
    """Describe labels for an error message: their number, their name, the first and the last."""
    ends = f" from {labels[0]} to {labels[-1]}" if len(labels) else ""
    return f"{len(labels)} along {checks.listed(labels.names)}{ends}"
