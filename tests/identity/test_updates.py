"""update=True computes the blocks that a change of the input reaches, and no others."""

import os
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from dask_sidr.io.write.output_path import LocalOutputPath
from tests.cluster.trial import PATIENCE
from tests.io.write.driver import snapshot

STORE = Path("out.zarr")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record(months, seed=0):
    days = xr.date_range("1991-01-01", xr.date_range("1991", periods=months + 1, freq="MS")[-1])
    values = np.random.default_rng(seed).normal(size=(len(days) - 1, 3)).astype("f4")
    return xr.DataArray(values, {"day": days[:-1], "site": [7, 8, 9]}, name="rain")


def save(months, seed=0):
    whole = record(max(months) + 1, seed)
    for number, (_, month) in enumerate(whole.resample(day="MS")):
        if number in months:
            month.to_netcdf(f"m{number:03}.nc")


def run(client, lazy, to=STORE, **options):
    job = sidr.submit(lazy, client, to=to, **options)
    job.result(PATIENCE).close()
    return job


def chunk_files():
    return {p: (p.stat().st_ino, p.stat().st_mtime_ns) for p in STORE.glob("rain/[0-9]*")}


def assert_fresh(client, lazy):
    run(client, lazy, "fresh.zarr", overwrite=True)
    assert sidr.is_complete(STORE)
    xr.testing.assert_identical(xr.load_dataset(STORE), xr.load_dataset("fresh.zarr"))


def monthly(rain, **options):
    return sidr.query(rain, day="MS", **{"keyblocks": 20, **options})


@pytest.mark.slow
def test_ten_years_are_appended_to_and_corrected(client):
    save(range(120))
    run(client, monthly(sidr.open("m*.nc").rain).mean())
    for change in (lambda: save([120, 121]), lambda: save([50], seed=1)):
        before = chunk_files()
        change()
        lazy = monthly(sidr.open("m*.nc").rain).mean()
        with pytest.raises(FileExistsError, match="update=True"):
            run(client, lazy)
        job = sidr.submit(lazy, client, to=STORE, update=True, paused=True)
        assert not sidr.is_complete(STORE)
        # Files that the update has no need of are away while it runs.
        away = [Path(f"m{n:03}.nc") for n in range(114) if not 48 <= n < 54]
        for path in away:
            path.rename(path.with_suffix(".away"))
        job.resume()
        job.result(PATIENCE).close()
        for path in away:
            path.with_suffix(".away").rename(path)
        assert len(before.items() & chunk_files().items()) >= len(before) - 1 >= 19
        assert_fresh(client, lazy)
    whole = xr.concat([xr.load_dataarray(path) for path in sorted(Path().glob("m*.nc"))], "day")
    expected = whole.resample(day="MS").mean()
    np.testing.assert_allclose(xr.load_dataset(STORE).rain, expected, atol=1e-6)


def cycle(rain):
    return sidr.query(rain, day=sidr.Cycle("month"), keyblocks=6)


# Each query, and the share of the chunks that an appended month leaves alone.
QUERIES = {
    "unfinished bin": (lambda x: sidr.query(x, day="QS", keyblocks=5).max(), 0.6),
    "tiles": (lambda x: sidr.query(x, day=45, boundary="pad", keyblocks=5).median(), 0.6),
    "centred window": (
        lambda x: sidr.query(x, day=sidr.Rolling(9, center=True), keyblocks=8).sum(),
        0.7,
    ),
    "chain": (lambda x: monthly(sidr.query(x * 2, day=sidr.Rolling(40)).sum()).max() - 1, 0.7),
    "selection": (lambda x: monthly(x.sel(day=slice("1991-03", None), site=[9, 7])).min(), 0.7),
    "quantiles": (lambda x: monthly(x.T).quantile([0.1, 0.9]), 0.7),
    "spells": (lambda x: monthly(x > 0).runs("longest"), 0.7),
    "dataset": (lambda x: xr.Dataset({"rain": monthly(x).sum(), "peak": monthly(x).idxmax()}), 0.7),
    "cycle": (lambda x: cycle(x).mean(), 0.5),
    "anomaly": (lambda x: cycle(x).anomaly(), 0),
    "whole record": (lambda x: sidr.query(x, day=...).mean(), 0),
    "filter": (lambda x: sidr.query(x, keyblocks=4).filter(above=1), 0),
}


ALWAYS = "unfinished bin", "centred window", "cycle", "filter"


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in ALWAYS)) for name in QUERIES],
)
def test_an_update_equals_a_fresh_run(client, name):
    query, kept = QUERIES[name]
    save(range(14))
    run(client, query(sidr.open("m*.nc").rain), update=True)
    before = chunk_files()
    save([14])
    run(client, query(sidr.open("m*.nc").rain), update=True)
    assert len(before.items() & chunk_files().items()) >= kept * len(before)
    assert_fresh(client, query(sidr.open("m*.nc").rain))
    save([5], 1)
    run(client, query(sidr.open("m*.nc").rain), update=True)
    assert_fresh(client, query(sidr.open("m*.nc").rain))


PURGES = {"the first months": [0, 1, 2], "a part of a bin": [0], "the middle": [3, 4, 5]}


@pytest.mark.parametrize("purged", PURGES)
@pytest.mark.parametrize("name", ["unfinished bin", "chain", "anomaly", "filter"])
def test_an_update_never_erases_what_the_input_has_lost(client, name, purged):
    query = QUERIES[name][0]
    save(range(9))
    run(client, query(sidr.open("m*.nc").rain))
    save([9, 10, 11])
    for month in PURGES[purged]:
        os.remove(f"m{month:03}.nc")
    before = snapshot(STORE)
    with pytest.raises(FileExistsError, match=r"never drops.*overwrite=True"):
        run(client, query(sidr.open("m*.nc").rain), update=True)
    assert snapshot(STORE) == before


