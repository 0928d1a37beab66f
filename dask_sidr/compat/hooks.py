"""Intercepts calls of xarray and xclim, and reads the private state of xarray's grouping objects.

A *grouping object*, or *receiver*, is what ``groupby``, ``resample``, ``rolling``, ``coarsen`` or
``weighted`` returns. Neither library offers a hook, so their functions are replaced. A function
here raises AttributeError if the library has changed.
"""

import copy
import functools
import inspect
import pkgutil
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType, SimpleNamespace
from typing import NamedTuple, TypeVar

import dask
import numpy as np
import pandas as pd
import xarray as xr
from xarray.backends import writers
from xarray.backends.common import ArrayWriter
from xarray.computation.rolling import Coarsen, DatasetRolling, Rolling
from xarray.computation.weighted import Weighted
from xarray.core.groupby import GroupBy
from xarray.core.resample import Resample

Receiver = TypeVar("Receiver")
Wrap = Callable[[str, str, Callable], Callable]
"""Makes the replacement for a function, given the kind of call, its name and the function."""
_SPREADS = ("sum", "mean", "var", "std")
_BASIC = (*_SPREADS, "count", "min", "max", "median")
_GROUPED = (*_BASIC, "quantile", "any", "all", "first", "last", "cumsum")
_PLACES = ("idxmin", "idxmax", "argmin", "argmax")
_METHODS = {
    "groupby": ("xarray.core.groupby:{}GroupBy", _GROUPED),
    "resample": ("xarray.core.resample:{}Resample", _GROUPED),
    "rolling": ("xarray.computation.rolling:{}Rolling", _BASIC),
    "coarsen": ("xarray.computation.rolling:{}Coarsen", _BASIC),
    "weighted": ("xarray.computation.weighted:{}Weighted", _SPREADS),
    "whole": ("xarray:{}", ("median", "quantile")),
    "plain": ("xarray:{}", (*_SPREADS, "count", "min", "max", "any", "all", "cumsum", *_PLACES)),
}


def hook_xarray(wrap: Wrap, undo: ExitStack) -> None:
    """Intercept xarray's reductions and some other calls, until ``undo`` is closed.

    That covers the methods of ``groupby``, ``resample``, ``rolling``, ``coarsen`` and ``weighted``,
    plain reductions, grouped arithmetic, ``apply_ufunc``, ``map_blocks`` and ``dot``. ``wrap``
    makes each replacement, given the kind of call, its name and the original.
    """
    for kind, (path, names) in _METHODS.items():
        for owner in map(pkgutil.resolve_name, map(path.format, ("DataArray", "Dataset"))):
            for name in names:
                _hook_method(owner, name, wrap(kind, name, getattr(owner, name)), undo)
            if issubclass(owner, GroupBy):
                hook = wrap("arithmetic", "_binary_op", owner._binary_op)
                _hook_method(owner, "_binary_op", hook, undo)
    for function in xr.apply_ufunc, xr.map_blocks:
        _redirect(function, wrap("blocks", function.__name__, _copy_of(function)), undo)
    dot = inspect.unwrap(xr.dot)
    _redirect(dot, wrap("dot", "dot", _copy_of(dot)), undo)


def hook_outputs(has_query: Callable[[xr.Variable], bool], undo: ExitStack) -> None:
    """Make ``to_dataframe`` and ``save_mfdataset`` compute queries together, until ``undo`` closes.

    xarray computes each column, or each file, alone, so queries of one input would each read it.
    """
    to_dataframe: Callable = xr.Dataset.to_dataframe
    save = _copy_of(writers.save_mfdataset)

    @functools.wraps(to_dataframe)
    def to_dataframe_together(self: xr.Dataset, *args: object, **kwargs: object) -> pd.DataFrame:
        """Run ``Dataset.to_dataframe``, but first compute all variables with queries in one call.

        Queries can then share their reads. The frame would hold all their values anyway.
        """
        dataset = self.copy(deep=False)
        due = [variable for variable in dataset.variables.values() if has_query(variable)]
        for variable, values in zip(due, dask.compute(*(v.data for v in due)), strict=True):
            variable.data = values
        return to_dataframe(dataset, *args, **kwargs)

    def save_together(*args: object, **kwargs: object) -> object:
        """Run xarray's ``save_mfdataset`` so that datasets with queries are computed together."""
        opener = functools.partial(_open_for_writing, has_query, ArrayWriter())
        return _copy_of(save, {**vars(writers), "to_netcdf": opener})(*args, **kwargs)

    _hook_method(xr.Dataset, "to_dataframe", to_dataframe_together, undo)
    _redirect(writers.save_mfdataset, save_together, undo)


