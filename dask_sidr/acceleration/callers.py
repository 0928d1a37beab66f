"""Finds the user's own line behind a call, however many libraries lie in between."""

import functools
import os
import sys
import traceback
from pathlib import Path
from types import FrameType
from typing import NamedTuple

# These are never the user's code, even where they run from a checkout.
_LIBRARIES = frozenset({"dask_sidr", "xarray", "xclim"})


class Line(NamedTuple):
    """A line of the user's code.

    Attributes
    ----------
    place
        The file's name and the line's number.
    stacklevel
        What the caller of `users_line` passes to ``warnings.warn`` to point at the line.
    is_direct
        Whether the line called the hooked function itself, and not through a library.
    """

    place: str
    stacklevel: int
    is_direct: bool


def calling_package() -> str:
    """Return the name of the package that called dask-sidr."""
    packages = (_package_of(frame) for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((name for name in packages if name != "dask_sidr"), "")


def users_line(own_package: str = "") -> Line | None:
    """Return the innermost line that is in no library. ``own_package`` does not count as one.

    There is none in a thread that runs nothing but libraries, as Dask's threads may.
    """
    is_direct = True
    for level, (frame, number) in enumerate(traceback.walk_stack(sys._getframe())):
        package = _package_of(frame)
        if package not in _LIBRARIES and (package == own_package or not _is_library(frame)):
            file = os.path.basename(frame.f_code.co_filename)
            return Line(f"{file}:{number}", level, is_direct)
        is_direct &= package == "dask_sidr"
    return None


def _package_of(frame: FrameType) -> str:
    """Return the name of the top-level package whose code runs in a frame."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_library(frame: FrameType) -> bool:
    """Return whether a frame runs code of Python or of an installed package, not the user's."""
    if "__name__" not in frame.f_globals:
        # Decorators such as boltons' compile their wrappers from text, outside any module.
        return frame.f_code.co_filename.startswith("<")
    return _is_installed(_package_of(frame))


@functools.cache
def _is_installed(package: str) -> bool:
    """Return whether a package is part of Python, or lies in a folder that an installer fills."""
    file = getattr(sys.modules.get(package), "__file__", None)
    if package == "__main__" or file is None:
        return False
    path = Path(file)
    folder = path.parents[path.stem == "__init__"]
    return folder == Path(os.__file__).parent or any(folder.glob("*.dist-info"))
