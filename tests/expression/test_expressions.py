"""What users write around an input is read in place, and gives the bits that NumPy gives."""

import warnings

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from dask_sidr.expression.tracing import trace
from tests import oracle
from tests.expression import trees

OPENERS = ["zarr", "netcdf3", "series", "open_zarr", "open_mfdataset", "chunked"]


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    with warnings.catch_warnings(action="ignore"):
        found = trees.openers(tmp_path_factory.mktemp("expressions"))
    yield found
    found["open_mfdataset"].close()


def unchanged(array, **options):
    """The array's own values, by way of a query."""
    return sidr.query(array, {array.dims[0]: 1}, **options).max()


@pytest.mark.parametrize("seed", range(150))
def test_random_trees(opened, seed):
    rng = np.random.default_rng(seed)
    evaluate, opener = trees.expression(rng), OPENERS[seed % len(OPENERS)]
    with oracle.plain_xarray():
        expected, lazy = evaluate(trees.dataset()), evaluate(opened[opener])
    options = {
        "memory": str(rng.choice(["256MiB", "96KiB"])),
        "keyblocks": [None, 5][seed % 5 == 0],
    }
    result = unchanged(lazy, **options)
    assert sidr.explain(result).direct
    np.testing.assert_array_equal(result.values, expected.transpose(*lazy.dims).values, strict=True)


LOOKALIKES = {
    "cumsum": lambda a: a.copy(data=a.data.map_blocks(np.cumsum, axis=0)),
    "sort": lambda a: a.copy(data=a.data.map_blocks(np.sort)),
    "lambda": lambda a: a.copy(data=a.data.map_blocks(lambda x: x - np.nanmean(x))),
    "add": lambda a: a.copy(data=da.map_blocks(np.add, a.data, np.arange(7.0), dtype="f8")),
    "matmul": lambda a: a.copy(data=da.map_blocks(np.matmul, a.data, np.eye(7)[::-1], dtype="f8")),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_cellwise_goes_through_dask_and_is_named(opened, name):
    lazy = (LOOKALIKES[name](opened["zarr"].u) * 2 + opened["zarr"].n).isel(day=[3, 9, 8])
    result = unchanged(lazy)
    plan = sidr.explain(result)
    assert not plan.direct
    assert f"the step '{name}'" in " ".join(str(plan).split())
    np.testing.assert_array_equal(result, lazy.compute())


def test_scalars_of_other_queries_and_dasks_own_are_operands(opened):
    u, loaded = opened["zarr"].u, trees.dataset().u
    ours = unchanged(u - sidr.query(u, day=..., row=..., col=...).max())
    theirs = unchanged(u - u.max("day"))
    assert (sidr.explain(ours).direct, sidr.explain(theirs).direct) == (True, False)
    np.testing.assert_array_equal(ours, loaded - loaded.max(), strict=True)
    np.testing.assert_array_equal(theirs, loaded - loaded.max("day"))


@pytest.mark.parametrize("other", [np.nan, -7, np.float64(0.1)])
@pytest.mark.parametrize("dtype", ["f4", "i2", "?"])
def test_a_mask_on_the_last_axis(dtype, other):
    cells = xr.DataArray(np.arange(600).reshape(3, 200) % 7, dims=("t", "x")).astype(dtype).chunk()
    lazy = cells.copy(data=da.where(np.arange(200) // 50 == 1, cells.data, other))
    np.testing.assert_array_equal(unchanged(lazy).values, lazy.values, strict=True)


def test_one_cell_is_an_operand(opened):
    n, loaded = opened["zarr"].n, trees.dataset().n
    result = unchanged(n - n[9, 3, 5])
    assert sidr.explain(result).direct
    np.testing.assert_array_equal(result, loaded - loaded[9, 3, 5], strict=True)


def test_where_keeps_every_bit():
    special = np.array([np.nan, -0.0, np.inf, 5e-324, 1.5, -np.nan])
    a = xr.DataArray(special, dims="x").chunk(4)
    for dtype in "f8", "f4", "f2":
        lazy = xr.where(a.notnull() & (a != 1.5), a.astype(dtype), -a.astype(dtype))
        found = sidr.query(lazy, x=1).apply(
            lambda cell: cell.view(f"u{cell.itemsize}")[0], dtype="u8"
        )
        np.testing.assert_array_equal(found, lazy.values.view(f"u{lazy.dtype.itemsize}"))


def test_lazy_weights_are_read_in_place(opened):
    data, loaded = opened["zarr"], trees.dataset()
    result = sidr.query(data.u + 1, row=..., col=...).mean(weights=data.land * 0.5)
    assert sidr.explain(result).direct
    expected = (loaded.u + 1).astype("f8").weighted(loaded.land * 0.5).mean(["row", "col"])
    np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_an_array_is_not_taken_for_another_that_shares_its_layer():
    arrays = {"a": np.arange(8) + 0.5, "b": np.arange(8, dtype="i2")}
    graph = {(name, i): v[4 * i : 4 * i + 4] for name, v in arrays.items() for i in (0, 1)}
    for name, values in arrays.items():
        array = da.Array(graph, name, ((4, 4),), values.dtype)
        (view,) = trace(array.dask, name, array.dtype, array.chunks).views()
        assert view.dtype == values.dtype


MOVES = {
    "joined slices of other columns": lambda a: np.concatenate([a[:3, :, :2], a[3:, :, 2:4]]),
    "joined steps on other shapes": lambda a: np.concatenate([a - a[0], a - a[::-1]], 1),
    "a stored axis broadcast": lambda a: np.broadcast_to(a[:, 2:3], (2, 23, 4, 7))[1, 3:-3, ::2],
    "an array stacked on itself": lambda a: np.stack([a, a, -a], 1)[2:, [2, 0, 1, 1]],
}


@pytest.mark.parametrize("name", MOVES)
def test_cells_that_are_only_moved_are_read_in_place(opened, name):
    result = unchanged(xr.DataArray(MOVES[name](opened["open_zarr"].n.data)))
    assert sidr.explain(result).direct
    np.testing.assert_array_equal(result, MOVES[name](trees.dataset().n.values), strict=True)
