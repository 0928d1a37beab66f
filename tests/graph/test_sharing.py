"""What is decoded, counted at the files: once for results together, and only what is selected."""

import os
import sys
from collections import Counter

import dask
import numpy as np
import pytest
import xarray as xr
from dask.callbacks import Callback

import dask_sidr as sidr
from tests import oracle
from tests.cluster.conftest import client, plugin_errors, quiet_workers, shared_client  # noqa: F401
from tests.cluster.trial import PATIENCE
from tests.tasks.test_memory import measured_peak

DAYS, CHUNK = 1461, (10, 6, 8)
CHUNK_BYTES = 4 * int(np.prod(CHUNK))
_opened = []


def _note(event, arguments):
    if event == "open" and _opened and "/t/c/" in str(arguments[0]):
        _opened[-1][os.fspath(arguments[0])] += 1


sys.addaudithook(_note)


def counted(compute):
    """What a function returns, and how often it opened each chunk."""
    _opened.append(Counter())
    try:
        with dask.config.set(scheduler="sync"):
            return compute(), _opened[-1]
    finally:
        _opened.clear()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("sharing") / "t.zarr"
    values = np.random.default_rng(0).normal(280, 9, (DAYS, 6, 16)).astype("f4")
    coords = {"date": xr.date_range("2001", periods=DAYS), "y": np.arange(6), "x": np.arange(16)}
    dataset = xr.Dataset({"t": (("date", "y", "x"), values)}, coords)
    dataset.to_zarr(path, consolidated=False, encoding={"t": {"chunks": CHUNK}})
    return path


@pytest.fixture(params=["xarray", pytest.param("sidr", marks=pytest.mark.slow)])
def t(request, store):
    return (
        sidr.open(store).t if request.param == "sidr" else xr.open_zarr(store, consolidated=False).t
    )


def summers(t):
    return t.sel(date=t.date.dt.season == "JJA")


def indices(t, **options):
    def years(array):
        return sidr.query(array, date="YS", **options)

    return xr.Dataset(
        {
            "mean": years(t).mean(),
            "max": years(t).max(),
            "std": years(t).std(),
            "p90": years(t).quantile(0.9).drop_vars("quantile"),
            "frost": years(t < 273.15).sum(),
            "degrees": years((t - 278).clip(min=0)).sum() / 10,
        }
    )


def expected_indices(t):
    def years(array):
        return array.astype("f8").resample(date="YS")

    t = t.compute()
    with oracle.plain_xarray():
        plain = {name: getattr(years(t), name)() for name in ("mean", "max", "std")}
        p90 = years(t).quantile(0.9).drop_vars("quantile")
        sums = {
            "frost": years(t < 273.15).sum(),
            "degrees": years((t - 278).clip(min=0)).sum() / 10,
        }
    return xr.Dataset({**plain, "p90": p90, **sums})


def assert_truthful(result, opened):
    assert sidr.explain(result).bytes_read == pytest.approx(opened.total() * CHUNK_BYTES, rel=0.15)


@pytest.mark.parametrize("options", [{}, {"memory": "1MiB"}, {"keyblocks": 8}])
def test_a_dataset_of_indices_decodes_each_chunk_once(t, options):
    lazy = indices(t, **options)
    found, opened = counted(lazy.compute)
    xr.testing.assert_allclose(found, expected_indices(t))
    assert (len(opened), max(opened.values())) == (147 * 2, 1)
    assert_truthful(lazy, opened)


def test_so_do_other_rules_selections_and_orders_in_one_compute(t):
    results = [
        sidr.query(t, date="MS").median(),
        sidr.query(summers(t) - 273.15, date="YS").mean(),
        sidr.query(t.sel(date=slice("2002", "2003")).T, date=sidr.Cycle("month"), x=2).std(),
        sidr.query(t.isel(y=2), date=sidr.Rolling(9)).max(),
        sidr.query(t, y=..., x=...).mean(weights=t.y + 1),
    ]
    together, opened = counted(lambda: dask.compute(*results))
    assert max(opened.values()) == 1
    for found, result in zip(together, results, strict=True):
        xr.testing.assert_allclose(found, result.compute(scheduler="sync"))


def test_shared_tasks_keep_within_memory(tmp_path):
    # Large enough that the interpreter's own allocations, some 100 kB, do not decide it.
    values = np.random.default_rng(0).normal(280, 9, (DAYS, 24, 64)).astype("f4")
    dataset = xr.Dataset(
        {"t": (("date", "y", "x"), values)}, {"date": xr.date_range("2001", periods=DAYS)}
    )
    dataset.chunk(date=20, x=32).to_zarr(tmp_path / "large.zarr", consolidated=False)
    lazy = indices(sidr.open(tmp_path / "large.zarr").t, memory="4MiB")
    lazy.compute(scheduler="sync")  # Compiling is no part of a task's memory.
    peak = measured_peak(lazy)[1]
    assert peak <= sidr.explain(lazy).peak_task_bytes <= 2**22


