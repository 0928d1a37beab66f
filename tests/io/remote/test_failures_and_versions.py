"""A failed listing is an error, a changed file is noticed, and ordinary servers are read."""

import email.utils
import errno
import gzip
import os
import re
import zipfile

import dask
import fsspec
import numpy as np
import pytest
import tenacity
import xarray as xr
from numpy.testing import assert_array_equal

import dask_sidr as sidr
from dask_sidr.errors import SidrError
from dask_sidr.io.files import File, is_version, version_of
from dask_sidr.io.remote import faults
from dask_sidr.io.remote.listing import files_under
from dask_sidr.io.remote.requests import connect, target_at
from tests.io.remote.conftest import Handler

YEARS = [2001, 2002, 2003]


def year_file(year, value=None):
    tas = ("time", [float(value or year)])
    return bytes(xr.Dataset({"tas": tas}, {"time": [year]}).to_netcdf(engine="scipy"))


@pytest.fixture
def years(tmp_path):
    for year in YEARS:
        (tmp_path / f"data/{year}").mkdir(parents=True)
        (tmp_path / f"data/{year}/tas.nc").write_bytes(year_file(year))


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)


@pytest.mark.parametrize("pattern", ["data/*/tas.nc", "**/tas.nc", "data/200[1-3]/*.nc"])
@pytest.mark.parametrize("fault", ["drop", 403, 404])
def test_a_folder_that_a_web_server_fails_to_list_is_an_error(server, years, pattern, fault):
    if "[" not in pattern:  # A web server is first asked for a name that has no "*".
        assert_array_equal(sidr.open(f"{server.url}/{pattern}").tas, YEARS)
    server.fault = lambda _, request: fault if request.path.rstrip("/") == "/data/2002" else None
    with dask.config.set({"sidr.retries": 1}), pytest.raises(OSError, match=r"listing|404"):
        sidr.open(f"{server.url}/{pattern}")


def test_a_listing_that_is_reset_is_asked_for_again(server, years):
    resets = iter(["drop"] * 3)
    server.fault = lambda _, request: next(resets, None) if request.path == "/data/2002/" else None
    assert_array_equal(sidr.open(f"{server.url}/data/*/tas.nc").tas, YEARS)


def test_a_folder_that_s3_fails_to_list_is_an_error(server, through, options):
    for year in YEARS:
        fsspec.filesystem("s3", **options).pipe(f"inputs/listed/{year}/tas.nc", year_file(year))
    url = "s3://inputs/listed/*/tas.nc"
    assert_array_equal(sidr.open(url, storage_options=through).tas, YEARS)
    server.fault = lambda _, request: 403 if re.search("prefix=.*2002", request.path) else None
    with pytest.raises(SidrError, match="403"):
        sidr.open(url, storage_options=through)


def test_a_local_folder_that_cannot_be_listed_is_an_error(tmp_path, years, monkeypatch):
    def scandir(path, real=os.scandir):
        if os.path.basename(str(path).rstrip("/")) == "2002":
            raise OSError(errno.EIO, "Input/output error")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(SidrError, match=r"2002.*Input/output"):
        sidr.open(tmp_path / "data/*/*.nc")
    with pytest.raises(OSError, match="Input/output"):
        files_under(fsspec.filesystem("file"), str(tmp_path))


@pytest.mark.parametrize("pattern", ["data/*.nc", "*/20??.nc"])
def test_a_pattern_within_an_archive(server, tmp_path, pattern):
    write_zip(tmp_path / "a.zip", {f"data/{year}.nc": year_file(year) for year in YEARS})
    for archive in f"{server.url}/a.zip?token=1", tmp_path / "a.zip":
        assert_array_equal(sidr.open(f"zip://{pattern}::{archive}").tas, YEARS)


def test_a_member_of_a_remote_zip_that_keeps_its_size_has_changed(server, tmp_path):
    write_zip(tmp_path / "a.zip", {"a.nc": year_file(2001, 1)})
    url = f"zip://a.nc::{server.url}/a.zip"
    opened = sidr.open(url)
    write_zip(tmp_path / "a.zip", {"a.nc": year_file(2001, 2)})
    with pytest.raises(SidrError, match="has changed"):
        opened.tas.load()
    assert sidr.open(url).tas.values == [2]


