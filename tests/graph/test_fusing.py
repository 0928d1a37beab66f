"""A query over a query's result: folded into it where that pays, with the same answer."""

import pickle

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dask_sidr as sidr
from dask_sidr.graph import fusing
from dask_sidr.graph.arrays import reduce_array
from dask_sidr.identity.lineage import Lineage
from dask_sidr.planner.axes import Regular
from dask_sidr.planner.budget import Budget
from tests.graph.cases import by_group, random_chunks, random_rule, stages_of
from tests.graph.test_arrays import OPERATORS

DIMS = "time", "y", "x"
FIRST = OPERATORS[:8]
SECOND = [*OPERATORS[:7], OPERATORS[9]]


@pytest.fixture(autouse=True)
def synchronous():
    with dask.config.set(scheduler="sync"):
        yield


def n_folds(result):
    return sum(bool(stage.fusions) for stage in stages_of(getattr(result, "data", result)))


def rule_that(fits, rng, n):
    while True:
        axis, members = random_rule(rng, n)
        if axis is None or fits(axis):
            return axis, members


@pytest.mark.parametrize("seed", range(200))
def test_a_fold_matches_numpy_however_it_is_cut(seed, monkeypatch):
    # Arrays small enough for the oracle are too small for a fold to pay.
    monkeypatch.setattr(fusing, "_is_large", lambda *_: True)
    monkeypatch.setattr(fusing, "pays", lambda *_: True)
    rng = np.random.default_rng(seed)
    ndim = int(rng.integers(1, 4))
    values = rng.normal(size=rng.integers(1, [0, 200, 24, 9][ndim], ndim)).round(1)
    values[rng.random(values.shape) < rng.choice([0, 0.1])] = np.nan
    data = da.from_array(values, tuple(random_chunks(rng, n) for n in values.shape))
    data = values if rng.random() < 0.3 else data
    memory = int(rng.choice([2**15, 2**16, 2**28]))
    budget = Budget(memory, 4 * memory)

    def regular(axis):
        return isinstance(axis, Regular) and axis.smallest

    statistic, function = FIRST[seed % len(FIRST)]
    axes, members = zip(*(rule_that(regular, rng, n) for n in values.shape), strict=True)
    [first] = reduce_array(data, axes, [statistic], budget)
    middle = by_group(function, values, members)

    rules = (rule_that(lambda a: a.disjoint and a.largest, rng, n) for n in middle.shape)
    axes, members = zip(*rules, strict=True)
    chosen = [SECOND[i] for i in rng.integers(len(SECOND), size=rng.choice([1, 1, 2]))]
    results = reduce_array(first, axes, [statistic for statistic, _ in chosen], budget)
    for result, (statistic, function) in zip(results, chosen, strict=True):
        assert n_folds(result) == 1 or memory < 2**28
        # A value that is on a bin's edge falls on the side that its own rounding gives.
        given = first.compute() if statistic.name == "histogram" else middle
        empty = 0 if statistic.name in ("count", "histogram") else np.nan
        expected = by_group(function, given, members, result.shape[ndim:], empty)
        assert_allclose(result.compute(), expected, atol=1e-8, strict=False)


@pytest.fixture(scope="module")
def rain():
    values = np.random.default_rng(0).gamma(1, 3, (1461, 6, 10)).astype("f4")
    values[400, 2] = np.nan
    time = pd.date_range("2001", periods=1461)
    return xr.DataArray(values, {"time": time}, DIMS, name="rain").chunk(time=100)


def spells(rain, **options):
    return sidr.query(rain, time=sidr.Rolling(5), **options).sum()


def wettest(spells, **options):
    return sidr.query(spells, time="YS", **options).max()


@pytest.mark.parametrize("skipna", [True, False])
def test_the_wettest_five_days_of_each_year(rain, skipna):
    first = spells(rain, memory="1MiB")
    result = sidr.query(first, time="YS", memory="1MiB").max(skipna=skipna)
    assert n_folds(result) == 1
    assert first.data.name not in {key[0] for key in dask.optimize(result.data)[0].dask}
    sums = rain.compute().astype("f8").rolling(time=5).sum().astype("f4")
    xr.testing.assert_equal(result, sums.resample(time="YS").max(skipna=skipna))


def test_the_second_query_sees_the_first_result_as_rounded():
    cells = xr.DataArray(np.tile(np.float32([2**24, 1]), 500), dims="x")
    pairs = sidr.query(cells, x=sidr.Rolling(2)).sum()
    total = sidr.query(pairs, x=...).histogram([0, 2**24 + 0.5, 2**25])
    assert n_folds(total) == 1
    assert_array_equal(total, [999, 0])