@pytest.mark.parametrize(
    "query",
    [
        lambda x: cycle(x).anomaly(baseline={"day": slice("1991-04", "1991-06")}),
        lambda x: monthly(x - x.sel(day="1991-05-01", drop=True)).max(),
    ],
)
def test_earlier_months_may_be_added(client, query):
    save(range(2, 8))
    run(client, query(sidr.open("m*.nc").rain))
    save([0, 1])
    run(client, query(sidr.open("m*.nc").rain), update=True)
    assert_fresh(client, query(sidr.open("m*.nc").rain))


def test_an_update_with_a_function_needs_resume_and_keeps_its_blocks(client):
    save(range(6))
    run(client, monthly(sidr.open("m*.nc").rain).apply(np.ptp))
    save([6])
    before, lazy = chunk_files(), monthly(sidr.open("m*.nc").rain).apply(np.ptp)
    with pytest.raises(FileExistsError, match=r"function 'ptp'.*resume=True"):
        run(client, lazy, update=True)
    run(client, lazy, update=True, resume=True)
    assert before.items() <= chunk_files().items()
    assert_fresh(client, lazy)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("opener", [sidr.open, pytest.param(xr.open_zarr, marks=pytest.mark.slow)])
@pytest.mark.parametrize("zarr_format", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_a_zarr_store_that_grows_and_is_corrected(client, opener, zarr_format):
    whole = record(42).to_dataset()
    whole.isel(day=slice(1200)).to_zarr(
        "in.zarr", zarr_format=zarr_format, encoding={"rain": {"chunks": (50, 3)}}
    )
    run(client, monthly(opener("in.zarr").rain).sum())
    patch = (whole.isel(day=slice(300, 310)) + 1).drop_vars("site")
    for change in (
        lambda: whole.isel(day=slice(1200, None)).to_zarr("in.zarr", append_dim="day"),
        lambda: patch.to_zarr("in.zarr", region={"day": slice(300, 310)}),
    ):
        before = chunk_files()
        change()
        run(client, monthly(opener("in.zarr").rain).sum(), update=True)
        assert len(before.items() & chunk_files().items()) >= 0.75 * len(before)
        assert_fresh(client, monthly(opener("in.zarr").rain).sum())


@pytest.mark.parametrize(("months", "n_kept"), [(5, 0), (14, 2)])
def test_shards_are_updated(client, months, n_kept):
    options = {"zarr_format": 3, "encoding": {"rain": {"chunks": (2, 2), "shards": (6, 4)}}}
    save(range(months))
    run(client, monthly(sidr.open("m*.nc").rain).mean(), **options)
    before = {(path, path.stat().st_mtime_ns) for path in STORE.glob("rain/c/*/0")}
    save(range(months, months + 3))
    run(client, lazy := monthly(sidr.open("m*.nc").rain).mean(), update=True, **options)
    assert sum(path.stat().st_mtime_ns == time for path, time in before) == n_kept
    assert xr.open_zarr(STORE).rain.encoding["shards"] == (6, 4)
    assert_fresh(client, lazy)


def test_a_changed_constant_is_a_changed_input(client):
    save(range(6))
    for offset in ([1, 2, 3], [1, 2, 4]):
        lazy = monthly(sidr.open("m*.nc").rain - xr.DataArray(offset, dims="site")).mean()
        run(client, lazy, update=True)
        assert_fresh(client, lazy)


@pytest.mark.parametrize(
    "other",
    [
        lambda x: monthly(x).max(),
        lambda x: monthly(x).mean(min_count=31),
        lambda x: monthly(x + 1).mean(),
        lambda x: monthly(x.isel(site=[0, 2])).mean(),
        lambda x: sidr.query(x, day="QS").mean(),
        lambda x: monthly(x).mean().rename("snow"),
    ],
)
def test_a_changed_query_is_refused(client, other):
    save(range(6))
    run(client, monthly(sidr.open("m*.nc").rain).mean())
    save([6])
    before = chunk_files()
    with pytest.raises(FileExistsError, match="another"):
        run(client, other(sidr.open("m*.nc").rain), update=True)
    assert chunk_files() == before
    assert sidr.is_complete(STORE)


@pytest.mark.slow
def test_an_update_that_is_killed_at_any_step_can_be_run_again(client, monkeypatch):
    class Killed(BaseException):
        pass

    def counted(original):
        def step(*args, **kwargs):
            nonlocal left
            if (left := left - 1) < 0:
                raise Killed
            return original(*args, **kwargs)

        return step

    save(range(5))
    run(client, monthly(sidr.open("m*.nc").rain, keyblocks=2).mean())
    for steps in range(100):
        save([steps % 5, 5 + steps // 2], seed=steps + 1)
        old, left = xr.load_dataset(STORE), steps
        lazy = monthly(sidr.open("m*.nc").rain, keyblocks=2).mean()
        with monkeypatch.context() as patch:
            for name in ("put", "remove"):
                patch.setattr(LocalOutputPath, name, counted(getattr(LocalOutputPath, name)))
            try:
                job = sidr.submit(lazy, client, to=STORE, update=True, paused=True)
            except Killed:
                job = None
        if job:
            job.cancel()
        if sidr.is_complete(STORE):
            xr.testing.assert_identical(xr.load_dataset(STORE), old)
        run(client, lazy, update=True)
        xr.testing.assert_equal(xr.load_dataset(STORE).rain, lazy.compute(scheduler="sync"))
        if job:
            break
    assert 3 < steps < 99
