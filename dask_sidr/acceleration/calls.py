"""Describes an intercepted call, and makes the quick checks that need no import of the engine."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from dask_sidr.compat import hooks

# Below these, xarray is done in about the time that a process takes to load the engine. It is far
# slower at windows and at order statistics than at the rest.
_LEAST_CELLS, _LEAST_COSTLY_CELLS = 2**26, 2**23
# xarray starts these sooner than it does grouped calls, so they need so many times the cells.
_FACTORS = {"plain": 2, "rolling": 2, "coarsen": 4}
NOT_LAZY = "its data is not backed by Dask"


class Decline(Exception):
    """Raised to leave an intercepted call to xarray or xclim. The message says why.

    The hook catches it, adds the message to the report of ``accelerate``, and calls the original
    function.
    """


@dataclass(frozen=True, eq=False)
class Call:
    """An intercepted call of a function of xarray or xclim.

    ``kind`` is "groupby", "resample", "rolling", "coarsen", "weighted", "arithmetic", "xclim",
    "dot", "whole" for an order statistic of a DataArray or Dataset, "plain" for its other methods,
    which Dask does well chunk by chunk, or "blocks" for a user's function of chunks.
    ``name`` is the function's name and ``original`` the library's own function. For a method, the
    first of ``args`` is ``self``.
    """

    kind: str
    name: str
    original: Callable
    args: tuple
    kwargs: Mapping[str, object]
    force: bool

    def __str__(self) -> str:
        """Return the name by which reports list this intercepted call, as ``resample.mean``."""
        if self.kind == "arithmetic":
            return f"grouped {getattr(self.args[2], '__name__', 'arithmetic')}"
        is_bare = self.kind in ("whole", "plain", "blocks", "dot")
        return self.name if is_bare else f"{self.kind}.{self.name}"

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """Return all the intercepted call's arguments by name, in order, with their defaults."""
        signature = inspect.signature(self.original)
        try:
            bound = signature.bind(*self.args, **self.kwargs)
        except TypeError as error:
            raise Decline(f"its arguments do not fit ({error})") from None
        bound.apply_defaults()
        named = dict(bound.arguments)
        further = named.pop("kwargs", {})
        return named | further

    @cached_property
    def obj(self) -> xr.DataArray | xr.Dataset:
        """Return the DataArray or Dataset that the intercepted call works on.

        Of several operands, that is the largest one that is backed by Dask. If there is no such
        object, raise `Decline` to leave the call to its own library.
        """
        if self.kind in ("blocks", "dot"):
            operands = [each for each in self.args if isinstance(each, xr.DataArray | xr.Dataset)]
            is_by_chunk = self.name != "apply_ufunc" or self.kwargs.get("dask") == "parallelized"
            if not (operands and is_by_chunk):
                raise Decline("it applies no function to the chunks of a DataArray or Dataset")
            return max(operands, key=lambda each: (is_lazy(each), each.nbytes))
        first, *rest = self.arguments.values()
        # These two of xclim's functions take the data second, and spell_mask may take several.
        obj = hooks.operand_of(
            rest[0] if self.name in ("resample_doy", "bootstrap_func") else first
        )
        obj = obj[0] if self.name == "spell_mask" and isinstance(obj, list | tuple) else obj
        if not isinstance(obj, xr.DataArray | xr.Dataset):
            raise Decline(f"it takes a {type(obj).__name__}")
        return obj

    @cached_property
    def groups(self) -> hooks.Groups:
        """Return the groups of the ``groupby`` or ``resample`` whose method was intercepted.

        Raise `Decline`, which leaves the call to xarray, if they are lazy, overlap, or come from
        several variables.
        """
        groups, *others = hooks.groups_of(self.args[0])
        if others or groups.codes.chunks is not None or {*groups.codes.dims} - {*self.obj.dims}:
            raise Decline("its groups are lazy, overlap, or come from several variables")
        return groups

    def dims(self, default: Iterable[Hashable], every: Iterable[Hashable]) -> list[Hashable]:
        """Return the dimensions that the intercepted call's argument ``dim`` names, as a list.

        They are ``default`` if that argument is None, and ``every`` if it is ``...``.
        """
        dim = self.arguments.get("dim")
        if dim is None or dim is ...:
            return list(default if dim is None else every)
        if isinstance(dim, tuple) and dim in every:
            raise Decline("its dimension is named by a tuple")
        return list(dim) if isinstance(dim, list | tuple | set) else [dim]

    @cached_property
    def variables(self) -> dict[Hashable, xr.Variable]:
        """Return the intercepted call's Dask-backed variables of real numbers, by name.

        Raise `Decline`, which leaves the call to its library, if there are none or they are too
        small to gain. A small input that depends on a query is kept, since dask_sidr is loaded then
        and may plan both together, unless the call is an ordinary method such as ``x.mean()``,
        which costs Dask next to nothing.
        """
        found = {n: v for n, v in variables_of(self.obj).items() if v.chunks is not None}
        if not found:
            raise Decline(NOT_LAZY)
        # This imports Dask's arrays, which a script on NumPy data must not pay for.
        from dask_sidr.checks import no_query_planning

        no_query_planning(*found.values())
        if not (found := {n: v for n, v in found.items() if is_plain(v)}):
            raise Decline("its data is empty, or not NumPy's real numbers")
        orders = self.name in ("median", "quantile")
        costly = orders or self.kind in ("rolling", "xclim")
        least = 0 if self.force else _LEAST_COSTLY_CELLS if costly else _LEAST_CELLS
        least *= 1 if orders else _FACTORS.get(self.kind, 1)
        worth = sum(variable.size for variable in found.values()) >= least
        if not worth and (self.kind == "plain" or not any(map(depends_on_query, found.values()))):
            raise Decline("it is too small to gain")
        return found


def variables_of(obj: xr.DataArray | xr.Dataset) -> dict[Hashable, xr.Variable]:
    """Return the data variables by name. A DataArray's only variable has the name ``...``."""
    if isinstance(obj, xr.DataArray):
        return {...: obj.variable}
    return {name: obj.variables[name] for name in obj.data_vars}


def is_lazy(obj: object = None) -> bool:
    """Return whether an object is a DataArray or Dataset with some data in chunks."""
    variables = variables_of(obj).values() if isinstance(obj, xr.DataArray | xr.Dataset) else ()
    return any(variable.chunks is not None for variable in variables)


def is_plain(variable: xr.Variable) -> bool:
    """Return whether a variable holds real numbers or booleans in NumPy or Dask's NumPy chunks.

    It is False for an empty variable, and for numbers wider than 64 bits.
    """
    # These import Dask's arrays, which a script on NumPy data must not pay for.
    from dask_sidr.compat.dask import has_numpy_chunks
    from dask_sidr.compat.xarray import unread_data

    real = isinstance(variable.dtype, np.dtype) and variable.dtype.kind in "biuf"
    if not real or not variable.size or variable.dtype.itemsize > 8:
        return False
    data = unread_data(variable)
    return type(data) is np.ndarray or has_numpy_chunks(data)


def depends_on_query(variable: xr.Variable) -> bool:
    """Return whether a variable is backed by a Dask graph that holds tasks of this package."""
    return has_layer(variable, "sidr-")


def has_layer(variable: xr.Variable, prefix: str) -> bool:
    """Return whether a variable's Dask graph has a layer whose name starts with ``prefix``."""
    layers = getattr(variable.__dask_graph__(), "layers", ())
    return any(str(name).startswith(prefix) for name in layers)
