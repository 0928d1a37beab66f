"""A hash that stays the same from release to release, unlike Dask's tokens.

Users' unfinished stores hold its results, so neither it nor what it is given may change.
"""

import hashlib
import json

import numpy as np


def fingerprint(*parts: object) -> str:
    """Return a stable hash of numbers, text, bytes and arrays, nested in any lists and dicts."""
    return hashlib.sha256(json.dumps(parts, default=_as_json).encode()).hexdigest()[:32]


def _as_json(value: object) -> object:
    """Convert a value that JSON cannot encode, as the ``default`` hook of ``json.dumps``.

    Bytes become their SHA-256 hash. An array of numbers becomes its dtype, shape and bytes, and
    dates become counts of microseconds and of the nanoseconds left over. Other NumPy values become
    Python's, and any other object becomes its ``str``.
    """
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if not isinstance(value, np.ndarray | np.generic):
        return str(value)
    if value.dtype.kind in "mM":
        # The default resolution of dates depends on the versions of pandas and xarray.
        coarse = value.astype(f"{value.dtype.kind}8[us]")
        return [coarse.astype(np.int64), (value - coarse).astype("m8[ns]").astype(np.int64)]
    bulky = value.ndim > 0 and value.dtype.kind in "biufc"
    return [value.dtype.str, value.shape, value.tobytes()] if bulky else value.tolist()
