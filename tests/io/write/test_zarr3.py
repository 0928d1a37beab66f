"""What only Zarr format 3 has. The contract, resume and damage tests run over both formats."""

import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.codecs import BloscCodec, GzipCodec

import dask_sidr as sidr
from dask_sidr.api.request import Request
from dask_sidr.cluster.client.threads import run_on_threads
from dask_sidr.errors import SidrError
from dask_sidr.io.formats.zarr_codecs import chunk_format_of
from dask_sidr.io.write.encoding import WriteOptions
from tests.io.write.driver import fill, load, start, ten_blocks


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


def run(result, out, **options):
    destination, _ = Request(result, out, **{"zarr_format": 3, **options}).open()
    run_on_threads(destination)
    return destination.result()


@pytest.mark.parametrize(
    ("settings", "shards"),
    [
        ({}, None),
        ({"chunks": (4, 3), "shards": (8, 3), "compressors": numcodecs.Zstd(3)}, (8, 3)),
        ({"chunks": (4, 3), "shards": (-1, 99), "compressors": [GzipCodec()]}, (32, 6)),
        ({"chunks": (-1, 1), "shards": (-1, 2), "compressors": BloscCodec()}, (29, 2)),
        ({"chunks": (2, 2), "shards": (4, 4), "dtype": "i2", "_FillValue": -9}, (4, 4)),
    ],
)
def test_zarr_and_our_own_reader_read_it(out, settings, shards):
    run(ten_blocks(), out, encoding={"tas": settings})
    array = zarr.open_array(out / "tas")
    assert (array.metadata.zarr_format, array.shards) == (3, shards)
    assert chunk_format_of(array) is not None
    for found in load(out), sidr.open(out).compute(scheduler="sync"):
        xr.testing.assert_identical(found, ten_blocks().compute())


@pytest.mark.parametrize("fill_name", ["_FillValue", "missing_value"])
@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_gaps_are_missing_in_packed_numbers_and_dates(out, dtype, fill_name):
    template = ten_blocks()
    template["date"] = template.time.broadcast_like(template.tas).chunk(time=3)
    options = WriteOptions({"tas": {"dtype": np.dtype(dtype), fill_name: -9}}, zarr_format=3)
    fill(start(out, template, options=options), template, 2)
    seen = load(out)
    xr.testing.assert_equal(seen.tas[:6], template.tas[:6])
    assert seen.tas[6:].isnull().all() and seen.date.isnull().all()


def test_a_tree(out):
    tree = xr.DataTree.from_dict({"c": ten_blocks().rename(tas="c"), "a/b": ten_blocks().max()})
    xr.testing.assert_identical(run(tree, out).compute(), tree.compute())
    assert sidr.is_complete(out)
    xr.testing.assert_identical(xr.open_datatree(out, engine="zarr").load(), tree.compute())


def test_a_long_list_of_hits(out, monkeypatch):
    monkeypatch.setattr("dask_sidr.cluster.client.result._CHUNK_ROWS", 32)
    hits = sidr.query(ten_blocks().tas.assign_coords(x=["a", "bb", "", "é"])).filter(above=20)
    run(hits, out)
    assert sidr.is_complete(out) and zarr.open_array(out / "tas").chunks == (32,)
    xr.testing.assert_identical(load(out), hits.compute(scheduler="sync"))


@pytest.mark.parametrize(
    ("zarr_format", "settings", "message"),
    [
        (4, {}, "pass 2 or 3"),
        (2, {"chunks": (1, 1), "shards": (2, 2)}, "zarr_format=3"),
        (3, {"shards": (2, 2)}, "the chunks that they are to hold"),
        (3, {"chunks": (3, 4), "shards": (5, 4)}, "multiple of the chunk's"),
        (3, {"chunks": (3, 4), "shards": (6, 4, 1)}, "a length for each"),
        (3, {"compressors": numcodecs.BZ2()}, "does not specify"),
        (3, {"filters": [numcodecs.Shuffle()]}, "cannot have 'filters'"),
    ],
)
def test_refusals(out, zarr_format, settings, message):
    with pytest.raises(SidrError, match=message):
        run(ten_blocks(), out, zarr_format=zarr_format, encoding={"tas": settings})
    assert not out.exists()
