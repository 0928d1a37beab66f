"""Reads the weights files of ESMF, xESMF, NCO and CDO, and checks that they fit the two grids."""

import os
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import scipy  # It loads scipy.spatial, which is slow to import, only on first use.
import xarray as xr
from scipy import sparse

from dask_sidr import checks
from dask_sidr.errors import SidrValueError
from dask_sidr.inspection import load_here
from dask_sidr.io.formats.scanning import find_files
from dask_sidr.io.opening.dataset import open_files
from dask_sidr.io.read.header import OpenRequest
from dask_sidr.space import grids
from dask_sidr.space.grids import Parts

# The names that ESMF and NCO use, for those that CDO takes from SCRIP.
_FROM_SCRIP = {
    "remap_matrix": "S",
    "dst_address": "row",
    "src_address": "col",
    **{
        f"{side}_grid_{point}_{angle}": f"{axis}{letter}_{end}"
        for side, end in [("src", "a"), ("dst", "b")]
        for point, letter in [("center", "c"), ("corner", "v")]
        for angle, axis in [("lat", "y"), ("lon", "x")]
    },
}
_UNITS = {"lat": ("latitude", "degrees_north"), "lon": ("longitude", "degrees_east")}


class _Cells(NamedTuple):
    """The horizontal dimensions of a source or a target, and where its cells lie, if known."""

    sizes: dict[Hashable, int]
    # Points on the unit sphere, with the three components last.
    points: np.ndarray | None

    @property
    def size(self) -> int:
        """Return the number of horizontal cells in this source or target grid."""
        return int(np.prod(list(self.sizes.values())))


def from_file(path: str | os.PathLike[str], source: object, target: object) -> Parts:
    """Read a regridding weights file of ESMF, xESMF, NCO or CDO as a sparse matrix.

    The matrix comes with the coordinates of ``source`` and ``target``, and it is an error if it was
    made for other grids. With no ``target``, the grid that the file describes is used.
    """
    files = find_files(os.fspath(path), {})
    file = open_files(files, OpenRequest(decode_times=False))
    file = file.rename({old: new for old, new in _FROM_SCRIP.items() if old in file})
    what = f"the weights file {files[0]!r}"
    if not {"S", "row", "col"} <= file.variables.keys():
        raise SidrValueError(
            f"{what} has neither S, row and col, as from ESMF, xESMF and NCO, nor remap_matrix, "
            "as from CDO."
        )
    if file["S"].size != file["row"].size or "largest" in str(file.attrs.get("map_method")).lower():
        raise SidrValueError(
            f"{what} is for a method that is no weighted mean of cells, such as bicubic; make "
            "conservative, bilinear, nearest or distance weights."
        )
    new = _own_target(file, what) if target is None else grids.as_dataset(target, "target")
    old = grids.as_dataset(source, "source")
    before, after = _checked(file, what, "source", old), _checked(file, what, "target", new)
    values = load_here(file.variables["S"]).ravel().astype("f8")
    # xESMF marks a position that has no cell with a weight of NaN.
    used = np.nan_to_num(values) != 0
    rows, columns = (
        load_here(file.variables[key])[used].astype("i8") - 1 for key in ("row", "col")
    )
    for role, cells, numbers in ("source", before, columns), ("target", after, rows):
        if numbers.size and not 0 <= numbers.min() <= numbers.max() < cells.size:
            raise SidrValueError(
                f"{what} is for another grid: it uses cells {numbers.min() + 1} to "
                f"{numbers.max() + 1}, and the {role} has {cells.size}."
            )
    if "yc_a" not in file and not _links_are_short(before, after, columns, rows):
        raise SidrValueError(
            f"{what} is for other grids, or for another order of their cells: it joins cells "
            "that lie far apart."
        )
    matrix = sparse.csr_array((values[used], (rows, columns)), shape=(after.size, before.size))
    over = grids.labels_of(old, tuple(before.sizes))
    return Parts(matrix, over, grids.labels_of(new, tuple(after.sizes)))


def _checked(file: xr.Dataset, what: str, role: str, dataset: xr.Dataset) -> _Cells:
    """Return the sizes and cell positions of a dataset's grid, checked against a weights ``file``.

    Raise if the file was made for another grid. ``role`` is "source" or "target", and ``what``
    names the file in errors.
    """
    side, end = ("src", "a") if role == "source" else ("dst", "b")
    shape = _shape(file, side)
    if found := grids.places(dataset):
        cells = _Cells(dict(found[0].sizes), _on_sphere(found[0].values, found[1].values))
    else:
        grid = grids.rectilinear(dataset)
        dims = grid.dims if grid else [dim for dim, n in dataset.sizes.items() if n in shape]
        cells = _Cells({dim: dataset.sizes[dim] for dim in dims or dataset.dims}, None)
    count = file[f"yc_{end}"].size if f"yc_{end}" in file else np.prod(shape or cells.size)
    own = tuple(cells.sizes.values())
    if count != cells.size or (cells.points is None and len(shape) == len(own) and shape != own):
        raise SidrValueError(
            f"{what} is for another grid: its {role} has {' x '.join(map(str, shape or [count]))} "
            f"cells, and this one has {checks.shown(cells.sizes)}."
        )
    if cells.points is not None and f"yc_{end}" in file:
        stored = _on_sphere(*(grids.degrees(file.variables[f"{c}c_{end}"]) for c in "yx"))
        apart = np.nan_to_num(np.linalg.norm(stored - cells.points.reshape(-1, 3), axis=1))
        if apart.max() > max(1e-6, min(_spacing(cells.points) / 10, 1e-3)):
            raise SidrValueError(
                f"{what} is for another grid, or for another order of its cells: those of its "
                f"{role} lie up to {np.degrees(2 * np.arcsin(min(apart.max() / 2, 1))):.3g} "
                "degrees from this one's."
            )
    return cells


