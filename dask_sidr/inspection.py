"""Questions about xarray objects that rules, checks and labels all ask."""

from collections.abc import Hashable, Mapping

import cftime
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from dask.task_spec import TaskRef

from dask_sidr.compat.dask import empty_chunk
from dask_sidr.compat.xarray import unread_data

Labelled = xr.DataArray | xr.Dataset

BOUNDS_KEYS = ("bounds", "climatology")


def named_variables(obj: Labelled) -> Mapping[Hashable, xr.Variable]:
    return obj.variables if isinstance(obj, xr.Dataset) else obj.coords.variables


def bounds_of(obj: Labelled) -> dict[Hashable, list[Hashable]]:
    """The names of the bounds variables that the object holds, by the variable they bound."""
    variables = named_variables(obj)
    found = {}
    for name, variable in variables.items():
        # Arithmetic can strip a coordinate's attributes, so the customary names count too.
        candidates = bounds_links(variable)
        if name in obj.coords:
            candidates += [f"{name}_bnds", f"{name}_bounds"]
        found[name] = [
            other
            for other in dict.fromkeys(candidates)
            if other in variables and set(variables[other].dims) > set(variable.dims)
        ]
    return {name: list(others) for name, others in found.items() if others}


def bounds_links(variable: xr.Variable) -> list[str]:
    links = (place.get(key) for place in (variable.attrs, variable.encoding) for key in BOUNDS_KEYS)
    return [link for link in links if isinstance(link, str)]


def wrapper_of(variable: xr.Variable) -> type | None:
    """The type of a variable's array or chunks, if it has units or is not NumPy's."""
    data = unread_data(variable)
    kind = type(empty_chunk(data) if isinstance(data, da.Array) else data)
    if issubclass(kind, np.ndarray):
        return kind if hasattr(kind, "unit") or hasattr(kind, "units") else None
    duck = hasattr(kind, "__array_function__") or hasattr(kind, "__array_namespace__")
    # xarray's own wrappers hold lazily read arrays, indexes and pandas arrays.
    return kind if duck and not kind.__module__.startswith("xarray.") else None


def load_here(variable: xr.Variable) -> np.ndarray:
    """The values of a small variable, without waiting on a cluster unless they are held there."""
    if not isinstance(variable.data, da.Array) or _is_persisted(variable.data):
        return variable.to_numpy()
    return np.asarray(variable.data.compute(scheduler="synchronous"))


def _is_persisted(array: da.Array) -> bool:
    layers = (layer for layer in array.dask.layers.values() if layer.is_materialized())
    return any(isinstance(task, TaskRef) for layer in layers for task in layer.values())


def first_date(variable: xr.Variable) -> cftime.datetime | None:
    """A date from a variable of cftime dates, and None for any other variable."""
    if variable.dtype != object or not variable.size:
        return None
    if variable.chunks is not None:
        variable = variable[tuple(slice(chunks[0]) for chunks in variable.chunks)]
    first = next((value for value in load_here(variable).flat if not pd.isna(value)), None)
    return first if isinstance(first, cftime.datetime) else None
