"""Remote input and output give local results, whatever the server does, or say why not."""

import re
import threading
import traceback

import dask
import fsspec
import numcodecs
import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr

LAYOUTS = {
    "classic.nc": {"format": "NETCDF3_64BIT", "unlimited_dims": ["step"]},
    "contiguous.nc": {},
    "chunked.nc": {"encoding": {"v": {"zlib": True, "shuffle": True, "chunksizes": (1, 60, 90)}}},
    "checked.nc": {"encoding": {"v": {"fletcher32": True, "chunksizes": (2, 30, 45)}}},
    "two.zarr": {"zarr_format": 2, "encoding": {"v": {"chunks": (2, 60, 90)}}},
    "filtered.zarr": {
        "zarr_format": 2,
        "encoding": {"v": {"chunks": (5, 60, 90), "compressors": numcodecs.LZ4()}},
    },
    "sharded": {
        "consolidated": False,
        "encoding": {"v": {"chunks": (2, 30, 90), "shards": (20, 60, 90)}},
    },
}


@pytest.fixture(autouse=True)
def synchronous():
    with dask.config.set(scheduler="sync"):
        yield


def sample(seed=0):
    values = np.random.default_rng(seed).standard_normal((80, 60, 90), "f4")
    values[20:40] = np.nan  # Zarr stores no such chunk.
    return xr.Dataset({"v": (("step", "y", "x"), values)}, {"step": np.arange(80.0)})


def write(folder, name, ds):
    if name.endswith(".nc"):
        ds.to_netcdf(folder / name, **LAYOUTS[name])
    else:
        ds.to_zarr(folder / name, mode="w", **LAYOUTS[name])
    return [path for path in [folder / name, *(folder / name).rglob("*")] if path.is_file()]


def upload(folder, name, ds, options):
    for path in write(folder, name, ds):
        key = f"inputs/{folder.name}/{path.relative_to(folder)}"
        fsspec.filesystem("s3", **options).pipe(key, path.read_bytes())
    return f"s3://inputs/{folder.name}/{name}"


def highest(ds, **options):
    return sidr.query(ds.v, step=8, **options).max()


def assert_right(result, seed=0):
    xr.testing.assert_equal(result.compute(), sample(seed).v.coarsen(step=8).max())


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_byte_is_fetched_once_and_faults_change_nothing(server, tmp_path, name):
    stored = sum(path.stat().st_size for path in write(tmp_path, name, sample()))
    ds = sidr.open(f"{server.url}/{name}")
    assert server.sent_bytes < 0.1 * stored
    assert_right(highest(ds, memory="16MiB"))
    assert server.sent_bytes < 1.15 * stored and sidr.explain(highest(ds)).direct
    server.fail_every_seventh()
    ds = sidr.open(f"{server.url}/{name}")
    assert_right(highest(ds, memory="4MiB"))
    cells = {"step": [3, 4, 70], "x": slice(5, 50, 7)}
    xr.testing.assert_equal(ds.isel(cells).compute(), sample().isel(cells))


@pytest.mark.parametrize("name", ["chunked.nc", "two.zarr", "sharded"])
@pytest.mark.slow
def test_s3_under_faults(server, through, options, tmp_path, name):
    url = upload(tmp_path, name, sample(), options)
    server.fail_every_seventh()
    result = highest(sidr.open(url, storage_options=through))
    assert_right(result)
    upload(tmp_path, name, sample(1), options)
    with pytest.raises(sidr.SidrError, match="has changed"):
        result.compute()


@pytest.mark.parametrize("name", ["classic.nc", "chunked.nc", "two.zarr", "sharded"])
def test_requests_overlap(server, tmp_path, name):
    write(tmp_path, name, sample())
    result = highest(sidr.open(f"{server.url}/{name}"), memory="4MiB", keyblocks=1)
    waiting, met = [], threading.Event()

    def hold(number, request):
        span = [int(n) for n in re.findall(r"\d+", request.headers.get("Range", "0-99999"))]
        whole_blocks = span[0] % 2**15 == (span[-1] + 1) % 2**15 == 0
        if span[-1] - span[0] > 2**15 and not whole_blocks:  # data, and no header or index
            waiting.append(number)
            if len(waiting) > 1:
                met.set()
            return None if met.wait(20) else 403

    server.fault = hold
    assert_right(result)
    assert met.is_set()


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_change_is_an_error_and_ends_a_resume(server, tmp_path, name):
    write(tmp_path, name, sample())
    url, store = f"{server.url}/{name}", tmp_path / "out.zarr"
    result = highest(sidr.open(url))
    sidr.submit(result, to=store).result()
    assert_right(sidr.submit(highest(sidr.open(url)), to=store).result())
    changed = sample()
    changed.v[-1, 0, 0] = 9
    write(tmp_path, name, changed)
    with pytest.raises(sidr.SidrError, match="has changed"):
        result.compute()
    with pytest.raises(FileExistsError):
        sidr.submit(highest(sidr.open(url)), to=store)
    assert highest(sidr.open(url)).max() == 9


