"""Stores that earlier releases wrote open, resume and are updated."""

import os
import sys
import tarfile
from pathlib import Path

import dask
import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from tests.cluster.trial import PATIENCE
from tests.identity import format1_stores, format2_stores
from tests.identity.format1_stores import months, netcdf
from tests.identity.format2_stores import ENCODINGS, KNOWN, NAMED, UNKNOWN
from tests.io.write.driver import snapshot

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the inputs' paths are in /proc")
QUERIES = {
    1: format1_stores.QUERIES | format1_stores.DASK_QUERIES | format1_stores.PLANNED_QUERIES,
    2: KNOWN | NAMED | UNKNOWN,
}


@pytest.fixture(autouse=True)
def unpacked(format, tmp_path, monkeypatch):
    with tarfile.open({1: format1_stores, 2: format2_stores}[format].ARCHIVE) as archive:
        # Debian 12's Python has no filters.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("format", [1, 2])
def test_each_store_is_judged(format):
    assert all(sidr.is_complete(f"finished/{name}.zarr") for name in QUERIES[format])
    assert not any(sidr.is_complete(f"unfinished/{name}.zarr") for name in QUERIES[format])
    assert sidr.open("finished/count.zarr").tas.sum() == 480
    with pytest.raises(OSError, match="lacks some of its blocks"):
        sidr.open("unfinished/count.zarr")


@pytest.mark.parametrize(("format", "name"), [(f, name) for f in QUERIES for name in QUERIES[f]])
def test_it_resumes_and_keeps_its_blocks(client, format, name):
    lazy, store = QUERIES[format][name](), Path(f"unfinished/{name}.zarr")
    before = snapshot(Path("finished"))
    options = {"encoding": ENCODINGS.get(name), "resume": format == 1 or name in UNKNOWN}
    if options["resume"]:
        untouched = snapshot(store)
        with pytest.raises(FileExistsError, match=r"resume=True.*overwrite=True"):
            sidr.submit(lazy, client, to=store)
        assert snapshot(store) == untouched
    if name in NAMED and Path("versions").read_text() != f"{dask.__version__} {np.__version__}":
        options["resume"] = True
    finished = sidr.submit(lazy, client, to=f"finished/{name}.zarr", **options)
    assert finished.progress().splits_total == 0
    job = sidr.submit(lazy, client, to=store, paused=True, **options)
    assert 0 < job.progress().keyblocks_done < job.progress().keyblocks_total
    job.resume()
    expected = lazy.compute(scheduler="sync")
    xr.testing.assert_allclose(job.result(PATIENCE).load(), expected)
    xr.testing.assert_allclose(finished.result(PATIENCE).load(), expected)
    assert sidr.is_complete(store)
    # Format 1 mislabelled the tile on the seam, and that label is corrected.
    assert (snapshot(Path("finished")) == before) != ((format, name) == (1, "seam"))


@pytest.mark.parametrize(
    ("format", "name", "other"),
    [
        (1, "dataset-mean", lambda: months(netcdf()).max()),
        (1, "count", lambda: months(netcdf().tas[31:]).count()),
        (2, "dataset-mean", lambda: months(netcdf()).mean(min_count=2)),
        (2, "count", lambda: months(netcdf().tas).count().assign_attrs(note="yours")),
        (2, "function", lambda: months(netcdf().tas).mean()),
        (2, "function", lambda: months(netcdf().tas[:, ::-1]).apply(format2_stores.spread)),
        (2, "filter", lambda: format2_stores.hot(netcdf().tas, 284)),
    ],
)
def test_another_query_is_refused_untouched_even_with_resume(client, format, name, other):
    before = snapshot(Path("unfinished"))
    with pytest.raises(FileExistsError, match=r"another.*overwrite=True"):
        sidr.submit(other(), client, to=f"unfinished/{name}.zarr", resume=True)
    assert snapshot(Path("unfinished")) == before


@pytest.mark.parametrize(("format", "name"), [(2, "dataset-mean"), (2, "filter")])
def test_a_rewritten_input_is_refused(client, format, name):
    os.utime("inputs/packed.nc")
    with pytest.raises(FileExistsError, match="input that has changed"):
        sidr.submit(KNOWN[name](), client, to=f"finished/{name}.zarr", resume=True)


@pytest.mark.parametrize(
    ("format", "lost"),
    [(1, "time/0"), (1, "time_bnds/0.0"), (1, "tas/.zarray"), (2, "lon/.zattrs"), (2, "tas/1.0")],
)
def test_a_lost_file_is_noticed_and_restored(client, format, lost):
    store = Path("finished/dataset-mean.zarr")
    (store / lost).unlink()
    assert not sidr.is_complete(store)
    lazy = KNOWN["dataset-mean"]()
    sidr.submit(lazy, client, to=store, resume=format == 1).result(PATIENCE)
    assert sidr.is_complete(store)
    xr.testing.assert_equal(xr.open_zarr(store).load(), lazy.compute(scheduler="sync"))


@pytest.mark.parametrize(
    ("format", "name", "chunk"), [(2, "count", "tas/0.0"), (2, "filter", ".sidr/hits/tas/0.0")]
)
def test_a_final_chunk_that_was_cut_short_is_restored(client, format, name, chunk):
    store, lazy = Path(f"unfinished/{name}.zarr"), KNOWN[name]()
    os.truncate(store / chunk, (store / chunk).stat().st_size - 3)
    result = sidr.submit(lazy, client, to=store).result(PATIENCE)
    xr.testing.assert_equal(result.load(), lazy.compute(scheduler="sync"))


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize("state", ["finished", "unfinished"])
def test_it_is_updated_and_only_by_its_own_query(client, format, state):
    store, options = Path(f"{state}/series.zarr"), {"update": True, "resume": format == 1}
    corrected = xr.load_dataset("inputs/part1.nc")
    corrected["tas"] = corrected.tas.copy(data=corrected.tas.values + 1)
    corrected.to_netcdf("inputs/part1.nc")
    parts = sidr.open(f"{format1_stores.HERE}/inputs/part*.nc").tas
    with pytest.raises(FileExistsError, match="another query"):
        sidr.submit(months(parts).max(), client, to=store, **options)
    with pytest.raises(FileExistsError, match="never drops"):
        last = sidr.open(f"{format1_stores.HERE}/inputs/part1.nc").tas
        sidr.submit(months(last).median(), client, to=store, **options)
    first_chunk, lazy = (store / "tas/0.0").read_bytes(), months(parts).median()
    job = sidr.submit(lazy, client, to=store, **options)
    xr.testing.assert_allclose(job.result(PATIENCE).load(), lazy.compute(scheduler="sync"))
    assert sidr.is_complete(store)
    assert ((store / "tas/0.0").read_bytes() == first_chunk) == (format == 2)
