"""Between xarray variables, however they are stored, and the bare arrays of the engine."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import cftime
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr.compat.xarray import in_memory, unread_data
from dask_sidr.expression.snapshots import snapshot
from dask_sidr.inspection import Labelled, first_date, wrapper_of
from dask_sidr.planner.budget import Budget

_CHUNK_BYTES = 32 * 2**20


def as_it_is_now(obj: Labelled, dims: Collection[Hashable]) -> Labelled:
    """Return a copy of ``obj`` that later changes to ``obj`` do not reach.

    Of a Dataset, only the variables along some of ``dims`` are kept from changes.
    """
    obj = obj.copy(deep=False)
    if isinstance(obj, xr.DataArray):
        variables = [obj.variable]
    else:
        variables = [obj.variables[n] for n, a in obj.data_vars.items() if {*a.dims} & {*dims}]
    for variable in variables:
        data = unread_data(variable)
        if isinstance(data, np.ndarray):
            variable.data = snapshot(data)
        elif isinstance(data, da.Array):
            # Assigning to a part of a Dask array replaces the graph inside that very object.
            variable.data = data.copy()
        elif not in_memory(variable) and wrapper_of(variable) is None:
            # A selection has a cache of its own, which is where an assignment would go.
            variable.data = unread_data(variable[...])
    return obj


def bare(variable: xr.Variable, budget: Budget) -> Any:
    """A variable's NumPy or Dask array. One that a backend has yet to read is chunked, unread."""
    if variable.chunks is not None or in_memory(variable) or not variable.size:
        return variable.data
    limit_cells = min(_CHUNK_BYTES, budget.memory_bytes // 8) // max(variable.dtype.itemsize, 1)
    return xr.DataArray(variable).chunk(_slabs(variable, limit_cells)).data


def _slabs(variable: xr.Variable, limit_cells: int) -> dict[Any, int]:
    """Whole stored chunks, joined from the last dimension to the first up to the limit."""
    stored = variable.encoding.get("preferred_chunks", {})
    chunks = {dim: min(int(np.max(stored.get(dim, 1))), n) for dim, n in variable.sizes.items()}
    for dim in reversed(variable.dims):
        factor = max(1, limit_cells // math.prod(chunks.values()))
        chunks[dim] = min(chunks[dim] * factor, variable.sizes[dim])
    return chunks


def transformed(
    variable: xr.Variable,
    func: Callable[[np.ndarray], np.ndarray],
    lengths: Mapping[Any, int],
    dtype: np.dtype,
) -> Any:
    """``func`` of a variable's values, lazily if they are lazy.

    ``func`` sees the whole of each dimension in ``lengths``, and gives it that new length.
    """
    if variable.chunks is None:
        return func(variable.to_numpy())
    # Variable.chunk would compute a cell of an object array, to see whether it holds dates.
    joined = variable.data.rechunk({variable.get_axis_num(dim): -1 for dim in lengths})
    old = zip(variable.dims, joined.chunks, strict=True)
    chunks = [(lengths[dim],) if dim in lengths else kept for dim, kept in old]
    meta = np.empty((0,) * variable.ndim, dtype)
    return joined.map_blocks(func, chunks=tuple(chunks), dtype=dtype, meta=meta)


def is_text(variable: xr.Variable) -> bool:
    """Whether a variable holds strings, or other objects that have no arithmetic."""
    plain = isinstance(variable.dtype, np.dtype) and variable.dtype.kind in "biufcmM"
    return not plain and first_date(variable) is None


def to_spans(dates: np.ndarray, origin: cftime.datetime) -> np.ndarray:
    """cftime dates as timedelta64 from ``origin``."""
    dates = np.asarray(dates)
    valid = ~np.asarray(pd.isna(dates))
    spans = np.full(dates.shape, "NaT", "m8[us]")
    spans[valid] = dates[valid] - origin
    return spans


def to_dates(spans: np.ndarray, origin: cftime.datetime) -> np.ndarray:
    """The inverse of ``to_spans``. A missing date is NaN, as in xarray."""
    spans = np.asarray(spans)
    valid = ~np.isnat(spans)
    dates = np.full(spans.shape, np.nan, object)
    dates[valid] = spans[valid].astype(object) + origin
    return dates
