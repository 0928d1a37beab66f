"""The operators of order, truth, frequency and pairs, against each group's cells in NumPy."""

from collections import Counter
from functools import partial

import dask
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dask_sidr as sidr
from tests import oracle
from tests.graph.cases import random_chunks

RULES = [..., 7, sidr.Tiles(5, 3), sidr.Rolling(6, center=True), "MS", "4D", sidr.Cycle("month")]


@pytest.fixture(autouse=True)
def synchronous():
    with dask.config.set(scheduler="sync"):
        yield


def case(seed):
    """Few distinct values, so that there are ties and long runs. Some bins are empty."""
    rng = np.random.default_rng(seed)
    dims = list(rng.permutation(["valid", "a", "b"])[: rng.integers(1, 4)])
    dims = dims if "valid" in dims else [*dims, "valid"]
    shape = [int(rng.integers(20, 60) if dim == "valid" else rng.integers(1, 4)) for dim in dims]
    values = rng.choice([0, 1, 2, -1.5, np.nan], shape, p=[0.2, 0.3, 0.2, 0.2, 0.1])
    days = np.sort(rng.choice(500, shape[dims.index("valid")], replace=False))
    times = np.datetime64("2001-01-01", "s") + days * np.timedelta64(1, "D")
    array = xr.DataArray(values, {"valid": times}, dims)
    lazy = array.chunk({dim: random_chunks(rng, n) for dim, n in array.sizes.items()})
    rules = {"valid": RULES[seed % len(RULES)]}
    options = {"memory": str(rng.choice(["256MiB", "160KiB"])), "keyblocks": [None, 4][seed % 2]}
    return array, rules, sidr.query(lazy, rules, boundary="pad", **options), rng


def each(array, rules, func, *others):
    return oracle.each_group(array, rules, "pad", func, (), *others)


def valid(cells):
    return cells[~np.isnan(cells)]


def or_nan(func):
    return lambda cells, *rest: func(cells, *rest) if valid(cells).size else np.nan


def along(array, values):
    return xr.DataArray(values, dims="valid").broadcast_like(array).transpose(*array.dims)


@pytest.mark.parametrize("seed", range(28))
def test_runs(seed):
    array, rules, query, rng = case(seed)
    steps = np.arange(array.sizes["valid"]) + oracle.stretches(array.indexes["valid"])
    least, gap = int(rng.integers(1, 4)), int(rng.choice([0, 1, 3, 40]))
    days = along(array, (array.valid - array.valid[0]).dt.days.values)
    names = "longest", "count", "total", "start", "end"
    found = query.agg(**{name: ("runs", name, least, gap) for name in names}).compute()
    for name in names:
        values = found[name].values
        if name in ("start", "end"):
            values = (values - array.valid.values[0]) / np.timedelta64(1, "D")
        expected = or_nan(partial(oracle.measure_runs, name, least, gap))
        assert_array_equal(values, each(array, rules, expected, along(array, steps), days), name)


def test_a_run_through_many_splits():
    cells = xr.DataArray(np.arange(3000) % 1100 > 0, dims="x").chunk(10)
    result = sidr.query(cells, x=..., memory="128KiB").agg(
        a=("runs", "longest"), b=("runs", "count")
    )
    assert sidr.explain(result).n_splits > 3
    assert (result.a, result.b) == (1099, 3)


@pytest.mark.parametrize("seed", range(21))
def test_ends_extremes_truth_and_mode(seed):
    array, rules, query, _ = case(seed)
    names = "first", "last", "idxmin", "idxmax", "mode"
    found = query.agg(
        **{name: (name, {"min_count": 0}) for name in (*names, "any", "all")}
    ).compute()
    days = along(array, (array.valid - array.valid[0]).dt.days.values)
    expected = {
        "first": lambda cells, _: valid(cells)[0],
        "last": lambda cells, _: valid(cells)[-1],
        "idxmin": lambda cells, at: at[np.nanargmin(cells)],
        "idxmax": lambda cells, at: at[np.nanargmax(cells)],
        "mode": lambda cells, _: Counter(sorted(valid(cells))).most_common(1)[0][0],
    }
    for name in names:
        values = found[name].values
        if name.startswith("idx"):
            values = (values - array.valid.values[0]) / np.timedelta64(1, "D")
        assert_array_equal(values, each(array, rules, or_nan(expected[name]), days), name)
    for name in "any", "all":
        truth = each(array, rules, lambda cells, name=name: getattr(np, name)(valid(cells)))
        assert_array_equal(found[name].values, truth.astype(bool), strict=True)


