"""Finds out whether an array of numbers only stands for a condition, as ``(x > 0) * 1`` does."""

import numpy as np
import xarray as xr

from dask_sidr.acceleration.calls import Decline
from dask_sidr.expression.nodes import Cellwise, Concat, Node
from dask_sidr.expression.steps import Slot, Step, cast
from dask_sidr.expression.tracing import trace

# What an array may hold: only 0 and 1, those and NaN, or anything.
_TRUTHS, _MASKED, _ANY = range(3)


def condition_of(values: xr.Variable, may_be_masked: bool) -> xr.Variable:
    """Convert a lazy array of 0 and 1 to booleans, after proving from its graph that it is one.

    With ``may_be_masked``, it may also hold NaN, which becomes False. If it could hold any other
    value, raise `Decline` to leave the intercepted call to xclim.
    """
    if values.dtype.kind == "b":
        return values
    data = values.data
    held = _held(trace(data.dask, data.name, data.dtype, data.chunks, to_read=False))
    if held == _ANY:
        raise Decline("its condition may hold other numbers than 0 and 1")
    if held == _MASKED and not may_be_masked:
        raise Decline("its condition may hold NaN, which xclim's runs treat in their own way")
    return values > 0


def _held(node: Node) -> int:
    """Tell from the form of a lazy array's expression which values the array can hold.

    Return ``_TRUTHS`` for only 0 and 1, ``_MASKED`` for those and NaN, and else ``_ANY``.
    """
    if node.dtype.kind == "b":
        return _TRUTHS
    if not isinstance(node, Cellwise | Concat):
        return _ANY
    slots = list(map(_held, node.parts))
    if isinstance(node, Concat):
        return max(slots)
    for step in node.steps:
        slots.append(_held_after(step, slots))
    return slots[-1]


def _held_after(step: Step, slots: list[int]) -> int:
    """Tell which values one element-wise operation of an expression can give.

    Return ``_TRUTHS`` for only 0 and 1, ``_MASKED`` for those and NaN, and else ``_ANY``. ``slots``
    has that answer for each of the expression's inputs and earlier operations.
    """
    if step.dtype.kind == "b":
        return _TRUTHS
    if step.function not in (cast, np.multiply, np.where):
        return _ANY
    sources = step.arguments[1:] if step.function is np.where else step.arguments
    held = max(slots[each.number] if isinstance(each, Slot) else _held_by(each) for each in sources)
    return _ANY if held == _MASKED and step.dtype.kind != "f" else held


def _held_by(number: object) -> int:
    """Classify a constant: ``_TRUTHS`` for 0 and 1, ``_MASKED`` for NaN, and else ``_ANY``."""
    return _TRUTHS if number in (0, 1) else _MASKED if number != number else _ANY
