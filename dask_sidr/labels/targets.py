"""Gives a result of `Weights` the bounds and the grid mapping of the grid that it lies on."""

from collections.abc import Collection, Hashable

import xarray as xr

from dask_sidr.inspection import (
    SameKind,
    bounds_links,
    data_variables,
    grid_mappings,
    named_variables,
)
from dask_sidr.labels.references import set_link, unlink_bounds
from dask_sidr.rules.weights import Weights


def target_coords(weights: Weights) -> dict[Hashable, xr.Variable]:
    """Return the coordinates of the weights' target grid, without bounds and grid mappings."""
    coords = weights.to.coords.variables
    return {name: v for name, v in coords.items() if v.dims and {*v.dims} <= weights.sizes.keys()}


def on_target(result: SameKind, weights: Weights, area: Collection[Hashable]) -> SameKind:
    """Add the bounds and the grid mapping of the weights' target grid to a result.

    ``area`` has the input's horizontal dimensions. If the weights span one, the input's grid
    mapping goes, even if the target has none.
    """
    rest, mappings = weights.to.drop_vars(target_coords(weights)), grid_mappings(weights.to)
    if isinstance(result, xr.DataArray):
        rest = rest.drop_vars(rest.variables.keys() - mappings).set_coords(mappings)
    if mappings or not set(area).isdisjoint(weights.over):
        result = result.drop_vars(grid_mappings(result))
        for variable in data_variables(result).values():
            set_link(variable, "grid_mapping", [])
            if mappings and weights.sizes.keys() <= set(variable.dims):
                # xarray writes a coordinate as a grid mapping only if the encoding names it.
                place = variable.encoding if mappings[0] in rest.coords else variable.attrs
                place["grid_mapping"] = mappings[0]
    if isinstance(result, xr.Dataset):
        result = result.assign(data_variables(rest))
    result = result.assign_coords(rest.coords.variables)
    held = named_variables(result)
    for name in held.keys() & weights.to.coords.keys():
        unlink_bounds(held[name], bounds_links(held[name]) - held.keys())
    return result
