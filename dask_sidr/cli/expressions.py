"""The language of ``--expr``. Python parses it, and only the operations listed here are run."""

import ast
import keyword
import math
import operator
import re
from collections.abc import Callable
from functools import reduce

import numpy as np
import xarray as xr

from dask_sidr import checks
from dask_sidr.cli import arithmetic
from dask_sidr.cli.arithmetic import Value, as_number, in_floats, undefined_at_zero
from dask_sidr.errors import SidrError, SidrValueError

_OPERATORS: dict[type, Callable[..., Value]] = {
    ast.Add: in_floats(operator.add),
    ast.Sub: in_floats(operator.sub),
    ast.Mult: in_floats(operator.mul),
    ast.Div: undefined_at_zero(operator.truediv),
    ast.FloorDiv: undefined_at_zero(operator.floordiv),
    ast.Mod: in_floats(operator.mod),
    ast.Pow: in_floats(arithmetic.power),
    ast.USub: in_floats(operator.neg),
    ast.UAdd: in_floats(operator.pos),
    ast.BitAnd: arithmetic.on_bits(operator.and_),
    ast.BitOr: arithmetic.on_bits(operator.or_),
    ast.And: arithmetic.both,
    ast.Or: arithmetic.either,
    ast.Not: arithmetic.negation,
    ast.Invert: arithmetic.negation,
    ast.Lt: as_number(operator.lt),
    ast.LtE: as_number(operator.le),
    ast.Gt: as_number(operator.gt),
    ast.GtE: as_number(operator.ge),
    ast.Eq: as_number(operator.eq),
    ast.NotEq: as_number(operator.ne),
}
# Between values that are 1, 0 or NaN, these give the same as the operators above, in one step.
_ON_TRUTHS: dict[type, Callable[..., Value]] = {
    ast.BitAnd: np.minimum,
    ast.And: np.minimum,
    ast.BitOr: np.maximum,
    ast.Or: np.maximum,
}
_UFUNCS = "abs sqrt exp sin cos tan arctan2 hypot deg2rad rad2deg minimum maximum"
# Each function, with the number of its arguments. A further one would be a ufunc's output.
FUNCTIONS: dict[str, tuple[Callable[..., Value], int]] = {
    **{name: (in_floats(getattr(np, name)), getattr(np, name).nin) for name in _UFUNCS.split()},
    **{name: (undefined_at_zero(getattr(np, name)), 1) for name in ("log", "log10")},
    "isnan": (arithmetic.is_missing, 1),
    "where": (arithmetic.where, 3),
    "clip": (in_floats(lambda values, low, high: np.minimum(np.maximum(values, low), high)), 3),
}
_CONSTANTS = {"nan": math.nan, "pi": math.pi}
_MOST_CHARACTERS = 2000
# A name in quotes, a number, or any other word.
_WORD = re.compile(r"""(["']).*?\1|(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?(?!\w)|\w+""")


def names_in(text: str) -> set[str]:
    """Return the words and numbers in the text of an ``--expr``, which include its variables."""
    return {word[0].strip("\"'") for word in _WORD.finditer(text)}


def derived(dataset: xr.Dataset, name: str, text: str) -> xr.DataArray:
    """Evaluate the formula of ``--expr name=text`` lazily on a dataset, as an array ``name``."""
    typed = f"--expr {name}={text}"
    if name.endswith(("<", ">", "!")) or text.startswith("="):
        raise SidrValueError(f"{typed} gives its result no name; write --expr 'x={name}={text}'.")
    if len(text) > _MOST_CHARACTERS:
        raise SidrValueError(
            f"--expr {name} is longer than {_MOST_CHARACTERS} characters; split it into several."
        )
    try:
        tree = ast.parse(_with_quoted_names(text, dataset), mode="eval").body
        value = arithmetic.floating(_evaluate(tree, dataset, typed))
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


def _with_quoted_names(text: str, dataset: xr.Dataset) -> str:
    """Put quotes around the variable names in a formula that Python could not parse, such as 2T."""

    def quoted(match: re.Match[str]) -> str:
        """Return a matched word, in quotes if it is a variable that Python could not parse."""
        word = match[0]
        reserved = keyword.iskeyword(word) and word not in ("and", "or", "not")
        unusual = reserved or not (word.isidentifier() or word.isdigit())
        return repr(word) if unusual and word in dataset.variables else word

    return _WORD.sub(quoted, text)


def _is_truth(node: ast.expr) -> bool:
    """Return whether the form of an expression shows that its values are 1, 0 or NaN."""
    match node:
        case ast.BinOp(left, ast.BitAnd() | ast.BitOr(), right):
            return _is_truth(left) and _is_truth(right)
        case ast.UnaryOp(ast.Invert(), operand):
            return not isinstance(operand, ast.Constant)
        case ast.Compare() | ast.BoolOp() | ast.UnaryOp(ast.Not()) | ast.Call(ast.Name("isnan")):
            return True
    return False


def _evaluate(node: ast.expr, dataset: xr.Dataset, typed: str) -> Value:
    """Evaluate a parsed ``--expr`` formula lazily on the dataset's variables.

    Syntax beyond arithmetic, logic and the listed functions is an error. ``typed`` is the option as
    the user wrote it, for error messages.
    """

    def values(*operands: ast.expr) -> list[Value]:
        """Evaluate each of these parts of a formula, to a lazy array or a number."""
        return [_evaluate(operand, dataset, typed) for operand in operands]

    def joined(op: ast.AST, *operands: ast.expr) -> Value:
        """Evaluate the operands, and combine them from left to right with a binary operator."""
        on_truths = type(op) in _ON_TRUTHS and all(map(_is_truth, operands))
        return reduce((_ON_TRUTHS if on_truths else _OPERATORS)[type(op)], values(*operands))

    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(name) | ast.Constant(str() as name) if name in dataset.variables:
            return dataset[name]
        case ast.Name(name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.Name(name) | ast.Constant(str() as name):
            raise SidrValueError(
                f"{typed} names the unknown variable {name!r}"
                f"{checks.suggestion(name, dataset.variables)}; the input has "
                f"{checks.listed(dataset.variables)}."
            )
        # Beside a number, as in `qa & ~8` and `~qa & 8`, the tilde flips bits.
        case ast.UnaryOp(ast.Invert(), ast.Constant(int() as number)):
            return ~number
        case ast.BinOp(ast.UnaryOp(ast.Invert(), flags), ast.BitAnd(), ast.Constant(int() as bits)):
            return bits - joined(ast.BitAnd(), flags, ast.Constant(bits))
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](*values(operand))
        case ast.BoolOp(op, operands):
            return joined(op, *operands)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
            type(op) in _OPERATORS
        ):
            return joined(op, left, right)
        case ast.Call(ast.Name(name), arguments, []) if name in FUNCTIONS:
            function, count = FUNCTIONS[name]
            if len(arguments) != count:
                raise SidrValueError(f"{typed}: {name} takes {count} arguments; give that many.")
            return function(*values(*arguments))
    raise SidrValueError(
        f"{typed}: {ast.unparse(node)!r} is not allowed; use variables, numbers, arithmetic, "
        f"single comparisons, and, or, not, & | ~ and the functions {', '.join(FUNCTIONS)}."
    )
