"""Zarr output on a real S3-protocol server, which the tests start on loopback."""

import pickle

import fsspec
import pytest
import xarray as xr

from dask_sidr.api.outputs import is_complete
from dask_sidr.errors import SidrError
from tests.io.write.driver import fill, start, ten_blocks, write


def test_write_resume_and_overwrite(options, layout):
    url, template = f"s3://results/{layout[-1]}/out.zarr", ten_blocks()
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
    assert options["secret"].encode() not in b"".join(s3.cat(s3.find("results/b.zarr")).values())
    assert options["secret"] not in repr(writer)
    with pytest.raises(SidrError, match="bucket does not exist") as caught:
        start("s3://absent/b.zarr", ten_blocks(), storage_options=options)
    assert options["secret"] not in str(caught.value)
    with pytest.raises(SidrError, match=r"'s3://results/b\.txt'"):
        start(f"s3://me:{options['secret']}@results/b.txt?token={options['secret']}", ten_blocks())
