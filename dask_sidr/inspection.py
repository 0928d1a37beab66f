"""Questions about xarray objects that rules, checks and labels all ask."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

import cftime
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from dask.task_spec import TaskRef

from dask_sidr.compat.dask import empty_chunk
from dask_sidr.compat.xarray import unread_data

Labelled = xr.DataArray | xr.Dataset
SameKind = TypeVar("SameKind", xr.DataArray, xr.Dataset, Labelled)
"""Annotates a function that returns a DataArray for a DataArray, and a Dataset for a Dataset."""

BOUNDS_KEYS = ("bounds", "climatology")
"""The CF attributes by which a coordinate names the variable that holds its cells' edges."""
EAST = ("degrees_east", "degree_east", "degrees_e", "degree_e", "degreese", "degreee")
"""CF's spellings of the units of longitude, in lower case."""


def named_variables(obj: Labelled) -> Mapping[Hashable, xr.Variable]:
    """Return all variables of a Dataset, or the coordinates of a DataArray, by name."""
    return obj.variables if isinstance(obj, xr.Dataset) else obj.coords.variables


def data_variables(obj: Labelled) -> dict[Hashable, xr.Variable]:
    """Return the data variables of a Dataset, or the one variable of a DataArray, by name."""
    if isinstance(obj, xr.DataArray):
        return {obj.name: obj.variable}
    return {name: obj.variables[name] for name in obj.data_vars}


def bounds_of(obj: Labelled) -> dict[Hashable, list[Hashable]]:
    """Map the name of each variable that has CF bounds to the names of its bounds variables."""
    variables = named_variables(obj)
    found: dict[Hashable, list[Hashable]] = {}
    for name, variable in variables.items():
        # Arithmetic can strip a coordinate's attributes, so the customary names count too.
        customary = [f"{name}_bnds", f"{name}_bounds"] if name in obj.coords else []
        for other in dict.fromkeys([*bounds_links(variable), *customary]):
            if other in variables and set(variables[other].dims) > set(variable.dims):
                found.setdefault(name, []).append(other)
    return found


def bounds_owners(obj: Labelled) -> dict[Hashable, Hashable]:
    """Map the name of each of the object's CF bounds variables to the variable that it bounds."""
    return {name: owner for owner, names in bounds_of(obj).items() for name in names}


def grid_mappings(obj: Labelled) -> list[Hashable]:
    """Return the names of the object's CF grid mappings, which describe map projections."""
    marks = {"grid_mapping_name", "crs_wkt", "spatial_ref"}
    return [name for name, v in named_variables(obj).items() if marks & v.attrs.keys()]


def bounds_links(variable: xr.Variable) -> list[str]:
    """Return the names in a variable's ``bounds`` and ``climatology`` attributes or encoding."""
    links = (place.get(key) for place in (variable.attrs, variable.encoding) for key in BOUNDS_KEYS)
    return [link for link in links if isinstance(link, str)]


def wrapper_of(variable: xr.Variable) -> type | None:
    """Return the type of a variable's data if it is a duck array or has units, or else None.

    Examples are the arrays of pint and sparse. For a Dask array, the type of its chunks counts.
    """
    data = unread_data(variable)
    kind = type(empty_chunk(data) if isinstance(data, da.Array) else data)
    if issubclass(kind, np.ndarray):
        return kind if hasattr(kind, "unit") or hasattr(kind, "units") else None
    duck = hasattr(kind, "__array_function__") or hasattr(kind, "__array_namespace__")
    # xarray's own wrappers hold lazily read arrays, indexes and pandas arrays.
    return kind if duck and not kind.__module__.startswith("xarray.") else None


def load_here(variable: xr.Variable) -> np.ndarray:
    """Return the values of a small variable, computing them in this thread if they are lazy.

    The cluster is asked only for values that have been persisted on it.
    """
    if not isinstance(variable.data, da.Array) or _is_persisted(variable.data):
        return variable.to_numpy()
    return np.asarray(variable.data.compute(scheduler="synchronous"))


def _is_persisted(array: da.Array) -> bool:
    """Return whether a Dask array's graph refers to futures on a cluster."""
    layers = (layer for layer in array.dask.layers.values() if layer.is_materialized())
    return any(isinstance(task, TaskRef) for layer in layers for task in layer.values())


def first_date(variable: xr.Variable) -> cftime.datetime | None:
    """Return the first valid date of a variable of cftime dates, and None for other variables.

    Of a Dask array, only the first chunk is computed.
    """
    if variable.dtype != object or not variable.size:
        return None
    if variable.chunks is not None:
        variable = variable[tuple(slice(chunks[0]) for chunks in variable.chunks)]
    first = next((value for value in load_here(variable).flat if not pd.isna(value)), None)
    return first if isinstance(first, cftime.datetime) else None


def is_longitude(name: Hashable, variable: xr.Variable) -> bool:
    """Return whether a variable's name and attributes mark it as longitudes in degrees."""
    units = str(variable.attrs.get("units", "degrees")).lower()
    standard = str(variable.attrs.get("standard_name"))
    named = str(name).lower() in ("lon", "longitude", "nav_lon") or standard == "longitude"
    named |= standard == "grid_longitude" and variable.ndim == 1
    return variable.dtype.kind in "iuf" and (units in EAST or (named and units.startswith("deg")))


def holds_times(variable: xr.Variable) -> bool:
    """Return whether a variable holds dates or durations, or numbers with units "... since"."""
    undecoded = variable.dtype.kind in "iuf" and " since " in str(variable.attrs.get("units"))
    return variable.dtype.kind in "mM" or undecoded or first_date(variable) is not None