def _open_for_writing(
    has_query: Callable[[xr.Variable], bool],
    common: ArrayWriter,
    dataset: xr.Dataset,
    path: object,
    mode: str,
    *args: object,
    **kwargs: object,
) -> tuple[ArrayWriter, object]:
    """Create one file of a ``save_mfdataset``, and return its queue of writes and the open file.

    The writes of a dataset with a query go to the queue ``common``. Appends do not, since two may
    write the same variable, nor do delayed writes, since each file closes after its own.
    """
    to_netcdf: Callable = writers.to_netcdf
    own, file = to_netcdf(dataset, path, mode, *args, **kwargs)
    if mode != "w" or not kwargs["compute"] or not any(map(has_query, dataset.variables.values())):
        return own, file
    for write in zip(own.sources, own.targets, own.regions, strict=True):
        common.add(*write)
    return common, file


def _hook_method(owner: type, name: str, hook: Callable, undo: ExitStack) -> None:
    """Make ``hook`` the method ``name`` of a class, until ``undo`` is closed."""
    # Pickle finds a function by these names, and the original may be inherited.
    hook.__module__, hook.__qualname__ = owner.__module__, f"{owner.__name__}.{name}"
    _replace(owner, name, hook, undo)


def hook_xclim(wrap: Wrap, undo: ExitStack) -> None:
    """Intercept a few functions of xclim, which must be imported, until ``undo`` is closed.

    ``wrap`` makes each replacement, given the kind of call, its name and the original. Raise
    AttributeError if this version of xclim is not supported.
    """
    if not sys.modules["xclim"].__version__.startswith(("0.", "1.")):
        raise AttributeError("its version is not below 2")
    home = _xclim_home()
    paths = ["core.calendar.percentile_doy", "core.calendar.resample_doy"]
    paths.append(f"{home}.helpers.resample_map")
    if home == "compute":
        paths += ["compute.helpers.spell_mask", "core.bootstrapping.bootstrap_func"]
    for module, _, name in (path.rpartition(".") for path in paths):
        # The hook goes inside any decorators, which then treat its result as they would xclim's.
        function = inspect.unwrap(getattr(sys.modules.get(f"xclim.{module}"), name))
        if not isinstance(function, FunctionType) or function.__closure__:
            raise AttributeError(f"it has no plain function {name}")
        original = _copy_of(function)
        hook = functools.partial(_call_xclim, original, wrap("xclim", name, original))
        _redirect(function, hook, undo)


def _call_xclim(original: Callable, hook: Callable, /, *args: object, **kwargs: object) -> object:
    """Call ``hook`` in place of xclim's function ``original``, unless that is not needed.

    ``original`` runs if, for these arguments, it only passes the work on to xarray's own methods.
    """
    given = dict(zip(inspect.signature(original).parameters, args, strict=False)) | kwargs
    passes_on = False
    if original.__name__ == "resample_map":
        passes_on = given.get("freq") is None or isinstance(given.get("func"), str)
    elif original.__name__ == "spell_mask" and given.get("window") == 1:
        passes_on = isinstance(given.get("data"), xr.DataArray) and given.get("min_gap", 1) == 1
    elif original.__name__ == "spell_mask":
        # Every step of such a window meets the condition. xclim finds the others by rolling.
        signs = {"min": (">", ">=", "gt", "ge"), "max": ("<=", "lt", "le")}
        passes_on = given.get("condition") not in signs.get(str(given.get("window_statistic")), ())
    return (original if passes_on else hook)(*args, **kwargs)


def _xclim_home() -> str:
    """Return the name of xclim's package of indices, which version 1 changed."""
    return "indices" if sys.modules["xclim"].__version__.startswith("0.") else "compute"


def _copy_of(function: Callable, names: dict | None = None) -> FunctionType:
    """Return a copy of a function, which keeps its behaviour when the original is redirected.

    If ``names`` is given, the copy looks up its global names there.
    """
    twin = FunctionType(
        function.__code__, names or function.__globals__, None, function.__defaults__
    )
    twin.__kwdefaults__, twin.__annotations__ = function.__kwdefaults__, function.__annotations__
    return twin


def _redirect(function: Callable, hook: Callable, undo: ExitStack) -> None:
    """Replace a function's code so that it calls ``hook``, until ``undo`` is closed.

    The function object itself changes, so names that were imported earlier reach the hook too.
    """

    def forward(*args: object, _sidr_hook: Callable, **kwargs: object) -> object:
        """Pass all arguments to ``_sidr_hook``. This code replaces an intercepted function's."""
        return _sidr_hook(*args, **kwargs)

    _replace(function, "__signature__", inspect.signature(function), undo)
    keywords = (function.__kwdefaults__ or {}) | {"_sidr_hook": hook}
    # In this order, a call from another thread finds the function whole at every moment.
    for name, value in ("__kwdefaults__", keywords), ("__code__", forward.__code__):
        undo.callback(setattr, function, name, getattr(function, name))
        setattr(function, name, value)


