"""Weighs the cells of a rectilinear grid for another grid, or for points such as stations."""

import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr import checks
from dask_sidr.errors import SidrValueError
from dask_sidr.space import axes, grids
from dask_sidr.space.grids import Grid, Parts

METHODS = ("conservative", "bilinear", "nearest")


def regridding(source: object, target: object, method: str) -> Parts:
    """Return the sparse weights that regrid ``source`` to the cells or points of ``target``.

    They come with the coordinates of both. ``method`` is "conservative", "bilinear" or "nearest".
    """
    checks.choice("method", method, METHODS)
    old = grids.source_grid(source)
    if isinstance(target, pd.DataFrame):
        target = target.rename_axis(target.index.name or "station").to_xarray()
    dataset = grids.as_dataset(target, "target")
    new, (rows, columns) = grids.rectilinear(dataset), old.axes()
    over = grids.labels_of(old.dataset, old.dims)
    sample = axes.linear if method == "bilinear" else axes.nearest
    if new and _same_system(old, new):
        first, second = (
            axes.overlaps(a, b)
            if method == "conservative"
            else sample(a, b.labels, b.slack, columns.closed).matrix(a.order.size)
            for a, b in zip((rows, columns), new.axes(), strict=True)
        )
        return Parts((first, second), over, grids.labels_of(dataset, new.dims))
    y, x = _points(old, new, dataset)
    if method == "conservative":
        raise SidrValueError(
            "conservative regridding needs a rectilinear target in the source's coordinates; use "
            "the method 'bilinear' or 'nearest', or make a weights file for Weights.open."
        )
    down = sample(rows, y.values.ravel(), 0, columns.closed)
    across = sample(columns, x.values.ravel(), 0, False)
    cells = down.cells[:, :, None] * columns.order.size + across.cells[:, None]
    shares = down.shares[:, :, None] * across.shares[:, None]
    corners = axes.Neighbours(cells.reshape(y.size, -1), shares.reshape(y.size, -1))
    matrix = corners.matrix(rows.order.size * columns.order.size)
    return Parts(matrix, over, grids.labels_of(dataset, y.dims))


def _same_system(old: Grid, new: Grid) -> bool:
    """Return whether two grids share a coordinate system, so that equal values are one place."""
    if old.geographic or new.geographic or old.spherical != new.spherical:
        return old.geographic and new.geographic
    if old.mapping or new.mapping:
        return repr(old.mapping) == repr(new.mapping) or old.crs() == new.crs()
    if old.spherical:  # Nothing tells where the two rotated poles are.
        old.crs()
    return True


def _points(old: Grid, new: Grid | None, target: xr.Dataset) -> tuple[xr.Variable, xr.Variable]:
    """Return the y and x of the target's cells, in the coordinates of the source grid ``old``.

    ``new`` is the target's rectilinear grid, or None if it has none.
    """
    if found := grids.places(target):
        (y, x), system = found, None
        if not y.ndim or not y.size:
            raise SidrValueError("the target needs one or more points, along a dimension.")
        if (np.abs(y) > 90.001).any():
            raise SidrValueError(
                "the target has latitudes beyond 90; are latitude and longitude swapped?"
            )
        if old.geographic:
            return y, x
    elif new:
        down, across = np.meshgrid(*(axis.labels for axis in new.axes()), indexing="ij")
        y, x, system = xr.Variable(new.dims, down), xr.Variable(new.dims, across), new.crs()
    else:
        raise SidrValueError(
            "the target needs latitudes and longitudes, named lat and lon or with CF's units; it "
            f"has {checks.listed(target.variables)}."
        )
    transformer = grids.optional("pyproj").Transformer.from_crs(
        system or 4326, old.crs(), always_xy=True
    )
    moved = np.array(transformer.transform(x.values.copy(), y.values.copy()))
    moved[np.isinf(moved)] = np.nan
    return y.copy(data=moved[1]), x.copy(data=moved[0])
