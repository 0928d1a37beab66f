"""Weights.polygons, against shapely's intersections of every cell, and against exactextract."""

import geopandas as gpd
import numpy as np
import pyproj
import pytest
import shapely
import xarray as xr
from exactextract import exact_extract
from exactextract.raster import NumPyRasterSource

import dask_sidr as sidr
from tests.space.samples import between, globe, matrix_of, mean

RADIUS = 6_371_007.2


def areas(source, shapes, crs=4326):
    weights = sidr.Weights.polygons(source, gpd.GeoSeries(shapes, crs=crs))
    return matrix_of(weights).toarray()


def blobs(count, low, high):
    corners = np.random.default_rng(0).uniform(low, high, (count, 5, 2))
    return shapely.convex_hull(shapely.multipoints(corners))


@pytest.mark.parametrize("lat", [np.arange(60.0, 29, -5), np.array([30.0, 33, 40, 44, 52, 60])])
def test_each_cell_has_its_share(lat):
    source = between(lat, np.arange(-20.0, 21, 4))
    shapes = [*blobs(5, (-25, 25), (25, 65)), shapely.Point(0, 45).buffer(9).exterior.buffer(2)]
    cells = np.array(
        [
            shapely.box(w, s, e, n)
            for s, n in source.lat_bnds.values
            for w, e in source.lon_bnds.values
        ]
    )
    bands = np.abs(np.diff(np.sin(np.radians(lat)))).repeat(10) * np.radians(4) * RADIUS**2
    shares = [shapely.area(shapely.intersection(cells, s)) / shapely.area(cells) for s in shapes]
    np.testing.assert_allclose(areas(source, shapes) / bands, shares, atol=1e-3)


def test_means_are_those_of_exactextract():
    source, shapes = globe(5, west=-180), gpd.GeoDataFrame(geometry=blobs(9, -80, 80), crs=4326)
    source["v"] = source.v.where(source.v < 1.8)
    raster = NumPyRasterSource(source.v.values[::-1], -180, -90, 180, 90)
    table = exact_extract(
        raster, shapes, "mean(coverage_weight=area_spherical_m2)", output="pandas"
    )
    found = mean(sidr.Weights.polygons(source, shapes), source.v)
    np.testing.assert_allclose(found, table["mean"], rtol=1e-6)


@pytest.mark.parametrize("west", [0, -180, -5])
def test_polygons_across_a_seam_and_around_the_globe(west):
    boxes = [(-12, 0, 18, 30), (170, 0, 200, 30), (-180, -90, 180, 90)]
    found = areas(globe(10, west), [shapely.box(*box) for box in boxes]).sum(axis=1)
    np.testing.assert_allclose(found / RADIUS**2, [np.pi / 12, np.pi / 12, 4 * np.pi], rtol=1e-6)


def test_projected_polygons_keep_their_area_across_the_date_line():
    equal_area = f"+proj=laea +lat_0=50 +lon_0=179 +R={RADIUS}"
    found = areas(globe(1), [shapely.box(-4e5, -3e5, 4e5, 3e5)], equal_area)
    np.testing.assert_allclose(found.sum(), 8e5 * 6e5, rtol=1e-3)
    with pytest.raises(sidr.SidrError, match="surrounds a pole"):
        areas(globe(1), [shapely.box(-4e5, -3e5, 4e5, 3e5)], 3413)


def test_a_projected_grid_ignores_the_far_side_of_the_globe():
    crs, km = pyproj.CRS(f"+proj=laea +lat_0=50 +lon_0=10 +R={RADIUS}"), np.arange(-990.0, 999, 20)
    coords = {name: (name, km, {"units": "km"}) for name in "yx"}
    source = xr.Dataset({"crs": ((), 0, crs.to_cf())}, coords)
    found = areas(source, [shapely.box(5, 45, 15, 55), shapely.box(-179, -60, -160, -40)])
    band = np.diff(np.sin(np.radians([45, 55])))[0] * np.radians(10) * RADIUS**2
    np.testing.assert_allclose(found.sum(axis=1), [band, 0], rtol=1e-4)


def test_broken_and_missing_shapes():
    bow_tie = shapely.Polygon([(0, 0), (10, 10), (10, 0), (0, 10)])
    twice = shapely.MultiPolygon([shapely.box(0, 0, 10, 10)] * 2)
    found = areas(globe(10), [shapely.box(0, 0, 10, 10), bow_tie, twice, None, shapely.Polygon()])
    np.testing.assert_allclose(found.sum(axis=1) / found[0].sum(), [1, 0.5, 1, 0, 0])


@pytest.mark.parametrize(
    ("shape", "crs", "words"),
    [
        (shapely.Point(1, 2), 4326, "Weights.regrid"),
        (shapely.box(4e5, 5e6, 5e5, 6e6), None, "not in degrees"),
        (shapely.box(4e5, 5e6, 5e5, 6e6), 4326, "not in degrees"),
        (shapely.box(0, 50, 1, 51), 4326, "touches the grid"),
    ],
)
def test_refusals(shape, crs, words):
    with pytest.raises(sidr.SidrError, match=words):
        areas(globe(10).sel(lat=slice(0, 30)), [shape], crs)
