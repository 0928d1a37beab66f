"""Zarr output on a real S3-protocol server, which the tests start on loopback."""

import os
import pickle

import fsspec
import pytest
import xarray as xr

from dask_sidr.api.outputs import is_complete
from dask_sidr.errors import SidrError
from tests.io.sinks.driver import fill, start, ten_blocks, write

SECRET = "dummy-secret-key"


@pytest.fixture(scope="module")
def options():
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("no_proxy", "127.0.0.1")
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        options = {"key": "dummy-key", "secret": SECRET, "endpoint_url": endpoint}
        fsspec.filesystem("s3", **options).mkdir("results")
        yield options
        server.stop()


def test_write_resume_and_overwrite(options):
    url, template = "s3://results/a/out.zarr", ten_blocks()
    assert not is_complete(url, storage_options=options)
    first = start(url, template, storage_options=options)
    fill(first, template, 6)
    assert not is_complete(url, storage_options=options)
    second = start(url, template, storage_options=options)
    assert len(fill(second, template)) == 4
    second.commit()
    assert is_complete(url, storage_options=options)
    xr.testing.assert_identical(second.open().compute(), template.compute())

    with pytest.raises(FileExistsError):
        start(url, template, query="query-2", storage_options=options)
    other = template.rename(tas="pr").chunk(time=20)
    write(url, other, query="query-2", overwrite=True, storage_options=options)
    xr.testing.assert_identical(xr.open_zarr(url, storage_options=options).load(), other.load())


def test_credentials_stay_out_of_stores_and_messages(options):
    sink = start("s3://results/b.zarr", ten_blocks(), storage_options=options)
    writer = pickle.loads(pickle.dumps(sink.writer("tas")))
    writer((0, 0), ten_blocks().tas.values[:3])
    s3 = fsspec.filesystem("s3", **options)
    assert SECRET.encode() not in b"".join(s3.cat(s3.find("results/b.zarr")).values())
    assert SECRET not in repr(writer)
    with pytest.raises(SidrError, match="bucket does not exist") as caught:
        start("s3://absent/b.zarr", ten_blocks(), storage_options=options)
    assert SECRET not in str(caught.value)
    with pytest.raises(SidrError, match=r"'s3://results/b\.csv'"):
        start(f"s3://me:{SECRET}@results/b.csv?token={SECRET}", ten_blocks())
