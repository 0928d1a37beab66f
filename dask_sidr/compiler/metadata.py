"""The attributes and encodings of results, and warnings about what a result leaves out."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr

_CF_METHODS = {
    "min": "minimum",
    "max": "maximum",
    "ptp": "range",
    "var": "variance",
    "std": "standard_deviation",
}
# These say what a variable means. The rest of an encoding says how the input was stored.
_MEANINGS = ("bounds", "climatology", "grid_mapping", "source")
_COARSE_UNITS = ("day", "hour", "minute", "second")


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in the package the cause is found."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("dask_sidr."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


def result_attrs(variable: xr.Variable, operator: str, dims: Sequence[Hashable]) -> dict[Any, Any]:
    """The variable's attributes, corrected for ``operator`` over ``dims``."""
    attrs = dict(variable.attrs)
    if dims:
        method = "".join(f"{dim}: " for dim in dims) + _CF_METHODS.get(operator, operator)
        attrs["cell_methods"] = f"{attrs.get('cell_methods', '')} {method}".strip()
    if operator in ("count", "histogram"):
        attrs["units"] = "1"
    elif operator == "var" and str(attrs.get("units", "")) not in ("", "1"):
        attrs["units"] = f"({attrs['units']})^2"
    return attrs


def result_encoding(variable: xr.Variable, dtype: np.dtype) -> dict[Any, Any]:
    """What is still true of the variable's encoding once it has new values of ``dtype``."""
    old = variable.encoding
    encoding = {key: old[key] for key in _MEANINGS if key in old}
    if dtype.kind in "mMO":
        encoding |= {key: old[key] for key in ("units", "calendar") if key in old}
        if "units" in old:
            # New times can fall between two whole days; the finest units need all 64 bits.
            coarse = str(old["units"]).lower().startswith(_COARSE_UNITS)
            encoding["dtype"] = np.dtype("f8" if coarse else "i8")
    return encoding


def like(variable: xr.Variable, dims: Sequence[Hashable], data: Any) -> xr.Variable:
    """New labels that mean what ``variable`` means."""
    return xr.Variable(dims, data, dict(variable.attrs), result_encoding(variable, data.dtype))
