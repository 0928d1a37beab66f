"""Compile a loop for the arrays that it is given, once per machine."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, cast

import numpy as np
from numba.extending import register_jitable

from dask_sidr.compat.numba import NO_REFERENCE_COUNTS, jit, source_digest

P = ParamSpec("P")

u = cast(Callable[[int], int], np.uint64)
"""Makes an index unsigned, which spares numba its test for negative ones. That test blocks SIMD."""

_OPTIONS: dict[str, Any] = {**NO_REFERENCE_COUNTS, "error_model": "numpy"}
# A loop's machine code includes that of its steps, so all steps must be defined in this folder.
_SOURCES = source_digest(sorted(Path(__file__).parent.glob("[!.]*.py")))

step = register_jitable(**_OPTIONS)
"""Marks a function that compiled loops call."""

inlined_step = register_jitable(forceinline=True, **_OPTIONS)
"""Marks a step that must be inlined, because passing its arrays costs more than its work."""


def loop(function: Callable[P, None]) -> Callable[P, None]:
    """Decorate a function so that calls from Python run it compiled by numba, through `run`."""
    return functools.update_wrapper(functools.partial(run, function), function)


def run(function: Callable[..., None], source: np.ndarray, *args: object) -> None:
    """Call ``function``, compiled by numba, with a read-only ``source`` and further arguments.

    It is compiled once for each combination of dtypes, and leaves its results in the arrays among
    ``args``. Those must be contiguous. An array that is not always writable must go through
    `read_only` first.
    """
    dtypes = "".join(arg.dtype.char for arg in (source, *args) if isinstance(arg, np.ndarray))
    _dispatcher(function, dtypes)(read_only(source), *args)


def read_only(array: np.ndarray) -> np.ndarray:
    """Return a contiguous array of the same values that cannot be written to.

    Arrays that were sent to a worker are read-only, and numba would compile a loop for each kind.
    """
    array = np.ascontiguousarray(array).view()
    array.flags.writeable = False
    return array


@functools.cache
def _dispatcher(function: types.FunctionType, dtypes: str) -> Callable:
    """Return ``function`` wrapped by numba, with a disk cache of its own for these array dtypes.

    ``dtypes`` has the dtype character of each array argument.
    """
    # numba keeps one index file per qualified name, and processes that add different signatures
    # to it at once can mix up their machine code. So each signature gets a name of its own.
    copy = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
    parts = [getattr(value, "__name__", str(value)) for value in enclosed]
    copy.__qualname__ = "_".join([function.__name__, *parts, dtypes.encode().hex()])
    return jit(copy, _SOURCES, error_model="numpy")
