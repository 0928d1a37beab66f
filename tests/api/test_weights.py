"""Weights as a rule, against dense arithmetic in NumPy."""

import cloudpickle
import dask
import numpy as np
import pytest
import xarray as xr
from scipy import sparse

import dask_sidr as sidr
from benchmarks.clusters import local_client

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


@pytest.mark.parametrize("min_valid", [0, 0.79])
def test_several_statistics_onto_a_finer_grid(min_valid):
    rng = np.random.default_rng(5)
    data = field(rng).isel(lon=slice(4))
    dense = xr.DataArray(banded(rng, 3000, 9), dims=("y", "lat"))
    target = xr.Dataset(coords={"y": np.arange(3000)})
    weights = sidr.Weights(sparse.csr_array(dense.values), data.lat, target, min_valid)
    query = sidr.query(data.chunk(), weights)
    alone, together = query.mean(), query.agg(mean="mean", sum="sum")
    for found, name in [(alone, "mean"), (together["mean"], "mean"), (together["sum"], "sum")]:
        agree(
            found, expected(name, data, dense.assign_coords(target.coords), ["lat"], 1, min_valid)
        )


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def client():
    with local_client(1) as client:
        yield client


def masks_of(rng, data):
    grid = data.isel(time=0, drop=True)
    dense = (banded(rng, 12, 360) * (rng.random(360) < 0.6)).reshape(12, 9, 40)
    dense[:, 6:] = 0
    return xr.DataArray(dense, {"region": np.arange(12), **grid.coords}, ("region", "lat", "lon"))


@pytest.mark.parametrize("order", [("time", "lat", "lon"), ("lon", "time", "lat")])
@pytest.mark.parametrize("name", ["mean", "sum", "std"])
def test_dense_weights_that_are_mostly_zero_read_the_input_once_at_most(rng, name, order):
    data = field(rng).transpose(*order)
    masks, lazy = masks_of(rng, data), data.chunk(lat=3)
    due = getattr(data.weighted(masks), name)(["lat", "lon"])
    ours = getattr(sidr.query(lazy, lat=..., lon=...), name)(weights=masks)
    with sidr.accelerate(force=True) as report:
        taken = getattr(lazy.weighted(masks), name)(["lat", "lon"])
    assert len(report.taken) == 1
    for found in ours, taken:
        agree(found, due)
        assert sidr.explain(found).bytes_read <= data.nbytes


def test_gaps_and_counts_of_cells_without_weight_still_matter_if_asked_for(rng):
    data = field(rng, gaps=0.002)
    masks, query = masks_of(rng, data), sidr.query(data, lat=..., lon=...)
    agree(query.sum(weights=masks, skipna=False), xr.dot(data, masks))
    due = data.weighted(masks).sum(["lat", "lon"]).where(data.count(["lat", "lon"]) == 360)
    agree(query.sum(weights=masks, min_count=360), due)


def test_dot_is_taken_and_a_gap_spoils_all_its_sums(rng):
    data = field(rng, gaps=0.002)
    masks = masks_of(rng, data)
    with sidr.accelerate(force=True) as report:
        found = masks.dot(data.chunk(time=9))
    assert len(report.taken) == 1 and 0 < found.isnull().mean() < 1
    xr.testing.assert_allclose(found, masks.dot(data))