@pytest.mark.parametrize("seed", range(21))
def test_pairs_and_weighted_spread(seed):
    array, rules, query, rng = case(seed)
    other = array.copy(data=rng.normal(1e4, 1, array.shape)).where(rng.random(array.shape) > 0.1)
    weights = xr.DataArray(rng.integers(0, 3, array.sizes["valid"]), dims="valid")
    few = {"min_count": 0}
    found = query.agg(
        cov=("cov", other.T.chunk(3), few),
        corr=("corr", other, few),
        trend=("slope", few),
        spread=("std", {"weights": weights, **few}),
    ).compute()

    def of_pairs(func):
        def on_valid(x, y):
            both = ~np.isnan(x + y)
            return func(x[both], y[both]) if both.sum() > 1 else np.nan

        return on_valid

    def spread(x, w):
        x, w = valid(x), w[~np.isnan(x)]
        return np.sqrt(np.cov(x, aweights=w, ddof=0)) if w.sum() else np.nan

    days = along(array, (array.valid - array.valid[0]).dt.days.values)
    expected = {
        "cov": each(array, rules, of_pairs(lambda x, y: np.cov(x, y)[0, 1]), other),
        "corr": each(array, rules, of_pairs(lambda x, y: np.corrcoef(x, y)[0, 1]), other),
        "trend": each(array, rules, of_pairs(lambda x, y: np.polyfit(y, x, 1)[0]), days),
        "spread": each(array, rules, spread, along(array, weights.values)),
    }
    for name, values in expected.items():
        assert_allclose(found[name], values, atol=1e-9, err_msg=name)


def test_types_and_units():
    times = xr.date_range("2000", periods=4, calendar="360_day", use_cftime=True)
    big = xr.DataArray(2**60 + np.array([3, 9, 9, 1]), {"t": times}, attrs={"units": "K"}).chunk(1)
    whole = sidr.query(big, t=...)
    assert whole.idxmax().values == times[1]
    assert (whole.last().values, whole.mode().values) == (2**60 + 1, 2**60 + 9)
    assert "units" not in whole.idxmin().attrs
    assert whole.slope().units == "(K)/(day)"
    heights = xr.DataArray([1.0, np.nan, 5, 2], {"z": ("z", [10, 20, 30, 40], {"units": "m"})})
    pairs = sidr.query(heights, z=sidr.Tiles(2, offset=-1), boundary="pad")
    assert_array_equal(pairs.idxmax(), [10, 30, 40])
    assert_array_equal(pairs.idxmax(skipna=False), [10, np.nan, 40])
    assert_array_equal(pairs.first(skipna=False), [1, np.nan, 2])
    assert pairs.idxmax().units == "m"


def test_weights_with_a_further_dimension():
    cells = xr.DataArray(np.arange(6.0).reshape(2, 3), dims=("t", "x")).chunk(1)
    weights = xr.DataArray([[1, 0, 1], [0, 2, 1]], {"basin": ["a", "b"]}, ("basin", "x"))
    found = sidr.query(cells, x=...).mean(weights=weights)
    xr.testing.assert_allclose(found, cells.weighted(weights).mean("x"))


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda a: sidr.query(a, x=2, y=2).runs("count"), "one dimension"),
        (lambda a: sidr.query(a, x=2, y=2).slope(), "one dimension"),
        (lambda a: sidr.query(a, x=sidr.Rolling(3, wrap=True)).first(), "another order"),
        (lambda a: sidr.query(a, x=2).runs("max"), "longest"),
        (lambda a: sidr.query(a, x=2).cov(a[:2]), "length 2"),
        (lambda a: sidr.query(a, x=2).std(weights=a - 2), "negative"),
        (lambda a: sidr.query(a, x=2).var(1, weights=a), "ddof"),
    ],
)
def test_refusals(ask, message):
    with pytest.raises(sidr.SidrError, match=message):
        ask(xr.DataArray(np.ones((4, 4)), dims=("x", "y")))
