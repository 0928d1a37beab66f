"""Gathers what the live page says about a job: its query, its output and where its cells lie."""

import math
from collections.abc import Hashable

import numpy as np
import xarray as xr

from dask_sidr.cluster.client.destinations import Destination
from dask_sidr.cluster.client.result import JobResult
from dask_sidr.cluster.scheduler.pixels import MAP_PIXELS, Captions, Geography
from dask_sidr.graph.layer import query_layers
from dask_sidr.io.trees import nodes_of
from dask_sidr.labels.directions import directions
from dask_sidr.space.grids import geographic_names, places

_MOST_NAMED = 4


def captions_of(destination: Destination) -> Captions:
    """Return what a job's web page says about its query, output and variables.

    The answer also has each variable's latitudes and longitudes, if they are two-dimensional.
    ``destination`` is where the job puts its result.
    """
    result = destination.job_result
    homes, nodes = result.block_map.homes, nodes_of(result.dataset, inherit=True)
    found = {path: _geography(result, path, nodes[path]) for path in dict(homes.values())}
    grids = {key: found[path] for key, (path, _) in homes.items()}
    arrays = {key: nodes[path][name] for key, (path, name) in homes.items()}
    about = {
        "query": _query(arrays),
        "output": destination.sink.name if destination.sink else "",
        "durable": destination.durable,
        "listed": result.listed,
        "variables": [_variable(key, array, grids[key]) for key, array in arrays.items()],
    }
    return Captions(about, grids)


def _query(arrays: dict[Hashable, xr.DataArray]) -> str:
    """Return a one-line caption of a result: its first variables, their operators, and sizes."""
    parts = []
    sizes: dict[Hashable, int] = {}
    for key, array in list(arrays.items())[:_MOST_NAMED]:
        names = (layer.reduction.reducer.name for layer in query_layers(array.data.dask))
        operators = ", ".join(dict.fromkeys(names))
        parts.append(f"{key} ({operators})" if operators else str(key))
        sizes |= array.sizes
    more = f" and {len(arrays) - len(parts)} more" if len(arrays) > len(parts) else ""
    shape = " x ".join(f"{size} {dim}" for dim, size in sizes.items())
    return ", ".join(parts) + more + (f" on {shape}" if shape else "")


def _variable(key: Hashable, array: xr.DataArray, grid: Geography | None) -> dict[str, object]:
    """Describe one variable of a result for the job's web page, as JSON data.

    That is its name, title, units, dimensions and sizes, and the axes to draw by default, rows
    before columns.
    """
    longer = [dim for dim, size in array.sizes.items() if size > 1]
    pairs = (grid.dims if grid else (), directions(array, array.dims).area[::-1])
    maps = (pair for pair in pairs if pair and set(pair) <= set(longer))
    shown = next(maps, longer[-2:] or array.dims[-1:])
    return {
        "name": str(key),
        "title": str(array.attrs.get("long_name", key)),
        "units": str(array.attrs.get("units", "")),
        "dims": list(map(str, array.dims)),
        "sizes": list(array.shape),
        "shown": list(map(array.dims.index, shown)),
    }


def _geography(result: JobResult, path: str, node: xr.Dataset) -> Geography | None:
    """Return sampled latitudes and longitudes for drawing a result that lies on a curved grid.

    ``node`` is the Dataset at ``path`` in the result. Return None unless its latitudes and
    longitudes span two dimensions, and are not simply those dimensions' labels.
    """
    names = geographic_names(node.coords.to_dataset()) or ()
    sizes = {dim: size for name in names for dim, size in node[name].sizes.items()}
    if len(sizes) != 2 or min(sizes.values()) < 2 or set(names) == set(sizes):
        return None
    steps = {dim: math.ceil(size / MAP_PIXELS) for dim, size in sizes.items()}
    middles = {
        dim: np.minimum(np.arange(0, sizes[dim], step) + step // 2, sizes[dim] - 1)
        for dim, step in steps.items()
    }
    loaded = nodes_of(result.frame, inherit=True)[path].coords.to_dataset()
    found = places(loaded.isel(middles))
    return found and Geography.of(*found, steps)
