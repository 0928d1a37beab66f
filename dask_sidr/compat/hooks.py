"""Where calls of xarray and xclim are intercepted, and what their grouping objects hold.

Neither library has a hook for this. A function here raises AttributeError if they have changed.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from types import FunctionType
from typing import Any, NamedTuple

from dask_sidr.compat import need
from dask_sidr.errors import SidrError

Wrap = Callable[[str, str, Callable], Callable]
"""Gives the hook for a kind of call, a name and the original function."""
_SPREADS = ("sum", "mean", "var", "std")
_BASIC = (*_SPREADS, "count", "min", "max", "median")
_GROUPED = (*_BASIC, "quantile", "any", "all", "first", "last")
_METHODS = {
    "groupby": ("xarray.core.groupby:{}GroupBy", _GROUPED),
    "resample": ("xarray.core.resample:{}Resample", _GROUPED),
    "rolling": ("xarray.computation.rolling:{}Rolling", _BASIC),
    "coarsen": ("xarray.computation.rolling:{}Coarsen", _BASIC),
    "weighted": ("xarray.computation.weighted:{}Weighted", _SPREADS),
    "whole": ("xarray:{}", ("median", "quantile")),
}
_ARITHMETIC = "xarray.core.groupby:{}GroupBy", "xarray.core.resample:{}Resample"
_RUN_LENGTHS = "xclim.compute.run_length", "xclim.indices.run_length"


def hook_xarray(wrap: Wrap, undo: ExitStack) -> Iterator[str]:
    """Install the hooks, and yield the name of whatever was not found."""
    places = [(kind, path, name) for kind, (path, names) in _METHODS.items() for name in names]
    places += [("arithmetic", path, "_binary_op") for path in _ARITHMETIC]
    for kind, path, name in places:
        for each in map(path.format, ("DataArray", "Dataset")):
            try:
                owner = need(each)
                hook = wrap(kind, name, getattr(owner, name))
                # Pickle finds a function by these names, and the original may be inherited.
                hook.__module__, hook.__qualname__ = owner.__module__, f"{owner.__name__}.{name}"
                _replace(owner, name, hook, undo)
            except (SidrError, AttributeError):
                yield f"{each.replace(':', '.')}.{name}"


def hook_xclim(wrap: Wrap, undo: ExitStack) -> Iterator[str]:
    """The same for xclim, which has been imported."""
    if not str(getattr(sys.modules["xclim"], "__version__", "")).startswith(("0.", "1.")):
        yield "a version of xclim below 2"
        return
    for name in "percentile_doy", "resample_doy", "resample_and_rl":
        homes = (sys.modules.get(home) for home in ("xclim.core.calendar", *_RUN_LENGTHS))
        function = next((vars(home)[name] for home in homes if home and name in vars(home)), None)
        # The hook goes inside any decorators, which then treat its result as they would xclim's.
        function = inspect.unwrap(function) if function else None
        if isinstance(function, FunctionType) and not function.__closure__:
            _redirect(function, wrap("xclim", name, _copy_of(function)), undo)
        else:
            yield f"xclim's {name}"


def _copy_of(function: FunctionType) -> FunctionType:
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    twin.__kwdefaults__, twin.__annotations__ = function.__kwdefaults__, function.__annotations__
    return twin


def _redirect(function: FunctionType, hook: Callable, undo: ExitStack) -> None:
    """Make the function itself call the hook, so that names imported earlier reach it too."""

    def forward(*args: object, _sidr_hook: Callable, **kwargs: object) -> object:
        return _sidr_hook(*args, **kwargs)

    _replace(function, "__signature__", inspect.signature(function), undo)
    keywords = (function.__kwdefaults__ or {}) | {"_sidr_hook": hook}
    # In this order, a call from another thread finds the function whole at every moment.
    for name, value in ("__kwdefaults__", keywords), ("__code__", forward.__code__):
        undo.callback(setattr, function, name, getattr(function, name))
        setattr(function, name, value)


def _replace(owner: Any, name: str, new: object, undo: ExitStack) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, new)


def xclim_calendar() -> Any:
    return sys.modules["xclim.core.calendar"]


def operand_of(kind: str, receiver: Any) -> Any:
    """The DataArray or Dataset that a method's ``self`` works on."""
    if kind in ("groupby", "resample", "arithmetic"):
        return receiver._original_obj
    return receiver.obj if kind in ("rolling", "coarsen", "weighted") else receiver


def with_operand(kind: str, receiver: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a method's ``self`` that works on ``change`` of its object."""
    if kind == "whole":
        return change(receiver)
    receiver = copy.copy(receiver)
    if kind in ("rolling", "coarsen", "weighted"):
        receiver.obj = change(receiver.obj)
    else:
        receiver._original_obj, receiver._obj = map(change, (receiver._original_obj, receiver._obj))
    if hasattr(receiver, "rollings"):
        receiver.rollings = {
            name: with_operand(kind, each, lambda array: receiver.obj[array.name])
            for name, each in receiver.rollings.items()
        }
    return receiver


class Groups(NamedTuple):
    """Each cell's place among ``labels`` or -1, as a Variable, and the labels' dimension."""

    codes: Any
    labels: Any
    dim: Hashable
    # What the dimension is called in an operand of arithmetic.
    name: Hashable


def groups_of(receiver: Any) -> list[Groups]:
    """Those of each grouper of a ``groupby`` or a ``resample``."""
    resampled = hasattr(receiver, "asfreq")
    return [
        Groups(g.codes.variable, g.full_index, receiver._dim if resampled else g.name, g.name)
        for g in receiver.groupers
    ]


def windows_of(receiver: Any, name: Hashable) -> tuple[dict[Hashable, tuple[int, bool]], int]:
    """For one variable of a ``rolling``: each window's size and centring, and ``min_periods``."""
    own = receiver.rollings.get(name) if hasattr(receiver, "rollings") else receiver
    if own is None:
        return {}, 0
    windows = zip(own.window, own.center, strict=True)
    return dict(zip(own.dim, windows, strict=True)), own.min_periods


def tiles_of(receiver: Any) -> dict[Hashable, tuple[int, str, str]]:
    """For each dimension of a ``coarsen``: the size, the boundary and the side."""
    settings = receiver.boundary, receiver.side
    return {
        dim: (size, *(each if isinstance(each, str) else each[dim] for each in settings))  # type: ignore[misc]
        for dim, size in receiver.windows.items()
    }
