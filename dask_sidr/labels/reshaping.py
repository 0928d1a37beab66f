"""The engine gives one axis one rule, so several dimensions with one rule are laid end to end."""

import math
from collections.abc import Hashable, Mapping

import xarray as xr

from dask_sidr.rules.rule import Groupings

Sizes = Mapping[Hashable, int]


def together(variable: xr.Variable, groupings: Groupings, sizes: Sizes) -> xr.Variable:
    """With each map's dimensions side by side. If it lacks some, it is repeated along them."""
    for grouping in groupings.values():
        dims = (grouping.dim, *grouping.merged)
        if grouping.merged and not set(dims).isdisjoint(variable.dims):
            variable = variable.set_dims({**variable.sizes, **{dim: sizes[dim] for dim in dims}})
            variable = side_by_side(variable, dims)
    return variable


def side_by_side(variable: xr.Variable, dims: tuple[Hashable, ...]) -> xr.Variable:
    place = min(variable.get_axis_num(dims))
    rest = [dim for dim in variable.dims if dim not in dims]
    return variable.transpose(*rest[:place], *dims, *rest[place:])


def merged(variable: xr.Variable, groupings: Groupings, sizes: Sizes) -> xr.Variable:
    """With the dimensions of each map as one."""
    variable = together(variable, groupings, sizes)
    for grouping in groupings.values():
        if grouping.merged and grouping.dim in variable.dims:
            variable = joined(variable, (grouping.dim, *grouping.merged))
    return variable


def joined(variable: xr.Variable, dims: tuple[Hashable, ...]) -> xr.Variable:
    """With ``dims`` end to end, under the name of the first and in the place of the earliest."""
    variable = side_by_side(variable, dims)
    sizes = {dim: n for dim, n in variable.sizes.items() if dim not in dims[1:]}
    sizes[dims[0]] = math.prod(variable.sizes[dim] for dim in dims)
    return xr.Variable(list(sizes), variable.data.reshape(list(sizes.values())))


def parted(variable: xr.Variable, sizes: Sizes) -> xr.Variable:
    """The inverse of ``joined``, for dimensions of these sizes."""
    place = variable.get_axis_num(next(iter(sizes)))
    items = list(variable.sizes.items())
    dims, shape = zip(*items[:place], *sizes.items(), *items[place + 1 :], strict=True)
    return xr.Variable(dims, variable.data.reshape(shape))


def unmerged(variable: xr.Variable, groupings: Groupings, sizes: Sizes) -> xr.Variable:
    """The inverse of ``merged``, but for the order of the dimensions."""
    for grouping in groupings.values():
        if grouping.merged and grouping.dim in variable.dims:
            variable = parted(
                variable, {dim: sizes[dim] for dim in (grouping.dim, *grouping.merged)}
            )
    return variable
