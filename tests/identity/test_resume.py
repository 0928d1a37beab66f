"""A store is finished by the same query, whatever its plan and release, and by no other."""

import shutil
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from tests.cluster.trial import PATIENCE

FIXTURE = Path(__file__).with_name("half-written-format-1.zarr")
WEIGHTS = xr.DataArray([1.0, 2, 3, 4], dims="x")


def days():
    """Ten months, of which the second is missing."""
    time = xr.date_range("2001-01-01", "2001-10-31", unit="ns")
    values = np.arange(len(time) * 4, dtype="f4").reshape(-1, 4)
    values[31:59] = np.nan
    data = da.from_array(values, (20, 4), name="days-of-2001")
    coords = {"time": time, "x": [10.0, 20.0, 30.0, 40.0]}
    return xr.DataArray(data, coords, name="tas", attrs={"units": "K"})


def half_written(client, result, path):
    sidr.submit(result, client, to=path).result(PATIENCE)
    (path / ".sidr/complete").unlink()
    for variable in (folder for folder in path.iterdir() if (folder / "0.0").exists()):
        marks = path / ".sidr/final" / variable.name
        marks.mkdir(parents=True)
        (marks / "0.0").touch()
    return path


def test_the_store_of_format_1_resumes(client, tmp_path):
    """The fixture stands for users' stores: never write it again."""
    store = shutil.copytree(FIXTURE, tmp_path / "o.zarr")
    assert not sidr.is_complete(store)
    job = sidr.submit(
        sidr.query(days(), time="MS").quantile(0.9), client, to=store, paused=True, resume=True
    )
    assert (job.progress().keyblocks_done, job.progress().keyblocks_total) == (6, 10)
    job.resume()
    with np.errstate(invalid="ignore"):
        expected = days().compute().astype("f8").resample(time="MS").quantile(0.9, skipna=False)
    np.testing.assert_array_equal(job.result(PATIENCE), expected)
    assert sidr.is_complete(store)


@pytest.mark.parametrize(
    "ask",
    [
        lambda v, **plan: sidr.query(v, time="MS", **plan).mean(weights=WEIGHTS),
        lambda v, **plan: sidr.query(v, time="MS", **plan).agg(a="max", b="median"),
        lambda v, **plan: sidr.query(v, time="MS", **plan).anomaly(),
        lambda v, **plan: sidr.query(sidr.query(v, time=2, **plan).max(), time=2, **plan).min(),
    ],
)
def test_another_plan_finishes_the_store(client, tmp_path, ask):
    days().to_netcdf(tmp_path / "in.nc")
    first = ask(sidr.open(tmp_path / "in.nc").tas, keyblocks=5)
    store = half_written(client, first, tmp_path / "o.zarr")
    second = ask(sidr.open(tmp_path / "in.nc").tas, keyblocks=2, memory="1MiB")
    assert first.chunksizes != second.chunksizes
    job = sidr.submit(second, client, to=store, paused=True)
    assert 0 < job.progress().keyblocks_done < job.progress().keyblocks_total
    job.resume()
    xr.testing.assert_equal(job.result(PATIENCE).load(), first.compute(scheduler="sync"))


@pytest.mark.parametrize(
    "other",
    [
        lambda v: sidr.query(v, time="MS").mean(weights=WEIGHTS + 1),
        lambda v: sidr.query(v, time="MS").mean(weights=WEIGHTS, min_count=2),
        lambda v: sidr.query(v, time="MS").mean(weights=WEIGHTS, skipna=False),
        lambda v: sidr.query(v, time="MS").mean(),
        lambda v: sidr.query(v, time="ME").mean(weights=WEIGHTS),
        lambda v: sidr.query(v.copy(data=v.data + 1), time="MS").mean(weights=WEIGHTS),
        lambda v: sidr.query(v, time="MS").mean(weights=WEIGHTS).assign_attrs(units="degC"),
        lambda v: (mean := sidr.query(v, time="MS").mean(weights=WEIGHTS)).copy(data=-mean.data),
    ],
)
def test_any_other_result_is_refused(client, tmp_path, other):
    mean = sidr.query(days(), time="MS").mean(weights=WEIGHTS)
    sidr.submit(mean, client, to=tmp_path / "o.zarr").result(PATIENCE)
    with pytest.raises(FileExistsError, match="another query"):
        sidr.submit(other(days()), client, to=tmp_path / "o.zarr")


def test_a_lazy_scalar_is_known_by_its_query(client, tmp_path, monkeypatch):
    total = sidr.query(days(), time=..., x=...).sum()
    for litter in (1, 2):
        # What a placeholder holds is arbitrary.
        monkeypatch.setattr(da, "empty", partial(da.full, fill_value=litter))
        job = sidr.submit(total, client, to=tmp_path / "o.zarr")
        assert job.result(PATIENCE) == days().sum()


@pytest.mark.parametrize("first, second", [(5, 2), (2, 7)])
def test_another_plan_finishes_a_filter(client, tmp_path, first, second):
    store = tmp_path / "o.zarr"
    hits = [sidr.query(days(), keyblocks=n).filter(above=100) for n in (first, second)]
    sidr.submit(hits[0], client, to=store).result(PATIENCE)
    (store / ".sidr/hits/tas/1.0").unlink()
    job = sidr.submit(hits[1], client, to=store, paused=True)
    assert job.progress().keyblocks_total - job.progress().keyblocks_done == 1
    job.resume()
    values = days().values
    np.testing.assert_array_equal(job.result(PATIENCE).tas, values[values > 100])


@pytest.mark.parametrize("name", ["run#1.zarr", "run?a=1.zarr", "run;1.zarr"])
def test_a_local_name_is_not_cut_like_a_url(client, tmp_path, name):
    sums = sidr.query(xr.DataArray([1.0, 2.0, 3.0, 4.0], dims="x", name="v"), x=2).sum()
    written = sidr.submit(sums, client, to=tmp_path / name).result(PATIENCE)
    assert written.values.tolist() == sidr.open(tmp_path / name).v.values.tolist() == [3, 7]