@pytest.mark.parametrize("status", [403, 500, 503])
@pytest.mark.parametrize(
    "name", ["classic.nc", "chunked.nc", "two.zarr", "filtered.zarr", "sharded"]
)
def test_a_refusal_is_named_and_is_no_missing_chunk(server, tmp_path, name, status):
    write(tmp_path, name, sample())
    url, secrets = f"{server.url}/{name}", ("hunter" + "2", "t0" + "ken")
    hidden = url.replace("//", f"//me:{secrets[0]}@")
    options = {"headers": {"X-Api-Key": secrets[1]}}
    result = highest(sidr.open(hidden, storage_options=options))
    server.fault = lambda number, request: status
    for attempt in result.compute, lambda: sidr.open(hidden, storage_options=options):
        with dask.config.set({"sidr.retries": 1}), pytest.raises(sidr.SidrError) as refusal:
            attempt()
        assert url in str(refusal.value) and f"status {status}" in str(refusal.value)
        shown = f"{traceback.format_exception(refusal.value)} {dict(result.data.dask)}"
        assert not any(secret in shown for secret in secrets)


def test_a_removed_chunk_is_an_error(server, tmp_path):
    write(tmp_path, "two.zarr", sample())
    result = highest(sidr.open(f"{server.url}/two.zarr?signature=abc"))
    (tmp_path / "two.zarr/v/0.0.0").unlink()
    with pytest.raises(sidr.SidrError, match="has changed"):
        result.compute()


def test_a_server_that_ignores_ranges(server, tmp_path):
    server.fault = lambda number, request: "no ranges"
    for name in "chunked.nc", "sharded":
        write(tmp_path, name, sample())
        assert_right(highest(sidr.open(f"{server.url}/{name}")))
    xr.DataArray(np.zeros(2**22), name="v").to_netcdf(tmp_path / "large.nc")
    with pytest.raises(sidr.SidrError, match="ignores requests for byte ranges"):
        sidr.open(f"{server.url}/large.nc")


@pytest.mark.parametrize("width", [2, 90])
def test_a_series_is_opened_concurrently(server, tmp_path, width):
    ds = sample().isel(x=slice(width))
    for n in range(10):
        ds.isel(step=slice(8 * n, 8 * n + 8)).to_netcdf(tmp_path / f"{n}.nc", unlimited_dims="step")
    others = threading.Barrier(9)

    def hold(number, request):
        if request.path not in ("/", "/0.nc") and request.headers["Range"].startswith("bytes=0-"):
            others.wait(20)

    server.fault = hold
    opened = sidr.open(f"{server.url}/*.nc")
    server.fail_every_seventh()
    xr.testing.assert_equal(highest(opened), ds.v.coarsen(step=8).max())


def test_output_under_faults(server, through, options, tmp_path):
    url, result = f"s3://results/{tmp_path.name}.zarr", highest(sample().chunk(step=8), keyblocks=5)
    server.fault = lambda number, request: 403 if request.path.endswith("/v/3.0.0") else None
    with pytest.raises(sidr.SidrError, match="status 403"):
        sidr.submit(result, to=url, storage_options=through).result()
    server.fail_every_seventh()
    assert not sidr.is_complete(url, storage_options=through)
    assert_right(sidr.submit(result, to=url, storage_options=through).result())
    other = highest(sample(1).chunk(step=8), keyblocks=2)
    assert_right(sidr.submit(other, to=url, storage_options=through, overwrite=True).result(), 1)
    assert sidr.is_complete(url, storage_options=through)
    server.fault = lambda number, request: 503
    with dask.config.set({"sidr.retries": 1}), pytest.raises(sidr.SidrError, match="status 503"):
        sidr.is_complete(url, storage_options=through)
