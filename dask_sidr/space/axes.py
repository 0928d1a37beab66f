"""Describes the cells along one axis of a rectilinear grid, and weighs them for new positions."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dask_sidr.errors import SidrValueError
from dask_sidr.planner.groups import spread


class GridAxis(NamedTuple):
    """The centres and edges of a rectilinear grid's cells along one axis, in ascending order.

    Longitudes are unwrapped, so that they have no jump of 360 degrees.
    """

    name: Hashable
    # "latitude", "longitude" or "length".
    kind: str
    # The position at which each cell is stored.
    order: np.ndarray
    centres: np.ndarray
    # The two edges of each cell, or None for a single cell without bounds.
    bounds: np.ndarray | None
    # Whether the cells go all the way round the globe.
    closed: bool
    # The distance within which two coordinates differ only by rounding.
    slack: float

    @property
    def labels(self) -> np.ndarray:
        """Return the coordinates of the cells' centres in the dataset's own order, not sorted."""
        return self.centres[np.argsort(self.order)]

    def edges(self, once: bool = True) -> np.ndarray:
        """Return the lower and upper edge of each cell, as an (n, 2) array in ascending order.

        With ``once``, longitudes are clipped to 360 degrees from the first edge, so that no
        meridian is covered twice. Raise if the axis has one cell and no bounds.
        """
        if self.bounds is None:
            raise SidrValueError(
                f"{self.name!r} has one cell and no bounds, so its width is unknown; pass a "
                "Dataset that holds the bounds."
            )
        if once and self.kind == "longitude":
            return np.minimum(self.bounds, self.bounds[0, 0] + 360)
        return self.bounds

    def measure(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Return the sizes of intervals along this axis, whose product over two axes is an area.

        Latitudes give differences of sines and longitudes radians, so that on a sphere the area is
        in steradians. Other coordinates give ``high - low``.
        """
        if self.kind == "latitude":
            return np.sin(np.radians(high)) - np.sin(np.radians(low))
        return np.radians(high - low) if self.kind == "longitude" else high - low

    def turned(self, points: np.ndarray, start: float) -> np.ndarray:
        """Wrap ``points`` into the 360 degrees from ``start``, if this axis is a longitude.

        On any other axis they are returned as they are.
        """
        if self.kind != "longitude":
            return points
        return points - 360 * np.floor((points - start + self.slack) / 360)


class Neighbours(NamedTuple):
    """For each point to interpolate at, the indexes of the source cells it uses, and weights."""

    cells: np.ndarray
    shares: np.ndarray

    def matrix(self, n_cells: int) -> sparse.csr_array:
        """Return the interpolation weights as a sparse matrix of target points by source cells."""
        points, which = np.nonzero(self.shares)
        entries = self.shares[points, which], (points, self.cells[points, which])
        return sparse.csr_array(entries, shape=(len(self.cells), n_cells))


def axis_of(name: Hashable, kind: str, labels: np.ndarray, bounds: np.ndarray | None) -> GridAxis:
    """Return the sorted centres and edges of the cells along the coordinate ``name``.

    ``labels`` are the centres, and ``kind`` is "latitude", "longitude" or "length". Without
    ``bounds``, cells meet halfway between their centres. Raise if the centres or bounds are
    unusable, as when they are missing or centres repeat.
    """
    if not labels.size or not np.isfinite(labels).all():
        raise SidrValueError(f"the coordinate {name!r} is empty or has missing values.")
    if kind == "latitude" and np.abs(labels).max() > 90.001:
        raise SidrValueError(f"the latitudes {name!r} must be in degrees from -90 to 90.")
    centres = _without_seam(labels) if kind == "longitude" else labels
    order = np.argsort(centres)
    centres = centres[order]
    steps = np.diff(centres)
    if not steps.all():
        raise SidrValueError(f"the coordinate {name!r} repeats a value; drop the duplicates.")
    single = (labels == labels.astype("f4")).all()
    slack = np.abs(centres).max() * (2.0**-23 if single else 1e-11)
    slack = min(slack, steps.min(initial=np.inf) / 100)
    gap = centres[0] + 360 - centres[-1]
    closed = kind == "longitude" and steps.size > 0 and gap < 1.5 * max(steps[0], steps[-1])
    if bounds is not None:
        if bounds.shape != (labels.size, 2) or not np.isfinite(bounds).all():
            raise SidrValueError(f"the bounds of {name!r} must be two numbers for each cell.")
        bounds = bounds[order]
        if kind == "longitude":
            bounds = bounds + 360 * np.round((centres[:, None] - bounds) / 360)
        bounds = np.sort(bounds, axis=1)
        closed = kind == "longitude" and np.ptp(bounds) > 360 - 1e-3
    elif steps.size:
        ends = np.array([gap, gap]) if closed and gap > slack else steps[[0, -1]]
        outer = centres[[0, -1]] + ends * [-0.5, 0.5]
        if kind == "latitude":  # The last row of a Gaussian grid is wider, and reaches the pole.
            outer = np.where(90 - outer * [-1, 1] < 0.4 * ends, [-90, 90], outer)
        edges = np.r_[outer[0], centres[:-1] + steps / 2, outer[1]]
        bounds = np.stack([edges[:-1], edges[1:]], axis=1)
    if bounds is not None and kind == "latitude":
        bounds = bounds.clip(-90, 90)
    return GridAxis(name, kind, order, centres, bounds, bool(closed), float(slack))


