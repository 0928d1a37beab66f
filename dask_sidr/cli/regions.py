"""Parses and applies *regions*: ``DIM=LABEL`` and ``DIM=START..STOP``, as in ``--sel``."""

import re
from collections.abc import Collection, Hashable, Iterable, Mapping
from contextlib import suppress

import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr import checks
from dask_sidr.cli import longitudes
from dask_sidr.cli.syntax import assignments, parse_value
from dask_sidr.errors import SidrValueError
from dask_sidr.inspection import is_longitude
from dask_sidr.labels.matching import positions_of

# For each dimension, one label or the two ends of a range, as text. An open end is empty.
Region = Mapping[str, list[str]]

_ZONED = re.compile(r".*[T ]\d[\d:.]* ?(Z|UTC|[+-]\d\d(:?\d\d)?)", re.IGNORECASE)
_TIME_UNITS = ("days", "hours", "minutes", "seconds")


def parse_region(texts: Iterable[str], option: str) -> Region:
    """Parse ``DIM=LABEL`` and ``DIM=START..STOP`` into a list of one or two labels by dimension.

    Labels stay text here, since ``2020`` may be a year, a number or a station's name. ``option`` is
    the command-line option's name, for errors.
    """
    region = assignments(texts, option, "DIM=LABEL or DIM=START..STOP")
    return {dim: [end.strip() for end in text.split("..", 1)] for dim, text in region.items()}


def _selectable(dataset: xr.Dataset) -> list[Hashable]:
    """Return the names that ``--sel`` can select by: a dataset's dimensions and 1-d coordinates."""
    along = [name for name, coordinate in dataset.coords.items() if coordinate.ndim == 1]
    return list(dict.fromkeys([*dataset.dims, *along]))


def check_names(region: Region, datasets: Iterable[xr.Dataset], option: str, owner: str) -> None:
    """Raise if the selection ``region`` names a dimension or coordinate that no dataset has.

    The message names the command-line ``option``, and calls the datasets ``owner``, such as
    "input".
    """
    known = list(dict.fromkeys(name for dataset in datasets for name in _selectable(dataset)))
    for name in region.keys() - set(known):
        raise SidrValueError(
            f"{option} names the unknown dimension {name!r}{checks.suggestion(name, known)}; "
            f"the {owner} has {checks.listed(known)}."
        )


def select(dataset: xr.Dataset, region: Region) -> xr.Dataset:
    """Return the part of a dataset that the labels and ranges of ``--sel`` in ``region`` select.

    Names that the dataset lacks are ignored. Longitudes are shifted if their range wraps round.
    """
    for name in [name for name in region if name in _selectable(dataset)]:
        if name not in _selectable(dataset):
            raise SidrValueError(
                f"--sel names {name!r}, whose dimension another --sel has cut to one label; "
                "give only one of them."
            )
        cells, shifts = _find_cells(dataset, name, region[name], "--sel")
        chosen = dataset.isel({dataset[name].dims[0]: _as_slice(cells)})
        dataset = longitudes.shifted(chosen, name, shifts)
    return dataset


def labelled(region: Region, datasets: Collection[xr.Dataset], option: str) -> list[dict]:
    """Convert a command-line selection to coordinate labels, as a job's ``first=`` takes them.

    Return a dict of labels by dimension for each dataset that ``region`` matches. If none does,
    raise an error that names the command-line ``option``.
    """
    check_names(region, datasets, option, "result")
    found, refusals = [], []
    for dataset in datasets:
        try:
            found.append(_by_dimension(region, dataset, option))
        except SidrValueError as refusal:
            refusals.append(refusal)
    if refusals and not any(found):
        raise refusals[0]
    return list(filter(None, found))


def baseline(region: Region, datasets: Collection[xr.Dataset]) -> dict[str, object]:
    """Convert a command-line selection to the labels and slices of ``anomaly``'s ``baseline``.

    The text in ``region`` is read as labels of the coordinates of ``datasets``.
    """
    check_names(region, datasets, "baseline", "input")
    found: dict[str, object] = {}
    for name, texts in region.items():
        dataset = next(each for each in datasets if name in _selectable(each))
        cells, _ = _find_cells(dataset, name, texts, "baseline")
        index = dataset[name].compute().to_index()
        if is_longitude(name, dataset[name].variable) or not _is_sorted(index):
            found[name] = index[cells.ravel()].tolist()
        else:  # The ends serve every node of a tree, whatever its own labels.
            ends = [_parse_label(dataset[name], text, index) for text in texts]
            found[name] = slice(*ends) if len(ends) == 2 else ends[0]
    return found


