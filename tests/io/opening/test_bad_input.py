"""Damaged, changed and mistaken input gives the right values or a refusal that names it."""

import contextlib
import os
import shutil
import time

import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

import dask_sidr as sidr
from dask_sidr.io.formats import zarr_chunks
from tests.io.samples import LAYOUTS, assert_same, by_xarray, loaded, source_of, weather, write


def data_file(path):
    """The file itself, or the first chunk of a store."""
    if path.is_file():
        return path
    return min(p for p in (path / "tas").rglob("[0-9]*") if p.is_file())


def let_the_file_clock_tick(folder):
    probe = folder / "probe"
    probe.touch()
    start = probe.stat().st_ctime_ns
    while probe.stat().st_ctime_ns == start:
        time.sleep(0.001)
        probe.touch()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_truncated(tmp_path, layout):
    path = write(weather(), tmp_path / "cut", layout)
    size = data_file(path).stat().st_size
    for length in size - 1, size // 2, 40, 5, 0:
        os.truncate(data_file(path), length)
        with pytest.raises(sidr.SidrError, match=r"/cut\b"):
            loaded(sidr.open(path))


@pytest.mark.parametrize("name", ["gc_2mass_k.fits", "era5-2mt-2019-03-uk.grib"])
def test_truncated_fits_and_grib(tmp_path, data_dir, name):
    pytest.importorskip("astropy" if "fits" in name else "cfgrib")
    (tmp_path / name).write_bytes((data_dir / name).read_bytes()[:20_001])
    with pytest.raises(sidr.SidrError, match=f"{name}.*truncated"):
        sidr.open(tmp_path / name)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("layout", ["zlib", "tiny-chunks", "checksummed"])
