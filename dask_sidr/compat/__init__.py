"""What this package uses of other libraries beyond their documented interfaces.

Each library has a module here, and the scheduler's state has ``gate``. A name that only serves
speed is ``optional``; any other is fetched with ``need`` when it is used, never on import.
"""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from dask_sidr.errors import SidrRuntimeError

MISSING: set[str] = set()
"""The optional names that were looked for in vain, which ``explain`` shows."""


def optional(path: str) -> Any:
    """The object at ``module:name``, or None."""
    try:
        return need(path)
    except SidrRuntimeError:
        MISSING.add(path.replace(":", "."))
        return None


def optional_attributes(function: Callable) -> Callable:
    """Makes a function return None if an object lacks an attribute that it reads."""

    def tolerant(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except AttributeError as error:
            MISSING.add(f"{type(error.obj).__name__}.{error.name}")
            return None

    return tolerant


@functools.cache
def need(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise lacking(path.replace(":", ".")) from error


def need_attribute(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise lacking(f"{type(owner).__module__}.{type(owner).__name__}.{name}")
    return getattr(owner, name)


def needed_function(path: str) -> Callable:
    return lambda *arguments, **options: need(path)(*arguments, **options)


def lacking(name: str) -> SidrRuntimeError:
    return SidrRuntimeError(
        f"this installation lacks {name}, which dask-sidr needs here; upgrade dask-sidr, or "
        "install an earlier version of that library."
    )