def _by_dimension(region: Region, dataset: xr.Dataset, option: str) -> dict:
    """Return a dataset's labels that the command-line selection ``region`` matches, by dimension.

    A dimension without an index gives positions, and one with repeated labels gives a slice.
    ``option`` is the command-line option's name, for errors.
    """
    found = {}
    for name in [name for name in region if name in _selectable(dataset)]:
        cells, _ = _find_cells(dataset, name, region[name], option)
        dim = dataset[name].dims[0]
        index = dataset.indexes.get(dim)
        if index is None or index.is_unique:
            found[dim] = (cells if index is None else index[cells.ravel()]).tolist()
        else:  # xarray looks up no list in such an index.
            found[dim] = slice(index[cells.min()], index[cells.max()])
    return found


def _as_slice(cells: np.ndarray) -> np.ndarray | slice:
    """Return consecutive positions as a slice, and any others as they are.

    A query reads a slice straight from the file, while a list goes through Dask's chunks.
    """
    if cells.ndim and (np.diff(cells) == 1).all():
        return slice(int(cells[0]), int(cells[-1]) + 1)
    return cells


def _find_cells(
    dataset: xr.Dataset, name: str, texts: list[str], option: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indexes along the coordinate ``name`` that a typed label or range selects.

    ``texts`` is that label, or the range's two ends. One label gives a 0-d array, which drops the
    dimension. A second array has the degrees to add to each chosen longitude, and is empty for
    other coordinates. No match is an error that names the command-line ``option``.
    """
    coordinate = dataset[name].compute()
    index = coordinate.to_index()
    ends: list = [_parse_label(coordinate, text, index) for text in texts]
    is_grid = name in dataset.dims or _is_sorted(index)
    shifts = np.zeros(0)
    if name in dataset.coords and is_longitude(name, coordinate.variable) and None not in ends:
        cells, shifts = longitudes.cells_between(coordinate.values, ends[0], ends[-1], is_grid)
        cells = cells.squeeze() if len(ends) == 1 else cells
    elif len(ends) == 2 and not is_grid:
        cells = _cells_in_range(index, *ends)
    else:
        labels = index if name in dataset.coords else len(index)
        cells = positions_of(labels, slice(*ends) if len(ends) == 2 else ends[0])
    if not cells.size:
        span = f"runs from {index[0]} to {index[-1]}" if len(index) else "is empty"
        raise SidrValueError(
            f"{option} {name}={'..'.join(texts)} matches nothing, since "
            f"{name!r} {span}; give one of its labels or a range START..STOP."
        )
    return cells, shifts


def _is_sorted(index: pd.Index) -> bool:
    """Return whether labels ascend or descend."""
    return index.is_monotonic_increasing or index.is_monotonic_decreasing


def _cells_in_range(index: pd.Index, start: object, stop: object) -> np.ndarray:
    """Return the positions with labels from ``start`` to ``stop``, in an unsorted coordinate."""
    known = np.flatnonzero(index.notna())
    order = known[index[known].argsort()]
    return np.sort(order[positions_of(index[order], slice(start, stop))])


def _parse_label(coordinate: xr.DataArray, text: str, index: pd.Index) -> object:
    """Convert text to a date, a duration or a number, whichever a coordinate's ``index`` holds.

    Empty text gives None. A number with units of time may be typed as a duration, such as ``6h``.
    """
    name, units = str(coordinate.name), coordinate.attrs.get("units")
    if not text:
        return None
    if isinstance(index, pd.DatetimeIndex | xr.CFTimeIndex):
        return _parse_date(name, text)
    if isinstance(index, pd.TimedeltaIndex):
        return _parse_duration(name, text)
    if index.dtype.kind not in "iuf":
        return text
    number = parse_value(text)
    if type(number) in (int, float):
        return number
    if str(units) in _TIME_UNITS:
        return _parse_duration(name, text) / pd.Timedelta(f"1 {units}")
    raise SidrValueError(
        f"{name!r} holds numbers, and {text!r} is not one; write a number or START..STOP."
    )


def _parse_date(name: str, text: str) -> str:
    """Check that a typed date begins with its year, and return it as text, in UTC if it has a zone.

    ``name`` is the coordinate's, for the error.
    """
    with suppress(ValueError):
        # pandas would guess at the order of day and month.
        if re.match(r"\d{4}", text):
            if not _ZONED.fullmatch(text):
                return text
            return pd.Timestamp(text.upper()).tz_convert(None).isoformat()  # Files hold UTC.
    raise SidrValueError(f"{name!r} holds dates; write {text!r} as YYYY-MM-DD, YYYY-MM or YYYY.")


def _parse_duration(name: str, text: str) -> pd.Timedelta:
    """Parse a duration such as ``6h``, refusing any number but 0 that has no unit.

    ``name`` is the coordinate's, for the error.
    """
    # As text, pandas would take "1D" for all of the second day, and "6" for nanoseconds.
    with suppress(ValueError):
        if isinstance(number := parse_value(text), str) or number == 0:
            return pd.Timedelta(re.sub(r"(?<=\d)d\b", "D", text.replace("H", "h")))
    raise SidrValueError(
        f"{name!r} holds durations; write {text!r} with its unit, as in 30min, 6h or 1D."
    )
