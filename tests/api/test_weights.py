"""Weights as a rule, against dense arithmetic in NumPy."""

import numpy as np
import pytest
import xarray as xr
from scipy import sparse

import dask_sidr as sidr

SIZES = {"time": 40, "lat": 9, "lon": 40}
TARGET = xr.Dataset(coords={"y": [1.0, 2, 3], "x": [5.0, 6, 7, 8]})


def field(rng, gaps=0.2):
    values = rng.normal(280, 5, tuple(SIZES.values()))
    values[rng.random(values.shape) < gaps] = np.nan
    coords = {
        "time": xr.date_range("2001-01-15", periods=SIZES["time"]),
        "lat": np.arange(9.0),
        "lon": np.arange(40) * 9.0,
    }
    return xr.DataArray(values, coords, name="v")


def banded(rng, rows, columns):
    """Rows of a few runs, long or short, which overlap. The second row is empty."""
    dense, longest = np.zeros((rows, columns)), rng.choice([3, columns // 2])
    for row in np.repeat([0, *range(2, rows)], 2):
        start = rng.integers(columns)
        dense[row, start : start + rng.integers(1, longest + 1)] = 1
    return dense * rng.uniform(0.1, 2, dense.shape)


def some_weights(rng, data, product, min_valid=0.0):
    """Weights onto TARGET, and the same as a dense array."""
    parts = [banded(rng, 3, 9), banded(rng, 4, 40)] if product else [banded(rng, 12, 360)]
    dense = (np.kron(*parts) if product else parts[0]).reshape(3, 4, 9, 40)
    grid = data.isel(time=0, drop=True)
    weights = sidr.Weights(list(map(sparse.csr_array, parts)), grid, TARGET, min_valid)
    return weights, xr.DataArray(dense, {**TARGET.coords, **grid.coords}, ("y", "x", "lat", "lon"))


def expected(name, data, dense, dims, factor=1, min_valid=0):
    cells = data.where(dense != 0)
    weight = (dense * factor).broadcast_like(cells)
    used = weight.where(cells.notnull()).sum(dims)
    total = (cells * weight).sum(dims, min_count=1)
    if name in ("sum", "mean"):
        found = total if name == "sum" else total / used
    elif name == "var":
        found = ((cells - total / used) ** 2 * weight).sum(dims, min_count=1) / used
    else:
        found = getattr(cells, name)(dims)
    return found if name == "count" else found.where(used >= min_valid * weight.sum(dims))


def agree(found, due):
    due = due.reindex_like(found).transpose(*found.dims)
    np.testing.assert_allclose(found.compute(scheduler="sync"), due, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 48))]
)
def test_statistics_agree_with_dense_arithmetic(seed):
    rng = np.random.default_rng(seed)
    data, min_valid = field(rng), rng.choice([0, 0.79])
    weights, dense = some_weights(rng, data, seed % 2, min_valid)
    given = data.transpose(*rng.permutation(data.dims))
    if rng.random() < 0.5:
        given = given.isel(lat=slice(None, None, -1)).roll(lon=7, roll_coords=True)
    given = given.chunk({dim: int(rng.integers(n // 3, n + 1)) for dim, n in SIZES.items()})
    months = {"time": "MS"} if seed % 4 > 1 else {}
    query = sidr.query(given, weights, keyblocks=int(rng.integers(1, 5)), **months)
    along = [["lat"], ["lat", "lon"], ["time", "lon"]][seed % 3]
    factor = xr.DataArray(
        rng.random([SIZES[dim] for dim in along]), {dim: data[dim] for dim in along}
    )
    plain = [(name, {}) for name in ("mean", "sum", "var", "count", "max")]
    for name, options in [*plain, ("mean", {"weights": factor}), ("var", {"weights": factor})]:

        def of(part, dims=("lat", "lon", *months), name=name, options=options):
            own = options.get("weights", xr.DataArray(1))
            own = own.sel(time=part.time) if "time" in own.dims else own
            return expected(name, part, dense, dims, own, min_valid)

        due = data.resample(months).map(of) if months else of(data)
        agree(getattr(query, name)(**options), due)
