"""Finds the area of each cell of a rectilinear grid that lies inside each polygon.

exactextract measures the cover, on a grid of unit squares to which the polygons are moved. This
module needs the ``polygons`` extra, and so is imported only when it is used.
"""

from collections.abc import Iterator

import geopandas as gpd
import numpy as np
import pandas as pd
import pyproj
import shapely
import xarray as xr
from exactextract import Feature, exact_extract
from exactextract.feature import JSONFeatureSource
from exactextract.raster import NumPyRasterSource
from scipy import sparse

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.space import grids
from dask_sidr.space.axes import GridAxis
from dask_sidr.space.grids import Grid, Parts

_EARTH_RADIUS = 6_371_007.2  # Metres; this sphere has the area of the WGS 84 ellipsoid.
_AREAL = ["Polygon", "MultiPolygon", "GeometryCollection"]


def covering(source: object, shapes: object, dim: str) -> Parts:
    """Return a sparse matrix of the area of each cell of ``source``'s grid inside each polygon.

    It comes with the grid's coordinates, and the labels of ``shapes`` along the new dimension
    ``dim``. On a grid in degrees, the areas are in square metres.
    """
    if not isinstance(shapes, gpd.GeoDataFrame | gpd.GeoSeries):
        raise SidrTypeError(
            f"shapes must be a GeoDataFrame, not {checks.shown(shapes)}; open a file with "
            "geopandas.read_file."
        )
    kinds = set(shapes.geom_type.dropna()) - set(_AREAL)
    if kinds or shapes.empty:
        raise SidrValueError(
            f"shapes must be one or more polygons, and it holds {checks.listed(sorted(kinds))}; "
            "sample at points with Weights.regrid."
        )
    grid = grids.source_grid(source)
    rows, columns = grid.axes()
    moved = _on_grid(shapes.geometry.reset_index(drop=True).force_2d(), grid, rows, columns)
    pieces, owners = _pieces(moved, rows, columns)
    shape = len(shapes), rows.order.size * columns.order.size
    matrix = sparse.csr_array(shape)
    if pieces.size:
        which, down, across, cover = _cover(pieces, rows, columns)
        areas = rows.measure(*rows.edges().T)[down] * columns.measure(*columns.edges().T)[across]
        areas *= cover * (_EARTH_RADIUS**2 if grid.spherical else 1)
        cells = rows.order[down] * columns.order.size + columns.order[across]
        matrix = sparse.csr_array((areas, (owners[which], cells)), shape=shape)
    if not matrix.nnz:
        raise SidrValueError(
            "none of the polygons touches the grid; check their coordinate reference system."
        )
    labels = shapes.index.to_flat_index()
    labels = labels.map(str) if isinstance(shapes.index, pd.MultiIndex) else labels
    to = xr.Dataset(coords={dim: labels.to_numpy()})
    return Parts(matrix, grids.labels_of(grid.dataset, grid.dims), to)


def _on_grid(shapes: gpd.GeoSeries, grid: Grid, rows: GridAxis, columns: GridAxis) -> gpd.GeoSeries:
    """Return the shapes reprojected to a grid's coordinate reference system, and made valid.

    Shapes without a system are taken to be in the grid's. ``rows`` and ``columns`` are its axes.
    """
    if shapes.crs is not None and not shapes.crs.equals(crs := grid.crs(), ignore_axis_order=True):
        if not grid.geographic:
            # A projection turns a shape on the far side of the globe inside out, or loses it.
            shapes = _projected(shapes, pyproj.CRS(4326), wraps=True)
            shapes = shapes.intersection(_surroundings(crs, rows, columns))
        shapes = _projected(shapes, crs, wraps=grid.spherical)
    if grid.spherical and (np.abs(shapes.total_bounds) > [720, 90.1, 720, 90.1]).any():
        raise SidrValueError(
            "the polygons are not in degrees of longitude and latitude; give them their "
            "coordinate reference system, as with set_crs."
        )
    return _repaired(shapes)


def _repaired(shapes: gpd.GeoSeries) -> gpd.GeoSeries:
    """Return the shapes with any that cross or overlap themselves made valid."""
    shapes, broken = shapes.copy(), ~shapes.is_valid & ~shapes.isna()
    shapes[broken] = shapes[broken].make_valid(method="structure", keep_collapsed=False)
    return shapes


def _surroundings(crs: pyproj.CRS, rows: GridAxis, columns: GridAxis) -> shapely.Geometry:
    """Return a box of longitude and latitude around a projected grid, repeated at +-360 degrees."""
    (x0, x1), (y0, y1) = (axis.edges()[[0, -1], [0, 1]] for axis in (columns, rows))
    to_degrees = pyproj.Transformer.from_crs(crs, 4326, always_xy=True)
    points = np.meshgrid(np.linspace(x0, x1, 200), np.linspace(y0, y1, 200))
    lon, lat = np.ma.masked_invalid(to_degrees.transform(*points))
    south, north = max(lat.min() - 2, -90), min(lat.max() + 2, 90)
    lon = min(lon, lon % 360, key=np.ma.ptp)
    west, east = (lon.min() - 2, lon.max() + 2) if np.ma.ptp(lon) < 300 else (-180, 180)
    turns = np.array([-360, 0, 360])
    return shapely.union_all(shapely.box(west + turns, south, east + turns, north))


