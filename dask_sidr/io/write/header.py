"""Turns a lazy result into the header of an output: CF metadata, coordinates and empty arrays.

xarray encodes the header. The blocks that follow are plain numbers, so that writing one needs no
encoding that could differ from block to block.
"""

import re
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from distributed import futures_of

from dask_sidr.errors import SidrError, SidrValueError
from dask_sidr.inspection import bounds_links
from dask_sidr.io.write.encoding import VALID_RANGES

# Links between variables, which xarray keeps in the encoding under decode_coords="all".
_LINKS = ("bounds", "climatology", "grid_mapping", "cell_measures", "formula_terms")
_TYPED = (*VALID_RANGES, "actual_range", "flag_values")
_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


def header_of(template: xr.Dataset) -> xr.Dataset:
    """Return the skeleton of a lazy result, which is written to an output before its chunks.

    In this Dataset the coordinates and text of ``template`` are computed, and each other lazy
    variable is an empty placeholder. The input's encodings are replaced by ones that follow CF and
    lose nothing.
    """
    bounds = _bounds_of(template)
    labels = {*template.coords, *bounds.values()}
    streamed = {n for n, v in template.variables.items() if n not in labels and _is_streamed(v)}
    header = template.drop_vars(streamed)
    # The cluster may have no workers yet, so it is asked only for what it alone holds.
    header = header.compute(scheduler=None if futures_of(header) else "threads")
    variables = {
        name: _placeholder(variable) if name in streamed else _in_utc(header.variables[name])
        for name, variable in template.variables.items()
    }
    for name, variable in variables.items():
        _refuse_missing_model_dates(name, variable)
        _reset_encoding(variable, template.variables[name], is_label=name in labels)
    _mend_links(variables)
    for name in variables.keys() - streamed - set(bounds.values()):
        family = [variables[n] for n in (name, bounds.get(name)) if n in variables]
        shared = _shared_time_encoding(family, template.variables[name].encoding)
        for variable in family:
            variable.encoding.update(shared)
    attrs = _with_external_variables(dict(template.attrs), variables)
    coords = {name: variables.pop(name) for name in template.coords}
    return xr.Dataset(variables, coords, attrs)


def with_values(header: xr.Dataset, arrays: Mapping[Hashable, object]) -> xr.Dataset:
    """Return a copy of a Dataset in which the variables named in ``arrays`` hold those arrays.

    They keep their attributes and encodings. A dimension may get another length.
    """
    variables = {
        name: xr.Variable(old.dims, arrays[name], old.attrs, old.encoding)
        if name in arrays
        else old
        for name, old in header.variables.items()
    }
    coords = {name: variables.pop(name) for name in header.coords}
    return xr.Dataset(variables, coords, header.attrs)


def with_numbered_dates(rows: xr.Dataset) -> xr.Dataset:
    """Return a copy of a Dataset with its 1-D cftime variables, except indexes, encoded as numbers.

    Each distinct date is encoded once. xarray would encode every row, which for a filter's result
    takes longer than finding the rows.
    """
    numbered = {}
    for name, variable in rows.variables.items():
        is_column = variable.ndim == 1 and name not in rows.xindexes
        if is_column and variable.dtype.kind == "O" and "calendar" in variable.encoding:
            places, dates = pd.factorize(variable.values, use_na_sentinel=False)
            once = xr.Variable(variable.dims, dates, variable.attrs, variable.encoding)
            numbered[name] = xr.coders.CFDatetimeCoder().encode(once, name)[places]
    return rows.assign(numbered)


def uneven_rows(output: str) -> SidrValueError:
    """Return the error for a filter whose batches of result rows would be encoded differently.

    ``output`` is the path that the message shows.
    """
    return SidrValueError(
        f"the coordinates of the list cannot all be stored in one form in {output!r}; "
        "give their units and dtype in encoding=, or drop them."
    )


@contextmanager
def encoding_errors(name: str) -> Iterator[None]:
    """Turn xarray's errors about what it cannot store into a SidrValueError for output ``name``."""
    try:
        yield
    except SidrError:
        raise
    except (TypeError, ValueError, NotImplementedError) as error:
        raise SidrValueError(
            f"the result cannot be stored in {name!r}: {str(error).rstrip('.')}; "
            "change or drop that part of it."
        ) from error


def _is_streamed(variable: xr.Variable) -> bool:
    """Return whether a variable is written chunk by chunk, and not at once with the metadata.

    That holds for lazy numbers and NumPy dates. Text and cftime dates are encoded from all their
    values at once.
    """
    return variable.chunks is not None and variable.size > 0 and variable.dtype.kind in "biufcMm"


def _refuse_missing_model_dates(name: Hashable, variable: xr.Variable) -> None:
    """Raise if some cftime dates are missing, since xarray would read each gap back as a date."""
    if variable.dtype.kind != "O":
        return
    missing = pd.isna(variable.values)
    known = variable.values[~missing]
    if missing.any() and known.size and hasattr(known[0], "calendar"):
        raise SidrValueError(
            f"{name!r} has missing dates in the {known[0].calendar} calendar, which xarray cannot "
            "read back from a file; fill the gaps, or compute it and save its to_dataframe()."
        )


def _in_utc(variable: xr.Variable) -> xr.Variable:
    """Return a shallow copy of a variable, with any dates in a time zone converted to plain UTC.

    CF has no named time zones, and reads a plain date as UTC.
    """
    if not isinstance(variable.dtype, pd.DatetimeTZDtype):
        return variable.copy(deep=False)
    dates = pd.DatetimeIndex(variable.data).tz_convert(None)
    return xr.Variable(variable.dims, dates.to_numpy(), variable.attrs)