def test_a_fold_keeps_the_results_identity_and_labels(rain):
    first = spells(rain)
    folded, plain = wettest(first), wettest(first, keyblocks=2)
    assert (n_folds(folded), n_folds(plain)) == (1, 0)
    assert Lineage({"v": folded.data}).digest() == Lineage({"v": plain.data}).digest()
    xr.testing.assert_identical(folded, plain)


def test_folds_of_one_result_can_be_computed_with_it(rain):
    first = spells(rain)
    most, least = wettest(first), sidr.query(first, time="YS").min()
    first, most, least = dask.compute(first, most, least)
    xr.testing.assert_equal(most, first.resample(time="YS").max())
    xr.testing.assert_equal(least, first.resample(time="YS").min())


@pytest.mark.parametrize("keep_first", [False, True])
@pytest.mark.parametrize("pickled", [False, True])
def test_several_statistics_of_one_result_compute_it_once(rain, keep_first, pickled):
    CELLS.clear()
    first = sidr.query(rain, time=sidr.Rolling(2)).apply(counted_max, vectorized=True)
    first = pickle.loads(pickle.dumps(first)) if pickled else first
    asked = [("YS", "max"), ("YS", "mean"), ("QS", "min"), ("2YS", "std")]
    lazy = [getattr(sidr.query(first, time=rule), name)() for rule, name in asked]
    lazy += [first] * keep_first
    assert any(stage.fusions for stage in stages_of(*(each.data for each in lazy))) != keep_first
    CELLS.clear()
    found = dask.compute(*lazy)
    assert rain.size * 0.99 < sum(CELLS) <= rain.size
    pairs = np.maximum(rain, rain.shift(time=1)).compute()
    pairs[0] = first[0].values
    for result, (rule, name) in zip(found, asked, strict=False):
        xr.testing.assert_allclose(result, getattr(pairs.resample(time=rule), name)())


CELLS = []


def counted_max(groups, axis):
    result = np.max(groups, axis)
    CELLS.append(result.size)
    return result


def annotated(rain):
    with dask.annotate(retries=2):
        return spells(rain)


@pytest.mark.parametrize(
    "make",
    [
        annotated,
        lambda rain: spells(rain).persist(),
        lambda rain: spells(rain, keyblocks=3),
        lambda rain: spells(rain, memory="8MiB"),
        lambda rain: sidr.query(rain, time=3).sum(),
    ],
)
def test_these_results_are_taken_as_they_are(rain, make):
    first = make(rain)
    result = wettest(first)
    assert n_folds(result) == 0
    xr.testing.assert_equal(result, first.compute().resample(time="YS").max())


def test_state_that_would_outweigh_the_first_result_is_not_made(rain):
    result = sidr.query(spells(rain), time=sidr.Cycle("dayofyear")).std()
    assert n_folds(result) == 0


def test_a_fold_with_too_many_tasks_gives_way_to_the_plain_plan():
    data = da.zeros((350_640, 18_000, 40_000), dtype="f4", chunks=(240, 500, 500))
    hours = xr.DataArray(data, {"time": pd.date_range("1981", periods=len(data), freq="h")}, DIMS)
    smooth = sidr.query(hours, time=sidr.Rolling(9), memory="256MiB").mean()
    with dask.config.set({"sidr.scratch": False}):
        days = sidr.query(smooth, time=sidr.Cycle("dayofyear"), memory="256MiB").mean()
        assert n_folds(days) == 0


def test_a_slice_of_a_fold(rain):
    result = wettest(spells(rain, memory="256KiB"), memory="256KiB")
    assert n_folds(result) == 1
    xr.testing.assert_equal(result[1], result.compute()[1])


@pytest.mark.parametrize("first", ["mean", "sum"])
@pytest.mark.parametrize("memory", ["2MiB", "256MiB"])
def test_a_regridding_with_cells_outside_the_source_is_folded(first, memory):
    coords = {"time": np.arange(120), "lat": np.arange(10.0, 20), "lon": np.arange(30.0, 42)}
    cells = xr.DataArray(np.random.default_rng(0).normal(size=(120, 10, 12)), coords)
    target = xr.Dataset(coords={"lat": np.arange(0.2, 30, 0.7), "lon": np.arange(26.2, 44, 0.7)})
    weights = sidr.Weights.regrid(cells, target, "bilinear")
    moved = getattr(sidr.query(cells.chunk(time=25, lat=5), weights, memory=memory), first)
    moved = moved(min_count=0)
    results = [
        sidr.query(moved, time=40, memory=memory).mean(),
        sidr.query(moved + 1, time=60, lon=..., memory=memory).count(),
    ]
    assert [n_folds(result) for result in results] == [1, 1]
    plain = moved.compute()
    assert_array_equal(plain.sel(lat=slice(21, None)), 0 if first == "sum" else np.nan)
    mean, count = dask.compute(*results)
    assert_allclose(mean, plain.coarsen(time=40).mean(), atol=1e-12)
    assert_array_equal(count, plain.count("lon").coarsen(time=60).sum())
