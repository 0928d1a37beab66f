"""The encodings of results, and the metadata of new labels."""

import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from dask_sidr.labels.quantities import described, without
from dask_sidr.operators.table import OPERATORS
from dask_sidr.rules.intervals import MIDDLES

_SPACING = re.compile(r"res|resolution|step|spacing|point_spacing|delta_t|avg_period|frequency")
# These say what a variable means. The rest of an encoding says how the input was stored.
_MEANINGS = ("bounds", "climatology", "grid_mapping", "cell_measures", "formula_terms", "source")
_COARSE_UNITS = ("day", "hour", "minute", "second")


def result_encoding(variable: xr.Variable, dtype: np.dtype) -> dict[Any, Any]:
    """What is still true of the variable's encoding once it has new values of ``dtype``."""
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


def like(variable: xr.Variable, dims: Sequence[Hashable], data: Any) -> xr.Variable:
    """New labels or bounds that mean what ``variable`` means."""
    attrs = without(described(variable, OPERATORS["mean"], data.dtype), _SPACING)
    encoding = result_encoding(variable, data.dtype)
    if variable.encoding.get(MIDDLES, True) is None:
        encoding[MIDDLES] = None
    return unfilled(xr.Variable(dims, data, attrs, encoding))


def unfilled(labels: xr.Variable) -> xr.Variable:
    """Stop xarray from writing new labels with a ``_FillValue``, which CF forbids them."""
    stored = np.dtype(labels.encoding.get("dtype", "f8" if labels.dtype.kind == "f" else "i8"))
    if stored.kind == "f" and "_FillValue" not in labels.attrs:
        labels.encoding["_FillValue"] = None
    return labels
