"""The language of ``--expr``. Python parses it, and only the operations listed here are run."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from dask_sidr import checks
from dask_sidr.errors import SidrError, SidrValueError


def _power(base: Any, exponent: Any) -> Any:
    """Python's own power of two integers can take for ever."""
    plain = isinstance(base, int | float) and isinstance(exponent, int | float)
    return math.pow(base, exponent) if plain else base**exponent


_OPERATORS: dict[type, Callable] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_UFUNCS = "abs sqrt exp log log10 sin cos tan arctan2 hypot deg2rad rad2deg minimum maximum isnan"
# Each function, with the number of its arguments. A further one would be a ufunc's output.
FUNCTIONS: dict[str, tuple[Callable, int]] = {
    **{name: (getattr(np, name), getattr(np, name).nin) for name in _UFUNCS.split()},
    "where": (xr.where, 3),
    "clip": (lambda values, low, high: np.minimum(np.maximum(values, low), high), 3),
}
_CONSTANTS = {"nan": math.nan, "pi": math.pi}
_MOST_CHARACTERS = 2000


def derived(dataset: xr.Dataset, name: str, text: str) -> xr.DataArray:
    """The lazy variable that ``--expr name=text`` stands for."""
    typed = f"--expr {name}={text}"
    if len(text) > _MOST_CHARACTERS:
        raise SidrValueError(
            f"--expr {name} is longer than {_MOST_CHARACTERS} characters; split it into several."
        )
    try:
        value = _value(ast.parse(text, mode="eval").body, dataset, typed)
    except SidrError:
        raise
    except (
        SyntaxError,
        ValueError,
        TypeError,
        ArithmeticError,
        RecursionError,
        MemoryError,
    ) as error:
        cause = getattr(error, "msg", None) or str(error).partition("\n")[0]
        raise SidrValueError(
            f"{typed} cannot be worked out ({cause}); write arithmetic as in Python, with "
            "parentheses around comparisons that & or | join."
        ) from None
    if not isinstance(value, xr.DataArray):
        raise SidrValueError(f"{typed} uses no variable; name one of {checks.listed(dataset)}.")
    # The names and units of its operands are not those of the result.
    kept = {key: value.attrs[key] for key in ("grid_mapping",) if key in value.attrs}
    return xr.DataArray(value.data, value.coords, value.dims, name, kept)


def _value(node: ast.expr, dataset: xr.Dataset, typed: str) -> Any:
    def apply(function: Callable, *operands: ast.expr) -> Any:
        return function(*(_value(operand, dataset, typed) for operand in operands))

    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(name) if name in dataset.variables:
            return dataset[name]
        case ast.Name(name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.Name(name):
            raise SidrValueError(
                f"{typed} names the unknown variable {name!r}"
                f"{checks.suggestion(name, dataset.variables)}; the input has "
                f"{checks.listed(dataset.variables)}."
            )
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return apply(_OPERATORS[type(op)], operand)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
            type(op) in _OPERATORS
        ):
            return apply(_OPERATORS[type(op)], left, right)
        case ast.Call(ast.Name(name), arguments, []) if name in FUNCTIONS:
            function, count = FUNCTIONS[name]
            if len(arguments) != count:
                raise SidrValueError(f"{typed}: {name} takes {count} arguments; give that many.")
            return apply(function, *arguments)
    raise SidrValueError(
        f"{typed}: {ast.unparse(node)!r} is not allowed; use variables, numbers, arithmetic, "
        f"single comparisons, & | ~ and the functions {', '.join(FUNCTIONS)}."
    )