def overlaps(source: GridAxis, target: GridAxis) -> sparse.csr_array:
    """Return the weights of conservative regridding along one axis, as a sparse matrix.

    Each entry is the share of a target cell (row) that a source cell (column) covers.
    """
    old, new = source.edges(), target.edges(once=False)
    sizes, cells = target.measure(*new.T), source.order
    if source.kind == "longitude":
        new = new + (source.turned(new[:, 0], old[0, 0]) - new[:, 0])[:, None]
        old, cells = np.concatenate([old, old + 360]), np.tile(cells, 2)
    first = np.searchsorted(np.maximum.accumulate(old[:, 1]), new[:, 0], side="right")
    counts = (np.searchsorted(old[:, 0], new[:, 1]) - first).clip(0)
    rows = np.repeat(np.arange(len(new)), counts)
    columns = spread(first, counts)
    low = np.maximum(old[columns, 0], new[rows, 0])
    high = np.minimum(old[columns, 1], new[rows, 1])
    # A sliver that rounding left would give a value to a cell that has none.
    real = high - low > max(source.slack, target.slack)
    rows, columns = rows[real], columns[real]
    shares = source.measure(low[real], high[real]) / sizes[rows]
    shape = target.order.size, source.order.size
    return sparse.csr_array((shares, (target.order[rows], cells[columns])), shape=shape)


def linear(source: GridAxis, points: np.ndarray, slack: float, polar: bool) -> Neighbours:
    """Return the two source cells around each point, with their weights in linear interpolation.

    A point more than the distance ``slack`` beyond the outer centres has weights of 0. With
    ``polar``, a row of cells that reaches a pole also serves the points between it and the pole.
    """
    centres, cells, slack = source.centres, source.order, max(slack, source.slack)
    points = source._replace(slack=slack).turned(points, centres[0])
    if source.closed and centres[-1] < centres[0] + 360:
        centres, cells = np.append(centres, centres[0] + 360), np.append(cells, cells[0])
    ends = centres[[0, -1]]
    if polar and source.kind == "latitude" and source.bounds is not None:
        outer = source.bounds[[0, -1], [0, 1]]
        ends = np.where(np.abs(outer) >= 90 - slack, outer, ends)
    inside = (ends[0] - slack <= points) & (points <= ends[1] + slack)
    places = np.interp(np.where(inside, points, centres[0]), centres, np.arange(centres.size))
    closest = np.rint(places).astype(int)
    places = np.where(np.abs(centres[closest] - points) <= slack, closest, places)
    below = places.astype(int)
    pairs = np.stack([below, np.minimum(below + 1, centres.size - 1)], axis=1)
    shares = np.stack([1 - (places - below), places - below], axis=1)
    return Neighbours(cells[pairs], shares * inside[:, None])


def nearest(source: GridAxis, points: np.ndarray, slack: float, polar: bool) -> Neighbours:
    """Return the source cell whose centre is closest to each point along one axis, with weight 1.

    A point more than the distance ``slack`` outside all cells has the weight 0. ``polar`` is not
    used.
    """
    edges, slack = source.edges(), max(slack, source.slack)
    points = source._replace(slack=slack).turned(points, edges[0, 0])
    holder = (np.searchsorted(edges[:, 0], points + slack, side="right") - 1).clip(0)
    inside = (edges[0, 0] - slack <= points) & (points <= edges[holder, 1] + slack)
    closest = np.searchsorted((source.centres[:-1] + source.centres[1:]) / 2, points)
    return Neighbours(source.order[closest, None], inside[:, None].astype("f8"))


def _without_seam(longitudes: np.ndarray) -> np.ndarray:
    """Subtract 360 from some longitudes, so that a region across their wrap-around is contiguous.

    For example, 0, 5, 350, 355 become 0, 5, -10, -5. Those of other grids do not change.
    """
    ranked = np.sort(longitudes)
    steps, gap = np.diff(ranked), ranked[0] + 360 - ranked[-1]
    # A grid that repeats its first meridian has no gap.
    if steps.size and 1e-3 < gap < steps.max() / 1.5:
        return longitudes - 360 * (longitudes > ranked[steps.argmax()])
    return longitudes
