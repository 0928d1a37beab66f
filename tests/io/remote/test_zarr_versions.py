"""A change to the objects of a Zarr store is noticed, wherever it is and whoever opened it."""

import os
import pickle
import shutil

import numpy as np
import pytest
import xarray as xr
import zarr

import dask_sidr as sidr
from dask_sidr.io.formats import zarr_remote
from dask_sidr.io.formats.zarr_versions import seconds_of
from dask_sidr.io.stores import file_behind, file_of, lasting_name
from tests.io.remote.test_requests import synchronous
from tests.io.samples import source_of

__all__ = ["synchronous"]
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def fill(store, value, chunks=10, **options):
    """Write the first ten chunks of an array of ``chunks``."""
    group = zarr.open_group(store, mode="a")
    if "v" not in group:
        shape = {"shape": (chunks, 4), "chunks": (1, 4), "dimension_names": ("t", "x")}
        group.create_array("v", dtype="f8", **shape, **options)
    group["v"][:10] = value


def mean_of(ds):
    return sidr.query(ds.v.isel(t=slice(10)), t=5).mean()


def assert_followed(opener, rewrite, out):
    """An output of 1 is reused, is refused once the input is 2, and is updated to 2."""
    for _ in range(2):
        np.testing.assert_array_equal(sidr.submit(mean_of(opener()), to=out).result(), 1)
    rewrite()
    with pytest.raises(FileExistsError):
        sidr.submit(mean_of(opener()), to=out)
    np.testing.assert_array_equal(sidr.submit(mean_of(opener()), to=out, update=True).result(), 2)


@pytest.mark.parametrize("codecs", ["auto", zarr.codecs.Crc32cCodec()], ids=["direct", "library"])
def test_the_chunks_that_are_read_of_a_huge_array_are_its_version(server, tmp_path, codecs):
    fill(path := tmp_path / "in.zarr", 1, 200_001, compressors=codecs)
    zarr.consolidate_metadata(path)
    url = f"{server.url}/in.zarr"
    assert_followed(lambda: sidr.open(url), lambda: fill(path, 2), tmp_path / "out.zarr")
    assert len(server.log) < 1000

    def described():
        return source_of(sidr.open(url).v.data).select([slice(10), slice(None)]).description()

    before = described()
    assert described() == before
    fill(path, 3)
    assert described() != before


@pytest.mark.parametrize("chunks", [10, 5000, 200_001])
def test_a_store_that_is_half_rewritten_under_a_query_is_refused(tmp_path, chunks):
    fill(path := tmp_path / "in.zarr", 1, chunks)
    result = mean_of(sidr.open(f"local://{path}"))
    zarr.open_array(path / "v")[:5] = 2
    with pytest.raises(sidr.SidrError, match="has changed"):
        result.compute()


def test_each_large_store_of_a_series_is_pinned_where_it_is_read(server, tmp_path, monkeypatch):
    monkeypatch.setattr(zarr_remote, "_LARGE", 2)
    for n in range(2):
        steps = np.arange(6.0 * n, 6 * n + 6)
        xr.Dataset({"v": ("t", steps + 1)}, {"t": steps}).to_zarr(
            tmp_path / f"{n}.zarr", encoding={"v": {"chunks": (1,)}}
        )
    ds = sidr.open([f"{server.url}/{n}.zarr" for n in range(2)])
    result = sidr.query(ds.v[9:2:-3].drop_vars("t"), t=3).sum()
    pinned = [part.layout.pins.rows["number"].tolist() for part in source_of(ds.v.data).parts]
    assert pinned == [[3], [0, 3]] and result.values.tolist() == [10 + 7 + 4]
    zarr.open_array(tmp_path / "1.zarr/v")[3] = 5
    with pytest.raises(sidr.SidrError, match="has changed"):
        result.compute()


def test_a_task_carries_only_its_own_pins(tmp_path, monkeypatch):
    monkeypatch.setattr(zarr_remote, "_MOST_ASKED", 4)
    fill(path := tmp_path / "in.zarr", 1, 1000)
    source = source_of(sidr.open(f"local://{path}").v.data)
    part = pickle.loads(pickle.dumps(source.crop((slice(3, 5), slice(0, 4)))))
    assert part.parts[0].layout.pins.rows["number"].tolist() == [3, 4]
    np.testing.assert_array_equal(part.load(), 1)
    (path / "v/c/4/0").unlink()
    with pytest.raises(sidr.SidrError, match="has changed"):
        part.load()


def test_a_result_that_is_submitted_again_looks_at_its_input_again(server, tmp_path):
    fill(path := tmp_path / "in.zarr", 1)
    result = mean_of(sidr.open(f"{server.url}/in.zarr"))
    sidr.submit(result, to=tmp_path / "out.zarr").result()
    fill(path, 2)
    with pytest.raises(sidr.SidrError, match="has changed"):
        sidr.submit(result, to=tmp_path / "out.zarr")


