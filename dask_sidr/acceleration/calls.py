"""One intercepted call, and the quick reasons to leave it alone. These need none of the engine."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from dask_sidr.compat import hooks

# Below these, xarray is done in about the time that a process takes to load the engine. It is far
# slower at windows and at order statistics than at the rest.
_LEAST_CELLS, _LEAST_COSTLY_CELLS = 2**26, 2**23


class Decline(Exception):
    """The call goes to its own library. The message says why."""


@dataclass(frozen=True, eq=False)
class Call:
    """``original`` is the library's own function, and the first of ``args`` a method's ``self``."""

    kind: str
    name: str
    original: Callable
    args: tuple
    kwargs: Mapping[str, Any]
    force: bool

    def __str__(self) -> str:
        if self.kind == "arithmetic":
            return f"grouped {getattr(self.args[2], '__name__', 'arithmetic')}"
        return self.name if self.kind == "whole" else f"{self.kind}.{self.name}"

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """All of them by name, in order, with the defaults."""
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
    def obj(self) -> Any:
        """The object whose size and laziness decide."""
        values = list(self.arguments.values())
        return hooks.operand_of(self.kind, values[self.name == "resample_doy"])

    @property
    def is_loaded(self) -> bool:
        obj = vars(self).get("obj")  # It is absent if the call's arguments could not be read.
        return isinstance(obj, xr.DataArray | xr.Dataset) and obj.__dask_graph__() is None

    @property
    def is_on_labels(self) -> bool:
        """Whether it is a call of xarray on one loaded line of values, such as a time axis."""
        return self.kind != "xclim" and self.is_loaded and len(self.obj.dims) <= 1

    @cached_property
    def variables(self) -> dict[Hashable, xr.Variable]:
        """Those that are worth taking. A DataArray's one is called ``...``."""
        found = variables_of(self.obj)
        if not (found := {n: v for n, v in found.items() if v.chunks is not None}):
            raise Decline("its data is not backed by Dask")
        # This imports Dask's arrays, which a script on NumPy data must not pay for.
        from dask_sidr.checks import no_query_planning

        no_query_planning(*found.values())
        if not (found := {n: v for n, v in found.items() if is_plain(v)}):
            raise Decline("its data is empty, or not NumPy's real numbers")
        costly = self.kind in ("rolling", "xclim") or self.name in ("median", "quantile")
        least = 0 if self.force else _LEAST_COSTLY_CELLS if costly else _LEAST_CELLS
        worth = sum(variable.size for variable in found.values()) >= least
        if not worth and not any(map(_continues_a_query, found.values())):
            raise Decline("it is too small to gain")
        return found


def variables_of(obj: Any) -> dict[Hashable, xr.Variable]:
    if isinstance(obj, xr.DataArray):
        return {...: obj.variable}
    if isinstance(obj, xr.Dataset):
        return {name: obj.variables[name] for name in obj.data_vars}
    raise Decline(f"it takes a {type(obj).__name__}")


def is_plain(variable: xr.Variable) -> bool:
    """Whether it is some real numbers, in a NumPy array or a Dask array of those."""
    # These import Dask's arrays, which a script on NumPy data must not pay for.
    from dask_sidr.compat.dask import has_numpy_chunks
    from dask_sidr.compat.xarray import unread_data

    real = isinstance(variable.dtype, np.dtype) and variable.dtype.kind in "biuf"
    if not real or not variable.size or variable.dtype.itemsize > 8:
        return False
    data = unread_data(variable)
    return type(data) is np.ndarray or has_numpy_chunks(data)


def _continues_a_query(variable: xr.Variable) -> bool:
    """Then the engine is loaded, and the two may become one plan."""
    return any(str(name).startswith("sidr-") for name in variable.data.dask.layers)
