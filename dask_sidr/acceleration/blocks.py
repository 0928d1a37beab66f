"""Lets the engine do the rechunking of stored data that feeds ``apply_ufunc`` or ``map_blocks``."""

from collections.abc import Hashable

import xarray as xr

from dask_sidr.acceleration.calls import Call, Decline, is_plain, variables_of
from dask_sidr.acceleration.templates import with_data
from dask_sidr.api.limits import budget_of
from dask_sidr.graph.rechunking import rerouted


def take(call: Call) -> object:
    """Run an intercepted ``apply_ufunc`` or ``map_blocks`` on operands that dask_sidr rechunks.

    Where an operand is stored data in new chunks, our rechunking replaces Dask's, and xarray does
    the rest. If there is no such operand, raise `Decline` to leave the call as it is.
    """
    budget, changed = budget_of(None, None), list[Hashable]()

    def moved(operand: object) -> object:
        """Return an argument with dask_sidr's rechunking of stored data in place of Dask's.

        Lists and tuples are converted item by item. Anything but a DataArray or Dataset is returned
        as it is.
        """
        if type(operand) in (list, tuple):
            return type(operand)(map(moved, operand))  # type: ignore[call-arg, call-overload]
        if not isinstance(operand, xr.DataArray | xr.Dataset):
            return operand
        lazy = {n: v.data for n, v in variables_of(operand).items() if v.chunks and is_plain(v)}
        data = {name: rerouted(array, budget) for name, array in lazy.items()}
        changed.extend(name for name in data if data[name] is not lazy[name])
        return with_data(operand, data) if data else operand

    args = list(map(moved, call.args))
    kwargs = {k: moved(v) if k == "args" else v for k, v in call.kwargs.items()}
    if not changed:
        raise Decline("its operands are not stored data in new chunks")
    return call.original(*args, **kwargs)
