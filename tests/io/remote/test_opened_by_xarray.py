"""Remote data that xarray opened is read in place, has a version, and shows no credential."""

import gc
import pickle
import traceback

import fsspec
import numpy as np
import pytest
import xarray as xr
import zarr

import dask_sidr as sidr
from tests.io.remote.test_requests import synchronous
from tests.io.remote.test_zarr_versions import assert_followed, mean_of

__all__ = ["synchronous"]
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
SECRET = "open-sesame"
PACKED = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}


def by_h5netcdf(source, **options):
    # h5py waits for fsspec's thread under a lock that a collection in that thread would need.
    gc.disable()
    try:
        return xr.open_dataset(source, engine="h5netcdf", chunks={}, **options)
    finally:
        gc.enable()


OPENERS = {
    "url.zarr": lambda url, o: xr.open_zarr(url, storage_options=o),
    "engine.zarr": lambda url, o: xr.open_dataset(url, engine="zarr", chunks={}, storage_options=o),
    "mapper.zarr": lambda url, o: xr.open_zarr(fsspec.get_mapper(url, **o)),
    "store.zarr": lambda url, o: xr.open_zarr(zarr.storage.FsspecStore.from_url(url, o, True)),
    "url.nc": lambda url, o: by_h5netcdf(url, storage_options=o),
    "stream.nc": lambda url, o: by_h5netcdf(fsspec.open(url, **o).open()),
}
QUICK = {("url.zarr", "http"), ("url.nc", "http")}
CASES = [
    pytest.param(name, where, marks=() if (name, where) in QUICK else pytest.mark.slow)
    for name in OPENERS
    for where in ("http", "s3")
]


def write(path, value, first=0, **packing):
    ds = xr.Dataset({"v": (("t", "x"), np.full((10, 4), value, "f8"))}, {"t": first + np.r_[:10]})
    if path.suffix == ".nc":
        ds.to_netcdf(path, encoding={"v": PACKED | packing | {"chunksizes": (2, 4)}})
    else:
        ds.to_zarr(path, mode="w", encoding={"v": PACKED | {"chunks": (2, 4), "shards": (4, 4)}})


@pytest.mark.parametrize(("name", "where"), CASES)
def test_it_is_read_in_place_and_followed(server, tmp_path, request, name, where):
    path, url, options = tmp_path / name, f"{server.url}/{name}", {"headers": {"X-Key": SECRET}}
    server.fault = lambda _, asking: None if asking.headers.get("X-Key") == SECRET else 401
    if where == "s3":
        url = f"s3://inputs/{tmp_path.name}/{name}"
        options = request.getfixturevalue("options") | {"secret": SECRET}

    def publish(value):
        write(path, value)
        if where == "s3":
            files = (each for each in [path, *path.rglob("*")] if each.is_file())
            top = url.removesuffix(name)
            contents = {f"{top}{each.relative_to(tmp_path)}": each.read_bytes() for each in files}
            fsspec.filesystem("s3", **options).pipe(contents)

    publish(1)
    early, out = mean_of(OPENERS[name](url, options)), tmp_path / "out.zarr"
    plan, sent = sidr.explain(early), pickle.dumps(early)
    assert plan.direct
    assert_followed(lambda: OPENERS[name](url, options), lambda: publish(2), out)
    with pytest.raises(sidr.SidrError, match="has changed") as caught:
        pickle.loads(sent).compute()
    stored = [each.read_bytes() for each in out.rglob("*") if each.is_file()]
    shown = str(plan), list(early.data.dask), traceback.format_exception(caught.value), stored
    assert SECRET not in repr(shown)


@pytest.mark.parametrize("name", ["url.zarr", "url.nc"])
def test_its_values_are_those_of_xarray(server, tmp_path, name):
    values = np.random.default_rng(0).integers(-1, 9, (10, 4)) / 2
    write(tmp_path / name, np.where(values < 0, np.nan, values))
    ds = OPENERS[name](f"{server.url}/{name}", None).isel(x=slice(1, None))
    result = mean_of(ds)
    assert sidr.explain(result).direct
    expected = np.mean(np.ma.masked_less(values[:, 1:], 0).reshape(2, 5, 3), axis=1)
    np.testing.assert_allclose(result, expected)


@pytest.mark.parametrize("change", [{"scale_factor": 0.25}, {"first": 10}], ids=str)
def test_a_file_with_other_labels_than_xarray_saw_is_left_to_xarray(server, tmp_path, change):
    write(path := tmp_path / "in.nc", 1)
    size, ds = path.stat().st_size, by_h5netcdf(f"{server.url}/in.nc")
    write(path, 2, **change)
    assert path.stat().st_size == size
    assert not sidr.explain(mean_of(ds)).direct


def test_a_stream_with_options_of_its_own_is_left_to_xarray(server, tmp_path):
    write(tmp_path / "in.nc", 1)
    stream = fsspec.filesystem("http").open(f"{server.url}/in.nc", params={"member": "2"})
    assert not sidr.explain(mean_of(by_h5netcdf(stream))).direct


@pytest.mark.parametrize("where", ["http", "memory"])
def test_stores_of_obstore_are_read_in_place_and_told_apart(server, tmp_path, where):
    stores = pytest.importorskip("obstore.store")
    options = {"allow_http": True, "default_headers": {"X-Key": SECRET}}
    server.fault = lambda _, asking: None if asking.headers.get("X-Key") == SECRET else 401

    def opened(value):
        write(path := tmp_path / f"{value}.zarr", value)
        inner = stores.HTTPStore(f"{server.url}/{path.name}", client_options=options)
        if where == "memory":
            inner = stores.MemoryStore()
            xr.open_zarr(path, chunks=None).to_zarr(zarr.storage.ObjectStore(inner))
        return xr.open_zarr(zarr.storage.ObjectStore(inner, read_only=True))

    one, two = opened(1), opened(2)
    plan = sidr.explain(both := mean_of(one + 10 * two))
    assert plan.direct
    assert SECRET not in repr((str(plan), list(both.data.dask)))
    np.testing.assert_array_equal(both, 21)
    np.testing.assert_array_equal(mean_of(one) + 10 * mean_of(two), 21)
    if where == "http":  # A store in memory cannot be sent to a cluster.
        sidr.submit(mean_of(one), to=(out := tmp_path / "out.zarr")).result()
        with pytest.raises(FileExistsError):
            sidr.submit(mean_of(two), to=out)


def test_its_headers_do_not_follow_a_redirect(server, tmp_path):
    write(tmp_path / "in.zarr", 1)
    ds = xr.open_zarr(f"{server.url}/in.zarr", storage_options={"headers": {"X-Key": SECRET}})
    other, seen, own = server.url.replace("127.0.0.1", "localhost"), set(), server.url[7:]

    def redirect(_, asking):
        if asking.headers["Host"] != own:
            return seen.add(asking.headers.get("X-Key"))
        asking.own = lambda _: (302, {"Location": other + asking.path}, b"")

    server.fault = redirect
    np.testing.assert_array_equal(mean_of(ds), 1)
    assert seen == {None}
