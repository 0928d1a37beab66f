"""Finds the user's own line behind a call, however many libraries lie in between."""

import functools
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

# These are never the user's code, even where they run from a checkout.
_LIBRARIES = frozenset({"xarray", "xclim"})


def outer_frames() -> Iterator[FrameType]:
    """Yield the frames of this thread that run no code of dask-sidr, innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if package_of(frame) != "dask_sidr":
            yield frame


def users_frame(own_package: str) -> FrameType | None:
    """Return the innermost stack frame that runs the user's own code, and no library's.

    The package named ``own_package`` counts as the user's even if it is installed. Return None in a
    thread that runs nothing but libraries, as Dask's threads may.
    """
    frames = (frame for frame in outer_frames() if package_of(frame) not in _LIBRARIES)
    return next((f for f in frames if package_of(f) == own_package or not _is_library(f)), None)


def package_of(frame: FrameType) -> str:
    """Return the name of the top-level package whose code runs in a frame."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_library(frame: FrameType) -> bool:
    """Return whether a frame runs code of Python or of an installed package, not the user's."""
    if "__name__" not in frame.f_globals:
        # Decorators such as boltons' compile their wrappers from text, outside any module.
        return frame.f_code.co_filename.startswith("<")
    return _is_installed(package_of(frame))


@functools.cache
def _is_installed(package: str) -> bool:
    """Return whether a package is part of Python, or lies in a folder that an installer fills."""
    file = getattr(sys.modules.get(package), "__file__", None)
    if package == "__main__" or file is None:
        return False
    path = Path(file)
    folder = path.parents[path.stem == "__init__"]
    return folder == Path(os.__file__).parent or any(folder.glob("*.dist-info"))
