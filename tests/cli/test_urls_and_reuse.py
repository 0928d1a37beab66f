"""Commands with URLs keep no secret, and reuse a store only as far as they are told to."""

import fsspec
import numpy as np
import xarray as xr

from tests.io.remote import conftest as web

server = web.server
QUERY = "--var tas --over time=YS --op max"


def test_an_input_without_a_version_needs_resume(ds, sh, server, monkeypatch):
    send = web.Handler.send_header
    monkeypatch.setattr(web.Handler, "send_header", lambda h, k, v: k == "ETag" or send(h, k, v))
    line = f"run {server.url}/tas_2003.nc {QUERY} -o out.zarr"
    assert sh(line).exit_code == 0
    for extra in "", "--update":
        message = sh(f"{line} {extra}").stderr
        assert "--resume" in message and "--overwrite" in message and "=True" not in message
        assert sh(f"{line} {extra} --resume").exit_code == 0
    assert "--resume keeps a store and --overwrite" in sh(f"{line} --resume --overwrite").stderr
    np.testing.assert_array_equal(xr.load_dataset("out.zarr").tas[0], ds.tas[:365].max("time"))


def test_no_secret_reaches_the_terminal_or_the_history(ds, sh, server):
    ds.sel(time="2004").isel(lat=slice(None, None, -1)).to_netcdf("tas_2004.nc")
    sources = f"'{server.url}/tas_2003.nc?hunter2' '{server.url}/tas_2004.nc?key=hunter2'"
    output = "memory://secrets/out.zarr?sig=hunter2"
    done = sh(f"run {sources} {QUERY} -o '{output}'")
    refused = sh(f"run {sources} --var pr --over time=YS --op max '--output={output}'")
    written = xr.load_dataset(fsspec.get_mapper(output), engine="zarr")
    fsspec.filesystem("memory").rm("/secrets", recursive=True)
    assert (done.exit_code, refused.exit_code) == (0, 1)
    for text in done.output, refused.output, written.history:
        assert "secrets/out.zarr" in text and "hunter2" not in text
    np.testing.assert_array_equal(written.tas, ds.tas.resample(time="YS").max())


def test_an_unfinished_output_is_no_input(ds, sh):
    assert sh(f"run tas_*.nc {QUERY} --keyblocks 2 -o out.zarr").exit_code == 0
    store = fsspec.filesystem("file")
    store.rm(store.glob("out.zarr/tas/[0-9]*")[0])
    assert "run its command again" in sh("explain out.zarr --over time=all --op max").stderr
