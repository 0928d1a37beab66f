"""Checks of users' arguments, and helpers for the messages that refuse them.

Each check takes the argument's name, for its message, and returns the value in the one form that
the package uses.
"""

import datetime
import difflib
import inspect
import math
import numbers
import reprlib
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from dask.utils import parse_bytes

from dask_sidr.compat.dask import dask_array_package_is_registered, is_dask_array_package
from dask_sidr.compat.xarray import unread_data
from dask_sidr.errors import SidrRuntimeError, SidrTypeError, SidrValueError
from dask_sidr.inspection import wrapper_of

# Far above any real axis, and low enough that sums of positions stay within int64.
LARGEST_WHOLE = 2**60

Result = TypeVar("Result")


def warn(message: str) -> None:
    """Issue a UserWarning that points at the nearest calling line outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("dask_sidr."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


def shown(value: object) -> str:
    """Return a short, one-line representation of a value for an error message."""
    if isinstance(value, xr.DataArray | xr.Dataset | xr.DataTree):
        return f"a {type(value).__name__}"
    brief = reprlib.Repr()
    brief.maxstring = brief.maxother = 60
    return " ".join(brief.repr(value).split())


def listed(names: Collection[Hashable]) -> str:
    """Return names quoted and joined by commas for a message, or "none" if there are none."""
    return ", ".join(map(repr, names)) or "none"


def suggestion(word: object, known: Collection[Hashable]) -> str:
    """Return " (did you mean ...?)" with the known name closest to ``word``, or "" for none."""
    by_text = {str(name).lower(): name for name in known}
    close = difflib.get_close_matches(str(word).lower(), by_text, n=1, cutoff=0.5)
    return f" (did you mean {by_text[close[0]]!r}?)" if close else ""


def number(name: str, value: object) -> int | float:
    """Return the argument ``name`` as a Python int or float. Raise if it is NaN or no number."""
    if (
        isinstance(value, np.generic | np.ndarray | xr.DataArray)
        and value.ndim == 0
        and value.dtype.kind in "iuf"
    ):
        value = value.item()
    if isinstance(value, bool | np.timedelta64) or not isinstance(value, numbers.Real):
        raise SidrTypeError(f"{name} must be one number, not {shown(value)}")
    if isinstance(value, int):
        return value
    if math.isnan(value):
        raise SidrValueError(f"{name} must be a number, not NaN")
    return float(value)


def limit(name: str, value: object, dtype: np.dtype) -> int | float:
    """Check the threshold argument ``name`` for values of ``dtype``, and return it as a number.

    For a timedelta dtype the threshold must be a duration, and is returned in that dtype's unit.
    """
    if dtype.kind != "m":
        return number(name, value)
    if isinstance(value, xr.DataArray | np.ndarray) and not value.ndim:
        value = np.asarray(value)[()]
    if isinstance(value, datetime.timedelta | np.timedelta64) and not pd.isna(value):
        with suppress(ValueError, OverflowError):
            span = pd.Timedelta(value).to_timedelta64()
            ticks, rest = divmod(int(span.astype("i8")) * _tick_ns(span.dtype), _tick_ns(dtype))
            # A limit between two ticks passes the same values as the tick on its outer side.
            return ticks + (name == "below" and rest > 0)
    raise SidrTypeError(
        f"{name} must be one duration of fixed length, as the values are, not {shown(value)}; "
        "pass for example np.timedelta64(6, 'h')"
    )


def unmasked(cells: np.ndarray) -> np.ndarray:
    """Return a possibly masked array as a plain one, with NaN or NaT in the masked cells.

    Integers and booleans become floats if any cell is masked.
    """
    if not isinstance(cells, np.ma.MaskedArray) or not np.ma.is_masked(cells):
        return np.asarray(cells)
    if cells.dtype.kind in "mM":
        return cells.filled(cells.dtype.type("NaT"))
    return np.ma.filled(cells.astype(float) if cells.dtype.kind in "biu" else cells, np.nan)


def cast_without_loss(values: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """Return ``values`` as ``dtype``, or None if that changes any of them. NaN may stay NaN."""
    # NumPy warns when it drops imaginary parts, even if they are all zero.
    drops_imaginary = values.dtype.kind == "c" and dtype.kind not in "cO"
    with suppress(TypeError, ValueError), np.errstate(all="ignore"):
        cast = (values.real if drops_imaginary else values).astype(dtype)
        if ((cast == values) | ((cast != cast) & (values != values))).all():
            return cast
    return None


def _tick_ns(dtype: np.dtype) -> int:
    """Return how many nanoseconds are in one unit of a timedelta dtype."""
    return int(np.ones((), dtype).astype("m8[ns]").astype("i8"))


def no_query_planning(*variables: xr.Variable) -> None:
    """Raise if Dask's array query planning is on, or if a variable holds an array of that kind.

    This package reads and writes Dask's layered task graphs, which such arrays do not have.
    """
    if da.array_expr_enabled():
        raise SidrRuntimeError(
            "dask-sidr does not work with Dask's array.query-planning setting, which is on; "
            "turn that setting off and start Python again"
        )
    arrays = map(unread_data, variables)
    if dask_array_package_is_registered() or any(map(is_dask_array_package, arrays)):
        raise SidrRuntimeError(
            "dask-sidr does not work with the query-planning arrays of the dask-array package; "
            "make the data with dask.array, and do not call dask_array.xarray.register()"
        )


def unwrapped(name: str, variable: xr.Variable) -> None:
    """Raise if the variable's data, or its Dask chunks, are of a type such as pint's or sparse's.

    dask_sidr could not read such an array, or would lose its units or sparsity. NumPy's arrays
    pass, as do Dask's unless they were made under Dask's ``array.query-planning`` setting. ``name``
    is what the message calls the variable.
    """
    no_query_planning(variable)
    if (wrapper := wrapper_of(variable)) is None:
        return
    package = wrapper.__module__.partition(".")[0]
    cure = {
        "pint": "move its units to attrs first, with pint-xarray's .pint.dequantify()",
        "sparse": "make it dense first, with .as_numpy() or, for Dask, map_blocks",
    }.get(package, "convert it to a NumPy or Dask array first, as .as_numpy() does")
    raise SidrTypeError(
        f"{name} is a {package} {wrapper.__name__} of {variable.dtype}, which a query cannot "
        f"keep; {cure}"
    )


def whole(name: str, value: object, least: int | None = None) -> int:
    """Return the argument ``name`` as an int. Raise if fractional, huge or below ``least``."""
    real = number(name, value)
    if abs(real) > LARGEST_WHOLE:
        raise SidrValueError(f"{name} is {shown(real)}, past the limit of 2**60; pass less")
    if real != int(real):
        raise SidrValueError(f"{name} must be a whole number, not {real}")
    if least is not None and real < least:
        raise SidrValueError(f"{name} must be at least {least}, not {real}")
    return int(real)


def flag(name: str, value: object) -> bool:
    """Return the argument ``name`` as a bool. Raise unless it is True, False, 1 or 0."""
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise SidrTypeError(f"{name} must be True or False, not {shown(value)}")
    return bool(value)


def choice(name: str, value: object, options: Collection[str]) -> str:
    """Return the argument ``name`` if it is one of ``options``, and otherwise raise with a hint."""
    if not isinstance(value, str) or value not in options:
        raise SidrValueError(
            f"{name} cannot be {shown(value)}{suggestion(value, options)}; "
            f"pass one of {listed(options)}"
        )
    return str(value)


def xarray_object(verb: str, value: object) -> None:
    """Raise unless ``value`` is a DataArray, Dataset or DataTree.

    ``verb`` is the name of the function that was given the value, for the message.
    """
    if not isinstance(value, xr.DataArray | xr.Dataset | xr.DataTree):
        raise SidrTypeError(
            f"{verb} takes a DataTree, DataArray or Dataset, not {shown(value)}; "
            "open a file with sidr.open, or name an array's dimensions with xr.DataArray"
        )


def with_keywords(name: str, given: Mapping, keywords: Mapping) -> dict[Hashable, object]:
    """Merge the mapping ``given`` with ``keywords``, and raise if a key is in both.

    ``name`` is the argument that the mapping was passed as, for the message.
    """
    if twice := [key for key in keywords if key in given]:
        raise SidrValueError(
            f"{listed(twice)} is given both in {name} and as a keyword; give it once"
        )
    return {**given, **keywords}


def function(name: str, value: object) -> None:
    """Raise unless the argument ``name`` can be called."""
    if not callable(value):
        raise SidrTypeError(f"{name} must be a function, not {shown(value)}")


def numeric_dtype(name: str, value: Any) -> np.dtype:
    """Return the argument ``name`` as a NumPy dtype. Raise unless it is numeric or boolean."""
    with suppress(TypeError, ValueError):
        if np.dtype(value).kind in "biufc":
            return np.dtype(value)
    raise SidrTypeError(f"{name} must be a numeric dtype such as 'f8', not {shown(value)}")


def holds(name: str, dtype: object, kinds: str, wanted: str) -> None:
    """Raise unless ``dtype`` is a NumPy dtype whose ``kind`` is among the letters ``kinds``.

    For the message, ``name`` says which array has that dtype, and ``wanted`` says the kinds in
    words.
    """
    if not isinstance(dtype, np.dtype) or dtype.kind not in kinds:
        raise SidrTypeError(f"{name} must be NumPy's {wanted}, not {dtype}; convert it with astype")


def size_bytes(name: str, value: object) -> int:
    """Return the argument ``name``, a number or text like "256MiB", as a positive byte count."""
    with suppress(ValueError, OverflowError):
        size = parse_bytes(value if isinstance(value, str) else number(name, value))
        # Dask reads a bare unit, and the empty string, as one of that unit.
        if size >= 1 and any(map(str.isdigit, str(value))):
            return size
    raise SidrValueError(
        f"{name} must be a positive size such as '256MiB', or a number of bytes, not {shown(value)}"
    )


def call(name: str, func: Callable[..., Result], /, *args: object, **options: object) -> Result:
    """Return ``func(*args, **options)``, after checking that ``func`` takes these arguments.

    If it does not, the error calls the function ``name`` and lists the arguments that it does take.
    """
    signature = inspect.signature(func)
    try:
        signature.bind(*args, **options)
    except TypeError as error:
        takes = [f"{each}=" for each in signature.parameters if each != "self"]
        raise SidrTypeError(
            f"{name}: {error}; it takes {', '.join(takes) or 'no arguments'} "
            "(dimensions and their rules go to query)"
        ) from None
    return func(*args, **options)