def test_corrupt_netcdf4_chunk(tmp_path, layout):
    path = write(weather(), tmp_path / "a.nc", layout)
    with h5py.File(path) as file:
        chunk = file["tas"].id.get_chunk_info(1)
    with open(path, "r+b") as file:
        file.seek(chunk.byte_offset + chunk.size // 2)
        file.write(b"spoilt")
    with pytest.raises(sidr.SidrError, match=r"a\.nc.*'tas' is damaged"):
        loaded(sidr.open(path))


@pytest.mark.parametrize("change", ["rewrite", "truncate", "remove", "remove all"])
@pytest.mark.parametrize("layout", ["classic", "zlib", "v2-blosc", "v3-sharded", "v3-transposed"])
def test_changed_after_opening(tmp_path, layout, change):
    path = write(weather(), tmp_path / "moving", layout)
    dataset, victim = sidr.open(path), data_file(path)
    let_the_file_clock_tick(tmp_path)
    if change == "rewrite":
        victim.write_bytes(data_file(write(weather(seed=1), tmp_path / "new", layout)).read_bytes())
    elif change == "truncate":
        os.truncate(victim, 100)
    elif change == "remove" or path.is_file():
        victim.unlink()
    else:
        shutil.rmtree(path)
    with pytest.raises(sidr.SidrError, match=r"/moving\b.*(changed|removed)"):
        loaded(dataset)


@pytest.mark.parametrize("layout", ["classic", "contiguous", "zlib"])
def test_truncated_between_two_reads(tmp_path, layout):
    path = write(weather(), tmp_path / "a.nc", layout)
    with source_of(sidr.open(path).tas.data).reader() as read:
        read((slice(0, 1), slice(0, 30), slice(0, 40)))
        os.truncate(path, 3000)
        with pytest.raises(sidr.SidrError, match=r"a\.nc.*changed"):
            read((slice(10, 11), slice(0, 37), slice(0, 53)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", ["classic", "cdf5"])
def test_mutated_netcdf3_headers(tmp_path, layout):
    """A header can be changed into another valid one; then the NetCDF library must agree."""
    original = write(weather(shape=(3, 2, 4)), tmp_path / "a.nc", layout).read_bytes()
    rng, refused = np.random.default_rng(0), 0
    for n in range(150):
        data = bytearray(original)
        data[rng.integers(4, len(data) - 150)] = rng.choice([0, 1, 2, 6, 127, 255])
        (path := tmp_path / f"{n}.nc").write_bytes(data)
        try:
            found = loaded(sidr.open(path))
        except sidr.SidrError as error:
            assert path.name in str(error)
            refused += 1
            continue
        expected = xr.Dataset()
        with contextlib.suppress(Exception):
            expected = by_xarray(path)
        if "tas" in expected and "tas" in found:
            np.testing.assert_array_equal(found.tas, expected.tas)
    assert 30 < refused < 140


def test_netcdf3_dimension_shortened_by_damage(tmp_path):
    path = write(weather(), tmp_path / "a.nc")
    entry = b"\1x\0\0\0\0\0\0"
    path.write_bytes(path.read_bytes().replace(entry + bytes([53]), entry + bytes([49]), 1))
    with pytest.raises(sidr.SidrError, match=r"a\.nc.*does not fit its shape"):
        sidr.open(path)


@pytest.mark.parametrize("layout", ["v2-blosc", "v3-zstd", "v3-gzip-big-endian", "v3-sharded"])
def test_mutated_zarr_chunks(tmp_path, layout):
    """Not every codec has a checksum; what is accepted must be what zarr-python reads."""
    path = write(weather(shape=(4, 30, 40)).round(), tmp_path / "a.zarr", layout)
    original, rng, refused = data_file(path).read_bytes(), np.random.default_rng(0), 0
    for _ in range(25):
        data = bytearray(original)
        data[rng.integers(-40, 40)] ^= 1 << rng.integers(8)
        data_file(path).write_bytes(data)
        try:
            found = loaded(sidr.open(path))
        except sidr.SidrError as error:
            assert "a.zarr" in str(error)
            refused += 1
        else:
            np.testing.assert_array_equal(found.tas, zarr.open_array(path / "tas")[...])
    assert refused


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n<!DOCTYPE html><html>Log in to get GRIB files", "HTML"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"\x1f\x8b\x08", "unpack"),
        (b"time,tas\n", "not NetCDF"),
    ],
)
def test_not_netcdf(tmp_path, content, cause):
    (tmp_path / "a.nc").write_bytes(content)
    with pytest.raises(ValueError, match=rf"a\.nc.*{cause}") as refusal:
        sidr.open(tmp_path / "a.nc")
    assert isinstance(refusal.value, sidr.SidrError)


def test_undecodable_times_have_a_way_out(tmp_path):
    data = xr.Dataset(coords={"time": ("time", [0, 1], {"units": "moons since 2000-01-01"})})
    data.to_netcdf(tmp_path / "a.nc")
    with pytest.raises(sidr.SidrError, match=r"'time' in.*a\.nc.*decode_times=False"):
        sidr.open(tmp_path / "a.nc")
    assert_same(sidr.open(tmp_path / "a.nc", decode_times=False), data)


@pytest.mark.parametrize(
    ("source", "options", "kind", "message"),
    [
        ("*.grib", {}, FileNotFoundError, r"no file matches '\*.grib'"),
        (["a.nc", "b.nc"], {}, FileNotFoundError, "b.nc"),
        (["a.nc", "a.nc"], {}, ValueError, "overlap"),
        (".", {}, ValueError, "folder"),
        ([], {}, ValueError, "empty list"),
        (3, {}, TypeError, "source"),
        ("a.nc", {"overlap": "both"}, ValueError, "overlap=.both"),
        ("a.nc", {"concat_dim": ["m"]}, TypeError, "concat_dim"),
        (xr.Dataset(), {}, TypeError, "sidr.query"),
        ("a.nc", {"group": "g"}, ValueError, "no groups"),
        ("a.nc", {"storage_options": "secret"}, TypeError, "storage_options is of type str"),
        ("a.nc", {"filter_by_keys": {"level": 2}}, ValueError, "for GRIB"),
        ("nonsense://a.nc", {}, OSError, "nonsense"),
    ],
)
def test_mistaken_arguments(tmp_path, monkeypatch, source, options, kind, message):
    monkeypatch.chdir(tmp_path)
    write(weather(shape=(2, 2, 2)), "a.nc")
    with pytest.raises(kind, match=message) as refusal:
        sidr.open(source, **options)
    assert isinstance(refusal.value, sidr.SidrError)


def test_paths_as_users_type_them(tmp_path, monkeypatch):
    (tmp_path / "été [1]").mkdir()
    data = weather(shape=(2, 2, 2))
    path = write(data, tmp_path / "été [1]" / "a 1.nc")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    sources = "été [1]/*.nc", "~/été [1]/a [0-9].nc", "**/a*.nc", f"file://{path}", path.as_uri()
    opened = [sidr.open(source) for source in (*sources, tmp_path.glob("*/*.nc"))]
    monkeypatch.chdir("/")
    for dataset in opened:
        assert_same(dataset, data)


def sparse_store(folder, layout):
    data = weather()
    data["tas"][8:] = np.nan
    return write(data, folder / "a.zarr", layout), data


def chunk_files(path):
    return [p for p in (path / "tas").rglob("[0-9]*") if p.is_file()]


@pytest.mark.parametrize("sampled", [1000, 3])
@pytest.mark.parametrize("layout", ["v2-blosc", "v3-sharded", "v3-transposed"])
def test_links_permissions_and_stray_files_are_no_change(tmp_path, monkeypatch, layout, sampled):
    monkeypatch.setattr(zarr_chunks, "SAMPLED_FILES", sampled)
    path, data = sparse_store(tmp_path, layout)
    dataset = sidr.open(path)
    let_the_file_clock_tick(tmp_path)
    for n, chunk in enumerate(chunk_files(path)):
        os.link(chunk, tmp_path / f"link{n}")
    for entry in path.rglob("*"):
        entry.chmod(0o750)
    if sampled == 1000:
        for folder in [p for p in path.rglob("*") if p.is_dir()]:
            (folder / ".DS_Store").write_bytes(b"view")
    assert_same(dataset, data)


@pytest.mark.parametrize("sampled", [1000, 3])
@pytest.mark.parametrize("change", ["replace, keeping the date", "rewrite", "remove"])
def test_a_real_change_among_harmless_ones(tmp_path, monkeypatch, change, sampled):
    monkeypatch.setattr(zarr_chunks, "SAMPLED_FILES", sampled)
    path, _ = sparse_store(tmp_path, "v2-raw")
    dataset, victim = sidr.open(path), chunk_files(path)[-1]
    let_the_file_clock_tick(tmp_path)
    for chunk in chunk_files(path):
        chunk.chmod(0o640)
    loaded(dataset)
    let_the_file_clock_tick(tmp_path)
    zeros, status = bytes(victim.stat().st_size), victim.stat()
    if change == "remove":
        victim.unlink()
    elif change == "rewrite":
        victim.write_bytes(zeros)
    else:
        (tmp_path / "new").write_bytes(zeros)
        os.utime(tmp_path / "new", ns=(status.st_atime_ns, status.st_mtime_ns))
        (tmp_path / "new").replace(victim)
    with pytest.raises(sidr.SidrError, match=r"a\.zarr.*changed"):
        loaded(dataset)
