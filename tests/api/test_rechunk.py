"""``rechunk`` gives what xarray's ``chunk`` does, by every way of moving values."""

from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from xarray.groupers import TimeResampler

import dask_sidr as sidr
from benchmarks.clusters import local_client
from dask_sidr.api.limits import budget_of
from dask_sidr.api.rechunk import rechunked
from dask_sidr.graph.bundles import bundled
from dask_sidr.graph.layer import query_layers

SERIES = {"time": -1, "y": 2, "x": 5}
# The last stored chunk is decoded at its full length of four days.
STORED_BYTES = 92 * 6 * 10 * 4
DTYPES = ["f4", ">f8", "i2", "bool", "c8", "M8[s]", "m8[ns]", "U3", "S2", "O"]


@pytest.fixture(scope="module")
def maps():
    values = np.random.default_rng(0).normal(size=(90, 6, 10)).astype("f4")
    values[3, 2] = np.nan
    coords = {"time": xr.date_range("2001", periods=90), "area": (("y", "x"), np.ones((6, 10)))}
    return xr.DataArray(values, coords, ("time", "y", "x"), "v", {"units": "K"})


@pytest.fixture(scope="module")
def store(maps, tmp_path_factory):
    path = tmp_path_factory.mktemp("rechunk") / "maps.zarr"
    maps.to_zarr(path, zarr_format=2, encoding={"v": {"chunks": (4, 6, 10)}})
    return path


@pytest.fixture(scope="module")
def client():
    with local_client(2) as client:
        yield client


def tight(itemsize=4):
    """Limits under which even a small array goes through scratch files."""
    return replace(budget_of(6000 * max(itemsize, 5), None), held=1000)


@st.composite
def chunkings(draw, length):
    cuts = sorted(draw(st.sets(st.integers(1, length), max_size=3)) | {0, length})
    return draw(st.sampled_from([-1, tuple(np.diff(cuts).tolist())]) | st.integers(1, length + 1))


@settings(max_examples=40)
@given(st.data(), st.sampled_from(DTYPES))
def test_values_and_chunks_are_xarrays(data, dtype):
    shape = data.draw(st.lists(st.integers(1, 7), min_size=1, max_size=3))
    dims = data.draw(st.permutations("abc"))[: len(shape)]
    array = xr.DataArray(np.arange(np.prod(shape)).reshape(shape).astype(dtype), dims=dims)
    old, new = ({dim: data.draw(chunkings(n)) for dim, n in array.sizes.items()} for _ in "12")
    found = sidr.rechunk(array.chunk(old), new)
    assert (found.chunks, found.dtype) == (array.chunk(new).chunks, array.dtype)
    xr.testing.assert_identical(found.compute(), array)


@pytest.mark.parametrize("opener", [sidr.open, xr.open_zarr, xr.open_dataset])
@pytest.mark.parametrize("chunks", [SERIES, {"time": TimeResampler("MS")}, {"y": "auto"}, 4])
def test_a_stored_dataset_keeps_its_labels(store, opener, chunks):
    given = opener(store)
    found = sidr.rechunk(given, chunks)
    assert found.chunks == given.chunk(chunks).chunks
    assert sidr.explain(found).direct
    xr.testing.assert_identical(found.compute(), given.compute())


def test_series_go_through_scratch_and_are_read_once(store, maps):
    series = rechunked(sidr.open(store).v, {"time": -1, "y": 1, "x": 2}, tight())
    plan = sidr.explain(series)
    assert (plan.bytes_read, plan.bytes_staged) == (STORED_BYTES, maps.nbytes)
    xr.testing.assert_identical(series.compute(), maps)
    xr.testing.assert_identical(series[:, 2:4, 6].compute(), maps[:, 2:4, 6])


@pytest.mark.parametrize("dtype", DTYPES[:-1])
def test_each_dtype_goes_through_scratch(maps, dtype):
    cells = maps.copy(data=(np.arange(maps.size) % 97).reshape(maps.shape).astype(dtype))
    series = rechunked(
        cells.chunk(time=4), {"time": -1, "y": 1, "x": 2}, tight(cells.dtype.itemsize)
    )
    assert sidr.explain(series).bytes_staged == cells.nbytes
    xr.testing.assert_identical(series.compute(), cells)


def test_moved_values_are_counted():
    maps = xr.DataArray(da.zeros((4000, 100, 200), chunks=(50, -1, -1)), dims=("time", "y", "x"))
    plan = sidr.explain(sidr.rechunk(maps, time=-1, y=10))
    assert plan.bytes_moved == maps.nbytes
    assert "shuffle" in str(plan)


def test_a_large_rechunk_between_processes_goes_through_scratch(tmp_path):
    layout = {"shape": (8000, 100, 200), "chunks": (50, 100, 200), "dtype": "f4"}
    zarr.create_array(tmp_path / "a.zarr", name="v", dimension_names=["t", "y", "x"], **layout)
    series = sidr.rechunk(sidr.open(tmp_path / "a.zarr").v, t=-1, y=10, x=20)
    assert sidr.explain(series, n_workers=2, memory_limit="16GiB").bytes_staged == series.nbytes
    assert not sidr.explain(series, n_workers=1, memory_limit="16GiB").bytes_staged


