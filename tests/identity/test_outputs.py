"""Outputs keep off inputs, lose nothing, and are never taken for one another."""

import json
import os
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import fsspec
import numpy as np
import pytest
import xarray as xr
import zarr

import dask_sidr as sidr
from tests.cluster.trial import PATIENCE, wait_for
from tests.io.write.driver import snapshot

FAIL_AT = {}


def sample(shift=0.0):
    values = np.arange(24.0).reshape(8, 3) + shift
    return xr.Dataset(
        {"t2m": (("step", "site"), values)}, {"step": np.arange(8), "site": [5, 6, 7]}
    )


def pairs(obj):
    return sidr.query(obj, step=2, keyblocks=4)


def expected(shift=0.0):
    return sample(shift).t2m.coarsen(step=2).mean()


def labelled(data):
    return sample().t2m.copy(data=data)


@pytest.fixture
def store(tmp_path):
    sample().chunk(step=2).to_zarr(tmp_path / "in.zarr", zarr_format=2)
    return tmp_path / "in.zarr"


def read_all(path):
    return xr.open_zarr(path, chunks=None).t2m.values


OPENERS = {
    "expression": lambda p: xr.open_zarr(p).t2m - 273.15,
    "list": lambda p: xr.open_zarr(p).t2m.isel(site=[2, 0]).drop_encoding(),
    "unchunked": lambda p: xr.open_zarr(p, chunks=None).t2m.drop_encoding(),
    "ours": lambda p: sidr.open(p).t2m.where(lambda v: v > 3).drop_encoding(),
    "tree": lambda p: xr.open_datatree(p, engine="zarr", chunks={}).t2m * 2,
    "from_zarr": lambda p: labelled(da.from_zarr(str(p), "t2m")),
    "from_array": lambda p: labelled(da.from_array(zarr.open_array(p / "t2m", mode="r"))),
    "fsspec": lambda p: xr.open_zarr(fsspec.get_mapper(f"local://{p}")).t2m + 1,
    "optimised": lambda p: labelled(dask.optimize(xr.open_zarr(p).t2m.data + 1)[0]),
    "delayed": lambda p: labelled(
        da.from_delayed(dask.delayed(read_all, pure=True)(str(p)), (8, 3), "f8")
    ),
}


@pytest.mark.parametrize("opener", OPENERS)
def test_an_output_over_its_input_is_refused(client, store, opener):
    before = snapshot(store.parent)
    for to in store, store / "inner.zarr", store / "t2m" / "x.nc":
        with pytest.raises(sidr.SidrError, match="overlaps the input"):
            sidr.submit(pairs(OPENERS[opener](store)).mean(), client, to=to, overwrite=True)
    assert snapshot(store.parent) == before


def test_weights_and_netcdf_are_inputs_too(client, store, tmp_path):
    weighted = pairs(sample().t2m).mean(weights=xr.open_zarr(store).t2m + 1)
    sample().to_netcdf(tmp_path / "in.nc")
    with xr.open_dataset(tmp_path / "in.nc", chunks={}) as opened:
        for lazy, to in (weighted, store), (pairs(opened.t2m + 1).max(), tmp_path / "in.nc"):
            with pytest.raises(sidr.SidrError, match="overlaps the input"):
                sidr.submit(lazy, client, to=to, overwrite=True)


def hidden_read(folder, block_id=None):
    if FAIL_AT.get("block") == block_id[0]:
        assert FAIL_AT["go"].wait(PATIENCE)
        raise OSError("unreadable")
    return read_all(os.path.join(folder, "in.zarr"))[2 * block_id[0] :][:2]


def hidden(store):
    chunks = ((2,) * 4, (3,))
    return labelled(da.map_blocks(hidden_read, str(store.parent), chunks=chunks, dtype="f8"))


def test_a_hidden_input_stays_until_its_replacement_is_whole(client, store, monkeypatch):
    lazy, before = pairs(hidden(store)).mean(), snapshot(store)
    monkeypatch.setitem(FAIL_AT, "block", 3)
    monkeypatch.setitem(FAIL_AT, "go", threading.Event())
    job = sidr.submit(lazy, client, to=store, overwrite=True)
    next(job.as_completed())
    FAIL_AT["go"].set()
    with pytest.raises(OSError, match="unreadable"):
        job.result(PATIENCE)
    assert snapshot(store) == before
    FAIL_AT["block"] = None
    with pytest.raises(FileExistsError) as refusal:  # A notebook keeps its last traceback too.
        sidr.submit(lazy, client, to=store)
    job = sidr.submit(lazy, client, to=store, paused=True, resume=True)  # The overwrite goes on.
    assert refusal.match("resume=True")
    assert job.progress().keyblocks_done > 0
    job.resume()
    xr.testing.assert_equal(job.result(PATIENCE).load(), expected())
    assert sidr.is_complete(store)
    assert os.listdir(store.parent) == ["in.zarr"]


