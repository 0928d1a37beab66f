"""A store is reused only where all is known, or where the user vouches for the rest."""

import dask
import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from tests.cluster.trial import PATIENCE
from tests.identity.test_outputs import expected, pairs, sample
from tests.io.write.driver import snapshot

SCALE = {"by": 1}


def scaled(values, axis=None):
    return values * SCALE["by"]


def scaled_sum(values, axis=None):
    return scaled(values).sum(axis)


def operator():
    return sidr.Operator(lambda v, axis: (scaled_sum(v, axis),), np.add, lambda s: s[0], "f8")


UNKNOWN = {
    "function 'scaled_sum'": lambda x: pairs(x).apply(scaled_sum),
    "function": lambda x: pairs(x).reduce(operator()),
    "Dask step 'scaled'": lambda x: pairs(x.copy(data=x.data.map_blocks(scaled))).sum(),
    "Dask step": lambda x: xr.apply_ufunc(scaled, pairs(x).sum(), dask="parallelized"),
}


@pytest.fixture
def source(tmp_path):
    sample().to_netcdf(tmp_path / "in.nc")
    return lambda: sidr.open(tmp_path / "in.nc").t2m


@pytest.mark.parametrize("part", UNKNOWN)
def test_an_unknown_part_needs_the_users_word(client, tmp_path, monkeypatch, source, part):
    def submit(**options):
        return sidr.submit(UNKNOWN[part](source()), client, to=tmp_path / "o.zarr", **options)

    submit().result(PATIENCE)
    before = snapshot(tmp_path)
    assert submit(resume=True).progress().splits_total == 0
    monkeypatch.setitem(SCALE, "by", 2)
    for options in {}, {"update": True}:
        with pytest.raises(FileExistsError, match=f"{part}.*resume=True.*overwrite=True"):
            submit(**options)
    assert snapshot(tmp_path) == before
    np.testing.assert_array_equal(submit(overwrite=True).result(PATIENCE), expected() * 4)


@pytest.mark.parametrize("part", UNKNOWN)
def test_what_is_known_must_still_agree(client, tmp_path, source, part):
    store = tmp_path / "o.zarr"
    sidr.submit(UNKNOWN[part](source()), client, to=store).result(PATIENCE)
    sample(1).to_netcdf(tmp_path / "in.nc")
    with pytest.raises(FileExistsError, match="input that has changed"):
        sidr.submit(UNKNOWN[part](source()), client, to=store, resume=True)
    job = sidr.submit(UNKNOWN[part](source()), client, to=store, resume=True, update=True)
    np.testing.assert_array_equal(job.result(PATIENCE), expected(1) * 2)


def test_a_job_never_gives_the_blocks_of_another_function(client, tmp_path, source):
    jobs = []
    for function in np.max, np.min:
        lazy = pairs(source()).apply(function)
        jobs.append(sidr.submit(lazy, client, to=tmp_path / "o.zarr", overwrite=True))
        jobs[-1].result(PATIENCE)
    with pytest.raises(FileExistsError, match="another query"):
        next(jobs[0].as_completed())


def test_a_dask_step_resumes_under_another_plan(client, tmp_path, source):
    def submit(held, **plan):
        with dask.config.set({"sidr.held-memory": held}):
            lazy = sidr.query(source(), step=2, **plan).mean().mean("site")
            return sidr.submit(lazy, client, to=tmp_path / "o.zarr", resume=True)

    submit("8GiB", keyblocks=4).result(PATIENCE)
    (tmp_path / "o.zarr/t2m/2").unlink()
    job = submit("1GiB", keyblocks=1, memory="1MiB")
    xr.testing.assert_equal(job.result(PATIENCE).load(), expected().mean("site"))


def test_values_in_memory_count_by_value_and_not_by_name_or_chunks(client, tmp_path):
    def submit(shift, chunks):
        data = dask.array.from_array(sample(shift).t2m.values, chunks, name="mine")
        lazy = pairs(sample().t2m.copy(data=data)).mean()
        return sidr.submit(lazy, client, to=tmp_path / "o.zarr")

    submit(0, 2).result(PATIENCE)
    assert submit(0, 3).progress().splits_total == 0
    with pytest.raises(FileExistsError, match="input that has changed"):
        submit(1, 2)


def test_resume_and_overwrite_exclude_each_other(tmp_path, source):
    with pytest.raises(ValueError, match="pass one"):
        sidr.submit(pairs(source()).mean(), to=tmp_path / "o.zarr", resume=True, overwrite=True)