def test_other_dimensions_are_cut_to_fit_and_agree():
    def zeros(dims, *shape):
        return dims, da.zeros(shape, chunks=(1, *shape[1:]), dtype="f4")

    cube, plane = zeros(("time", "y", "x"), 300, 721, 1440), zeros(("time", "y"), 300, 721)
    found = sidr.rechunk(xr.Dataset({"zonal": plane, "cube": cube}), time=-1)
    assert found.chunks["time"] == (300,) and found.chunks["x"] == (1440,)
    assert 32 * 2**20 < 4 * np.prod(found.cube.data.chunksize) <= 64 * 2**20


def test_a_tree_is_rechunked_node_by_node(maps):
    nodes = {"/": xr.Dataset(coords={"time": maps.time}), "/air": maps.to_dataset().chunk(time=7)}
    tree = xr.DataTree.from_dict(nodes | {"/still": xr.Dataset({"z": ("y", np.arange(6))})})
    found = sidr.rechunk(tree, time=TimeResampler("MS"), y=4)
    assert found["air"].v.chunks == ((31, 28, 31), (4, 2), (10,))
    xr.testing.assert_identical(found.compute(), tree.compute())


def test_a_later_query_reads_the_store_and_moves_nothing(store, maps):
    means = sidr.query(sidr.rechunk(sidr.open(store).v, SERIES), time="MS").mean()
    assert len(query_layers(means.data.dask)) == 1
    assert sidr.explain(means).bytes_read == STORED_BYTES
    np.testing.assert_allclose(means, maps.resample(time="MS").mean(), atol=1e-6)


def test_chunks_that_break_their_declared_dtype_are_not_cast(maps):
    halves = maps.copy(data=da.ones(maps.shape, chunks=9).map_blocks(lambda x: x / 2, dtype=int))
    for budget in budget_of(None, None), tight(8):
        with pytest.raises(sidr.SidrError, match="dtype"):
            rechunked(halves, {"time": -1, "y": 1, "x": 2}, budget).compute()


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        ({"tme": 1}, "unknown dimension 'tme'.*time"),
        *(({"time": size}, "chunks of 'time' cannot be") for size in (0, -2, 2.5, True, (1, 2))),
        ({"time": "soon"}, "size of 'time'"),
        ([1, 2, 3], "maps dimensions to sizes"),
    ],
)
def test_bad_chunks_are_refused(maps, chunks, message):
    with pytest.raises(sidr.SidrError, match=message):
        sidr.rechunk(maps, chunks)


def test_a_store_has_the_chunks_and_resumes_under_another_plan(store, maps, client, tmp_path):
    out = tmp_path / "series.zarr"

    def submit(chunks, **options):
        return sidr.submit(sidr.rechunk(sidr.open(store), chunks), client, to=out, **options)

    submit(SERIES).result()
    kept, lost = out / "v/0.0.0", out / "v/0.2.1"
    written = kept.stat().st_mtime_ns
    lost.unlink()
    with dask.config.set({"sidr.held-memory": 1000}):
        xr.testing.assert_identical(submit(SERIES).result().v.compute(), maps)
    assert kept.stat().st_mtime_ns == written
    with pytest.raises(sidr.SidrError, match="overwrite"):
        submit({"time": 30})
    assert zarr.open_array(out / "v").chunks == (90, 2, 5)


def test_small_chunks_are_bundled_and_still_go_through_scratch(client, tmp_path):
    values = np.arange(400 * 16 * 16.0).reshape(400, 16, 16)
    maps = xr.DataArray(values, dims=("time", "y", "x"), name="v")
    maps.to_zarr(tmp_path / "in.zarr", zarr_format=2, encoding={"v": {"chunks": (5, 16, 16)}})
    budget = replace(budget_of(200_000, None), held=1000)
    series = rechunked(sidr.open(tmp_path / "in.zarr").v, {"time": -1, "y": 1, "x": 1}, budget)
    coarser = bundled(series.data, series.data.dask).array
    assert coarser.npartitions < series.data.npartitions
    assert sidr.explain(coarser).bytes_staged == maps.nbytes
    found = sidr.submit(series, client, to=tmp_path / "out.zarr").result()
    xr.testing.assert_identical(found.compute(), maps)


@pytest.mark.parametrize("opener", [sidr.open, xr.open_zarr, xr.open_dataset])
def test_a_submitted_chunk_takes_the_same_path(store, maps, client, opener, tmp_path):
    before = set(client.cluster.scheduler.task_prefixes)
    client.cluster.scheduler.task_prefixes.pop("sidr-map", None)
    found = sidr.submit(opener(store).v.chunk(SERIES), client, to=tmp_path / "o.zarr").result()
    ran = set(client.cluster.scheduler.task_prefixes)
    assert "sidr-map" in ran and not any("rechunk" in name for name in ran - before)
    assert found.encoding["chunks"] == (90, 2, 5)
    xr.testing.assert_identical(found.compute(), maps)


def _by_ufunc(v):
    options = {"input_core_dims": [["time"]], "output_core_dims": [["time"]]}
    return xr.apply_ufunc(np.sort, v, dask="parallelized", **options)


def _by_blocks(v):
    return v.map_blocks(lambda part, other: part - other.max("time"), [v], template=v)


@pytest.mark.parametrize("function", [_by_ufunc, _by_blocks])
def test_accelerate_rechunks_for_a_users_function(store, maps, function):
    series = xr.open_zarr(store).v.chunk(SERIES)
    with sidr.accelerate(force=True) as report:
        found = function(series)
        function(maps.chunk(SERIES))
    assert (len(report.taken), report.declined) == (1, [])
    assert sidr.explain(found).bytes_read == STORED_BYTES
    xr.testing.assert_identical(found.compute(), function(series).compute())
