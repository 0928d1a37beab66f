"""Chooses the encodings of results, and the attributes and encodings of new coordinates."""

import re
from collections.abc import Hashable, Sequence

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr.labels.quantities import described, without
from dask_sidr.operators.table import OPERATORS
from dask_sidr.rules.intervals import MIDDLES

_SPACING = re.compile(r"res|resolution|step|spacing|point_spacing|delta_t|avg_period|frequency")
# These say what a variable means. The rest of an encoding says how the input was stored.
_MEANINGS = ("bounds", "climatology", "grid_mapping", "cell_measures", "formula_terms", "source")
_COARSE_UNITS = ("day", "hour", "minute", "second")


def result_encoding(variable: xr.Variable, dtype: np.dtype) -> dict[str, object]:
    """Return the part of a variable's encoding that holds for a result of type ``dtype``.

    Links to other variables, time units and the calendar stay. Packing and chunk sizes do not.
    """
    old = variable.encoding
    encoding = {key: old[key] for key in _MEANINGS if key in old}
    # Dates, in either form, and durations do not share units.
    if dtype.kind in "mMO" and (dtype.kind == "m") == (variable.dtype.kind == "m"):
        # New times can fall between two whole days; the finest units need all 64 bits.
        coarse = str(old.get("units")).lower().startswith(_COARSE_UNITS)
        if coarse or dtype.kind != "m":
            encoding |= {key: old[key] for key in ("units", "calendar") if key in old}
        if "units" in encoding:
            encoding["dtype"] = np.dtype("f8" if coarse else "i8")
    return encoding


def like(
    variable: xr.Variable, dims: Sequence[Hashable], data: np.ndarray | da.Array | pd.Index
) -> xr.Variable:
    """Return ``data`` as a Variable that replaces the coordinate or bounds ``variable``.

    It gets those attributes and that part of the encoding which stay true on a new grid.
    """
    attrs = without(described(variable, OPERATORS["mean"], data.dtype), _SPACING)
    encoding = result_encoding(variable, data.dtype)
    if variable.encoding.get(MIDDLES, True) is None:
        encoding[MIDDLES] = None
    return unfilled(xr.Variable(dims, data, attrs, encoding))


def unfilled(labels: xr.Variable) -> xr.Variable:
    """Set a coordinate's encoding in place so that xarray adds no ``_FillValue``, and return it.

    CF forbids that attribute on coordinates.
    """
    stored = np.dtype(labels.encoding.get("dtype", "f8" if labels.dtype.kind == "f" else "i8"))
    if stored.kind == "f" and "_FillValue" not in labels.attrs:
        labels.encoding["_FillValue"] = None
    return labels
