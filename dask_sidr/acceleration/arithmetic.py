"""Runs arithmetic with a grouped statistic on the engine, as in ``grouped - grouped.mean()``."""

from collections.abc import Hashable
from functools import partial

import numpy as np
import xarray as xr

from dask_sidr.acceleration.calls import Call, Decline, is_plain, variables_of
from dask_sidr.acceleration.chunks import chunked_like
from dask_sidr.acceleration.engine import expanded
from dask_sidr.acceleration.templates import filled, require_aligned, stand_in, template_of
from dask_sidr.compat import hooks
from dask_sidr.inspection import Labelled


def take(call: Call) -> Labelled:
    """Return the lazy result of an intercepted call such as ``grouped - means``, run by dask_sidr.

    The other operand must have one value for each group of the ``groupby``. Raise `Decline` to
    leave the call to xarray.
    """
    receiver, other, function, reflexive = call.arguments.values()
    if not isinstance(other, Labelled):
        raise Decline(f"it takes a {type(other).__name__}")
    groups = call.groups
    if groups.codes.ndim != 1:
        raise Decline("its groups span several dimensions")
    stats, codes, (dim,) = variables_of(other), groups.codes.values, groups.codes.dims
    if not np.array_equal(np.unique(codes), np.arange(len(groups.labels))):
        raise Decline("some of its groups are empty, or some cells are in none")
    if groups.name not in other.indexes or (dim != groups.name and dim in other.dims):
        raise Decline("its other operand does not have one labelled value for each group")
    require_aligned(call.obj, other, set(other.dims) - {groups.name})
    numbers = [name for name, stat in stats.items() if is_plain(stat)]
    ours = hooks.with_operand(receiver, partial(stand_in, names=call.variables))
    template = template_of(
        lambda: call.original(ours, stand_in(other, numbers), function, reflexive)
    )
    positions = other.indexes[groups.name].get_indexer(groups.labels)[codes]
    cells = variables_of(call.obj)

    def values(name: Hashable) -> xr.Variable:
        """Apply the arithmetic lazily to each cell of one variable and its group's value."""
        left, right = (each[... if ... in each else name] for each in (cells, stats))
        if not is_plain(right) or ((positions < 0).any() and right.dtype.kind != "f"):
            raise Decline(f"it would have to fill gaps in values of {right.dtype}")
        if groups.name in right.dims:
            right = chunked_like(expanded(right, groups.name, dim, positions), [left, right])
        return function(right, left) if reflexive else function(left, right)

    return filled(template, values)
