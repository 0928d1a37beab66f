"""Weights.regrid, against areas and interpolations that are worked out here."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_sidr as sidr
from tests.space.samples import between, globe, grid, matrix_of, mean

METHODS = ["conservative", "bilinear", "nearest"]


def uneven_globe(rng):
    def edges(start, stop):
        return np.r_[start, np.sort(rng.uniform(start, stop, rng.integers(3, 30))), stop]

    ds = between(edges(-90, 90), edges(0, 360) + rng.uniform(-200, 20))
    area = np.sin(np.radians(ds.lat_bnds)).diff("nv") * ds.lon_bnds.diff("nv")
    ds["area"] = area.squeeze("nv")
    return ds.isel({dim: slice(None, None, rng.choice([-1, 1])) for dim in ("lat", "lon")})


@pytest.mark.parametrize("seed", range(20))
def test_the_area_integral_is_kept(seed):
    rng = np.random.default_rng(seed)
    source, target = uneven_globe(rng), uneven_globe(rng)
    weights = sidr.Weights.regrid(source, target)
    assert len(weights.factors) == 2
    assert np.isfinite(mean(sidr.Weights.regrid(source, target, "bilinear"), source.v)).all()
    integral = (mean(weights, source.v) * target.area).sum()
    np.testing.assert_allclose(integral, (source.v * source.area).sum(), rtol=1e-9)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("cells", [slice(None), [0, 1, 2, 3, 33, 34, 35]], ids=["globe", "region"])
def test_the_order_and_the_turn_of_longitudes_do_not_matter(method, cells):
    source, target = globe(10).isel(lon=cells), grid([-80.0, 3, 41], np.arange(-177.0, 180, 12))
    west = source.assign_coords(lon=(source.lon + 180) % 360 - 180)
    expected = mean(sidr.Weights.regrid(west.sortby("lon"), target, method), west.sortby("lon").v)
    assert np.isfinite(expected[:, 13:17]).all()
    assert np.isnan(expected[:, 0]).all() == (source.lon.size < 36)
    for other in source, west, source.sortby(["lat", "lon"], ascending=False).transpose():
        np.testing.assert_allclose(
            mean(sidr.Weights.regrid(other, target, method), other.v), expected
        )


@pytest.mark.parametrize("method", METHODS)
def test_a_repeated_meridian_counts_once(method):
    source = grid([0.0, 10], np.arange(0.0, 360, 30))
    closed = xr.concat([source, source.isel(lon=[0]).assign_coords(lon=[360.0])], "lon")
    target = grid([2.0, 7], np.arange(-5.0, 355, 40))
    found = [mean(sidr.Weights.regrid(each, target, method), each.v) for each in (source, closed)]
    np.testing.assert_allclose(*found)


@pytest.mark.parametrize("method", ["bilinear", "nearest"])
def test_points_agree_with_xarray_and_are_missing_outside(method):
    rng, source = np.random.default_rng(1), grid([60.0, 52, 47, 40], [-10.0, -3, 5, 20])
    dims = ("j", "i")
    lat, lon = (xr.DataArray(rng.uniform(*r, (5, 6)), dims=dims) for r in [(40, 60), (-10, 20)])
    lat[0, 0], lon[0, 1], lat[0, 2] = 65, 30, np.nan
    weights = sidr.Weights.regrid(source, xr.Dataset({"lat": lat, "lon": lon % 360}), method)
    expected = source.v.interp(lat=lat, lon=lon, method=method.removeprefix("bi"))
    assert np.isnan(expected).sum() == 3
    np.testing.assert_allclose(mean(weights, source.v), expected)


def test_stations_at_the_seam_and_the_pole():
    source = globe(30)
    stations = pd.DataFrame({"Latitude": [15, 90], "Longitude": [0, 45]}, ["seam", "pole"])
    weights = sidr.Weights.regrid(source, stations, "bilinear")
    assert weights.to.station.values.tolist() == ["seam", "pole"]
    np.testing.assert_allclose(
        mean(weights, source.v), [source.v[3, [0, -1]].mean(), source.v[-1, 1]]
    )


@pytest.mark.parametrize("method", METHODS)
def test_single_precision_leaves_no_slivers(method):
    lat, lon = 40.05 + np.arange(20) / 10, 300.05 + np.arange(30) / 10
    weights = sidr.Weights.regrid(grid(lat.astype("f4"), lon.astype("f4")), grid(lat, lon), method)
    np.testing.assert_array_equal(matrix_of(weights).toarray() > 0, np.eye(600))


def test_two_cells_across_the_seam_are_a_small_region():
    source, points = grid([0.0, 2], [359.0, 1]), pd.DataFrame({"lat": [1, 1], "lon": [0, 90]})
    found = mean(sidr.Weights.regrid(source, points, "bilinear"), source.v)
    np.testing.assert_allclose(found, [source.v.mean(), np.nan])


def test_a_gaussian_grid_reaches_the_poles():
    source = grid(np.degrees(np.arcsin(np.polynomial.legendre.leggauss(16)[0])), [0, 120, 240])
    np.testing.assert_allclose(matrix_of(sidr.Weights.regrid(source, globe(2))).sum(axis=1), 1)


def test_a_rotated_grid_is_sampled_at_true_places():
    pole = {"grid_north_pole_latitude": 40.0, "grid_north_pole_longitude": -170.0}
    source = grid([-1.0, 0, 1], [-1.0, 0, 1]).rename(lat="rlat", lon="rlon").drop_attrs()
    source["pole"] = (), 0, {"grid_mapping_name": "rotated_latitude_longitude", **pole}
    places = pd.DataFrame({"lat": [50, 50.5, 0], "lon": [10, 10, 0]})
    found = mean(sidr.Weights.regrid(source, places, "bilinear"), source.v)
    np.testing.assert_allclose(found, [source.v[1, 1], source.v[1:, 1].mean(), np.nan])


@pytest.mark.parametrize(
    ("source", "target", "method", "words"),
    [
        (globe(30), globe(60), "cubic", "conservative"),
        (globe(30), pd.DataFrame({"lat": [1], "lon": [2]}), "conservative", "'bilinear'"),
        (globe(30), pd.DataFrame({"lat": [120], "lon": [2]}), "nearest", "swapped"),
        (globe(30), pd.DataFrame({"a": [1]}), "nearest", "needs latitudes"),
        (globe(30).drop_vars("lat"), globe(60), "nearest", "Weights.open"),
        (grid([1.0], [1.0, 2]), globe(60), "conservative", "width is unknown"),
        (grid([1.0, 1], [1.0, 2]), globe(60), "conservative", "repeats"),
        (globe(30), "grid.nc", "conservative", "must be a Dataset"),
    ],
)
def test_refusals(source, target, method, words):
    with pytest.raises(sidr.SidrError, match=words):
        sidr.Weights.regrid(source, target, method)
