"""cov, corr and slope with weights agree with xarray and NumPy."""

import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr


@pytest.fixture
def fields():
    """Return two correlated fields with gaps, and weights by latitude of which one is zero."""
    rng, coords = np.random.default_rng(0), {"lat": np.linspace(-80, 80, 9)}
    a, b = (xr.DataArray(x, coords, ("time", "lat", "lon")) for x in rng.normal(size=(2, 6, 9, 8)))
    weights = np.cos(np.radians(a.lat)).where(a.lat != 20, 0)
    return (a + 280).where(a < 1.5), (a + b).where(b > -1.5), weights


@pytest.mark.parametrize("dims", [["lat", "lon"], ["lat"], ["time", "lat"]])
def test_values(fields, dims):
    a, b, weights = fields
    query = sidr.query(a.chunk(time=4, lat=2), dict.fromkeys(dims, ...))
    other, given = b.transpose("lon", ...).chunk(lon=3), weights[::-1]
    for ddof in 0, 1:
        expected = xr.cov(a, b, dims, ddof, weights)
        xr.testing.assert_allclose(query.cov(other, ddof, weights=given).compute(), expected)
    expected = xr.corr(a, b, dims, weights)
    xr.testing.assert_allclose(query.corr(other, weights=given.chunk(4)).compute(), expected)


def test_slope_against_the_coordinate(fields):
    a, _, weights = fields
    a = a[:, :, 0].fillna(280).assign_attrs(units="K")
    a.lat.attrs["units"] = "degree"
    result = sidr.query(a, lat=...).slope(weights=weights)
    slopes, _ = np.polyfit(a.lat, a.values.T, 1, w=np.sqrt(weights.values))
    np.testing.assert_allclose(result, slopes)
    assert result.attrs["units"] == "(K)/(degree)"


def test_weights_leave_the_dtype_and_may_add_a_dimension(fields):
    a, b, weights = fields
    basins = xr.concat([weights, weights * (a.lat > 0)], "basin").assign_coords(basin=["all", "n"])
    result = sidr.query(a.astype("f4"), lat=..., lon=...).corr(b.astype("f4"), weights=basins)
    assert result.dtype == "f4"
    north = xr.corr(a, b, ["lat", "lon"], weights * (a.lat > 0))
    np.testing.assert_allclose(result.sel(basin="n"), north, atol=1e-4)


@pytest.mark.parametrize(("bad", "words"), [(-1, "negative"), (np.nan, "missing")])
def test_bad_weights_are_refused(fields, bad, words):
    a, b, weights = fields
    with pytest.raises(ValueError, match=words):
        sidr.query(a, lat=...).corr(b, weights=weights.where(a.lat != 0, bad))
