"""Checks that another query has the input's groups, and puts its values on the input's grid."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.inspection import Labelled
from dask_sidr.labels.expansion import check_days
from dask_sidr.labels.gathering import Operand, group_labels
from dask_sidr.labels.variables import bare
from dask_sidr.planner.budget import Budget
from dask_sidr.rules.alignment import aligned
from dask_sidr.rules.rule import Groupings


def other_operand(
    name: Hashable, obj: Labelled, groupings: Groupings, grid: Labelled, budget: Budget
) -> Operand:
    """Return the values of another query, of ``obj``, that go with the input's variable ``name``.

    Along the dimensions that are not queried, they are reordered to match the input ``grid``.
    """
    if isinstance(obj, xr.Dataset) and name not in obj.data_vars:
        raise SidrValueError(
            f"another query is of a Dataset that lacks {name!r}; give its variable that name, or "
            f"query one of {checks.listed(obj.data_vars)}"
        )
    array = obj[name] if isinstance(obj, xr.Dataset) else obj
    if not isinstance(array.dtype, np.dtype) or array.dtype.kind not in "biufc":
        raise SidrTypeError(f"another query holds {array.dtype}; convert it to numbers")
    # The queried dimensions have their own cells, so they are hidden from the matching.
    queried = {dim for each in groupings.values() for dim in (each.dim, *each.merged)}
    coords = {n: c for n, c in array.coords.items() if c.dims and queried.isdisjoint(c.dims)}
    dims = [f"queried {dim}" if dim in queried else dim for dim in array.dims]
    hidden = xr.DataArray(bare(array.variable, budget), coords, dims)
    values = aligned("another query's values", hidden, grid).data
    return Operand(xr.Variable(array.dims, values), obj, groupings)


def check_same_groups(
    our_obj: Labelled, ours: Groupings, their_obj: Labelled, theirs: Groupings
) -> None:
    """Refuse another query unless it groups the same dimensions under the same labels."""
    own, other = ([(g.dim, *g.merged) for g in side.values()] for side in (ours, theirs))
    if set(own) != set(other):
        raise SidrValueError(
            f"another query has rules for {checks.listed(sum(other, ())) or 'no dimension'}, and "
            f"this one for {checks.listed(sum(own, ()))}; give both rules for the same dimensions"
        )
    for dim, grouping in ours.items():
        due, got = group_labels(our_obj, grouping), group_labels(their_obj, theirs[dim])
        if due.names != got.names or not _are_equal(due, got):
            raise SidrValueError(
                f"another query groups {dim!r} into {_summary(got)}, and this one into "
                f"{_summary(due)}; give both groups with the same labels"
            )
        for name, labels in grouping.labels.items():
            check_days("another query", labels.attrs, theirs[dim].labels[name].attrs)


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
