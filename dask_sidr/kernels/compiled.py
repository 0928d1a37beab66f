"""Compile a loop for the arrays that it is given, once per machine."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numba.extending import register_jitable

from dask_sidr.compat.numba import NO_REFERENCE_COUNTS, jit, source_digest

_OPTIONS: dict[str, Any] = {**NO_REFERENCE_COUNTS, "error_model": "numpy"}
# A loop's machine code includes that of its steps, so all steps must be defined in this folder.
_SOURCES = source_digest(sorted(Path(__file__).parent.glob("[!.]*.py")))

step = register_jitable(**_OPTIONS)
"""Marks a function that compiled loops call."""
inlined_step = register_jitable(forceinline=True, **_OPTIONS)
"""Marks one that LLVM would not inline, though passing its arrays costs more than its work."""


def run(loop: Callable, source: np.ndarray, *args: Any) -> Any:
    """Call ``loop`` compiled. It reads ``source``; the other arrays are contiguous and writable."""
    source = np.ascontiguousarray(source).view()
    source.flags.writeable = False
    dtypes = "".join(arg.dtype.char for arg in (source, *args) if isinstance(arg, np.ndarray))
    return _dispatcher(loop, dtypes)(source, *args)


@functools.cache
def _dispatcher(loop: Any, dtypes: str) -> Callable:
    # numba keeps one index file per qualified name, and processes that add different signatures
    # to it at once can mix up their machine code. So each signature gets a name of its own.
    copy = types.FunctionType(loop.__code__, loop.__globals__, closure=loop.__closure__)
    parts = [c.cell_contents.__name__ for c in loop.__closure__ or () if callable(c.cell_contents)]
    copy.__qualname__ = "_".join([loop.__name__, *parts, dtypes.encode().hex()])
    return jit(copy, _SOURCES, error_model="numpy")
