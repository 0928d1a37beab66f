"""Reads ``DIM=LABEL`` and ``DIM=START..STOP``, whose meaning depends on the coordinate."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr import checks
from dask_sidr.cli import longitudes
from dask_sidr.cli.syntax import assignments, parse_value
from dask_sidr.errors import SidrValueError
from dask_sidr.labels.directions import is_longitude

Region = Mapping[str, str | slice]

_ZONED = re.compile(r".*[T ]\d[\d:.]* ?(Z|UTC|[+-]\d\d(:?\d\d)?)", re.IGNORECASE)
_TIME_UNITS = ("days", "hours", "minutes", "seconds")


def parse_region(texts: Iterable[str], option: str) -> dict[str, str | slice]:
    """Labels stay text here, since ``2020`` may be a year, a number or a station's name."""
    region = assignments(texts, option, "DIM=LABEL or DIM=START..STOP")
    return {dim: _span(text) if ".." in text else text for dim, text in region.items()}


def axes(dataset: xr.Dataset) -> list[Any]:
    """What a region can name: dimensions, and the coordinates that lie along one."""
    along = [name for name, coordinate in dataset.coords.items() if coordinate.ndim == 1]
    return list(dict.fromkeys([*dataset.dims, *along]))


def check_names(region: Region, datasets: Iterable[xr.Dataset], option: str, owner: str) -> None:
    known = list(dict.fromkeys(name for dataset in datasets for name in axes(dataset)))
    for name in region.keys() - set(known):
        raise SidrValueError(
            f"{option} names the unknown dimension {name!r}{checks.suggestion(name, known)}; "
            f"the {owner} has {checks.listed(known)}."
        )


def select(dataset: xr.Dataset, region: Region) -> xr.Dataset:
    """Apply those parts of ``--sel`` that name something in this dataset."""
    for name in [name for name in region if name in axes(dataset)]:
        if name not in axes(dataset):
            raise SidrValueError(
                f"--sel names {name!r}, whose dimension another --sel has cut to one label; "
                "give only one of them."
            )
        cells, shifts = _find(dataset, name, region[name], "--sel")
        chosen = dataset.isel({dataset[name].dims[0]: _as_slice(cells)})
        dataset = longitudes.shifted(chosen, name, shifts)
    return dataset


def labelled(region: Region, datasets: Collection[xr.Dataset], option: str) -> list[dict]:
    """``region`` as a job takes it: by dimension and in stored labels, for each node it touches."""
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
    """Return ``region`` as ``anomaly`` takes it."""
    check_names(region, datasets, "baseline", "input")
    found: dict[str, object] = {}
    for name, text in region.items():
        dataset = next(each for each in datasets if name in axes(each))
        cells, _ = _find(dataset, name, text, "baseline")
        coordinate = dataset[name].compute()
        index = coordinate.to_index()
        in_order = index.is_monotonic_increasing or index.is_monotonic_decreasing
        if is_longitude(name, coordinate.variable) or not in_order:
            found[name] = index[cells.ravel()].tolist()
        else:  # The ends serve every node of a tree, whatever its own labels.
            ends = _ends(name, text, coordinate)
            found[name] = slice(*ends) if isinstance(text, slice) else ends[0]
    return found


def _by_dimension(region: Region, dataset: xr.Dataset, option: str) -> dict:
    found = {}
    for name in [name for name in region if name in axes(dataset)]:
        cells, _ = _find(dataset, name, region[name], option)
        dim = dataset[name].dims[0]
        index = dataset.indexes.get(dim)
        if index is None or index.is_unique:
            found[dim] = (cells if index is None else index[cells.ravel()]).tolist()
        else:  # xarray looks up no list in such an index.
            found[dim] = slice(index[cells.min()], index[cells.max()])
    return found


def _span(text: str) -> slice:
    start, _, stop = text.partition("..")
    return slice(start.strip() or None, stop.strip() or None)


def _as_slice(cells: np.ndarray) -> Any:
    """A slice of the input is read in place, while a list goes through Dask's chunks."""
    if cells.ndim and (np.diff(cells) == 1).all():
        return slice(int(cells[0]), int(cells[-1]) + 1)
    return cells