@pytest.mark.parametrize("field", ["updated", "md5Hash", "crc32c", "last_modified", "CRC"])
def test_other_file_systems_have_versions(field):
    assert version_of({"size": 1, field: "a"}) != version_of({"size": 1, field: "b"})
    assert is_version(version_of({"size": 1, "etag": None, field: "a"}))
    assert version_of({"size": 1, "ETag": "e", field: "a"}) == ("1", "e")


def test_a_size_alone_is_no_version(tmp_path):
    assert not File("http://127.0.0.1/a.nc", stamp=version_of({"size": 1})).has_version
    write_zip(tmp_path / "a.zip", {"a": b"123"})
    member = File(f"zip://a::{tmp_path}/a.zip").stamped()
    assert (member.stamp, member.has_version) == (("3",), True)


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_cache_gives_no_old_values(server, tmp_path, cache):
    for value in 1, 2:
        (tmp_path / "a.nc").write_bytes(year_file(2001, value))
        options = {cache: {"cache_storage": str(tmp_path / "cache")}}
        opened = sidr.open(f"{cache}::{server.url}/a.nc", storage_options=options)
        assert opened.tas.values == [value]


@pytest.mark.parametrize("ranges", [False, True])
def test_a_server_that_compresses_and_has_no_etag(server, tmp_path, monkeypatch, ranges):
    def compressing(self, fault, own=Handler.own):
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        status, _, data = own(self, "no ranges")
        data = gzip.compress(data, mtime=0)
        headers = {"Content-Encoding": "gzip", "Last-Modified": "Mon, 01 Jan 2001 00:00:00 GMT"}
        if status != 200 or not (ranges and asked):
            return status, headers, data
        first, last = int(asked[1]), min(int(asked[2]), len(data) - 1)
        headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
        return 206 if first <= last else 416, headers, data[first : last + 1]

    monkeypatch.setattr(Handler, "own", compressing)
    values = np.random.default_rng(0).integers(0, 3, 20_000).astype("f8")
    cells = xr.Dataset({"v": ("x", values)})
    cells.to_netcdf(tmp_path / "a.nc", engine="scipy")
    encoding = {"v": {"chunks": 5000, "compressors": None}}
    cells.to_zarr(tmp_path / "a.zarr", zarr_format=2, encoding=encoding)
    for name in "a.nc", "a.zarr":
        sums = sidr.query(sidr.open(f"{server.url}/{name}").v, x=10).sum()
        assert_array_equal(sums, values.reshape(-1, 10).sum(1))


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(server, tmp_path, monkeypatch, as_date):
    waits = []

    def busy(self, fault, own=Handler.own):
        if len(waits) == 4:
            return own(self, fault)
        return (
            429,
            {"Retry-After": email.utils.formatdate(1045, usegmt=True) if as_date else 45},
            b"",
        )

    def noted(state, wait=faults.RETRY["wait"]):
        waits.append(wait(state))
        return 0

    monkeypatch.setattr(Handler, "own", busy)
    monkeypatch.setattr(Handler, "date_time_string", lambda _: email.utils.formatdate(1000))
    monkeypatch.setitem(faults.RETRY, "wait", noted)
    monkeypatch.setattr(faults, "_PATIENCE_SECONDS", 0)
    (tmp_path / "a").write_bytes(b"abc")
    system, path = connect(f"{server.url}/a", {})
    assert (target_at(system, path).fetch(0, 3).result().data, waits) == (b"abc", [45] * 4)
    waits.clear()
    assert (len(faults.retried(system.ls, f"{server.url}/")), waits) == (1, [45] * 4)


def test_a_wait_of_a_day_is_an_error_at_once():
    def refuse():
        raise faults.Refused(503, {"Retry-After": "86400"})

    with pytest.raises(OSError) as caught:
        tenacity.Retrying(**faults.RETRY, sleep=pytest.fail)(refuse)
    assert "86400 seconds" in faults.cause_of(caught.value)
