"""Credentials go to their own server, and appear in no text."""

import threading
import traceback

import pytest
import xarray as xr

import dask_sidr as sidr
from dask_sidr.errors import SidrError
from dask_sidr.io.remote.secrets import without_credentials
from tests.io.remote.conftest import Handler, Server
from tests.io.remote.test_failures_and_versions import write_zip, year_file

SPELLINGS = [
    "http://{}?HUSH",
    "http://{}?sig=HUSH'HUSH\"HUSH HUSH",
    "http://{}#token=HUSH",
    "http://me:HUSH@HUSH@{}",
    "http://me:HUSH/HUSH@{}",
    "http://me:HUSH?HUSH#HUSH@{}",
]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_no_error_or_name_shows_a_secret(server, tmp_path, spelling, caplog):
    (tmp_path / "a.nc").write_bytes(year_file(2001))
    place = f"{server.url.removeprefix('http://')}/a.nc"
    url = spelling.format(place)
    assert without_credentials(f"--to={url}") == f"--to=http://{place}"
    if "/HUSH" not in url and "#HUSH" not in url:
        opened = sidr.open(url)
        means = sidr.query(opened.tas, time=1).mean()
        assert means.values == [2001]
        shown = opened.encoding, opened.tas.encoding, sidr.explain(means), list(means.data.dask)
        assert "HUSH" not in repr(shown)
    server.fault = lambda *_: 403
    for path in url, f"zip://a.nc::{url}":
        with pytest.raises(SidrError) as caught:
            sidr.open(path)
        assert "HUSH" not in "".join(traceback.format_exception(caught.value)) + caplog.text


@pytest.mark.parametrize(
    "path", ["s3://b/tas_200?.nc", "https://example.org:8443/a@v1/b.nc", "/data/a?b=c", "zip://a@b"]
)
def test_a_path_without_secrets_stays_whole(path):
    assert without_credentials(path) == path


def test_an_output_with_a_slash_in_its_password():
    url = "s3://me:HU" + "SH/HU" + "SH@results/a.zarr?HU" + "SH"
    with pytest.raises(SidrError, match=r"s3://results.*%2F") as caught:
        sidr.submit(sidr.query(xr.DataArray([1.0], dims="x", name="v"), x=1).sum(), to=url)
    assert "HUSH" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("in_session", [False, True])
@pytest.mark.parametrize("chain", ["{}/a.nc", "zip://a.nc::{}/a.zip"])
def test_headers_do_not_follow_a_redirect(server, tmp_path, monkeypatch, chain, in_session):
    (tmp_path / "a.nc").write_bytes(year_file(2001))
    write_zip(tmp_path / "a.zip", {"a.nc": year_file(2001)})
    seen = []

    def redirecting(self, fault, own=Handler.own):
        seen.append((self.server, str(self.headers).count("HUSH")))
        if self.server is other:
            return own(self, fault)
        onward = (
            other.url + self.path[6:] if self.path.startswith("/moved") else f"/moved{self.path}"
        )
        return 302, {"Location": onward}, b""

    monkeypatch.setattr(Handler, "own", redirecting)
    options = {"headers": {"X-Api-Key": "HUSH", "Authorization": "HUSH"}, "cookies": {"a": "HUSH"}}
    options = {"client_kwargs": options} if in_session else options
    options = {"http": options} if "::" in chain else options
    with Server(tmp_path) as other:
        threading.Thread(target=other.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert sidr.open(chain.format(server.url), storage_options=options).tas.values == [2001]
        finally:
            other.shutdown()
    assert set(seen) == {(server, 3), (other, 0)}
