"""Stores that the release of checkpoint format 1 wrote open, and resume by its rules."""

import json
import sys
import tarfile
from pathlib import Path

import dask
import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from tests.cluster.trial import PATIENCE
from tests.identity.format1_stores import (
    ARCHIVE,
    DASK_QUERIES,
    PLANNED_QUERIES,
    QUERIES,
    months,
    netcdf,
)
from tests.io.write.driver import snapshot

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the inputs' paths are in /proc")
ALL = QUERIES | DASK_QUERIES | PLANNED_QUERIES


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def query_of(name):
    same_libraries = Path("versions").read_text() == f"{dask.__version__} {np.__version__}"
    if name not in QUERIES and not same_libraries:
        pytest.skip("format 1 knows this query by hashes of another Dask or NumPy")
    return ALL[name]()


def test_each_store_is_judged():
    assert all(sidr.is_complete(f"finished/{name}.zarr") for name in ALL)
    assert not any(sidr.is_complete(f"unfinished/{name}.zarr") for name in ALL)


@pytest.mark.parametrize("name", ALL)
def test_it_resumes_and_keeps_its_blocks(client, name):
    lazy, store = query_of(name), Path(f"unfinished/{name}.zarr")
    before = snapshot(Path("finished"))
    assert sidr.submit(lazy, client, to=f"finished/{name}.zarr").progress().splits_total == 0
    job = sidr.submit(lazy, client, to=store, paused=True)
    assert 0 < job.progress().keyblocks_done < job.progress().keyblocks_total
    job.resume()
    xr.testing.assert_allclose(job.result(PATIENCE).load(), lazy.compute(scheduler="sync"))
    assert sidr.is_complete(store)
    assert json.loads((store / ".sidr/record.json").read_text())["format"] == 1
    assert snapshot(Path("finished")) == before


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("dataset-mean", lambda: months(netcdf()).mean(min_count=2)),
        ("dataset-mean", lambda: months(netcdf()).mean().assign_attrs(title="new")),
        ("count", lambda: months(netcdf().tas).count()),
        ("derived", lambda: months(netcdf().tas, memory="1MiB").mean() - 273.15),
    ],
)
def test_another_query_or_plan_is_refused_untouched(client, name, other):
    before = snapshot(Path("unfinished"))
    with pytest.raises(FileExistsError, match=r"its own release.*overwrite=True"):
        sidr.submit(other(), client, to=f"unfinished/{name}.zarr")
    assert snapshot(Path("unfinished")) == before


@pytest.mark.parametrize("lost", ["time/0", "time_bnds/0.0", "tas/.zarray", "lon/.zattrs"])
def test_a_lost_label_or_header_is_noticed_and_restored(client, lost):
    store = Path("finished/dataset-mean.zarr")
    (store / lost).unlink()
    assert not sidr.is_complete(store)
    lazy = query_of("dataset-mean")
    sidr.submit(lazy, client, to=store).result(PATIENCE)
    assert sidr.is_complete(store)
    xr.testing.assert_equal(xr.open_zarr(store).load(), lazy.compute(scheduler="sync"))


@pytest.mark.parametrize("state", ["finished", "unfinished"])
def test_it_is_updated_in_full_and_only_by_its_own_query(client, state):
    store = f"{state}/series.zarr"
    part = sorted(Path("inputs").glob("part*.nc"))[0]
    corrected = xr.load_dataset(part)
    corrected["tas"] = corrected.tas.copy(data=corrected.tas.values + 1)
    corrected.to_netcdf(part)
    with pytest.raises(FileExistsError, match="another query"):
        sidr.submit(months(sidr.open("inputs/part*.nc").tas).max(), client, to=store, update=True)
    lazy = QUERIES["series"]()
    job = sidr.submit(lazy, client, to=store, update=True)
    xr.testing.assert_allclose(job.result(PATIENCE).load(), lazy.compute(scheduler="sync"))
    assert sidr.is_complete(store)
