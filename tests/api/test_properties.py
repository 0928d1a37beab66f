"""Every operator against the oracle, over all that `samples.cases` varies."""

from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import dask_sidr as sidr
from dask_sidr.operators.arguments import QUANTILE_METHODS
from tests import oracle
from tests.api.samples import cases

skipping = st.fixed_dictionaries(
    {"skipna": st.sampled_from([True, True, False]), "min_count": st.none() | st.integers(0, 4)}
)
levels = st.sampled_from([0.0, 0.05, 0.25, 0.5, 0.9, 1.0])


def assert_matches(result, expected):
    values = result.values
    assert (values.dtype, values.shape) == (result.dtype, result.shape)
    assert values.shape == expected.shape
    tolerance = 1e-6 if result.dtype == "f4" else 1e-11
    np.testing.assert_allclose(values, expected, rtol=tolerance, atol=tolerance)


@given(cases(), st.sampled_from(["sum", "mean", "min", "max", "ptp"]), skipping)
def test_sums_and_extremes(case, name, options):
    result = getattr(case.query(), name)(**options)
    assert_matches(result, oracle.reduction(*case.question, name, **options))


@given(cases(), st.sampled_from(["var", "std"]), st.integers(0, 2), skipping)
def test_spread(case, name, ddof, options):
    result = getattr(case.query(), name)(ddof=ddof, **options)
    assert_matches(result, oracle.reduction(*case.question, name, ddof=ddof, **options))


@given(cases(), skipping)
def test_median(case, options):
    expected = oracle.reduction(*case.question, "median", **options)
    assert_matches(case.query().median(**options), expected)


@given(
    cases(),
    levels | st.lists(levels, min_size=1, max_size=3, unique=True),
    st.sampled_from(QUANTILE_METHODS),
    skipping,
)
def test_quantile(case, q, method, options):
    result = case.query().quantile(q, method=method, **options)
    assert result.dtype == "f8"
    assert_matches(
        result, oracle.reduction(*case.question, "quantile", q=q, method=method, **options)
    )


@given(cases())
def test_agg_of_count_histogram_sort_and_mean(case):
    edges = [-3, 0, 0.5, 1, 4]
    result = case.query().agg(n="count", h=("histogram", edges), s="sort", avg="mean").compute()
    assert result.n.dtype == result.h.dtype == "i8"
    assert_matches(result.n, oracle.count(*case.question))
    assert_matches(result.h, oracle.histogram(*case.question, edges))
    if result.n.size:
        assert_matches(result.s, oracle.sort(*case.question))
    assert_matches(result.avg, oracle.reduction(*case.question, "mean"))


@given(cases(), st.sampled_from([[0, 1, 2], [-np.inf, 0, 0, 1, 1], [-1, 0.125, np.inf]]))
def test_count_and_histogram_alone(case, edges):
    assert_matches(case.query().count(), oracle.count(*case.question))
    assert_matches(case.query().histogram(edges), oracle.histogram(*case.question, edges))


def order_sensitive(group):
    """Changes if the group's cells, their order or its shape do."""
    cells = np.nan_to_num(np.asarray(group, "f8"), nan=7).ravel()
    if not cells.size:
        return np.full(2, np.nan)
    return np.array([cells @ np.arange(1, cells.size + 1), np.polyval(group.shape, 10)])


@given(cases())
def test_apply_gets_each_whole_group_in_order(case):
    result = case.query().apply(order_sensitive, dtype="f8", sizes={"k": 2})
    assert_matches(result, oracle.each_group(*case.question, order_sensitive, (2,)))


@given(cases(dtypes=["f8"]))
def test_vectorized_apply_and_own_operator(case):
    squares = sidr.Operator(
        partial=lambda values, axis: (np.nansum(values**2, axis),),
        combine=lambda a, b: (a[0] + b[0],),
        finish=lambda state: state[0],
        dtype="f8",
    )
    expected = oracle.each_group(
        *case.question, lambda cells: np.nansum(cells**2) if cells.size else np.nan
    )
    assert_matches(case.query().reduce(squares), expected)
    applied = case.query().apply(lambda v, axis: np.nansum(v**2, axis), vectorized=True)
    assert_matches(applied, expected)


@given(cases(), st.sampled_from(["sum", "mean"]), st.data())
def test_weights(case, name, data):
    dims = data.draw(st.lists(st.sampled_from(case.array.dims), unique=True))
    shape = [case.array.sizes[dim] for dim in dims]
    factors = np.random.default_rng(0).integers(0, 5, shape) * data.draw(st.sampled_from([0.5, 1]))
    weights = xr.DataArray(factors, dims=dims)
    given_weights = weights.chunk(2) if data.draw(st.booleans()) else weights
    result = getattr(case.query(), name)(weights=given_weights)
    assert_matches(result, oracle.weighted(*case.question, name, weights))


@given(cases())
def test_anomaly(case):
    if oracle.is_disjoint(*case.question):
        assert_matches(case.query().anomaly(), oracle.anomaly(*case.question))
    else:
        with pytest.raises(sidr.SidrError, match="disjoint"):
            case.query().anomaly()


@given(cases(), st.sampled_from([(0.5, None), (None, 1), (-2, 2.125), (100, None)]))
def test_filter(case, limits):
    above, below = limits
    hits = replace(case, rules={}).query().filter(above, below).compute()
    values = case.array.values
    passing = (values > (-np.inf if above is None else above)) & (values < (below or np.inf))
    np.testing.assert_array_equal(hits.v, values[passing])
    for dim, positions in zip(case.array.dims, np.nonzero(passing), strict=True):
        assert hits[dim].to_index().equals(case.array[dim].to_index()[positions])
