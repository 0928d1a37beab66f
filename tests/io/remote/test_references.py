"""References are read whole or refused, and credentials go only to their own server."""

import json
import threading

import fsspec
import numpy as np
import pytest
from fsspec.implementations.reference import LazyReferenceMapper

import dask_sidr as sidr
from dask_sidr.io.formats import zarr_remote
from tests.io.remote.conftest import Server
from tests.io.remote.test_requests import synchronous

__all__ = ["synchronous"]
VALUES = np.arange(1.0, 9)
SECRETS = {"headers": {"Authorization": "Bearer abc", "X-Key": "abc"}, "cookies": {"id": "abc"}}


def references(folder, *places):
    """References to four chunks of ``data.bin``, which is read from each place in turn."""
    (folder / "data.bin").write_bytes(VALUES.tobytes())
    array = {"shape": [8], "chunks": [2], "dtype": "<f8", "fill_value": "NaN", "order": "C"}
    metadata = {
        ".zgroup": {"zarr_format": 2},
        "v/.zarray": {"zarr_format": 2, "compressor": None, "filters": None, **array},
        "v/.zattrs": {"_ARRAY_DIMENSIONS": ["t"]},
    }
    chunks = {f"v/{n}": [f"{places[n % len(places)]}/data.bin", 16 * n, 16] for n in range(4)}
    return {key: json.dumps(value) for key, value in metadata.items()} | chunks


def to_parquet(path, found, engine="pyarrow"):
    pytest.importorskip("kerchunk")
    pytest.importorskip(engine)
    mapper = LazyReferenceMapper.create(str(path), record_size=2, engine=engine)
    for key, value in found.items():
        mapper[key] = value
    mapper.flush()


@pytest.fixture
def other(server):
    with Server(server.folder) as other:
        threading.Thread(target=other.serve_forever, args=(0.01,), daemon=True).start()
        yield other
        other.shutdown()


def secrets_seen_by(server):
    seen = set()
    server.fault = lambda _, request: seen.update(
        k for k, v in request.headers.items() if "abc" in v
    )
    return seen


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("engine", ["pyarrow", "fastparquet"])
@pytest.mark.parametrize("remote", [False, True])
def test_parquet_with_an_absent_chunk(server, tmp_path, engine, remote):
    found = references(tmp_path, server.url)
    del found["v/2"]
    to_parquet(tmp_path / "refs.parq", found, engine)
    ds = sidr.open(f"{server.url if remote else tmp_path}/refs.parq")
    np.testing.assert_array_equal(ds.v, [1, 2, 3, 4, np.nan, np.nan, 7, 8])


@pytest.mark.parametrize("harm", ["truncated", "emptied", "removed"])
@pytest.mark.parametrize("remote", [False, True])
def test_a_damaged_file_of_parquet_is_an_error(server, tmp_path, harm, remote):
    to_parquet(tmp_path / "refs.parq", references(tmp_path, tmp_path))
    file = tmp_path / "refs.parq/v/refs.1.parq"
    file.write_bytes(file.read_bytes()[: 100 if harm == "truncated" else 0])
    if harm == "removed":
        file.unlink()
    with pytest.raises(sidr.SidrError, match=r"refs\.1\.parq"):
        sidr.open(f"{server.url if remote else tmp_path}/refs.parq").v.compute()


@pytest.mark.parametrize("large", [1, 200_000])
def test_changed_targets_and_references_are_noticed(server, tmp_path, monkeypatch, large):
    monkeypatch.setattr(zarr_remote, "_LARGE", large)
    to_parquet(tmp_path / "refs.parq", found := references(tmp_path, server.url))

    def total(**options):
        result = sidr.query(sidr.open(f"{server.url}/refs.parq").v, t=8).sum()
        return sidr.submit(result, to=tmp_path / "out.zarr", **options).result().values.item()

    assert total() == total() == 36
    (tmp_path / "data.bin").write_bytes((2 * VALUES).tobytes())
    assert total(update=True) == 72
    to_parquet(tmp_path / "refs.parq", found | {"v/3": found["v/0"]})
    assert total(update=True) == 48


def test_only_the_origin_of_references_gets_their_credentials(server, other, tmp_path):
    (tmp_path / "refs.json").write_text(json.dumps(references(tmp_path, server.url, other.url)))
    ours, theirs = secrets_seen_by(server), secrets_seen_by(other)
    ds = sidr.open(f"{server.url}/refs.json", storage_options=SECRETS)
    ours.clear()
    np.testing.assert_array_equal(ds.v, VALUES)
    assert ours == {"Authorization", "X-Key", "Cookie"} and not theirs and other.log


@pytest.mark.parametrize("options", [SECRETS, {"remote_options": SECRETS}])
def test_credentials_for_targets_go_to_one_server(server, other, tmp_path, options):
    ours, theirs = secrets_seen_by(server), secrets_seen_by(other)
    (tmp_path / "two.json").write_text(json.dumps(references(tmp_path, server.url, other.url)))
    np.testing.assert_array_equal(
        sidr.open(tmp_path / "two.json", storage_options=options).v, VALUES
    )
    assert not ours and not theirs
    (tmp_path / "one.json").write_text(json.dumps(references(tmp_path, server.url)))
    np.testing.assert_array_equal(
        sidr.open(tmp_path / "one.json", storage_options=options).v, VALUES
    )
    assert "Authorization" in ours


def test_each_server_may_have_its_own_credentials(server, other, tmp_path):
    (tmp_path / "refs.json").write_text(json.dumps(references(tmp_path, server.url, other.url)))
    theirs = secrets_seen_by(other)
    server.fault = lambda _, request: None if "Authorization" in request.headers else 401
    with pytest.raises(sidr.SidrError, match="its own options"):
        sidr.open(tmp_path / "refs.json", storage_options=SECRETS).v.compute()
    options = {"remote_options": {server.url: SECRETS}}
    np.testing.assert_array_equal(
        sidr.open(tmp_path / "refs.json", storage_options=options).v, VALUES
    )
    assert not theirs


def test_references_and_their_targets_in_a_bucket(options, tmp_path):
    root = f"s3://inputs/{tmp_path.name}"
    to_parquet(tmp_path / "refs.parq", references(tmp_path, root))
    files = {p.relative_to(tmp_path): p.read_bytes() for p in tmp_path.rglob("*") if p.is_file()}
    fsspec.filesystem("s3", **options).pipe({f"{root}/{k}": data for k, data in files.items()})
    for place, given in (root, options), (tmp_path, {"remote_options": {"s3://": options}}):
        np.testing.assert_array_equal(
            sidr.open(f"{place}/refs.parq", storage_options=given).v, VALUES
        )
