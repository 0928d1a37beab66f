"""Tells from names and attributes which dimensions run through time, and which are horizontal."""

from collections.abc import Hashable, Sequence

import xarray as xr

from dask_sidr.inspection import EAST, Labelled, holds_times
from dask_sidr.labels.georeferencing import GridChange

_AXIS_OF_WORD = {
    **dict.fromkeys(["x", "lon", "longitude", "rlon", "grid_longitude", *EAST], "X"),
    **dict.fromkeys(["y", "lat", "latitude", "rlat", "grid_latitude"], "Y"),
    **dict.fromkeys(["degrees_north", "degree_north"], "Y"),
    **dict.fromkeys(["t", "time", "forecast_period", "forecast_reference_time"], "T"),
    "projection_x_coordinate": "X",
    "projection_y_coordinate": "Y",
}


def directions(obj: Labelled, dims: Sequence[Hashable]) -> GridChange:
    """Tell from names and attributes which dimensions of ``obj`` are time, and which horizontal.

    ``dims`` are those of one array in ``obj``. The answer is a `GridChange`, the record used to
    correct grid attributes, in which no dimension is marked as changed yet.
    """
    coords = obj.coords.variables
    axes = {dim: {_cf_axis(dim, None)} for dim in obj.sizes}
    for name, variable in coords.items():
        axis = _cf_axis(name, variable)
        for dim in variable.dims:
            axes[dim] |= {axis} if variable.ndim == 1 or axis != "T" else set()
    times = tuple(dim for dim, found in axes.items() if "T" in found)

    def rank(dim: Hashable) -> tuple[bool, bool, bool, int]:
        """Return a dimension's sort key, which puts X first, then Y, then others, and time last."""
        own = _cf_axis(dim, coords.get(dim))
        return dim in times, not axes[dim] & {"X", "Y"}, own == "Y", -dims.index(dim)

    image = tuple(sorted(dims, key=rank))
    flat = tuple(dim for dim in image if axes[dim] & {"X", "Y"} and dim not in times)
    return GridChange(times, image, area=flat if len(flat) == 2 else (), coords=coords, changed={})


def _cf_axis(name: Hashable, variable: xr.Variable | None) -> str | None:
    """Return a coordinate's CF axis, "X", "Y" or "T", or None if it shows no sign of being one.

    Its values, its attributes and its name are looked at. With no ``variable``, only the name is.
    """
    # Lazy objects are not computed to see whether they are dates.
    lazy_objects = variable is not None and variable.dtype == object and variable.chunks
    if variable is not None and not lazy_objects and holds_times(variable):
        return "T"
    attrs = {} if variable is None else variable.attrs
    words = attrs.get("axis"), attrs.get("standard_name"), attrs.get("units"), name
    return next(filter(None, (_AXIS_OF_WORD.get(str(word).lower()) for word in words)), None)