@pytest.mark.parametrize("name", ["a\\b", "a\0b", "x" * 300, ""])
def test_a_name_that_zarr_cannot_have_is_refused_first(client, store, name):
    before = snapshot(store.parent)
    with pytest.raises(sidr.SidrError, match="cannot be stored"):
        sidr.submit(pairs(sample().rename(t2m=name)).mean(), client, to=store, overwrite=True)
    assert snapshot(store.parent) == before


@pytest.mark.parametrize("opener", ["expression", "list", "ours", "from_zarr"])
def test_a_rewritten_region_is_a_changed_input(client, store, tmp_path, opener):
    def submit():
        lazy = pairs(OPENERS[opener](store)).mean()
        return sidr.submit(lazy, client, to=tmp_path / "o.zarr", resume=opener == "from_zarr")

    submit().result(PATIENCE)
    assert submit().progress().splits_total == 0
    zarr.open_array(store / "t2m", mode="r+")[:2] = -1
    with pytest.raises(FileExistsError, match="input that has changed"):
        submit()


def test_two_archives_are_two_inputs(client, tmp_path):
    def means(shift, **options):
        with zipfile.ZipFile(path := tmp_path / f"{shift}.zip", "w") as archive:
            archive.writestr("data.nc", bytes(sample(shift).to_netcdf(engine="scipy")))
        return pairs(sidr.open("zip://data.nc", storage_options={"fo": str(path)}).t2m).mean()

    first, second = means(1.0), means(5.0)
    np.testing.assert_array_equal((second - first).compute(scheduler="sync"), np.full((4, 3), 4))
    sidr.submit(first, client, to=tmp_path / "o.zarr").result(PATIENCE)
    with pytest.raises(FileExistsError, match="another query"):
        sidr.submit(second, client, to=tmp_path / "o.zarr")


def test_what_selects_data_counts_and_what_grants_access_does_not():
    from dask_sidr.io.files import File

    def of(query="", **options):
        return json.dumps(File(f"s3://bucket/a.nc{query}", options).description())

    assert of("?X-Amz-Signature=1", key="k", secret="s", client_kwargs={"token": "t"}) == of()
    distinct = [of(), of("?versionId=2"), of(endpoint_url="http://127.0.0.1:1")]
    assert len({*distinct, of(client_kwargs={"endpoint_url": "http://127.0.0.1:2"})}) == 4


@pytest.mark.parametrize("suffix", ["zarr", "nc"])
def test_results_before_and_after_an_overwrite_differ(client, tmp_path, suffix):
    def written(shift):
        lazy = pairs(sample(shift).t2m).mean()
        return sidr.submit(lazy, client, to=tmp_path / f"o.{suffix}", overwrite=True).result()

    with written(0) as before:
        held = before.copy(data=client.persist(before.data))
        client.compute(held).result()
        with written(100) as after:
            assert (client.compute(after - held).result() == 100).all()
            if suffix == "zarr":
                with pytest.raises(OSError, match="has changed"):
                    before.compute(scheduler="sync")


def test_a_job_never_gives_the_blocks_of_a_query_that_replaced_its_store(client, tmp_path):
    jobs = []
    for shift in 0, 100:
        lazy = pairs(sample(shift).t2m).mean()
        jobs.append(sidr.submit(lazy, client, to=tmp_path / "o.zarr", overwrite=True))
        jobs[-1].result(PATIENCE)
    with pytest.raises(FileExistsError, match="another query"):
        next(jobs[0].as_completed())


@pytest.mark.parametrize("lost", ["step/0", "t2m/.zarray", "t2m/1.0", ".zmetadata", ".zgroup"])
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 0)])
def test_a_store_that_lost_anything_is_incomplete_and_restored(client, tmp_path, lost, damage):
    lazy, out = pairs(sample().t2m).mean(), tmp_path / "o.zarr"
    sidr.submit(lazy, client, to=out).result(PATIENCE)
    damage(out / lost)
    assert not sidr.is_complete(out)
    sidr.submit(lazy, client, to=out).result(PATIENCE)
    assert sidr.is_complete(out)
    xr.testing.assert_equal(xr.open_zarr(out).t2m.load(), expected())