def _shape(file: xr.Dataset, side: str) -> tuple[int, ...]:
    """Return the shape of a weights file's "src" or "dst" grid, or () if the file does not say.

    The slowest dimension comes first.
    """
    key = f"{side}_grid_dims"
    return tuple(map(int, load_here(file.variables[key])[::-1])) if key in file else ()


def _on_sphere(lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    """Convert latitudes and longitudes in degrees to unit vectors, with x, y and z last."""
    lat, lon = np.radians(lat), np.radians(lon)
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)


def _spacing(points: np.ndarray) -> float:
    """Return the median distance between neighbouring grid cells, along the coarsest dimension.

    ``points`` has the cells' centres as unit vectors, with x, y and z last.
    """
    steps = (np.linalg.norm(np.diff(points, axis=k), axis=-1) for k in range(points.ndim - 1))
    return max((float(np.median(np.nan_to_num(s))) for s in steps if s.size), default=0.0)


def _links_are_short(before: _Cells, after: _Cells, columns: np.ndarray, rows: np.ndarray) -> bool:
    """Return whether regridding weights plausibly lead from the grid ``before`` to ``after``.

    ``columns`` and ``rows`` are the source and target cell of each weight. At least a quarter of
    the targets must draw on their closest source cell or a neighbour; the others may have been
    filled from beyond a masked part of the source. This is all that can be checked of a file that
    does not describe its grids, as xESMF's do not. It is True if the cells' places are unknown.
    """
    if before.points is None or after.points is None or not rows.size:
        return True
    old, new = (np.nan_to_num(each).reshape(-1, 3) for each in (before.points, after.points))
    shortest = np.full(len(new), np.inf)
    np.minimum.at(shortest, rows, np.linalg.norm(old[columns] - new[rows], axis=1))
    linked = np.flatnonzero(np.isfinite(shortest))
    sample = linked[:: linked.size // 500 + 1]
    closest, _ = scipy.spatial.KDTree(old, balanced_tree=False).query(new[sample])
    return bool(np.mean(shortest[sample] <= closest + _spacing(before.points) / 2) >= 0.25)


def _own_target(file: xr.Dataset, what: str) -> xr.Dataset:
    """Return the target grid that a weights file describes, as a Dataset of coordinates.

    They are 1-d if the grid is rectilinear. ``what`` names the file in errors.
    """
    if "yc_b" not in file:
        raise SidrValueError(f"{what} does not describe its target; pass the target's grid too.")
    shape = _shape(file, "dst") or file["yc_b"].shape
    dims = ("y", "x") if len(shape) == 2 else ("cell",)
    shape = shape if len(shape) == 2 else (-1,)

    def read(key: str, *more: int) -> np.ndarray:
        """Read the weights file's angles ``key`` in degrees, reshaped to the target grid.

        ``more`` has the lengths of any further axes. Rounding removes the noise that radians leave.
        """
        return grids.degrees(file.variables[key]).round(10).reshape(*shape, *more)

    lat, lon = read("yc_b"), read("xc_b")
    plain = len(dims) == 2 and (lat == lat[:, :1]).all() and (lon == lon[:1]).all()
    if plain:  # CDO stores every longitude between 0 and 360.
        lon = np.unwrap(lon[:1], period=360)
        lon = (lon - 360 * (lon.max() > 360)).round(10)
    target = xr.Dataset()
    for name, centres, key, line in ("lat", lat, "yv_b", np.s_[:, 0]), ("lon", lon, "xv_b", 0):
        attrs = dict(zip(("standard_name", "units"), _UNITS[name], strict=True))
        if key in file:
            attrs["bounds"], corners = f"{name}_bnds", read(key, file[key].shape[-1])
            if name == "lon":
                corners = corners + 360 * np.round((centres[..., None] - corners) / 360)
            pairs = (name, "bnds"), np.sort(corners[line])[..., [0, -1]]
            target.coords[attrs["bounds"]] = pairs if plain else ((*dims, "vertices"), corners)
        target.coords[name] = (name, centres[line], attrs) if plain else (dims, centres, attrs)
    return target