def _find(dataset: xr.Dataset, name: str, text: Any, option: str) -> tuple[np.ndarray, np.ndarray]:
    """The positions that match, 0-d for one label, and the degrees to add to longitudes."""
    coordinate = dataset[name].compute()
    index = coordinate.to_index()
    texts = (text.start, text.stop) if isinstance(text, slice) else (text,)
    ends = _ends(name, text, coordinate)
    monotonic = index.is_monotonic_increasing or index.is_monotonic_decreasing
    shifts = np.zeros(0)
    if name in dataset.coords and is_longitude(name, coordinate.variable) and None not in ends:
        grid = monotonic or name in dataset.dims
        cells, shifts = longitudes.cells_between(coordinate.values, ends[0], ends[-1], grid)
        cells = cells.squeeze() if len(ends) == 1 else cells
    elif len(ends) == 2 and not monotonic and name not in dataset.dims:
        cells = _cells_in_range(index, *ends)
    else:
        labels = index if name in dataset.coords else None
        cells = _cells(len(index), labels, slice(*ends) if len(ends) == 2 else ends[0])
    if not cells.size:
        span = f"runs from {index[0]} to {index[-1]}" if len(index) else "is empty"
        raise SidrValueError(
            f"{option} {name}={'..'.join(end or '' for end in texts)} matches nothing, since "
            f"{name!r} {span}; give one of its labels or a range START..STOP."
        )
    return cells, shifts


def _ends(name: str, text: str | slice, coordinate: xr.DataArray) -> list:
    """Return one label, or the two ends of a range, in the coordinate's own kind of value."""
    texts = (text.start, text.stop) if isinstance(text, slice) else (text,)
    index, units = coordinate.to_index(), coordinate.attrs.get("units")
    return [end and _label(name, end, index, units) for end in texts]


def _cells(size: int, index: pd.Index | None, label: Any) -> np.ndarray:
    axis = xr.DataArray(np.arange(size), None if index is None else {"x": index.rename("x")}, "x")
    ways = [label]
    if isinstance(label, slice) and index is not None and index.is_monotonic_decreasing:
        ways.append(slice(label.stop, label.start))
    for way in ways:
        with suppress(LookupError, ValueError, TypeError):
            if (cells := axis.sel(x=way).values).size:
                return cells
    return np.zeros(0, int)


def _cells_in_range(index: pd.Index, start: Any, stop: Any) -> np.ndarray:
    """For a coordinate in no order, such as the heights of stations."""
    known = np.flatnonzero(index.notna())
    order = known[index[known].argsort()]
    return np.sort(order[_cells(order.size, index[order], slice(start, stop))])


def _label(name: str, text: str, index: pd.Index, units: object) -> Any:
    if isinstance(index, pd.DatetimeIndex | xr.CFTimeIndex):
        return _date(name, text)
    if isinstance(index, pd.TimedeltaIndex):
        return _duration(name, text)
    if index.dtype.kind not in "iuf":
        return text
    number = parse_value(text)
    if type(number) in (int, float):
        return number
    if str(units) in _TIME_UNITS:
        return _duration(name, text) / pd.Timedelta(f"1 {units}")
    raise SidrValueError(
        f"{name!r} holds numbers, and {text!r} is not one; write a number or START..STOP."
    )


def _date(name: str, text: str) -> str:
    with suppress(ValueError):
        # pandas would guess at the order of day and month.
        if re.match(r"\d{4}", text):
            if not _ZONED.fullmatch(text):
                return text
            return pd.Timestamp(text.upper()).tz_convert(None).isoformat()  # Files hold UTC.
    raise SidrValueError(f"{name!r} holds dates; write {text!r} as YYYY-MM-DD, YYYY-MM or YYYY.")


def _duration(name: str, text: str) -> pd.Timedelta:
    # As text, pandas would take "1D" for all of the second day, and "6" for nanoseconds.
    with suppress(ValueError):
        if isinstance(number := parse_value(text), str) or number == 0:
            return pd.Timedelta(re.sub(r"(?<=\d)d\b", "D", text.replace("H", "h")))
    raise SidrValueError(
        f"{name!r} holds durations; write {text!r} with its unit, as in 30min, 6h or 1D."
    )
