"""Reads ``DIM=LABEL`` and ``DIM=START..STOP``, whose meaning depends on the coordinate."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import pandas as pd
import xarray as xr

from dask_sidr.api import checks
from dask_sidr.cli.syntax import assignments, parse_value
from dask_sidr.errors import SidrValueError


def parse_region(texts: Iterable[str], option: str) -> dict[str, str | slice]:
    """Labels stay text here, since ``2020`` may be a year, a number or a station's name."""
    region = assignments(texts, option, "DIM=LABEL or DIM=START..STOP")
    return {dim: _span(text) if ".." in text else text for dim, text in region.items()}


def labelled(region: Mapping[str, Any], indexes: Mapping[Any, pd.Index]) -> dict[Any, Any]:
    """``region`` with numbers wherever the dimension has numbers, or no coordinate."""
    return {dim: _label(dim, text, indexes.get(dim)) for dim, text in region.items()}


def select(dataset: xr.Dataset, texts: Iterable[str]) -> xr.Dataset:
    """Apply ``--sel``."""
    region = parse_region(texts, "--sel")
    for dim in region.keys() - set(dataset.dims):
        raise SidrValueError(
            f"--sel names the unknown dimension {dim!r}{checks.suggestion(dim, dataset.dims)}; "
            f"the input has {checks.listed(dataset.dims)}."
        )
    for dim, label in labelled(region, dataset.indexes).items():
        dataset = _select_along(dataset, dim, label)
    return dataset


def _span(text: str) -> slice:
    start, _, stop = text.partition("..")
    return slice(start.strip() or None, stop.strip() or None)


def _label(dim: str, text: Any, index: pd.Index | None) -> Any:
    if isinstance(text, slice):
        return slice(_label(dim, text.start, index), _label(dim, text.stop, index))
    if text is None:
        return None
    if isinstance(index, pd.DatetimeIndex | xr.CFTimeIndex):
        # pandas would guess at the order of day and month.
        if not re.match(r"\d{4}", text):
            raise SidrValueError(
                f"{dim!r} holds dates; write {text!r} as YYYY-MM-DD, YYYY-MM or YYYY."
            )
    elif index is None or index.dtype.kind in "iuf":
        number = parse_value(text)
        if index is not None and type(number) not in (int, float):
            raise SidrValueError(
                f"{dim!r} holds numbers, and {text!r} is not one; write a number or START..STOP."
            )
        return number
    return text


def _select_along(dataset: xr.Dataset, dim: str, label: Any) -> xr.Dataset:
    index = dataset.indexes.get(dim, pd.RangeIndex(dataset.sizes[dim]))
    ways = [label]
    if isinstance(label, slice) and index.is_monotonic_decreasing:
        ways.append(slice(label.stop, label.start))
    for way in ways:
        with suppress(LookupError, ValueError, TypeError):
            if (chosen := dataset.sel({dim: way})).sizes.get(dim, 1):
                return chosen
    span = f"runs from {index[0]} to {index[-1]}" if len(index) else "is empty"
    ends = (label.start, label.stop) if isinstance(label, slice) else (label,)
    typed = "..".join("" if end is None else str(end) for end in ends)
    raise SidrValueError(
        f"--sel {dim}={typed} matches nothing, since {dim!r} {span}; give one of its labels or a "
        "range START..STOP."
    )
