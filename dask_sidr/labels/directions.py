"""Which dimensions run through time, and which across the ground or the sky."""

from collections.abc import Hashable, Sequence

import xarray as xr

from dask_sidr.inspection import EAST, is_longitude

__all__ = ["directions", "is_longitude"]

Dims = tuple[Hashable, ...]

_NORTH = tuple(units.replace("east", "north") for units in EAST[:2])
_SIGNS = {
    "X": {"x", "lon", "longitude", "rlon", "grid_longitude", "projection_x_coordinate", *EAST},
    "Y": {"y", "lat", "latitude", "rlat", "grid_latitude", "projection_y_coordinate", *_NORTH},
    "T": {"t", "time", "forecast_period", "forecast_reference_time"},
}


def directions(obj: xr.DataArray | xr.Dataset, dims: Sequence[Hashable]) -> tuple[Dims, Dims, Dims]:
    """The ``times``, ``image`` and ``area`` of a `Regridding`, for an array with these ``dims``."""
    coords = obj.coords.variables
    signs = {dim: {_sign(dim, None)} for dim in obj.sizes}
    for name, variable in coords.items():
        for dim in variable.dims:
            sign = _sign(name, variable)
            signs[dim] |= {sign} if variable.ndim == 1 or sign != "T" else set()
    times = tuple(dim for dim, found in signs.items() if "T" in found)

    def rank(dim: Hashable) -> tuple[bool, bool, bool, int]:
        own = _sign(dim, coords.get(dim))
        return dim in times, not signs[dim] & {"X", "Y"}, own == "Y", -dims.index(dim)

    image = tuple(sorted(dims, key=rank))
    flat = tuple(dim for dim in image if signs[dim] & {"X", "Y"} and dim not in times)
    return times, image, flat if len(flat) == 2 else ()


def _sign(name: Hashable, variable: xr.Variable | None) -> str | None:
    attrs = {} if variable is None else variable.attrs
    if variable is not None and (variable.dtype.kind in "mM" or _holds_cftime(variable)):
        return "T"
    if " since " in str(attrs.get("units")):
        return "T"
    for word in (attrs.get("axis"), attrs.get("standard_name"), attrs.get("units"), name):
        for sign, words in _SIGNS.items():
            if str(word).lower() in words:
                return sign
    return None


def _holds_cftime(variable: xr.Variable) -> bool:
    if variable.dtype != object or variable.chunks is not None or not variable.size:
        return False
    return hasattr(variable.values.flat[0], "calendar")
