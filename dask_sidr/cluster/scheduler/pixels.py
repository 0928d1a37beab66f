"""Divides an axis of a result into the pixels of the live page, and says where each one lies.

A *pixel* is a range of neighbouring cells, all of which it stands for.
"""

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

MAP_PIXELS, LINE_PIXELS = 200, 1000
"""How many pixels an evenly spaced axis has at most, along a side of a map and along a line."""
# A dimension runs north, or east, if it has this share of the change from cell to cell.
_CLEAR_SHARE = 0.2


class Geography(NamedTuple):
    """The latitudes and longitudes of one cell in each pixel of a grid, by row and column."""

    dims: tuple[Hashable, ...]
    # How many cells lie between two of those, along each dimension.
    steps: Mapping[Hashable, int]
    latitude: xr.Variable
    longitude: xr.Variable
    # For each dimension, 1 if it runs north (or east), -1 if the other way, and 0 if neither.
    north: Mapping[Hashable, int]
    east: Mapping[Hashable, int]

    @classmethod
    def of(cls, lat: xr.Variable, lon: xr.Variable, steps: Mapping[Hashable, int]) -> Self:
        """Describe a grid with 2-D latitudes and longitudes, so that it can be drawn north up.

        This finds which way each dimension runs, and makes the one that runs north the rows.
        ``lat`` and ``lon`` are samples, one for every ``steps`` cells along each dimension.
        """
        north, east = _trends(lat), _trends(lon)
        dims = lat.dims[::-1] if abs(north[lat.dims[1]]) > 0.5 else lat.dims
        signs = (
            {dim: int(np.sign(share)) * (abs(share) > _CLEAR_SHARE) for dim, share in each.items()}
            for each in (north, east)
        )
        return cls(dims, steps, lat, lon, *signs)

    def at(self, cells: Mapping[Hashable, np.ndarray]) -> dict[str, list[float | None]]:
        """Return the approximate latitudes and longitudes of some cells of a grid, as flat lists.

        ``cells`` has positions along each dimension, and every combination of them is looked up in
        the nearest sample. An unknown angle is None.
        """
        near = {dim: positions // self.steps[dim] for dim, positions in cells.items()}
        both = {"latitude": self.latitude, "longitude": self.longitude}
        values = {name: v.isel(near).transpose(*cells).values.ravel() for name, v in both.items()}
        return {
            name: [angle if math.isfinite(angle) else None for angle in angles.round(4).tolist()]
            for name, angles in values.items()
        }


def _trends(angles: xr.Variable) -> dict[Hashable, float]:
    """Return how much of the change in 2-D latitudes or longitudes runs along each dimension.

    Each share is the median step from cell to cell, over the sum of the dimensions' median absolute
    steps. It is negative if the angles fall.
    """
    changes = {}
    for a, dim in enumerate(angles.dims):
        turns = (np.diff(angles.values, axis=a) + 180) % 360 - 180
        changes[dim] = known if (known := turns[np.isfinite(turns)]).size else np.zeros(1)
    total = sum(np.median(abs(each)) for each in changes.values()) or 1
    return {dim: float(np.median(each) / total) for dim, each in changes.items()}


class Captions(NamedTuple):
    """What the live page says about a job.

    ``about`` is sent to the browser as JSON. ``grids`` has the geography of each variable.
    """

    about: dict[str, object]
    grids: Mapping[Hashable, Geography | None]


class Pixels(NamedTuple):
    """How one axis of a result is divided into pixels, for the picture on a job's web page."""

    # The position of each pixel's first cell, and then the length of the axis.
    starts: np.ndarray
    # Where the first and the last cell of each pixel lie along the axis, between 0 and 1.
    places: np.ndarray
    # The labels of those two cells.
    texts: list[list[str]]
    # 1 if the labels rise, -1 if they fall, and 0 if there are none or they have no order.
    direction: int

    @classmethod
    def along(cls, labels: pd.Index | int, most: int) -> Self:
        """Divide an axis, given by its labels or its length, into about ``most`` pixels at most.

        Pixels have equally many cells, but one also ends before a jump in the labels, so that it
        lies on one side of the jump.
        """
        length = labels if isinstance(labels, int) else len(labels)
        offsets, direction = _offsets(labels, length)
        gaps = np.diff(offsets) if length > 1 else np.ones(1)
        places = (offsets + gaps[0] / 2) / (offsets[-1] + (gaps[0] + gaps[-1]) / 2)
        jumps = np.flatnonzero(np.diff(places) > 1.5 / most) + 1
        starts = np.union1d(np.arange(0, length, math.ceil(length / most)), [*jumps, length])
        ends = np.stack([starts[:-1], starts[1:] - 1])
        texts = texts_of(labels, ends.ravel())
        return cls(
            starts, places[ends], [texts[: ends.shape[1]], texts[ends.shape[1] :]], direction
        )


def _offsets(labels: pd.Index | int, length: int) -> tuple[np.ndarray, int]:
    """Return each label's distance from the first, and 1 if the labels rise or -1 if they fall.

    Unless the labels are numbers or times in strict order, the cells are taken to be evenly spaced,
    and the direction is 0.
    """
    if length > 1 and not isinstance(labels, int):
        steps = np.zeros(1)
        if isinstance(labels, xr.CFTimeIndex):
            steps = np.diff(labels.values).astype("m8[us]").astype(float)
        elif isinstance(labels, pd.DatetimeIndex | pd.TimedeltaIndex) and not labels.hasnans:
            steps = np.diff(labels.asi8.astype(float))
        elif labels.dtype.kind in "iuf":
            steps = np.diff(labels.to_numpy(float))
        if np.isfinite(steps).all() and ((steps > 0).all() or (steps < 0).all()):
            return np.cumsum(np.append(0, abs(steps))), int(np.sign(steps[0]))
    return np.arange(length, dtype=float), 0


def texts_of(labels: pd.Index | int, positions: np.ndarray) -> list[str]:
    """Return the labels at some positions as short text, or the positions if there are none.

    Numbers get as many decimals as tell them apart.
    """
    if isinstance(labels, int):
        return list(map(str, positions.tolist()))
    picked = labels[positions]
    if picked.dtype.kind != "f":
        return [str(label).removesuffix(" 00:00:00")[:80] for label in picked]
    numbers = picked.to_numpy()
    for decimals in range(4, 40):
        texts = [np.format_float_positional(number, decimals, trim="-") for number in numbers]
        if len(set(texts)) >= len(np.unique(numbers)):
            break
    return texts
