"""The operations of ``--expr``, which compute in floating point and keep missing values missing.

A comparison gives 1, 0 or NaN. Every step is one of NumPy's own, so the input is read in place.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce

import numpy as np
import xarray as xr

Value = xr.DataArray | float


def floating(value: Value) -> Value:
    """Cast a DataArray of integers or booleans to float64, and one of float16 to float32.

    Any other array, and a plain number, is returned as it is.
    """
    if not isinstance(value, xr.DataArray):
        return value
    if value.dtype.kind in "biu":
        return value.astype(np.float64)
    return value.astype(np.float32) if value.dtype == np.float16 else value


def in_floats(function: Callable[..., Value]) -> Callable[..., Value]:
    """Wrap a function so that its DataArray operands are first cast to float32 or float64."""
    return lambda *operands: function(*map(floating, operands))


def undefined_at_zero(function: Callable[..., Value]) -> Callable[..., Value]:
    """Wrap a division or a logarithm to give NaN, and no infinity, where its last operand is 0."""

    def apply(*operands: Value) -> Value:
        """Call the division or logarithm with NaN in place of each 0 of its last operand."""
        *others, last = operands
        defined = last.where(last != 0) if isinstance(last, xr.DataArray) else last or math.nan
        return function(*others, defined)

    return in_floats(apply)


def as_number(test: Callable[..., Value]) -> Callable[..., Value]:
    """Wrap a comparison or logical test to give the floats 1 or 0, and NaN for a NaN operand."""
    return lambda *operands: _missing_with(test(*operands), *operands)


def _missing_with(result: Value, *operands: Value) -> Value:
    """Return an operation's ``result`` as floats, with NaN wherever one of its operands is NaN.

    A boolean result becomes float32 if all the array operands are float32 or float16.
    """
    if not isinstance(result, xr.DataArray):
        return math.nan if any(value != value for value in operands) else float(result)
    arrays = [value for value in operands if isinstance(value, xr.DataArray)]
    single = bool(arrays) and all(array.dtype in (np.float16, np.float32) for array in arrays)
    nan = np.float32(math.nan) if single else np.float64(math.nan)
    if any(value != value for value in operands if not isinstance(value, xr.DataArray)):
        return result * nan
    valid = [array == array for array in arrays if array.dtype.kind not in "biu"]
    if not valid:
        return floating(result)
    known = reduce(operator.and_, valid)
    return xr.apply_ufunc(
        lambda x, ok: np.where(ok, x, nan), result, known, dask="allowed", keep_attrs="override"
    )


def power(base: Value, exponent: Value) -> Value:
    """Return ``base ** exponent``, and NaN wherever either is NaN.

    NumPy's own power gives 1 for ``nan ** 0`` and for ``1 ** nan``.
    """
    if not isinstance(exponent, xr.DataArray):
        if not isinstance(base, xr.DataArray):  # Python's power of two integers can take for ever.
            return math.pow(base, exponent)
        if abs(exponent) > 0:
            return base**exponent
    return _missing_with(base**exponent, base, exponent)


def where(condition: Value, a: Value, b: Value) -> Value:
    """Return ``a`` where the condition is not 0, ``b`` where it is 0, and NaN where it is NaN."""
    chosen = floating(xr.where(condition != 0, floating(a), floating(b)))
    if not isinstance(chosen, xr.DataArray):
        return _missing_with(float(chosen), condition)
    if isinstance(condition, xr.DataArray) and condition.dtype.kind == "f":
        return chosen.where(condition == condition)
    return chosen


def is_missing(value: Value) -> Value:
    """Return 1 where a value is NaN, and 0 elsewhere."""
    return floating(value != value)


both = as_number(lambda a, b: (a != 0) & (b != 0))
either = as_number(lambda a, b: (a != 0) | (b != 0))
negation = as_number(lambda a: a == 0)


def on_bits(function: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """Wrap ``&`` or ``|`` to take whole numbers of any dtype, and give NaN for any other number."""

    def apply(a: Value, b: Value) -> Value:
        """Apply ``&`` or ``|`` to both operands, converted to integers.

        If either is an array, the result is floats, with NaN where an operand is not whole.
        """
        if not isinstance(a, xr.DataArray) and not isinstance(b, xr.DataArray):
            return function(_as_integer(a), _as_integer(b))
        a, b = _if_whole(a), _if_whole(b)
        return _missing_with(floating(function(_as_integer(a), _as_integer(b))), a, b)

    return apply


def _if_whole(value: Value) -> Value:
    """Return the value with NaN wherever it is not a whole number."""
    if not isinstance(value, xr.DataArray):
        return value if value % 1 == 0 else math.nan
    return value.where(value % 1 == 0) if value.dtype.kind == "f" else value


def _as_integer(value: Value) -> Value:
    """Convert a value to int64, with 0 in place of NaN in an array."""
    if not isinstance(value, xr.DataArray):
        return int(value)
    return (value.where(value == value, 0) if value.dtype.kind == "f" else value).astype(np.int64)
