"""Calls a function that numba has compiled on one group after another, without Python."""

from collections.abc import Callable

import numba
import numpy as np
from numba.extending import is_jitted, overload

Stacks = tuple[np.ndarray, ...]
"""For each operand an array whose first axis runs over the groups."""


def can_loop(func: Callable, dtype: np.dtype) -> bool:
    """Return whether `call_each` takes a function that has been called, and results of a dtype."""
    compiled = is_jitted(func) and bool(getattr(func, "nopython_signatures", None))
    return compiled and dtype.isnative and dtype.char not in "egG"


def _rows(stacks: Stacks, i: int) -> Stacks:
    """Return one group of each operand."""
    return tuple(stack[i] for stack in stacks)


@overload(_rows)
def _compiled_rows(stacks, i):  # type: ignore[no-untyped-def]
    """Give numba `_rows` as a recursion, since it cannot build a tuple in a loop."""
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
    """Put the result of each group in ``due`` into its row of ``out``; return how many are done.

    The loop stops at a result that lacks ``shape``. ``at[0]`` is the group that is being worked on,
    for the caller to name if the function raises an error.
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
