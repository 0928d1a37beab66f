"""Selections by points are read in place, and give what NumPy's indexing gives."""

import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr

CHUNK_BYTES = 6 * 4 * 5 * 8


@pytest.fixture
def stored(tmp_path):
    """Return an array in memory, and the same from a Zarr store of 4 x 3 x 4 chunks."""
    values = np.random.default_rng(0).normal(size=(24, 12, 20))
    cells = xr.DataArray(values, {"time": np.arange(24)}, ("time", "y", "x"), name="v")
    cells.to_zarr(tmp_path / "in.zarr", encoding={"v": {"chunks": (6, 4, 5)}}, zarr_format=2)
    return cells, sidr.open(tmp_path / "in.zarr").v


def stations(cells, y=(11, 0, 5, 1, 10, 0), x=(19, 0, 7, 3, 16, 0)):
    return cells.isel(y=xr.DataArray(list(y), dims="at"), x=xr.DataArray(list(x), dims="at"))


@pytest.mark.parametrize("seed", range(24))
def test_any_points_of_any_expression(stored, tmp_path, seed):
    def selected(cells):
        rng = np.random.default_rng(seed)
        cells = [
            cells,
            2 * cells - cells.isel(time=0, drop=True),
            xr.concat([cells[12:], -cells[:12]], "time"),
            cells[::-1, rng.permutation(12)],
        ][seed % 4].transpose(*rng.permutation(cells.dims))
        sizes, indexers = {"a": rng.integers(1, 30), "b": rng.integers(1, 5)}, {}
        for n, dim in enumerate(rng.permutation(cells.dims)[: rng.integers(1, 4)]):
            dims = ["a", "b"] if n == 0 else list(rng.permutation(["a", "b"])[: rng.integers(1, 3)])
            at = rng.integers(-3, cells.sizes[dim], [sizes[d] for d in dims])
            indexers[str(dim)] = xr.DataArray(at, dims=dims)
        cells = cells.isel(indexers).reset_coords(drop=True)
        return [cells, cells.isel(b=0), cells.isel(a=slice(None, None, -2)) + 1][seed % 3]

    cells, lazy = stored
    if seed % 5 == 0:
        lazy = xr.open_zarr(tmp_path / "in.zarr").v
    result = sidr.query(selected(lazy), a=...).sum()
    assert not [name for name in result.data.dask.layers if "vindex" in name]
    xr.testing.assert_allclose(result.compute(), selected(cells).sum("a"))


def test_only_chunks_that_hold_points_are_read(stored, tmp_path):
    for path in (tmp_path / "in.zarr/v").glob("?.?.?"):
        if path.name[2:] not in ("0.0", "1.1", "2.3"):
            path.write_bytes(b"not a chunk")
    result = sidr.query(stations(sidr.open(tmp_path / "in.zarr").v), time=4).sum()
    assert sidr.explain(result).bytes_read == 4 * 3 * CHUNK_BYTES
    xr.testing.assert_allclose(result.compute(), stations(stored[0]).coarsen(time=4).sum())


def test_valid_times_are_read_once(stored):
    valid = xr.DataArray(np.arange(18), dims="start") + xr.DataArray(np.arange(7), dims="lead")
    cells, lazy = (each.sel(time=valid).drop_vars("time") for each in stored)
    result = sidr.query(lazy, start=...).sum()
    assert sidr.explain(result).bytes_read == stored[0].nbytes
    xr.testing.assert_allclose(result.compute(), cells.sum("start"))


def test_points_beside_the_whole_array(stored):
    def both(cells, total):
        return xr.Dataset({"at": total(stations(cells).rename(at="s")), "all": total(cells)})

    result = both(stored[1], lambda cells: sidr.query(cells, time=...).sum())
    xr.testing.assert_allclose(result.compute(), both(stored[0], lambda cells: cells.sum("time")))


@pytest.mark.parametrize("of_query", [False, True])
def test_a_submitted_selection_is_known(stored, tmp_path, of_query):
    cells, lazy = stored
    if of_query:
        cells, lazy = cells.coarsen(time=2).sum(), sidr.query(lazy, time=2).sum()
    for _ in range(2):
        result = sidr.submit(stations(lazy), to=tmp_path / "out.zarr").result()
        xr.testing.assert_allclose(result.compute(), stations(cells))
    with pytest.raises(FileExistsError, match="another query"):
        sidr.submit(stations(lazy, x=(0, 19, 7, 3, 16, 0)), to=tmp_path / "out.zarr")


@pytest.mark.parametrize("format", ["NETCDF3_64BIT", "NETCDF4"])
def test_many_points_in_little_memory(tmp_path, format):
    rng = np.random.default_rng(0)
    cells = xr.DataArray(rng.normal(size=(400, 40, 50)), dims=("time", "y", "x"), name="v")
    packing = {"v": {"chunksizes": (7, 20, 25), "zlib": True}} if format == "NETCDF4" else None
    cells.to_netcdf(tmp_path / "in.nc", format=format, encoding=packing)
    at = rng.integers(0, 40, (2, 90))
    query = sidr.query(stations(sidr.open(tmp_path / "in.nc").v, *at), time=40, memory="4MiB")
    expected = stations(cells, *at).coarsen(time=40).sum()
    xr.testing.assert_allclose(query.sum().compute(), expected)
    assert sidr.explain(query.sum()).bytes_read < 1.05 * cells.nbytes


def test_results_on_the_grid_of_the_points(stored):
    query, cells = sidr.query(stations(stored[1]), time=...), stations(stored[0])
    xr.testing.assert_allclose(query.anomaly().compute(), cells - cells.mean("time"))
    np.testing.assert_allclose(query.cumsum(), cells.cumsum("time"))
    np.testing.assert_allclose(query.transform(np.flip), cells[::-1])
    anomalies = stations(sidr.query(stored[1], time=...).anomaly())
    np.testing.assert_allclose(sidr.query(anomalies, time=1).sum(), cells - cells.mean("time"))


@pytest.mark.parametrize("seed", range(6))
def test_more_points_than_a_task_holds_are_read_once(tmp_path, seed):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random((120, 16, 20)) < 0.1, np.nan, rng.normal(size=(120, 16, 20)))
    cells = xr.DataArray(values, dims=("time", "y", "x"), name="v")
    cells.to_zarr(tmp_path / "in.zarr", encoding={"v": {"chunks": (60, 4, 5)}}, zarr_format=2)
    at, order = rng.integers(0, 16, (2, 1500)), rng.permutation(["time", "at"])
    lazy = (2 * stations(sidr.open(tmp_path / "in.zarr").v, *at)).transpose(*order)
    points = (2 * stations(cells, *at)).transpose(*order)
    rule, groups = [
        (20, points.coarsen(time=20).construct(time=("time", "cell"))),
        (..., points.rename(time="cell")),
        (sidr.Rolling(3), points.rolling(time=3).construct("cell")),
    ][seed % 3]
    name = ["mean", "max", "count", "median", "std", "sum"][seed]
    result = getattr(sidr.query(lazy, time=rule, memory="1MiB"), name)()
    assert sidr.explain(result).bytes_read < 1.6 * cells.nbytes
    # A rolling window that lacks a cell has no result.
    expected = getattr(groups, name)("cell")
    found = result.compute()
    whole = groups.notnull().all("cell") | (seed % 3 < 2)
    xr.testing.assert_allclose(found.where(whole), expected.where(whole))
    xr.testing.assert_allclose(result.isel(at=[700, 3]).compute(), found.isel(at=[700, 3]))