def _replace(owner: object, name: str, new: object, undo: ExitStack) -> None:
    """Set an attribute, and have ``undo`` restore it, or delete it if ``owner`` had none."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, new)


def xclim_calendar() -> ModuleType:
    """Return xclim's module of calendar functions, which the user's program has imported."""
    return sys.modules["xclim.core.calendar"]


def xclim_runs() -> ModuleType:
    """Return xclim's module ``run_length``, whose package depends on xclim's version."""
    return sys.modules[f"xclim.{_xclim_home()}.run_length"]


def xclim_maps_blocks(given: object) -> bool:
    """Return whether xclim's ``resample_map`` will work chunk by chunk.

    ``given`` is its ``map_blocks`` argument, where "from_context" means xclim's global option.
    """
    module = sys.modules["xclim.core.options"]
    options = module.get_options() if _xclim_home() == "compute" else module.OPTIONS
    return bool(options["resample_map_blocks"] if given == "from_context" else given)


def operand_of(receiver: object) -> object:
    """Return the DataArray or Dataset behind a GroupBy, Rolling, Coarsen or Weighted object.

    Anything else is returned as it is.
    """
    if isinstance(receiver, GroupBy):
        return receiver._original_obj
    return receiver.obj if isinstance(receiver, Rolling | Coarsen | Weighted) else receiver


def with_operand(receiver: Receiver, change: Callable) -> Receiver:
    """Copy a GroupBy, Rolling, Coarsen or Weighted object, with ``change`` applied to its data.

    A plain DataArray or Dataset is itself passed to ``change``.
    """
    twin = copy.copy(receiver)
    if isinstance(twin, GroupBy):
        twin._original_obj, twin._obj = map(change, (twin._original_obj, twin._obj))
    elif isinstance(twin, Rolling | Coarsen | Weighted):
        twin.obj = change(twin.obj)
    else:
        return change(receiver)
    if isinstance(twin, DatasetRolling):
        dataset = twin.obj
        twin.rollings = {
            name: with_operand(each, lambda array: dataset[array.name])
            for name, each in twin.rollings.items()
        }
    return twin


class Groups(NamedTuple):
    """The groups of a ``groupby`` or ``resample``.

    Attributes
    ----------
    codes
        For each cell, the position of its group in ``labels``, or -1.
    labels
        The label of each group.
    dim
        The dimension of the groups in a reduction's result.
    name
        The dimension of the groups in the other operand of grouped arithmetic.
    """

    codes: xr.Variable
    labels: pd.Index
    dim: Hashable
    name: Hashable


def groups_of(receiver: GroupBy) -> list[Groups]:
    """Return the groups of each variable by which a ``groupby`` or ``resample`` groups."""
    dim = receiver._dim if isinstance(receiver, Resample) else None
    return [
        Groups(each.codes.variable, each.full_index, each.name if dim is None else dim, each.name)
        for each in receiver.groupers
    ]


def windows_of(receiver: Rolling, name: Hashable) -> tuple[dict[Hashable, range], int]:
    """Return the windows and the ``min_periods`` of one variable of a ``rolling``.

    Each dimension's window is the range of its cells' offsets from the cell that it labels.
    """
    own = receiver.rollings.get(name) if isinstance(receiver, DatasetRolling) else receiver
    if own is None:
        return {}, 0
    windows = {}
    for dim, size, center in zip(own.dim, own.window, own.center, strict=True):
        start = -(size // 2) if center else 1 - size
        windows[dim] = range(start, start + size)
    return windows, own.min_periods


def tiles_of(receiver: Coarsen) -> dict[Hashable, tuple[int, str, str]]:
    """Return the window's size, the ``boundary`` and the ``side`` of each coarsened dimension."""
    return {
        dim: (size, _setting_of(receiver.boundary, dim), _setting_of(receiver.side, dim))
        for dim, size in receiver.windows.items()
    }


def _setting_of(setting: str | Mapping, dim: Hashable) -> str:
    """Return a dimension's value of an option that is given for all dimensions or for each."""
    return setting if isinstance(setting, str) else setting[dim]


_median_lock = threading.RLock()


def _nanmedian(values: np.ndarray, axis: Sequence[int]) -> np.ndarray:
    """Return the median without NaN along some axes, in float64 as numbagg's is, but by NumPy."""
    return np.nanmedian(values.astype(np.float64), tuple(axis))


@contextmanager
def medians_uncompiled() -> Iterator[None]:
    """Make Dask's ``nanmedian`` use NumPy in place of numbagg, within this context.

    Dask calls that function once to learn the result's dtype, and numbagg then compiles for ten
    seconds, in every process.
    """
    reductions = pkgutil.resolve_name("dask.array.reductions")
    with _median_lock, ExitStack() as undo:
        if numbagg := getattr(reductions, "numbagg", None):
            patched = SimpleNamespace(**vars(numbagg) | {"nanmedian": _nanmedian})
            _replace(reductions, "numbagg", patched, undo)
        yield
