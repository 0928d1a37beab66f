"""Selects a range of longitudes, whether the file and the user count from 0 or from -180."""

import numpy as np
import pandas as pd
import xarray as xr

_RANGES = ("valid_range", "valid_min", "valid_max", "actual_range")


def cells_between(
    stored: np.ndarray, start: float, stop: float, grid: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indexes of the ``stored`` longitudes from ``start`` east to ``stop``, and shifts.

    The shifts are the degrees to add to each chosen longitude. If ``grid`` is true, the cells are
    put in order across the meridian where the longitudes wrap, and shifted by multiples of 360 to
    stay monotonic. Scattered points keep their order, and have shifts of 0.
    """
    index = pd.Index(stored.astype("f8"))
    descending = len(index) > 1 and index.is_monotonic_decreasing
    start, stop = _eastwards(index, start, stop, descending)
    slack = 360 * float(np.finfo(stored.dtype if stored.dtype.kind == "f" else "f8").eps)
    degrees = index.to_numpy()
    inside = (start - slack <= degrees) & (degrees <= stop + slack)
    shifts = np.where(inside, 0, 360 * np.ceil((start - slack - degrees) / 360))
    cells = np.flatnonzero(degrees + shifts <= stop + slack)
    if not grid:
        return cells, np.zeros(cells.size)
    # Some grids repeat their first meridian at their end.
    repeated = np.isin((degrees + shifts).round(4), degrees[inside].round(4)) & ~inside
    cells = cells[~repeated[cells]]
    cells = cells[np.argsort((degrees + shifts)[cells], kind="stable")][:: -1 if descending else 1]
    shifts = shifts[cells]
    if len(set(shifts)) < 2:
        return cells, np.zeros(cells.size)
    return cells, shifts - 360 * (stop > 360)


def _eastwards(index: pd.Index, start: float, stop: float, descending: bool) -> tuple[float, float]:
    """Return a range of longitudes as its western and eastern end, for the coordinate ``index``.

    If ``start`` exceeds ``stop``, the range normally wraps round the globe, and ``stop`` is raised
    by multiples of 360. On ``descending`` longitudes the ends are swapped instead, and on a
    regional grid that holds both they stay, and so select nothing.
    """
    if start <= stop:
        return start, stop
    west, east = index.min(), index.max()
    lowest, highest = (-180, 180) if west < 0 and east <= 180 else (min(west, 0), max(east, 360))
    if descending and lowest <= stop and start <= highest:
        return stop, start
    # On a regional grid this would be its two edges, and is more likely a slip.
    if east - west <= 180 and west <= stop and start <= east:
        return start, stop
    return start, stop + 360 * np.ceil((start - stop) / 360)


def shifted(dataset: xr.Dataset, name: str, shifts: np.ndarray) -> xr.Dataset:
    """Return the dataset with ``shifts`` degrees added to the longitude ``name`` and its bounds."""
    if not shifts.any():
        return dataset
    longitude = dataset.variables[name]
    turns = xr.Variable(longitude.dims, shifts.astype("i2"))
    bounds = longitude.attrs.get("bounds", longitude.encoding.get("bounds"))
    for key in {name, bounds}.intersection(dataset.variables):
        old = dataset.variables[key]
        new = old.to_base_variable().compute() + turns
        new.attrs = {k: v for k, v in old.attrs.items() if k not in _RANGES}
        new.encoding = {k: v for k, v in old.encoding.items() if k == "bounds"}
        dataset = dataset.assign({key: new})
    return dataset
