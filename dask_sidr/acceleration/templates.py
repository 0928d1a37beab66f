"""Gets a result's labels and types from the library itself, and puts our values into them.

The library's own function runs on a *stand-in*: the same object, in which each variable that we
take is one Dask chunk that is never computed. That builds next to no graph.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, TypeVar

import dask.array as da
import numpy as np
import xarray as xr
from dask.tokenize import tokenize

from dask_sidr.acceleration.calls import Decline, variables_of
from dask_sidr.inspection import Labelled

_STAND_IN = "stand-in"

T = TypeVar("T")


def with_data(obj: Any, data: Mapping[Hashable, Any]) -> Any:
    """A copy of a DataArray or Dataset in which some variables have other values."""
    if isinstance(obj, xr.DataArray):
        return obj.copy(deep=False, data=data.get(..., obj.data))
    obj = obj.copy(deep=False)
    for name, values in data.items():
        obj.variables[name].data = values
    return obj


def stand_in(
    obj: Labelled, names: Collection[Hashable], joined: Collection[Hashable] | None = None
) -> Labelled:
    """Return a copy in which the named variables are never computed.

    They have one chunk along the dimensions in ``joined``, which are all of them by default.
    """
    if isinstance(obj, xr.DataArray) and obj.name in obj.coords:
        raise Decline("its data is one of its own coordinates")
    variables = variables_of(obj)
    return with_data(obj, {name: _unread(variables[name], joined) for name in names})


def _unread(variable: xr.Variable, joined: Collection[Hashable] | None) -> da.Array:
    own = {} if joined is None else variable.chunksizes
    chunks = tuple(-1 if dim in (joined or ()) else own.get(dim, -1) for dim in variable.dims)
    name = f"{_STAND_IN}-{tokenize(variable.shape, variable.dtype, chunks)}"
    return da.empty(variable.shape, dtype=variable.dtype, chunks=chunks, name=name)


def template_of(make: Callable[[], T]) -> T:
    try:
        return make()
    except Decline:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise Decline(f"its own library refuses it ({cause})") from None


def is_unfilled(variable: xr.Variable) -> bool:
    layers = getattr(variable.__dask_graph__(), "layers", ())
    return any(str(name).startswith(_STAND_IN) for name in layers)


def filled(template: Any, values: Callable[[Hashable], xr.Variable]) -> Any:
    """The template with ``values`` of each variable that stems from a stand-in."""
    if any(map(is_unfilled, template.coords.variables.values())):
        raise Decline("its values become labels")
    due = {name: like for name, like in variables_of(template).items() if is_unfilled(like)}
    if not due:
        raise Decline("its result does not depend on the values of its data")
    return with_data(template, {name: _fitted(values(name), like) for name, like in due.items()})


def _fitted(ours: xr.Variable, like: xr.Variable) -> da.Array:
    if dict(ours.sizes) != dict(like.sizes):
        raise Decline(f"its result has the unusual dimensions {like.dims}")
    # A cast to a lesser kind would have to treat NaN and overflow as the library happens to.
    kinds = "biuf" if like.dtype.kind == "f" else "biu" if like.dtype.kind in "iu" else "b"
    if like.dtype.kind not in "biuf" or ours.dtype.kind not in kinds:
        raise Decline(f"its result has the unusual dtype {like.dtype}")
    return ours.transpose(*like.dims).data.astype(np.dtype(like.dtype))


def require_aligned(a: Any, b: Any, dims: Collection[Hashable]) -> None:
    for dim in set(dims).intersection(a.dims, b.dims):
        labelled = dim in a.indexes and dim in b.indexes
        if a.sizes[dim] != b.sizes[dim] or (labelled and not a.indexes[dim].equals(b.indexes[dim])):
            raise Decline(f"its operands must first be aligned along {dim!r}")
