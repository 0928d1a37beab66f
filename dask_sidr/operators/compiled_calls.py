"""Calls a function that numba has compiled on one group after another, without Python."""

from collections.abc import Callable

import numba
import numpy as np
from numba.extending import is_jitted, overload

Stacks = tuple[np.ndarray, ...]
"""For each operand an array whose first axis runs over the groups."""


def can_loop(func: Callable, dtype: np.dtype) -> bool:
    """Return whether a user's function can be called from a compiled loop, without Python.

    numba must already have compiled it in nopython mode, and must support results of ``dtype``.
    """
    compiled = is_jitted(func) and bool(getattr(func, "nopython_signatures", None))
    return compiled and dtype.isnative and dtype.char not in "egG"


def _rows(stacks: Stacks, i: int) -> Stacks:
    """Return row ``i`` of each array: the arguments of a user's function for one group."""
    return tuple(stack[i] for stack in stacks)


@overload(_rows)
def _compiled_rows(stacks, i):  # type: ignore[no-untyped-def]
    """Return numba's version of ``tuple(stack[i] for stack in stacks)``.

    It is a recursion, since numba cannot build a tuple in a loop.
    """
    if len(stacks):
        return lambda stacks, i: (stacks[0][i],) + _rows(stacks[1:], i)  # noqa: RUF005
    return lambda stacks, i: ()


@numba.njit(nogil=True)
def call_each(
    func: Callable,
    stacks: Stacks,
    due: np.ndarray,
    shape: tuple[int, ...],
    out: np.ndarray,
    at: np.ndarray,
) -> int:
    """Call a user's numba function on each group numbered in ``due``; return how many are done.

    ``stacks`` has for each argument one row per group, and each result goes to that row of ``out``.
    The loop stops at a result that is not of ``shape``. ``at[0]`` is the group that is being worked
    on, for the caller to name if the function raises an error.
    """
    for done in range(len(due)):
        i = at[0] = due[done]
        result = np.asarray(func(*_rows(stacks, i)))
        if result.shape != shape:
            return done
        row = out[i]
        for j, value in enumerate(result.flat):
            row[j] = value
    return len(due)
