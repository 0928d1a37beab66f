"""Checksums of Zarr chunks are verified, and integers and booleans read as they do in xarray."""

import dask
import numcodecs
import numpy as np
import pytest
import xarray as xr
from zarr.codecs import Crc32cCodec, GzipCodec, ZstdCodec

import dask_sidr as sidr
from tests.io.samples import source_of

CHECKED = {
    "zstd": (2, {"compressors": numcodecs.Zstd(-1, checksum=True)}),
    "shuffled zstd": (
        2,
        {"filters": [numcodecs.Shuffle(4)], "compressors": numcodecs.Zstd(checksum=True)},
    ),
    "zlib": (2, {"compressors": numcodecs.Zlib()}),
    "crc32": (2, {"compressors": numcodecs.CRC32()}),
    "adler32": (2, {"compressors": numcodecs.Adler32()}),
    "fletcher32": (2, {"filters": [numcodecs.Fletcher32()], "compressors": None}),
    "zstd 3": (3, {"compressors": ZstdCodec(checksum=True)}),
    "gzip 3": (3, {"compressors": GzipCodec()}),
    "crc32c 3": (3, {"compressors": [ZstdCodec(), Crc32cCodec()]}),
}


@pytest.fixture(autouse=True)
def synchronous():
    with dask.config.set(scheduler="sync"):
        yield


@pytest.mark.parametrize("name", CHECKED)
def test_a_flipped_bit_never_gives_other_values(tmp_path, name):
    (version, encoding), path = CHECKED[name], tmp_path / "in.zarr"
    values = np.random.default_rng(0).random(16, "f4")
    xr.Dataset({"v": ("t", values)}).to_zarr(
        path, zarr_format=version, consolidated=False, encoding={"v": encoding}
    )
    chunk = path / ("v/0" if version == 2 else "v/c/0")
    whole, refused = chunk.read_bytes(), 0
    places = [*range(3, 12), *range(len(whole) - 14, len(whole), 2)][:: 1 if "zstd" in name else 4]
    for place in places:
        chunk.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        try:
            np.testing.assert_array_equal(sidr.open(path).v, values)
        except sidr.SidrError:
            refused += 1
    assert refused >= len(places) // 2


@pytest.mark.parametrize("version", [2, 3])
def test_integers_and_booleans_with_absent_chunks(tmp_path, version):
    values, path = np.array([0, 0, 1, 0, 7, 7]), tmp_path / "in.zarr"
    kinds = {"bool": "?", "byte": "u1", "long": "i8", "masked": "i8", "small": "i2"}
    encoding = {name: {"chunks": (2,)} for name in kinds}
    encoding["masked"]["_FillValue"], encoding["small"]["_FillValue"] = np.iinfo("i8").min, 7
    xr.Dataset({name: ("t", values.astype(kind)) for name, kind in kinds.items()}).to_zarr(
        path, zarr_format=version, consolidated=False, encoding=encoding
    )
    for name in kinds:
        (path / name / ("1" if version == 2 else "c/1")).unlink()
    expected = xr.open_zarr(path, consolidated=False)
    for name, variable in expected.items():
        for source in filter(None, map(source_of, (sidr.open(path)[name].data, variable.data))):
            np.testing.assert_array_equal(source.load(), variable.values, strict=True)
    xr.testing.assert_equal(sidr.open(path), expected)
