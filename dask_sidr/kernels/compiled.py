"""Compile a loop for the arrays that it is given, once per machine."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
from numba.extending import register_jitable

from dask_sidr.compat.numba import NO_REFERENCE_COUNTS, jit, source_digest

u = cast(Callable[[int], int], np.uint64)
"""Makes an index unsigned, which spares numba its test for negative ones. That test blocks SIMD."""

_OPTIONS: dict[str, Any] = {**NO_REFERENCE_COUNTS, "error_model": "numpy"}
# A loop's machine code includes that of its steps, so all steps must be defined in this folder.
_SOURCES = source_digest(sorted(Path(__file__).parent.glob("[!.]*.py")))

step = register_jitable(**_OPTIONS)
"""Marks a function that compiled loops call."""
inlined_step = register_jitable(forceinline=True, **_OPTIONS)
"""Marks a step that must be inlined, because passing its arrays costs more than its work."""


def run(loop: Callable[..., None], source: np.ndarray, *args: object) -> None:
    """Call the compiled form of ``loop`` with a read-only ``source`` array and further arguments.

    It is compiled once for each combination of dtypes. The arrays among ``args`` must be contiguous
    and writable, and the loop leaves its results in them.
    """
    source = np.ascontiguousarray(source).view()
    source.flags.writeable = False
    dtypes = "".join(arg.dtype.char for arg in (source, *args) if isinstance(arg, np.ndarray))
    _dispatcher(loop, dtypes)(source, *args)


@functools.cache
def _dispatcher(loop: types.FunctionType, dtypes: str) -> Callable:
    """Return the numba function for ``loop`` with arrays of these dtype characters."""
    # numba keeps one index file per qualified name, and processes that add different signatures
    # to it at once can mix up their machine code. So each signature gets a name of its own.
    copy = types.FunctionType(loop.__code__, loop.__globals__, closure=loop.__closure__)
    parts = [c.cell_contents.__name__ for c in loop.__closure__ or () if callable(c.cell_contents)]
    copy.__qualname__ = "_".join([loop.__name__, *parts, dtypes.encode().hex()])
    return jit(copy, _SOURCES, error_model="numpy")