def test_a_window_in_time_needs_only_the_cells_of_its_own_groups(rng):
    data = field(rng, gaps=0)
    labels = (data.lat // 5 + 0 * data.lon).astype(int)
    for space in {"band": labels}, some_weights(rng, data, False)[0]:
        due = sidr.query(data, space).mean().compute().rolling(time=3).mean()
        assert due.notnull().any()
        agree(sidr.query(data, space, time=sidr.Rolling(3)).mean(), due)


def test_tasks_carry_their_own_weights_and_skip_chunks_without_any(tmp_path):
    data = xr.DataArray(np.ones((2, 400, 400)), dims=("time", "y", "x"), name="v")
    data.chunk(y=50, x=200).to_zarr(tmp_path / "in.zarr", consolidated=False)
    stored = sidr.open(tmp_path / "in.zarr").v
    matrix = sparse.kron(sparse.eye(200, 400), np.random.default_rng(0).random((1, 400)))
    weights = sidr.Weights(matrix, ["y", "x"], xr.DataArray(np.empty(200), dims="row"))
    means = sidr.query(stored, weights, keyblocks=4).mean()
    assert sidr.explain(means).bytes_read == data.nbytes / 2
    (optimized,) = dask.optimize(means.data)
    sizes = [len(cloudpickle.dumps(task)) for task in dict(optimized.dask).values()]
    assert max(sizes) < 0.4 * matrix.nnz * 8
    np.testing.assert_allclose(means, 1)


def test_a_monthly_mean_of_a_regridded_record_runs_in_the_same_tasks(rng):
    data = field(rng, gaps=0.7)
    data = xr.concat([data] * 10, "time").assign_coords(time=xr.date_range("2001", periods=400))
    parts = [sparse.csr_array(rng.random(shape)) for shape in [(3, 9), (4, 40)]]
    regridded = sidr.query(data.chunk(time=100), sidr.Weights(parts, ["lat", "lon"], TARGET)).mean()
    months = sidr.query(regridded, time="MS").mean()
    assert "mean of mean" in str(sidr.explain(months))
    agree(months, regridded.compute().resample(time="MS").mean())


def test_the_result_has_the_grid_of_the_target(rng, tmp_path):
    source = field(rng).assign_attrs(grid_mapping="old").to_dataset()
    source["old"] = (), 0, {"grid_mapping_name": "latitude_longitude"}
    source["lat_bnds"] = ("lat", "nv"), np.arange(9)[:, None] + [-0.5, 0.5]
    target = TARGET.assign(y_bnds=(("y", "nv"), [[0.5, 1.5], [1.5, 2.5], [2.5, 3.5]]))
    target["crs"] = (), 0, {"grid_mapping_name": "mercator", "GeoTransform": "4.5 1 0 0.5 0 1"}
    target.y.attrs["bounds"] = "y_bnds"
    weights = sidr.Weights(sparse.eye(12, 360), ["lat", "lon"], target)
    result = sidr.query(source, weights).mean()
    xr.testing.assert_identical(result.drop_vars(["v", "time"]), target)
    assert result.v.dims == ("time", "y", "x") and result.v.attrs["grid_mapping"] == "crs"
    assert result.v.attrs["cell_methods"] == "area: mean (weighted mean)"
    sidr.query(source.v, weights).mean().to_netcdf(tmp_path / "v.nc")
    written = xr.load_dataset(tmp_path / "v.nc")
    assert written.v.attrs["grid_mapping"] == "crs" and "bounds" not in written.y.attrs


def test_a_grid_mapping_that_only_gdal_marks_is_replaced_too(rng):
    source = field(rng).assign_attrs(grid_mapping="old").to_dataset()
    source["old"] = (), 0, {"spatial_ref": "EPSG:4326"}
    target = TARGET.assign(crs=((), 0, {"spatial_ref": "EPSG:3395"}))
    result = sidr.query(source, sidr.Weights(sparse.eye(12, 360), ["lat", "lon"], target)).mean()
    assert "old" not in result
    assert result[result.v.attrs["grid_mapping"]].attrs == {"spatial_ref": "EPSG:3395"}


def test_other_grids_and_operators_that_ignore_weights_are_refused(rng):
    data = field(rng)
    weights, _ = some_weights(rng, data, True)
    query = sidr.query(data, weights)
    for call, message in [
        (lambda: sidr.query(data.assign_coords(lat=data.lat + 0.5), weights), "another grid"),
        (lambda: sidr.query(data.assign_coords(lat=data.lat + 2), weights), "other cells"),
        (lambda: sidr.query(data[:, 1:], weights), "9 x 40 cells"),
        (lambda: sidr.query(data.rename(lat="row"), weights), "the weights span"),
        (lambda: sidr.query(data, weights, lat=3), "another rule"),
        (lambda: sidr.Weights(sparse.eye(5), "lat", TARGET), "5 rows"),
        (lambda: query.var(ddof=1), "no ddof"),
        (query.median, "not defined for Weights"),
        (lambda: sidr.query(data, lat=3, lon=4).apply(np.dot, query), "not defined for Weights"),
        (query.anomaly, "not defined for Weights"),
        (lambda: query.expand(query.mean()), "not defined for Weights"),
    ]:
        with pytest.raises(sidr.SidrError, match=message):
            call()


@pytest.mark.parametrize("product", [False, True])
def test_a_store_resumes_with_the_same_weights_only(rng, tmp_path, client, product):
    field(rng).chunk(time=10).to_zarr(tmp_path / "in.zarr", consolidated=False)
    data, path = sidr.open(tmp_path / "in.zarr").v, tmp_path / "out.zarr"
    weights, dense = some_weights(rng, data, product)

    def write(factors, min_valid=0):
        rule = sidr.Weights(factors, weights.source, TARGET, min_valid)
        sidr.submit(sidr.query(data, rule).mean(), client, to=path).result()

    write(weights.factors)
    write(weights.factors)
    for other in ([factor**2 for factor in weights.factors], 0), (weights.factors, 0.5):
        with pytest.raises(sidr.SidrError, match="overwrite"):
            write(*other)
    due = expected("mean", data.compute(), dense, ["lat", "lon"])
    agree(xr.open_zarr(path, consolidated=False).v, due)


def test_a_store_of_dense_weights_resumes_on_the_sparse_path(rng, tmp_path, client, monkeypatch):
    field(rng).chunk(time=10, lat=3).to_zarr(tmp_path / "in.zarr", consolidated=False)
    data, path = sidr.open(tmp_path / "in.zarr").v, tmp_path / "out.zarr"
    masks, query = masks_of(rng, data), sidr.query(data, lat=..., lon=..., time="MS")
    with monkeypatch.context() as patch:
        patch.setattr("dask_sidr.graph.thinning.is_mostly_zero", lambda weights: False)
        dense = query.mean(weights=masks)
    thin = query.mean(weights=masks)
    assert sidr.explain(thin).bytes_read < sidr.explain(dense).bytes_read
    for result in dense, thin:
        sidr.submit(result, client, to=path, resume=True).result()
    agree(thin, xr.load_dataset(path, engine="zarr", consolidated=False).v)


def test_a_store_on_a_grid_of_two_dimensions_is_updated_as_its_record_grows(rng, tmp_path, client):
    data, source, path = field(rng), tmp_path / "in.zarr", tmp_path / "out.zarr"
    weights, dense = some_weights(rng, data, product=False)
    data[:20].chunk(time=10).to_zarr(source, consolidated=False)
    sidr.submit(sidr.query(sidr.open(source).v, weights).mean(), client, to=path).result()
    data[20:].chunk(time=10).to_zarr(source, append_dim="time", consolidated=False)
    longer = sidr.query(sidr.open(source).v, weights).mean()
    sidr.submit(longer, client, to=path, update=True).result()
    stored = xr.open_zarr(path, consolidated=False).v
    assert stored.sizes["time"] == 40
    agree(stored, expected("mean", data, dense, ["lat", "lon"]))
