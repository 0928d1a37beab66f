"""Passes xarray variables to the engine, which knows only plain arrays and numbered axes.

Both ``query`` and ``accelerate`` reduce through `reduce_variable`.
"""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

import cftime
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr.compat.xarray import in_memory, unread_data
from dask_sidr.expression.snapshots import snapshot
from dask_sidr.graph.arrays import reduce_array
from dask_sidr.inspection import Labelled, data_variables, first_date, wrapper_of
from dask_sidr.labels.reshaping import side_by_side
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.budget import Budget
from dask_sidr.rules.rule import Grouping, flat_dims, result_dims

_CHUNK_BYTES = 32 * 2**20


def reduce_variable(
    values: xr.Variable,
    over: Sequence[Grouping],
    statistics: Sequence[Statistic],
    budget: Budget,
    operand: xr.Variable | None = None,
    labels: Mapping[str, pd.Index] | None = None,
) -> list[xr.Variable]:
    """Return a lazy Variable for each statistic of the groups of ``values``, from one read.

    ``over`` says how the reduced dimensions are divided into groups. ``operand`` is the statistic's
    second array, such as weights. The values gain the dimensions that only it has. ``labels`` has
    the input's indexes, and is passed on to `reduce_array`. The results have no attributes.
    """
    own = values.dims
    if operand is not None:
        values = values.set_dims({**values.sizes, **operand.sizes})
    for each in over:
        values = side_by_side(values, each.dims)
    by_dim, flat = {each.dim: each for each in over}, flat_dims(values.dims, over)
    by_axis = {a: by_dim[dim] for a, dim in enumerate(flat) if dim in by_dim}
    results = reduce_array(
        values.data,
        [by_dim[dim].axis if dim in by_dim else None for dim in flat],
        statistics,
        budget,
        drop=tuple(a for a, each in by_axis.items() if each.dimension == "dropped"),
        weights=None if operand is None else operand.set_dims(values.dims).data,
        maps={a: len(each.dims) for a, each in by_axis.items() if each.merged},
        labels=labels,
        added=[a for a, dim in enumerate(flat) if dim not in own],
    )
    dims = result_dims(flat, by_dim)
    return [
        xr.Variable([*dims, *statistic.new_dims], result)
        for statistic, result in zip(statistics, results, strict=True)
    ]


def as_it_is_now(obj: Labelled, dims: Collection[Hashable]) -> Labelled:
    """Return a copy of ``obj`` that later changes to ``obj`` do not reach.

    Of a Dataset, only the variables along some of ``dims`` are kept from changes.
    """
    obj = obj.copy(deep=False)
    is_array = isinstance(obj, xr.DataArray)
    for variable in (v for v in data_variables(obj).values() if is_array or {*v.dims} & {*dims}):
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


def bare(variable: xr.Variable, budget: Budget) -> np.ndarray | da.Array:
    """Return a variable's NumPy or Dask array, without reading any data.

    A variable that xarray has opened lazily without Dask is chunked to fit the memory budget.
    """
    if variable.chunks is not None or in_memory(variable) or not variable.size:
        return variable.data
    limit_cells = min(_CHUNK_BYTES, budget.memory_bytes // 8) // max(variable.dtype.itemsize, 1)
    return xr.DataArray(variable).chunk(_chunk_sizes(variable, limit_cells)).data


def _chunk_sizes(variable: xr.Variable, limit_cells: int) -> dict[Hashable, int]:
    """Return Dask chunk sizes for a variable: multiples of its file's, of up to ``limit_cells``.

    The last dimension is enlarged first. One stored chunk is kept whole even if it is larger.
    """
    stored = variable.encoding.get("preferred_chunks", {})
    chunks = {dim: min(int(np.max(stored.get(dim, 1))), n) for dim, n in variable.sizes.items()}
    for dim in reversed(variable.dims):
        factor = max(1, limit_cells // math.prod(chunks.values()))
        chunks[dim] = min(chunks[dim] * factor, variable.sizes[dim])
    return chunks


def transformed(
    variable: xr.Variable,
    func: Callable[[np.ndarray], np.ndarray],
    lengths: Mapping[Hashable, int],
    dtype: np.dtype,
) -> np.ndarray | da.Array:
    """Apply ``func`` to a variable's values, lazily if they are a Dask array.

    ``func`` gets the whole of each dimension in ``lengths``, and must give it that new length.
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
    """Return whether a variable holds strings, or other objects that have no arithmetic."""
    plain = isinstance(variable.dtype, np.dtype) and variable.dtype.kind in "biufcmM"
    return not plain and first_date(variable) is None


def to_spans(dates: np.ndarray, origin: cftime.datetime) -> np.ndarray:
    """Convert cftime dates to timedelta64 since ``origin``. A missing date becomes NaT."""
    dates = np.asarray(dates)
    valid = ~np.asarray(pd.isna(dates))
    spans = np.full(dates.shape, "NaT", "m8[us]")
    spans[valid] = dates[valid] - origin
    return spans


def to_dates(spans: np.ndarray, origin: cftime.datetime) -> np.ndarray:
    """Convert timedelta64 since ``origin`` to cftime dates. NaT becomes NaN, as in xarray."""
    spans = np.asarray(spans)
    valid = ~np.isnat(spans)
    dates = np.full(spans.shape, np.nan, object)
    dates[valid] = spans[valid].astype(object) + origin
    return dates