@pytest.mark.parametrize("lost", ["t2m/0", "site/0"])
def test_so_is_that_of_a_filter_with_a_chunk_cut_short(client, tmp_path, lost):
    lazy, out = sidr.query(sample().t2m).filter(above=20), tmp_path / "o.zarr"
    sidr.submit(lazy, client, to=out).result(PATIENCE)
    os.truncate(out / lost, 17)
    assert not sidr.is_complete(out)
    hits = sidr.submit(lazy, client, to=out).result(PATIENCE)
    assert (hits.t2m.values.tolist(), hits.site.values.tolist()) == ([21, 22, 23], [5, 6, 7])


@pytest.mark.parametrize(
    ("name", "overwrite"), [("o.zarr", False), ("o.zarr", True), ("o.nc", True)]
)
def test_two_writers_both_finish(client, tmp_path, name, overwrite):
    start = threading.Barrier(3)
    if overwrite:  # At a vacant path the first job writes in place, and the others may replace it.
        sidr.submit(pairs(sample()).max(), client, to=tmp_path / name).result(PATIENCE).close()

    def write(keyblocks):
        lazy = sidr.query(sample().t2m, step=2, keyblocks=keyblocks).mean()
        start.wait(PATIENCE)
        job = sidr.submit(lazy, client, to=tmp_path / name, overwrite=overwrite)
        wait_for(lambda: job.progress().status in ("done", "failed", "cancelled"))
        return job.progress().status

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(write, [4, 4, 2])) == {"done"}
    assert sidr.is_complete(tmp_path / name)
    assert os.listdir(tmp_path) == [name]
    xr.testing.assert_equal(sidr.open(tmp_path / name).t2m.compute(scheduler="sync"), expected())


@pytest.mark.parametrize("suffix", ["zarr", "nc"])
@pytest.mark.parametrize("units", ["days since 2000-01-01", "months since 1979-01-01", "days"])
def test_undecoded_times_come_back_as_they_were_computed(client, tmp_path, suffix, units):
    source = sample()
    source.step.attrs["units"] = units
    lazy = pairs(source).mean()
    with sidr.submit(lazy, client, to=tmp_path / f"o.{suffix}").result(PATIENCE) as written:
        xr.testing.assert_identical(written.load(), lazy.compute(scheduler="sync"))


@pytest.mark.parametrize("to", [None, "o.zarr", "o.nc"])
def test_a_tree_goes_through_a_job(client, tmp_path, to):
    root = xr.Dataset(coords={"site": [5, 6, 7]}, attrs={"title": "tree"})
    tree = xr.DataTree.from_dict({"/": root, "a": sample(), "b/c": sample(1).isel(step=slice(4))})
    lazy = pairs(tree).mean()
    job = sidr.submit(lazy, client, first={"step": slice(6, 7)}, to=to and tmp_path / to)
    blocks = list(job.as_completed())
    for block in blocks:
        whole = {"a/t2m": expected(), "b/c/t2m": expected(1)}[block.data.name]
        xr.testing.assert_equal(block.data, whole.isel(block.index))
    assert sum(block.data.size for block in blocks) == 18
    with job.result(PATIENCE) as result:
        xr.testing.assert_identical(result.load(), lazy.compute(scheduler="sync"))
    assert to is None or sidr.is_complete(tmp_path / to)


def test_the_identity_of_format_3_never_changes(client, tmp_path):
    days = xr.date_range("2001-01-01", periods=8, freq="10D", calendar="noleap", use_cftime=True)
    source = sample().t2m.assign_coords(step=days)
    lazy = sidr.query(source, step="MS", site=3).quantile(0.9).drop_attrs()
    sidr.submit(lazy, client, to=tmp_path / "o.zarr").result(PATIENCE)
    record = json.loads((tmp_path / "o.zarr/.sidr/record.json").read_text())
    assert (record["format"], record["fingerprint"]) == (3, "d461e0020611fd10c15fbea99c729fdf")


@pytest.mark.parametrize("to", [None, "o.zarr", "o.nc"])
def test_a_job_casts_no_block_to_a_dtype_that_cannot_hold_it(client, tmp_path, to):
    whole = sample().t2m.astype(int).chunk(step=2)
    lazy = whole.copy(data=whole.data.map_blocks(lambda v: v / 10, dtype=int))
    with pytest.raises(sidr.SidrError, match="float64 values that do not fit int64"):
        sidr.submit(lazy, client, to=to and tmp_path / to).result(PATIENCE)
    masked = sample().t2m.chunk(step=2).data.map_blocks(np.ma.masked_less, 5, meta=np.empty((0, 0)))
    with sidr.submit(
        labelled(masked), client, to=to and tmp_path / to, overwrite=True
    ).result() as r:
        xr.testing.assert_equal(r.load(), sample().t2m.where(sample().t2m >= 5))