def _projected(shapes: gpd.GeoSeries, crs: pyproj.CRS, wraps: bool) -> gpd.GeoSeries:
    """Return the shapes reprojected to ``crs`` and made valid, or raise if one has no place there.

    ``wraps`` says that x is a longitude in ``crs``. A shape across the 180th meridian then stays in
    one piece.
    """
    if shapes.crs.equals(crs, ignore_axis_order=True):
        return _repaired(shapes)
    # A straight edge becomes a curve, so it gets a vertex about every ten kilometres.
    step = 0.1 if shapes.crs.is_geographic else 1e4 / shapes.crs.axis_info[0].unit_conversion_factor
    if np.nansum(shapely.length(shapes.to_numpy())) > 1e8 * step or (
        shapes.crs.is_geographic and (np.abs(shapes.total_bounds) > 720).any()
    ):
        raise SidrValueError(f"the polygons' coordinates cannot be those of {shapes.crs.name}.")
    moved = shapes.segmentize(step).to_crs(crs)
    lost = np.isinf(moved.bounds).any(axis=1)
    if wraps and not lost.any():
        torn = _is_torn(moved)
        moved[torn] = moved[torn].transform(lambda xy: np.c_[xy[:, 0] % 360, xy[:, 1]])
        lost = _is_torn(moved)
    if lost.any():
        raise SidrValueError(
            f"the polygon in row {np.argmax(lost)} surrounds a pole or has no place in the grid's "
            "coordinates; clip it, or give it in longitudes and latitudes."
        )
    return _repaired(moved)


def _is_torn(shapes: gpd.GeoSeries) -> np.ndarray:
    """Return for each shape whether an edge jumps by over 180 degrees, where longitudes wrap."""
    parts, owners = shapely.get_parts(shapes.to_numpy(), return_index=True)
    rings, holders = shapely.get_rings(parts, return_index=True)
    points, ring = shapely.get_coordinates(rings, return_index=True)
    jumps = (np.abs(np.diff(points[:, 0])) > 180) & (np.diff(ring) == 0)
    return np.isin(np.arange(len(shapes)), owners[holders[ring[1:][jumps]]])


def _pieces(
    shapes: gpd.GeoSeries, rows: GridAxis, columns: GridAxis
) -> tuple[np.ndarray, np.ndarray]:
    """Split shapes into the single polygons that may touch a grid, with coordinates in cells.

    Return those, and the row in ``shapes`` that each came from. A polygon across the meridian where
    the grid's longitudes wrap is listed twice, 360 degrees apart.
    """
    parts, owners = shapely.get_parts(shapes.to_numpy(), return_index=True)
    parts, inner = shapely.get_parts(parts, return_index=True)  # A collection has two levels.
    widths = [np.diff(axis.edges()).ravel() for axis in (rows, columns)]
    if any(np.ptp(width) > width.max() / 100 for width in widths):
        # Uneven cells bend a straight edge, where it passes from one to the next.
        parts = shapely.segmentize(parts, min(np.median(width) for width in widths) / 8)
    west, _, east, _ = shapely.bounds(parts).T
    areal, (start, stop) = shapely.area(parts) > 0, columns.edges()[[0, -1], [0, 1]]
    pieces, sources = [], []
    for turn in range(-1080, 1081, 360) if columns.kind == "longitude" else [0]:
        near = areal & (west + turn < stop) & (east + turn > start)
        x, y = shapely.get_coordinates(parts[near]).T
        corners = np.c_[_in_cells(columns, x + turn), _in_cells(rows, y)]
        pieces.append(shapely.set_coordinates(parts[near], corners))
        sources.append(owners[inner[near]])
    return np.concatenate(pieces), np.concatenate(sources)


def _in_cells(axis: GridAxis, values: np.ndarray) -> np.ndarray:
    """Convert coordinates to fractional numbers of cells from the lower end of a grid's axis."""
    edges = np.maximum.accumulate(axis.edges().ravel())
    numbers = np.arange(1, edges.size + 1) // 2
    beyond = (values - values.clip(edges[0], edges[-1])) * numbers[-1] / np.ptp(edges)
    cells = np.interp(values, edges, numbers) + beyond
    # A vertex that misses an edge only by rounding must not leave a sliver in the next cell.
    on_edge = np.abs(cells - cells.round()) * np.ptp(edges) / numbers[-1] <= axis.slack
    return np.where(on_edge, cells.round(), cells)


def _cover(pieces: np.ndarray, rows: GridAxis, columns: GridAxis) -> tuple[np.ndarray, ...]:
    """Return how much of each grid cell is covered by each polygon in ``pieces`` that touches it.

    Four arrays hold the polygon's position in ``pieces``, the cell's row and column, and the share
    of the cell that is covered. The polygons' coordinates are numbers of cells.
    """
    shape = rows.order.size, columns.order.size
    raster = NumPyRasterSource(np.broadcast_to(np.int8(0), shape))
    table = exact_extract(raster, _Outlines(pieces), ["cell_id", "coverage"], output="pandas")
    which = np.repeat(np.arange(pieces.size), table["cell_id"].map(len))
    from_top, across = np.divmod(np.concatenate(table["cell_id"].tolist()).astype("i8"), shape[1])
    return which, shape[0] - 1 - from_top, across, np.concatenate(table["coverage"].tolist())


class _Outline(Feature):
    """One polygon for exactextract, in well-known binary."""

    def __init__(self, binary: bytes) -> None:
        """Wrap a polygon in well-known binary (WKB) as a feature for exactextract."""
        super().__init__()
        self._binary = binary

    def geometry(self) -> bytes:
        """Return the polygon in well-known binary (WKB), for exactextract."""
        return self._binary


class _Outlines(JSONFeatureSource):
    """An array of polygons for exactextract, which would read them ten times as slowly as JSON."""

    def __iter__(self) -> Iterator[_Outline]:
        """Yield each polygon as a feature for exactextract, in well-known binary (WKB)."""
        return map(_Outline, shapely.to_wkb(self.src))
