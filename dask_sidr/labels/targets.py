"""Gives a result of `Weights` the bounds and the grid mapping of the grid that it lies on."""

from collections.abc import Collection, Hashable

import xarray as xr

from dask_sidr.inspection import SameKind, bounds_links, grid_mappings, named_variables
from dask_sidr.labels.references import set_link, unlinked
from dask_sidr.rules.weights import Weights


def target_coords(weights: Weights) -> dict[Hashable, xr.Variable]:
    """Return the coordinates along the new dimensions, without bounds and grid mappings."""
    coords = weights.to.coords.variables
    return {name: v for name, v in coords.items() if v.dims and {*v.dims} <= weights.sizes.keys()}


def on_target(result: SameKind, weights: Weights, area: Collection[Hashable]) -> SameKind:
    """Add the bounds and the grid mapping of the weights' target grid to a result.

    ``area`` has the input's horizontal dimensions. If the weights span one, the input's grid
    mapping goes, even if the target has none.
    """
    mappings = grid_mappings(weights.to)
    is_new = bool(mappings) or not set(area).isdisjoint(weights.over)
    if is_new:
        result = result.drop_vars(grid_mappings(result))
    rest = {n: v for n, v in weights.to.variables.items() if n not in target_coords(weights)}
    if isinstance(result, xr.Dataset):
        coords = {name: v for name, v in rest.items() if name in weights.to.coords}
        result = result.assign({n: v for n, v in rest.items() if n not in coords})
        result = result.assign_coords(coords)
        statistics = [result.variables[name] for name in result.data_vars if name not in rest]
    else:
        result = result.assign_coords({name: rest[name] for name in mappings})
        statistics = [result.variable]
    held = named_variables(result)
    for variable in map(held.__getitem__, held.keys() & weights.to.coords.keys()):
        bare = unlinked(variable, set(bounds_links(variable)) - held.keys())
        variable.attrs, variable.encoding = bare.attrs, bare.encoding
    for variable in statistics if is_new else ():
        set_link(variable, "grid_mapping", [])
        if mappings and weights.sizes.keys() <= set(variable.dims):
            # xarray writes a coordinate as a grid mapping only if the encoding names it.
            place = variable.encoding if mappings[0] in result.coords else variable.attrs
            place["grid_mapping"] = mappings[0]
    return result