@pytest.mark.parametrize("kind", ["url", "remote url", "object"])
def test_a_zip_that_is_replaced_by_one_of_the_same_size(server, tmp_path, kind):
    archive = tmp_path / "in.zip"

    def pack(value):
        fill(tmp_path / "in", value, compressors=None)
        os.replace(shutil.make_archive(tmp_path / "new", "zip", tmp_path / "in"), archive)

    def opener():
        if kind == "object":
            return sidr.open(zarr.storage.ZipStore(archive, mode="r"))
        return sidr.open(f"zip://::{archive if kind == 'url' else f'{server.url}/in.zip'}")

    pack(1)
    sent = pickle.dumps(mean_of(opener()))
    assert_followed(opener, lambda: pack(2), tmp_path / "out.zarr")
    with pytest.raises(sidr.SidrError, match="has changed"):
        pickle.loads(sent).compute()


def test_a_wrapped_store_that_is_rewritten_is_refused(tmp_path):
    fill(path := tmp_path / "in.zarr", 1)
    result = mean_of(sidr.open(zarr.storage.WrapperStore(zarr.storage.LocalStore(path))))
    np.testing.assert_array_equal(result, 1)
    fill(path, 2)
    with pytest.raises(sidr.SidrError, match="has changed"):
        result.compute()


def test_a_store_in_memory_is_read_as_it_was_opened():
    fill(store := zarr.storage.MemoryStore(), 1)
    result = mean_of(sidr.open(store))
    fill(store, 2)
    np.testing.assert_array_equal(result, 1)


def test_input_without_versions_is_named(server, tmp_path, monkeypatch):
    fill(tmp_path / "in.zarr", 1)
    url = f"{server.url}/in.zarr"
    assert source_of(sidr.open(url).v.data).unversioned() is None
    assert source_of(sidr.open(tmp_path / "in.zarr").v.data).unversioned() is None
    send = server.RequestHandlerClass.send_header
    monkeypatch.setattr(
        server.RequestHandlerClass,
        "send_header",
        lambda self, name, value: name == "ETag" or send(self, name, value),
    )
    first, second = (source_of(sidr.open(f"{url}?token=secret").v.data) for _ in range(2))
    assert first.unversioned() == url and first.token != second.token

    class Own(zarr.storage.MemoryStore):
        pass

    fill(store := Own(), 1)
    assert source_of(sidr.open(store).v.data).unversioned() == "zarr://Own"


@pytest.mark.parametrize("opener", [sidr.open, lambda s: xr.open_zarr(s, consolidated=False)])
def test_an_icechunk_repository_is_an_input_with_a_name(tmp_path, opener):
    icechunk = pytest.importorskip("icechunk")
    fill(around := tmp_path / "around.zarr", 0)
    paths = [str(around / "repo"), str(tmp_path / "other")]
    repos = [icechunk.Repository.create(icechunk.local_filesystem_storage(p)) for p in paths]

    def commit(repo, value):
        fill((session := repo.writable_session("main")).store, value)
        session.commit("values")

    def latest(repo=repos[0]):
        return opener(repo.readonly_session("main").store)

    commit(repos[0], 1)
    commit(repos[1], 3)
    assert lasting_name(file_of(repos[0].readonly_session("main").store)) == paths[0]
    wrapped = zarr.storage.WrapperStore(repos[0].readonly_session("main").store)
    assert source_of(sidr.open(wrapped).v.data).unversioned() == "zarr://WrapperStore"
    with pytest.raises(sidr.SidrError, match="overlaps the input"):
        sidr.submit(mean_of(latest()), to=around, overwrite=True)
    assert_followed(latest, lambda: commit(repos[0], 2), tmp_path / "out.zarr")
    with pytest.raises(FileExistsError):
        sidr.submit(mean_of(latest(repos[1])), to=tmp_path / "out.zarr", update=True)


def test_a_repository_in_a_bucket_is_named_without_its_keys(options):
    icechunk = pytest.importorskip("icechunk")
    storage = icechunk.s3_storage(
        bucket="inputs",
        prefix="a/repo",
        region="us-east-1",
        endpoint_url=options["endpoint_url"],
        allow_http=True,
        force_path_style=True,
        access_key_id=options["key"],
        secret_access_key=options["secret"],
    )
    store = icechunk.Repository.create(storage).readonly_session("main").store
    assert lasting_name(file_of(store)) == "s3://inputs/a/repo"
    assert file_behind(store).listing() == [[store.session.snapshot_id]]


@pytest.mark.parametrize("listed", [False, True])
def test_a_scalar_and_an_empty_array_are_pinned_and_read(server, tmp_path, listed):
    data = xr.Dataset({"one": 3.0, "none": (("t", "x"), np.ones((0, 2)))})
    data.to_zarr(path := tmp_path / "in.zarr")
    ds = sidr.open(f"local://{path}" if listed else f"{server.url}/in.zarr")
    source = source_of(ds.one.data)
    assert source.unversioned() is None
    xr.testing.assert_identical(ds.compute(), data)
    zarr.open_array(path / "one")[...] = 4
    with pytest.raises(sidr.SidrError, match="has changed"):
        source.load()


@pytest.mark.parametrize(
    ("date", "seconds"),
    [("Thu, 01 Jan 1970 00:01:00 GMT", 60), ("1970-01-01T00:01:00.000Z", 60), ("lately", 0)],
)
def test_the_date_of_an_object_in_each_spelling(date, seconds):
    assert seconds_of({"updated": date}) == seconds