def test_a_job_shares_its_reads_and_delivers_a_region_first(t, client):  # noqa: F811
    job = sidr.submit(indices(t, keyblocks=4), client, first={"date": "2003"}, paused=True)
    _, opened = counted(lambda: (job.resume(), job.result(PATIENCE)))
    xr.testing.assert_allclose(job.result(), expected_indices(t))
    assert max(opened.values()) == 1
    assert any(
        year == 2003 for block in [*job.as_completed()][:6] for year in block.data.date.dt.year
    )


def test_a_slice_reads_only_its_own_splits(t):
    lazy = indices(t, keyblocks=4).isel(x=slice(8))
    for part in lazy["p90"].isel(date=[1]), lazy.isel(date=slice(1, 2)):
        _, opened = counted(part.compute)
        assert max(opened.values()) == 1
        assert len(opened) < 0.3 * 147 * 2
        assert_truthful(part, opened)


def test_slices_of_two_results_do_not_serve_each_other(t):
    lazy, expected = (f.isel(x=slice(8)) for f in (indices(t, keyblocks=4), expected_indices(t)))
    (a, b), opened = counted(lambda: dask.compute(lazy["max"][0], lazy["p90"][3]))
    xr.testing.assert_allclose(a, expected["max"][0])
    xr.testing.assert_allclose(b, expected["p90"][3])
    assert len(opened) < 0.55 * 147 * 2


@pytest.mark.parametrize(
    ("around", "most", "direct"),
    [
        (summers, 0.3, True),
        (lambda t: summers(t.where(t.x > 3) * 2).isel(x=[1, 5]), 0.15, True),
        (lambda t: t.diff("date"), 1.05, True),
        (lambda t: t.roll(x=3).sortby("y", ascending=False).chunk(date=77), 1, True),
        (lambda t: xr.concat([t[:100], t[900:] + 1], "date"), 0.5, True),
        (lambda t: t.cumsum("y"), 1, False),
    ],
)
def test_unused_chunks_are_never_read_and_explain_knows(t, around, most, direct):
    result = sidr.query(around(t), date="YS").mean()
    found, opened = counted(result.compute)
    with oracle.plain_xarray():
        xr.testing.assert_allclose(found, around(t.compute()).resample(date="YS").mean(), atol=1e-3)
    assert opened.total() <= most * 147 * 2
    assert sidr.explain(result).direct == direct
    assert_truthful(result, opened)


def test_a_record_against_its_own_climatology(t):
    days = sidr.Cycle("dayofyear", window=5, leap="interpolate")
    p90 = sidr.query(t.sel(date=slice("2003", "2004")), date=days).quantile(0.9)
    years = sidr.query((t > sidr.query(t, date=days).expand(p90)).where(t.notnull()), date="YS")
    lazy = xr.Dataset({"share": years.mean(), "days": years.sum()})
    found, opened = counted(lazy.compute)
    hot = t.compute() > p90.compute().sel(dayofyear=t.date.dt.dayofyear)
    np.testing.assert_array_equal(found.days, hot.resample(date="YS").sum())
    assert opened.total() <= 1.52 * 147 * 2
    assert sidr.explain(lazy).direct
    assert_truthful(lazy, opened)


def test_other_arrays_are_optimised_as_they_are_without_us(t):
    sidr.query(t, date="YS").mean().compute(scheduler="sync")
    assert dask.array.ones(3).__dask_optimize__ is dask.array.optimization.optimize


def four(t):
    years = sidr.query(t, date="YS")
    return [years.mean(), years.median(), sidr.query(t, date="MS").max(), sidr.query(t, y=2).min()]


@pytest.mark.parametrize(
    "compute",
    [
        lambda results: dask.delayed(list)(results).compute(),
        lambda results: [each.compute() for each in dask.persist(*results)],
        lambda results: [each.compute() for each in dask.optimize(*results)[:1]] + results[1:],
    ],
)
def test_reads_are_shared_wherever_dask_sees_the_results_together(t, compute):
    found, opened = counted(lambda: compute(four(t)))
    assert max(opened.values()) == 1
    xr.testing.assert_allclose(found[0], t.compute().resample(date="YS").mean())


def test_results_are_right_with_no_optimiser(t):
    plain = dask.compute(*four(t), optimize_graph=False, scheduler="sync")
    for found, expected in zip(plain, dask.compute(*four(t), scheduler="sync"), strict=True):
        xr.testing.assert_allclose(found, expected)
    four(t)[0].data.dask.validate()


@pytest.mark.parametrize(
    "make",
    [
        indices,
        lambda t: indices(t, keyblocks=4).isel(date=[1]),
        lambda t: sidr.query(t, date="YS").agg(a="mean", b="median"),
        lambda t: sidr.query(sidr.query(t, date=sidr.Rolling(5)).median(), date="YS").max(),
        lambda t: sidr.query(sidr.query(t, date="MS").max().cumsum("x"), date="YS").min(),
        lambda t: sidr.query(t, date=sidr.Cycle("month")).anomaly(standardize=True),
        lambda t: sidr.query(t, date=10, boundary="trim", keyblocks=9).max(),
    ],
)
def test_explain_counts_the_tasks_that_run(t, make):
    run = []
    with Callback(pretask=lambda key, *_: run.append(key)):
        (lazy := make(t)).compute(scheduler="sync")
    assert sum(str(key[0]).startswith("sidr-") for key in run) == sidr.explain(lazy).n_tasks
