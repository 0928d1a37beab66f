"""Store objects, Icechunk sessions and kerchunk's references, made by the real libraries."""

import json

import pytest
import xarray as xr
import zarr

import dask_sidr as sidr
from tests.io.remote.test_requests import assert_right, highest, sample, synchronous, write
from tests.io.samples import source_of

__all__ = ["synchronous"]


def assert_direct(ds):
    assert sidr.explain(highest(ds)).direct
    assert all(part.layout.chunk_format for part in source_of(ds.v.data).parts)
    assert_right(highest(ds))


@pytest.mark.parametrize("kind", ["memory", "local", "wrapped"])
def test_store_objects(tmp_path, kind):
    path = tmp_path / "in.zarr"
    store = zarr.storage.MemoryStore() if kind == "memory" else zarr.storage.LocalStore(path)
    sample().to_zarr(store, consolidated=False, encoding={"v": {"chunks": (3, 60, 90)}})
    store = zarr.storage.WrapperStore(store) if kind == "wrapped" else store
    assert_direct(sidr.open(store))
    for _ in range(2):
        assert_right(sidr.submit(highest(sidr.open(store)), to=tmp_path / "out.zarr").result())
    if kind != "memory":
        with pytest.raises(sidr.SidrError, match="overlaps the input"):
            sidr.submit(highest(sidr.open(store)), to=path, overwrite=True)


def test_an_icechunk_snapshot_is_the_identity(tmp_path):
    icechunk = pytest.importorskip("icechunk")
    path, out = tmp_path / "repo.zarr", tmp_path / "out.zarr"
    repo, snapshots = icechunk.Repository.create(icechunk.local_filesystem_storage(str(path))), []
    for seed in range(2):
        session = repo.writable_session("main")
        encoding = {"v": {"chunks": (4, 30, 90), "shards": (20, 60, 90)}} if seed else None
        sample(seed).to_zarr(session.store, mode="w", consolidated=False, encoding=encoding)
        with pytest.raises(sidr.SidrError, match="commit it"):
            sidr.open(session.store)
        snapshots.append(session.commit("values"))

    def at(number):
        return sidr.open(repo.readonly_session(snapshot_id=snapshots[number]).store)

    assert_direct(at(0))
    assert_right(highest(at(1)), 1)
    for _ in range(2):
        assert_right(sidr.submit(highest(at(0)), to=out).result())
    with pytest.raises(FileExistsError):
        sidr.submit(highest(at(1)), to=out)
    with pytest.raises(sidr.SidrError, match="overlaps the input"):
        sidr.submit(highest(at(1)), to=path, overwrite=True)


def virtual(tmp_path, name):
    virtualizarr = pytest.importorskip("virtualizarr")
    from obspec_utils.registry import ObjectStoreRegistry
    from obstore.store import LocalStore

    write(tmp_path, name, sample())
    parsers = virtualizarr.parsers
    parser = parsers.NetCDF3Parser() if name == "classic.nc" else parsers.HDFParser()
    registry = ObjectStoreRegistry({"file://": LocalStore()})
    return virtualizarr.open_virtual_dataset((tmp_path / name).as_uri(), registry, parser)


@pytest.mark.filterwarnings("ignore")  # VirtualiZarr's own
@pytest.mark.parametrize(
    ("name", "form"), [("chunked.nc", "json"), ("classic.nc", "json"), ("chunked.nc", "parquet")]
)
def test_references(tmp_path, name, form):
    path = tmp_path / f"refs.{form}"
    virtual(tmp_path, name).vz.to_kerchunk(str(path), format=form)
    ds = sidr.open(path)
    xr.testing.assert_equal(ds, sample())
    assert_direct(ds)
    with pytest.raises(sidr.SidrError, match="overlaps the input"):
        sidr.submit(highest(ds), to=tmp_path / name, overwrite=True)
    write(tmp_path, name, sample(1))
    with pytest.raises(sidr.SidrError, match="has changed"):
        highest(ds).compute()
    (tmp_path / name).unlink()
    with pytest.raises(FileNotFoundError, match=name):
        highest(ds).compute()


@pytest.mark.filterwarnings("ignore")
def test_remote_references_to_remote_files(server, tmp_path):
    references = virtual(tmp_path, "chunked.nc").vz.to_kerchunk(format="dict")
    text = json.dumps(references).replace(f"file://{tmp_path}", str(tmp_path))
    (tmp_path / "refs.json").write_text(text.replace(str(tmp_path), server.url))
    server.fail_every_seventh()
    assert_direct(sidr.open(f"{server.url}/refs.json"))
    assert ("HEAD", "/chunked.nc", None) in server.log


def test_other_json_is_refused(tmp_path):
    (tmp_path / "map.json").write_text('{"type": "FeatureCollection"}')
    with pytest.raises(sidr.SidrError, match="not kerchunk's references"):
        sidr.open(tmp_path / "map.json")
