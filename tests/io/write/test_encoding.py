"""``encoding=`` stores what xarray's own writers would."""

import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr

import dask_sidr as sidr

PACKED = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32768}


@pytest.fixture
def means():
    values = np.random.default_rng(0).normal(280, 9, (40, 3))
    values[:4, 0] = np.nan
    days = xr.date_range("2001", periods=40)
    return sidr.query(
        xr.DataArray(values, {"t": days}, ("t", "x"), "v"), t="4D", keyblocks=3
    ).mean()


@pytest.mark.parametrize(
    ("suffix", "settings"),
    [
        (".nc", {**PACKED, "zlib": True, "complevel": 5}),
        (".nc", {"dtype": "f4", "_FillValue": 1e20, "chunksizes": (2, 3)}),
        (".zarr", {**PACKED, "compressors": [numcodecs.Zlib(2)], "chunks": (3, 2)}),
        (".zarr", {"dtype": "f4", "compressors": None, "filters": [numcodecs.Shuffle(4)]}),
    ],
)
def test_as_xarray_writes_it(means, tmp_path, suffix, settings):
    encoding = {"v": settings, "t": {"units": "hours since 2000-01-01"}}
    ours, theirs = tmp_path / f"ours{suffix}", tmp_path / f"theirs{suffix}"
    job = sidr.submit(means, to=ours, encoding=encoding)
    job.result().close()
    if suffix == ".nc":
        means.compute().to_netcdf(theirs, encoding=encoding)
    else:
        means.compute().to_zarr(theirs, encoding=encoding, zarr_format=2)
    found, expected = (xr.load_dataset(path, decode_cf=False) for path in (ours, theirs))
    np.testing.assert_array_equal(found.v.values, expected.v.values, strict=True)
    np.testing.assert_array_equal(found.t.values, expected.t.values)
    for key in settings.keys() - PACKED.keys():
        assert found.v.encoding[key] == expected.v.encoding[key]
    xr.testing.assert_equal(job.partial(), xr.load_dataset(theirs).v)


def test_another_encoding_is_another_store(means, tmp_path):
    store = tmp_path / "v.zarr"
    for _ in range(2):
        encoding = {"v": {"compressors": zarr.codecs.BloscCodec(cname="zstd", clevel=2)}}
        assert sidr.submit(means, to=store, encoding=encoding).result().equals(means.compute())
    assert xr.open_zarr(store).v.encoding["compressors"][0].cname == "zstd"
    with pytest.raises(FileExistsError):
        sidr.submit(means, to=store)


@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        ({"v": {**PACKED, "scale_factor": 1e-5}}, "cannot hold the value"),
        ({"v": {"dtype": "i2"}}, "add a _FillValue"),
        ({"w": {}}, "names 'w'"),
        ({"v": {"zlib": True}}, "in Zarr format 2 cannot have 'zlib'"),
        ({"v": {"compressors": "zstd"}}, "no codec"),
        ({"v": {"chunks": (1, 2, 3)}}, "a length for each"),
        ({"dtype": "i2"}, "maps variables"),
    ],
)
@pytest.mark.filterwarnings("ignore:saving variable")
def test_refusals(means, tmp_path, encoding, message):
    with pytest.raises(sidr.SidrError, match=message):
        sidr.submit(means, to=tmp_path / "v.zarr", encoding=encoding).result()
    assert not sidr.is_complete(tmp_path / "v.zarr")