def _placeholder(variable: xr.Variable) -> xr.Variable:
    """Return a lazy variable of the same shape, dtype and attributes, which is never computed."""
    empty = da.empty(variable.shape, dtype=variable.dtype.newbyteorder("="), chunks=-1)
    return xr.Variable(variable.dims, empty, dict(variable.attrs))


def _bounds_of(dataset: xr.Dataset) -> dict[Hashable, Hashable]:
    """Return the name of the bounds variable of each variable that has one in ``dataset``."""
    links = ((name, link) for name, v in dataset.variables.items() for link in bounds_links(v)[:1])
    return {name: link for name, link in links if link in dataset.variables}


def _reset_encoding(variable: xr.Variable, original: xr.Variable, is_label: bool) -> None:
    """Give ``variable`` a fresh encoding in place, keeping only the CF links of ``original``.

    The input's packing and chunking would corrupt or refuse the new values. ``is_label`` says that
    the variable is a coordinate or its bounds.
    """
    variable.encoding = {
        key: original.encoding[key]
        for key in _LINKS
        if key in original.encoding and key not in variable.attrs
    }
    _match_unpacked_values(variable, original.encoding)
    if is_label and variable.chunks is None and not variable.isnull().any():
        if "_FillValue" not in variable.attrs:
            variable.encoding["_FillValue"] = None  # CF forbids missing values in coordinates.
    elif variable.dtype.kind in "Mm" and variable.chunks is not None:
        unit = _UNITS[np.datetime_data(variable.dtype)[0]]
        since = " since 1970-01-01" if variable.dtype.kind == "M" else ""
        variable.encoding.update(units=unit + since, dtype="i8", _FillValue=np.iinfo("i8").min)


def _match_unpacked_values(variable: xr.Variable, encoding: dict) -> None:
    """Drop or cast attributes such as ``valid_range`` that described an input's stored numbers.

    The output stores the decoded values. ``encoding`` is that of the input.
    """
    if encoding.keys() & {"scale_factor", "add_offset", "_Unsigned"}:
        variable.attrs = {k: v for k, v in variable.attrs.items() if k not in VALID_RANGES}
    if variable.dtype.kind == "f" and encoding.get("dtype", variable.dtype) != variable.dtype:
        for key in variable.attrs.keys() & _TYPED:
            if (value := np.asarray(variable.attrs[key])).dtype.kind in "iuf":
                variable.attrs[key] = value.astype(variable.dtype)[()]


def _with_external_variables(attrs: dict, variables: dict[Hashable, xr.Variable]) -> dict:
    """Add the cell measures that ``variables`` name but lack to ``external_variables`` in attrs.

    CF requires that list, and a DataArray has no place for it. ``attrs`` is changed and returned.
    """
    links = (str((v.encoding | v.attrs).get("cell_measures", "")) for v in variables.values())
    absent = set(re.findall(r":\s*(\S+)", " ".join(links))) - variables.keys()
    listed = str(attrs.get("external_variables", "")).split()
    if unlisted := sorted(absent - set(listed)):
        attrs["external_variables"] = " ".join(listed + unlisted)
    return attrs


def _mend_links(variables: dict[Hashable, xr.Variable]) -> None:
    """Fix in place the CF attributes by which variables refer to each other, before writing.

    A ``bounds`` that names no variable is dropped. Bounds and grid mappings are kept from getting a
    ``coordinates`` attribute.
    """
    for variable in variables.values():
        for mapping in (variable.attrs, variable.encoding):
            # A DataArray names its bounds, but cannot carry them.
            if "bounds" in mapping and str(mapping["bounds"]) not in variables:
                del mapping["bounds"]
        links = {**variable.attrs, **variable.encoding}
        helpers = {str(links.get(key)) for key in ("bounds", "climatology", "grid_mapping")}
        for name in helpers & variables.keys():
            # Or xarray would list the scalar coordinates on it, as if it were data.
            variables[name].encoding["coordinates"] = None


def _shared_time_encoding(family: list[xr.Variable], encoding: dict) -> dict[str, object]:
    """Return the one encoding that CF requires for dates or durations and their bounds.

    ``family`` is a variable followed by its bounds, if it has any, and ``encoding`` is that of
    the input. For a variable of any other kind the result is empty.
    """
    first = family[0]
    has_dates = first.size and (
        first.dtype.kind == "M" or hasattr(first.values.flat[0], "calendar")
    )
    has_durations = all(variable.dtype.kind == "m" for variable in family)
    if not (has_dates or has_durations):
        return {}
    times = np.concatenate([variable.values.ravel() for variable in family])
    if has_dates:
        return _date_encoding(pd.unique(times), encoding)
    return {"units": xr.coders.CFTimedeltaCoder().encode(xr.Variable("span", times)).attrs["units"]}


def _date_encoding(dates: np.ndarray, encoding: dict) -> dict[str, object]:
    """Return the units, calendar and dtype that store ``dates`` exactly.

    The units are those in the input's ``encoding``, unless they would round a date.
    """
    coder = xr.coders.CFDatetimeCoder(use_cftime=dates.dtype.kind == "O")
    calendar = {"calendar": encoding["calendar"]} if "calendar" in encoding else {}
    exact = coder.encode(xr.Variable("date", dates, encoding=calendar))
    for units in (encoding.get("units"), exact.attrs["units"]):
        # Doubles are what every CF tool reads.
        trial = {**exact.attrs, "units": units, "dtype": np.dtype("f8")}
        original = xr.Variable("date", dates, encoding=trial)
        if units and coder.decode(coder.encode(original)).equals(original):
            return trial
    return {**exact.attrs, "dtype": exact.dtype}
