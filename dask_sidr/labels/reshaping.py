"""Flattens several dimensions into one, and back.

The engine groups along single axes. A *map* of labels, such as countries on a grid, groups the
cells of several dimensions at once, so those dimensions are flattened first.
"""

import math
from collections.abc import Hashable, Mapping

import xarray as xr

from dask_sidr.identity.derivation import note_parting
from dask_sidr.rules.rule import Groupings

Sizes = Mapping[Hashable, int]


def together(variable: xr.Variable, groupings: Groupings, sizes: Sizes) -> xr.Variable:
    """Transpose a variable so that dimensions which are grouped jointly are adjacent.

    A 2-d array of region labels, or `Weights`, groups several dimensions jointly. A variable that
    has only some of them is broadcast along the others, to the lengths in ``sizes``.
    """
    for grouping in groupings.values():
        spanned = grouping.weights.over if grouping.weights else grouping.dims
        if len(spanned) > 1 and not set(spanned).isdisjoint(variable.dims):
            variable = variable.set_dims({**variable.sizes, **{dim: sizes[dim] for dim in spanned}})
            variable = side_by_side(variable, grouping.dims)
    return variable


def side_by_side(variable: xr.Variable, dims: tuple[Hashable, ...]) -> xr.Variable:
    """Transpose a variable so that ``dims`` are adjacent and in order, where the earliest was."""
    place = min(variable.get_axis_num(dims))
    rest = [dim for dim in variable.dims if dim not in dims]
    return variable.transpose(*rest[:place], *dims, *rest[place:])


def merged(variable: xr.Variable, groupings: Groupings, sizes: Sizes) -> xr.Variable:
    """Flatten each set of jointly grouped dimensions into one, which is named after the first.

    A 2-d array of region labels, for example, groups two. A variable that has only some of them is
    first broadcast to the lengths in ``sizes``.
    """
    variable = together(variable, groupings, sizes)
    for grouping in groupings.values():
        if grouping.merged and grouping.dim in variable.dims:
            variable = joined(variable, grouping.dims)
    return variable


def joined(variable: xr.Variable, dims: tuple[Hashable, ...]) -> xr.Variable:
    """Flatten ``dims`` into one dimension, with the first's name and the earliest's place."""
    variable = side_by_side(variable, dims)
    sizes = {dim: n for dim, n in variable.sizes.items() if dim not in dims[1:]}
    sizes[dims[0]] = math.prod(variable.sizes[dim] for dim in dims)
    return xr.Variable(list(sizes), variable.data.reshape(list(sizes.values())))


def parted(variable: xr.Variable, sizes: Sizes) -> xr.Variable:
    """Reshape one dimension of a variable into the several that ``sizes`` names, in their order.

    The dimension that is unflattened has the name of the first of those.
    """
    place = variable.get_axis_num(next(iter(sizes)))
    items = list(variable.sizes.items())
    dims, shape = zip(*items[:place], *sizes.items(), *items[place + 1 :], strict=True)
    return xr.Variable(dims, variable.data.reshape(shape))


def parted_for_stores(variable: xr.Variable, sizes: Sizes) -> xr.Variable:
    """Reshape one dimension of a lazy variable into those of ``sizes``, and note that in its graph.

    The dimension has the name of the first of those. With the note, a Zarr output that is resumed
    or updated can tell what the result depends on. A plain reshape is an unknown step to it.
    """
    new, axis = parted(variable, sizes), variable.get_axis_num(next(iter(sizes)))
    note_parting(variable.data, new.data, axis, tuple(sizes.values()))
    return new


def unmerged(variable: xr.Variable, groupings: Groupings, sizes: Sizes) -> xr.Variable:
    """Unflatten the dimensions that were flattened into one to be grouped jointly, as by regions.

    ``sizes`` has their lengths. This undoes `merged`, but does not restore their earlier order.
    """
    for grouping in groupings.values():
        if grouping.merged and grouping.dim in variable.dims:
            variable = parted(variable, {dim: sizes[dim] for dim in grouping.dims})
    return variable
