"""One element-wise operation of a program, and how it runs without allocating.

Every step gives the bits that NumPy gives. As a rule a ufunc is NumPy's own loop, told where to
write.
"""

import itertools
import operator
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from dask_sidr.kernels import masking
from dask_sidr.kernels.hypot import hypot, hypot_is_numpys

# The power operator is missing, since for some exponents it calls another ufunc than np.power.
_UFUNC_NAMES = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "mod": "remainder",
    "floordiv": "floor_divide",
    "neg": "negative",
    "abs": "absolute",
    "invert": "invert",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
    "and_": "bitwise_and",
    "or_": "bitwise_or",
    "xor": "bitwise_xor",
}
_UFUNCS = {getattr(operator, name): getattr(np, ufunc) for name, ufunc in _UFUNC_NAMES.items()}


_LIBRARIES = ("numpy", "operator", "scipy.special")
# Holding each function keeps its address from passing to another.
_FUNCTION_TOKENS: dict[Callable, str] = {}


def cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return ``values.astype(dtype)``. Expressions use this function to represent a cast."""
    return values.astype(dtype)


@dataclass(frozen=True)
class Slot:
    """A placeholder for an array argument: the number of an operand or of an earlier result."""

    number: int


@dataclass(frozen=True, eq=False)
class Step:
    """One call of an element-wise ``function``, which gives values of ``dtype``.

    Each of its ``arguments`` is a scalar, or a `Slot` that stands for an array.
    """

    function: Callable
    arguments: tuple[object, ...]
    options: Mapping[str, Any]
    dtype: np.dtype

    @classmethod
    def of(
        cls, function: Callable, arguments: Sequence, options: Mapping, dtypes: Sequence[np.dtype]
    ) -> Self:
        """Return the record of one element-wise call, with the dtype of its result.

        An argument is a scalar, or a ``Slot(n)`` that stands for an array of ``dtypes[n]``. The
        result's dtype is found by calling the function on one cell, which may raise.
        """
        cells = [np.ones(1, dtypes[a.number]) if isinstance(a, Slot) else a for a in arguments]
        with np.errstate(all="ignore"):
            dtype = np.asarray(function(*cells, **options)).dtype
        return cls(_UFUNCS.get(function, function), tuple(arguments), dict(options), dtype)

    def renumbered(self, slots: Sequence[Slot]) -> Self:
        """Return this call with each array placeholder ``Slot(n)`` replaced by ``slots[n]``."""
        arguments = (slots[a.number] if isinstance(a, Slot) else a for a in self.arguments)
        return replace(self, arguments=tuple(arguments))

    def description(self) -> dict[str, object]:
        """Return this call's function name, arguments and options as plain data, for hashing.

        Output stores record that hash, to tell which query wrote them.
        """
        options = {name: _literal(self.options[name]) for name in sorted(self.options)}
        arguments = [a.number if isinstance(a, Slot) else _literal(a) for a in self.arguments]
        return {"function": self.function.__name__, "arguments": arguments, "options": options}

    @property
    def home(self) -> str | None:
        """Return the name of the library module that exports this operation's function, or None.

        Only NumPy, ``operator``, ``scipy.special`` and this package are looked at, so a user's own
        function gives None.
        """
        own = str(getattr(self.function, "__module__", None))
        for name in (*_LIBRARIES, own) if own.startswith("dask_sidr.") else _LIBRARIES:
            if getattr(sys.modules.get(name), self.function.__name__, None) is self.function:
                return name
        return None

    @property
    def is_known(self) -> bool:
        """Return whether this operation's function is a known library's, and not a user's own.

        Known are NumPy, ``operator``, ``scipy.special`` and this package.
        """
        return self.home is not None

    def identity(self) -> dict[str, object]:
        """Return plain data that identifies this call, even among functions of the same name.

        It has the function's name, arguments and options, and its module or else a random token
        that the function keeps in this process.
        """
        mark = self.home or _FUNCTION_TOKENS.setdefault(self.function, uuid.uuid4().hex)
        return self.description() | {"from": mark}

    @cached_property
    def slots(self) -> list[int]:
        """Return the numbers of the operands and earlier results that this call takes as input."""
        return [a.number for a in self.arguments if isinstance(a, Slot)]

    def run(self, values: Sequence[np.ndarray], out: np.ndarray) -> None:
        """Run this element-wise call into ``out``, with ``values[n]`` for each ``Slot(n)``.

        ``out`` has the shape of the arguments broadcast together.
        """
        arguments: list = [values[a.number] if isinstance(a, Slot) else a for a in self.arguments]
        if self.function is np.hypot and not self.options and _is_plain_hypot(out, arguments):
            hypot(arguments[0], arguments[1], out)
        elif isinstance(self.function, np.ufunc) or self.function is np.clip:
            self.function(*arguments, out=out, **self.options)
        elif self.function is cast:
            np.copyto(out, arguments[0], casting="unsafe")
        elif self.function is np.where and out.itemsize <= 8:
            _choose(out, *arguments)
        else:
            out[...] = self.function(*arguments, **self.options)


def _literal(value: object) -> list[str]:
    """Return a scalar's type and exact value as two strings, for hashing.

    The type counts: float32 plus a Python float is float32, and plus a NumPy float64 is not.
    """
    if isinstance(value, np.ndarray | np.generic):
        return [value.dtype.name, value.tobytes().hex()]
    if isinstance(value, np.dtype):
        return ["dtype", value.str]
    return [type(value).__name__, repr(value)]


def _is_plain_hypot(out: np.ndarray, arguments: Sequence[object]) -> bool:
    """Return whether a faster compiled loop can stand in for ``np.hypot(*arguments, out=out)``.

    The arguments must be float32 arrays of the shape of a contiguous ``out``, and the loop must
    give NumPy's bits on this machine.
    """
    alike = all(
        isinstance(a, np.ndarray) and (a.shape, a.dtype) == (out.shape, np.float32)
        for a in arguments
    )
    return alike and out.flags.c_contiguous and hypot_is_numpys()


def _choose(out: np.ndarray, condition: ArrayLike, a: ArrayLike, b: ArrayLike) -> None:
    """Write ``np.where(condition, a, b)`` to ``out``, with no branch to mispredict."""
    condition, a, b = np.asarray(condition).astype(bool, copy=False), np.asarray(a), np.asarray(b)
    if _is_masking(out, condition, a, b):
        return masking.mask(a, condition, b, out)
    # On the bits, the choice is b ^ (a ^ b) * condition.
    unsigned = np.dtype(f"u{out.itemsize}")
    a, b = (each.astype(out.dtype, copy=False).view(unsigned) for each in (a, b))
    bits = out.view(unsigned)
    np.bitwise_xor(a, b, out=bits)
    np.multiply(bits, condition, out=bits)
    np.bitwise_xor(bits, b, out=bits)


def _is_masking(out: np.ndarray, condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether a faster compiled loop can write ``np.where(condition, a, b)`` to ``out``.

    It can if the result is floats, ``b`` is one number, and the condition spans the last axes of
    ``out``.
    """
    spanned = tuple(itertools.dropwhile(lambda n: n == 1, condition.shape))
    return (
        out.dtype in (np.float32, np.float64)
        and a.dtype in (bool, out.dtype)
        and (a.shape, b.size, out.flags.c_contiguous) == (out.shape, 1, True)
        and spanned == out.shape[out.ndim - len(spanned) :]
    )
