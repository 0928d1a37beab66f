"""Gets a result's labels and dtypes from the library itself, and puts the engine's values in.

The library's own function runs on a *stand-in*: a copy of the input in which each variable that the
engine takes is one Dask chunk that is never computed. That builds next to no graph. Its result is
the *template*, whose values are then replaced.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import nullcontext
from typing import TypeVar

import dask.array as da
import numpy as np
import xarray as xr
from dask.tokenize import tokenize

from dask_sidr.acceleration.calls import Call, Decline, has_layer, variables_of
from dask_sidr.compat import hooks
from dask_sidr.inspection import Labelled

_STAND_IN = "stand-in"

T = TypeVar("T")


def with_data(obj: Labelled, data: Mapping[Hashable, da.Array]) -> Labelled:
    """Return a shallow copy of an object, with new values for the variables named in ``data``."""
    if isinstance(obj, xr.DataArray):
        return obj.copy(deep=False, data=data.get(..., obj.data))
    obj = obj.copy(deep=False)
    for name, values in data.items():
        obj.variables[name].data = values
    return obj


def stand_in(
    obj: Labelled, names: Collection[Hashable], joined: Collection[Hashable] | None = None
) -> Labelled:
    """Return a copy of an object with placeholder Dask arrays as the data of the named variables.

    xarray can be run on it cheaply, to learn a result's labels, and it is never computed. The
    placeholders have one chunk along the dimensions in ``joined``, which are all by default.
    """
    if isinstance(obj, xr.DataArray) and obj.name in obj.coords:
        raise Decline("its data is one of its own coordinates")
    variables = variables_of(obj)
    return with_data(obj, {name: _placeholder(variables[name], joined) for name in names})


def _placeholder(variable: xr.Variable, joined: Collection[Hashable] | None) -> da.Array:
    """Return an uninitialised Dask array of a variable's shape and dtype, never to be computed.

    It has one chunk along the dimensions in ``joined``, or along all if that is None, and the
    variable's own chunks along the others.
    """
    own = {} if joined is None else variable.chunksizes
    chunks = tuple(-1 if dim in (joined or ()) else own.get(dim, -1) for dim in variable.dims)
    name = f"{_STAND_IN}-{tokenize(variable.shape, variable.dtype, chunks)}"
    return da.empty(variable.shape, dtype=variable.dtype, chunks=chunks, name=name)


def template_of(make: Callable[[], T]) -> T:
    """Return ``make()``, which calls xarray or xclim, and turn any error of it into `Decline`.

    That leaves the intercepted call to its own library.
    """
    try:
        return make()
    except Decline:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise Decline(f"its own library refuses it ({cause})") from None


def call_xarray(call: Call, change: Callable[[Labelled], Labelled]) -> Labelled:
    """Run the original xarray function of an intercepted call, on ``change`` of its input.

    The input is the DataArray or Dataset ``call.obj``. Any error is raised as `Decline`.
    """
    args = [
        hooks.with_operand(each, change) if hooks.operand_of(each) is call.obj else each
        for each in call.args
    ]
    with hooks.medians_uncompiled() if call.name == "median" else nullcontext():
        return template_of(lambda: call.original(*args, **call.kwargs))


def filled(template: Labelled, values: Callable[[Hashable], xr.Variable]) -> Labelled:
    """Return ``template`` with dask_sidr's lazy values in place of its placeholder data.

    ``template`` is xarray's or xclim's own result for a placeholder input, and supplies the labels
    and dtypes. Each variable that depends on the placeholder gets ``values(name)``. Raise `Decline`
    if none does, or if a coordinate does.
    """
    if any(has_layer(each, _STAND_IN) for each in template.coords.variables.values()):
        raise Decline("its values become labels")
    due = {
        name: like for name, like in variables_of(template).items() if has_layer(like, _STAND_IN)
    }
    if not due:
        raise Decline("its result does not depend on the values of its data")
    return with_data(template, {name: _fitted(values(name), like) for name, like in due.items()})


def _fitted(ours: xr.Variable, like: xr.Variable) -> da.Array:
    """Return the Dask array of ``ours``, transposed and cast to match xarray's result ``like``.

    Raise `Decline`, which leaves the intercepted call to its library, if the sizes differ or the
    cast could change values.
    """
    if dict(ours.sizes) != dict(like.sizes):
        raise Decline(f"its result has the unusual dimensions {like.dims}")
    # A cast to a lesser kind would have to treat NaN and overflow as the library happens to.
    kinds = "biuf" if like.dtype.kind == "f" else "biu" if like.dtype.kind in "iu" else "b"
    if ours.dtype != like.dtype and (like.dtype.kind not in "biuf" or ours.dtype.kind not in kinds):
        raise Decline(f"its result has the unusual dtype {like.dtype}")
    return ours.transpose(*like.dims).data.astype(np.dtype(like.dtype))


def require_aligned(a: Labelled, b: Labelled, dims: Collection[Hashable]) -> None:
    """Raise `Decline` if two objects differ in size or labels along any of ``dims``.

    The intercepted call is then left to xarray or xclim.
    """
    for dim in set(dims).intersection(a.dims, b.dims):
        labelled = dim in a.indexes and dim in b.indexes
        if a.sizes[dim] != b.sizes[dim] or (labelled and not a.indexes[dim].equals(b.indexes[dim])):
            raise Decline(f"its operands must first be aligned along {dim!r}")
