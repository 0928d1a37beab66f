"""The engine against NumPy, group by group, under every way of cutting."""

from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dask_sidr.errors import SidrMemoryError
from dask_sidr.graph.arrays import filter_array, reduce_array
from dask_sidr.graph.lookups import Lookup, anomaly_array
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.axes import Regular
from dask_sidr.planner.budget import Budget
from tests.graph.cases import by_group, random_chunks, random_rule, stages_of

SQUARES = SimpleNamespace(
    partial=lambda v, axis: (np.nansum(v**2, axis),),
    combine=lambda a, b: (a[0] + b[0],),
    finish=lambda s: s[0],
    dtype="f8",
)
EDGES = (-1.0, 0.0, 0.5, 2.0)


def first_less_last(v):
    return v.ravel()[0] - 2 * v.ravel()[-1]


OPERATORS = [
    (Statistic("sum"), np.nansum),
    (Statistic("mean", skipna=False), np.mean),
    (Statistic("mean"), np.nanmean),
    (Statistic("min"), np.nanmin),
    (Statistic("ptp"), lambda v: np.nanmax(v) - np.nanmin(v)),
    (Statistic("std", ddof=1), lambda v: np.nanstd(v, ddof=1)),
    (Statistic("count"), lambda v: np.isfinite(v).sum()),
    (Statistic("median"), np.nanmedian),
    (Statistic("quantile", q=(0.1, 0.9)), lambda v: np.nanquantile(v, (0.1, 0.9))),
    (Statistic("histogram", edges=EDGES), lambda v: np.histogram(v, EDGES)[0]),
    (Statistic("apply", func=first_less_last), first_less_last),
    (Statistic("reduce", mergeable=SQUARES), lambda v: np.nansum(v**2)),
]


@pytest.fixture(autouse=True)
def synchronous():
    with dask.config.set(scheduler="sync"):
        yield


def random_input(rng):
    ndim = int(rng.integers(1, 4))
    shape = rng.integers(1, [0, 60, 18, 8][ndim], ndim).tolist()
    values = rng.normal(size=shape).round(1)
    values[rng.random(shape) < rng.choice([0, 0.2])] = np.nan
    chunks = tuple(random_chunks(rng, n) for n in shape)
    data = values if rng.random() < 0.3 else da.from_array(values, chunks)
    memory = int(rng.choice([2**15, 2**16, 2**28]))
    return values, data, Budget(memory, 4 * memory, rng.choice([None, 1, 3, 7, 20]))


@pytest.mark.parametrize("seed", range(300))
def test_matches_numpy_however_it_is_cut(seed):
    rng = np.random.default_rng(seed)
    values, data, budget = random_input(rng)
    axes, members = zip(*(random_rule(rng, n) for n in values.shape), strict=True)
    chosen = [OPERATORS[seed % len(OPERATORS)]]
    if seed % 5 == 0 and chosen[0][0].name != "reduce":
        chosen.append(OPERATORS[rng.integers(10)])
    results = reduce_array(data, axes, [statistic for statistic, _ in chosen], budget)
    for result, (statistic, function) in zip(results, chosen, strict=True):
        empty = 0 if statistic.name in ("count", "histogram") else np.nan
        expected = by_group(function, values, members, result.shape[values.ndim :], empty)
        assert_allclose(result.compute(), expected, atol=1e-9, strict=False)


@pytest.mark.parametrize("seed", range(40))
def test_weights_anomaly_and_filter(seed):
    rng = np.random.default_rng(seed)
    values, data, budget = random_input(rng)
    budget = Budget(2**17, 2**19, budget.keyblocks)
    axes, members = zip(*(random_rule(rng, n) for n in values.shape), strict=True)
    weights = rng.random([rng.choice([1, n]) for n in values.shape])
    lazy = da.from_array(weights, 3)
    [total] = reduce_array(data, axes, [Statistic("sum")], budget, weights=lazy)
    assert_allclose(total.compute(), by_group(np.nansum, values * weights, members), atol=1e-9)

    blocks = filter_array(data, -0.1, 0.7, budget)
    hits = np.concatenate(dask.compute(*blocks.to_delayed().ravel()))
    assert_array_equal(np.sort(hits["index"]), np.flatnonzero((values > -0.1) & (values < 0.7)))
    assert_array_equal(hits["value"], values.ravel()[hits["index"]])

    if all(axis is None or axis.disjoint for axis in axes):
        means, expected = by_group(np.nanmean, values, members), np.full(values.shape, np.nan)
        for index in np.ndindex(means.shape):
            cells = np.ix_(*(np.array(m[j], int) for m, j in zip(members, index, strict=True)))
            expected[cells] = values[cells] - means[index]
        lookups = list(map(lookup, range(values.ndim), values.shape, members))
        found = anomaly_array(data, axes, lookups, [None] * values.ndim, False, budget)
        assert_allclose(found.compute(), expected, atol=1e-12)


def lookup(axis, length, members):
    positions = np.full(length, -1)
    for group, cells in enumerate(members):
        positions[list(cells)] = group
    return Lookup(length, axis, positions)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_group_larger_than_memory_gets_its_exact_quantile(dtype, lazy):
    values = (np.random.default_rng(0).normal(size=(40_000, 3)) * 100).astype(dtype)
    if dtype != "i2":
        values[::7, 1], values[:, 2] = np.nan, np.nan
    data = da.from_array(values, (9000, 3)) if lazy else values
    axes, q = [Regular(40_000, 1, 40_000, 40_000), None], (0.0, 0.37, 1.0)
    [result] = reduce_array(data, axes, [Statistic("quantile", q=q)], Budget(2**17, 2**19))
    members = [[range(40_000)], [[0], [1], [2]]]
    assert len(stages_of(result)) > 1
    assert_array_equal(result, by_group(lambda v: np.nanquantile(v, q), values, members, (3,)))


def test_refusal_names_a_size_that_works():
    values, axes = np.arange(50_000.0), [Regular(50_000, 1, 50_000, 50_000)]
    with pytest.raises(SidrMemoryError, match="whole group of 50,000 cells") as refusal:
        reduce_array(values, axes, [Statistic("sort")], Budget(2**16, 2**18))
    enough = dask.utils.parse_bytes(str(refusal.value).split("'")[1])
    [result] = reduce_array(values[::-1], axes, [Statistic("sort")], Budget(enough, 4 * enough))
    assert_array_equal(result, [values])


@pytest.mark.parametrize("shape, n_out", [((0, 3), 0), ((4, 0), 2), ((1, 3), 0), ((0, 3), 1)])
def test_empty_axes(shape, n_out):
    for data in (np.ones(shape), da.ones(shape, chunks=2)):
        axes = [Regular(shape[0], n_out, 2, 2), None]
        [result] = reduce_array(data, axes, [Statistic("median")], Budget(2**20, 2**22))
        assert_array_equal(result.compute(), np.full((n_out, shape[1]), np.nan), strict=True)
