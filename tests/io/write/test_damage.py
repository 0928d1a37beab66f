"""An output that is unfinished or damaged never reads as other values."""

import os

import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from tests.io.write.driver import chunk, fill, load, start, ten_blocks, write


def flip(path, bit):
    data = bytearray(path.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)


def noise():
    values = np.random.default_rng(0).normal(280, 5, (29, 4)).astype("f4")
    return ten_blocks().copy(data={"tas": values}).chunk(time=3)


@pytest.mark.parametrize("dtype", ["i8", "u1", "i2", "bool", "f4", "c8"])
def test_missing_blocks_read_as_missing_and_the_finished_store_keeps_its_dtype(
    layout, tmp_path, dtype
):
    out, template = tmp_path / "o.zarr", (ten_blocks().fillna(0) % 2).astype(dtype)
    fill(start(out, template), template, 6)
    for consolidated in True, False:
        seen = load(out, consolidated=consolidated).tas
        assert seen[18:].isnull().all()
        np.testing.assert_array_equal(seen[:18], template.tas[:18])
    for path in out, out / "tas":
        with pytest.raises(OSError, match="lacks some of its blocks"):
            sidr.open(path)
    write(out, template)
    for finished in load(out), sidr.open(out).compute(scheduler="sync"):
        assert finished.tas.dtype == dtype
        np.testing.assert_array_equal(finished.tas, template.tas)


def test_a_finished_store_that_lost_a_chunk_is_refused(layout, tmp_path):
    write(out := tmp_path / "o.zarr", ten_blocks())
    chunk(out, "tas/4.0").unlink()
    with pytest.raises(OSError, match="lacks some of its blocks"):
        sidr.open(out)


@pytest.mark.parametrize("name", ["tas/2.0", "x/0"])
def test_no_flipped_bit_gives_other_values(layout, tmp_path, name):
    write(out := tmp_path / "o.zarr", noise())
    readers = load, lambda path: sidr.open(path).compute(scheduler="sync")
    errors, bits = (
        0,
        range(0, chunk(out, name).stat().st_size * 8, 29 if layout == "format 2" else 173),
    )
    for bit in bits:
        flip(chunk(out, name), bit)
        for read in readers:
            try:
                seen = read(out)
            except (RuntimeError, ValueError, OSError, MemoryError):
                errors += 1
            else:
                xr.testing.assert_equal(seen, noise().compute())
        flip(chunk(out, name), bit)
    assert errors > len(bits)


def test_a_flipped_bit_in_netcdf_is_an_error(tmp_path):
    write(out := tmp_path / "o.nc", noise())
    flip(out, 8 * out.read_bytes().index(noise().tas.values[6:9].tobytes()))
    with pytest.raises(RuntimeError, match="HDF error"):
        load(out)
    with pytest.raises(OSError, match="damaged"):
        sidr.open(out).compute(scheduler="sync")


@pytest.mark.parametrize("verified_bytes", [0, 2**20])
def test_a_final_chunk_that_was_cut_short_is_written_again(
    layout, tmp_path, monkeypatch, verified_bytes
):
    monkeypatch.setattr("dask_sidr.io.write.zarr._MOST_VERIFIED_BYTES", verified_bytes)
    fill(start(out := tmp_path / "o.zarr", noise()), noise(), 6)
    os.truncate(chunk(out, "tas/2.0"), 20)
    write(out, noise())
    xr.testing.assert_equal(load(out), noise().compute())


@pytest.mark.parametrize("written", [6, 10])
def test_a_final_chunk_with_a_flipped_bit_is_written_again(layout, tmp_path, written):
    out = tmp_path / "o.zarr"
    write(out, noise()) if written == 10 else fill(start(out, noise()), noise(), written)
    flip(chunk(out, "tas/2.0"), 200)
    write(out, noise())
    xr.testing.assert_equal(load(out), noise().compute())
