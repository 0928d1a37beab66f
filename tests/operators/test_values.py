"""Values that floats cannot hold, and arrays that hold more than values."""

import datetime

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import dask_sidr as sidr
from tests import oracle
from tests.api.samples import cases, line, series

HOUR = np.timedelta64(1, "h")
BIG = 2**53


def hours(values, unit="ns"):
    return pd.to_timedelta(values, "h").as_unit(unit).values


def test_durations_as_data():
    months = sidr.query(series(hours([1, 3, 5, 9]), "2020-01-30"), time="MS")
    assert_array_equal(months.mean().values, hours([2, 7]), strict=True)
    assert_array_equal(months.anomaly().values, hours([-1, 1, -2, 2]), strict=True)


def in_ticks(case):
    """The case's question, about the numbers of ticks."""
    spans = case.array.values
    ticks = case.array.copy(data=np.where(np.isnat(spans), np.nan, spans.astype("f8")))
    return ticks, case.rules, case.boundary


def assert_ticks(result, expected, dtype):
    values = result.values
    assert values.dtype == result.dtype == dtype
    ticks = np.where(np.isnat(values), np.nan, values.astype("f8"))
    np.testing.assert_allclose(ticks, expected, atol=1, rtol=0)


@given(
    cases(dtypes=["m8[s]", "m8[ns]"]),
    st.fixed_dictionaries({"skipna": st.booleans(), "min_count": st.none() | st.integers(0, 3)}),
    st.sampled_from(["linear", "midpoint", "nearest", "hazen"]),
)
def test_statistics_of_durations(case, options, method):
    question, dtype = in_ticks(case), case.array.dtype
    specs = dict.fromkeys(("sum", "mean", "ptp", "std", "median"), options)
    specs["quantile"] = options | {"q": [0.1, 1], "method": method}
    result = case.query().agg(**{f"{n}_": (n, spec) for n, spec in specs.items()}).compute()
    for name, spec in specs.items():
        assert_ticks(result[f"{name}_"], oracle.reduction(*question, name, **spec), dtype)


@given(cases(dtypes=["m8[us]"]), st.sampled_from(["sort", "anomaly", "sum", "mean"]))
def test_other_operators_on_durations(case, name):
    question = in_ticks(case)
    if name in ("sum", "mean"):
        weights = xr.DataArray(np.arange(case.array.shape[0]) / 2, dims=case.array.dims[:1])
        result = getattr(case.query(), name)(weights=weights)
        assert_ticks(result, oracle.weighted(*question, name, weights), "m8[us]")
    elif name == "sort" or oracle.is_disjoint(*question):
        result = getattr(case.query(), name)()
        if result.size:
            assert_ticks(result, getattr(oracle, name)(*question), "m8[us]")


@pytest.mark.parametrize("dtype", ["m8[ns]", "M8[ns]", ">m8[ns]"])
@pytest.mark.parametrize("memory", ["256MiB", "128KiB"])
def test_times_are_exact_to_the_tick(dtype, memory):
    ticks = np.random.default_rng(0).integers(-(2**60), 2**62, 20_001)
    times = xr.DataArray(da.from_array(ticks.astype(dtype), 2000), dims="x")
    whole = sidr.query(times, x=..., memory=memory)
    assert whole.mean().values.astype("i8") == sum(ticks.tolist()) // ticks.size
    assert whole.median().values.astype("i8") == np.sort(ticks)[10_000]
    assert (sidr.explain(whole.median()).bytes_read > ticks.nbytes) == (memory == "128KiB")


def test_a_sum_of_durations_is_exact_or_missing():
    ticks = np.array([BIG, 1, 2**62, 2**62 + 5, -BIG, -1]).astype("m8[ns]")
    assert_array_equal(
        sidr.query(line(ticks), x=2).sum(), np.array([BIG + 1, "NaT", -BIG - 1], "m8[ns]")
    )


def test_a_query_of_a_query_of_durations():
    days = sidr.query(line(hours(range(24))).chunk(5), x=2).sum()
    assert_array_equal(sidr.query(days, x=6).mean(), hours([11, 35]))


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
@pytest.mark.parametrize("name", ["mean", "median"])
def test_the_middle_of_dates(calendar, name):
    dates = series(np.zeros(7), calendar=calendar).time.values
    pairs = sidr.query(line(dates[[0, 2, 4, 6]]).chunk(3), x=2)
    assert_array_equal(getattr(pairs, name)(), dates[[1, 5]])


@pytest.mark.filterwarnings("ignore:dropped from the result")
def test_times_never_make_a_dataset_fail():
    days = series(np.ones(4))
    noleap = series(np.ones(4), calendar="noleap").time.values
    ds = xr.Dataset({"v": days, "span": days * HOUR, "date": days.time + HOUR})
    pairs = sidr.query(ds.assign(noleap=("time", noleap)), time=2)
    everything, spans = {"v", "span", "date", "noleap"}, {"v", "span"}
    for result, kept in [
        (pairs.mean(weights=days), everything),
        (pairs.quantile([0, 1]), everything),
        (pairs.sort(), everything),
        (pairs.sum(weights=days), spans),
        (pairs.std(), spans),
        (pairs.anomaly(), spans),
        (pairs.var(), {"v"}),
        (pairs.histogram([0, 1]), {"v"}),
        (pairs.apply(np.max), {"v"}),
    ]:
        assert set(result.compute().data_vars) == kept


def test_durations_are_filtered_by_durations():
    spans = sidr.query(line(np.array([1, 2, "NaT", 3], "m8[s]")))
    above, below = datetime.timedelta(seconds=1.5), np.timedelta64(2001, "ms")
    assert spans.filter(above, below).compute().x.values.tolist() == [1]
    assert spans.filter(below=HOUR).compute().x.values.tolist() == [0, 1, 3]
    with pytest.raises(sidr.SidrError, match="above must be one duration"):
        spans.filter(above=1)


@pytest.mark.parametrize("chunk", [1, 2])
@pytest.mark.parametrize(
    ("values", "weights", "total"),
    [
        (line([BIG, 1]), line([1, 1]), np.int64(BIG + 1)),
        (line([BIG, 1]), line([True, True]), np.int64(BIG + 1)),
        (line([True, True]), line([BIG, 1]), np.int64(BIG + 1)),
        (line([200, 200], "u1"), line([200, 1], "u1"), np.int64(40_200)),
        (line([2**63, 1], "u8"), line([1, 3], "u1"), np.uint64(2**63 + 3)),
        (line([1, 2]), line([0.5, 1]), np.float64(2.5)),
    ],
)
def test_whole_weights_sum_exactly(values, weights, total, chunk):
    result = sidr.query(values.chunk(chunk), x=...).sum(weights=weights)
    assert_array_equal(result.values, total, strict=True)


@pytest.mark.parametrize("dtype", ["i8", "f4"])
@pytest.mark.parametrize("rule", [sidr.Rolling(9), sidr.Rolling(9, wrap=True), sidr.Tiles(9, 2)])
@pytest.mark.parametrize("name", ["sum", "mean"])
def test_long_windows_keep_their_weights(dtype, rule, name):
    values, weights = line(range(31), dtype), line(np.arange(31) % 4)
    result = getattr(sidr.query(values, x=rule), name)(weights=weights)
    expected = oracle.weighted(values, {"x": rule}, "exact", name, weights)
    np.testing.assert_allclose(result, expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["i8", "u8"])
@pytest.mark.parametrize(
    ("edges", "counts"),
    [
        ([0, float(BIG)], [2]),
        ([BIG + 1, BIG + 2, BIG + 3], [1, 2]),
        ([-np.inf, 0.5, BIG + 1, 1e30, np.inf], [1, 1, 3, 0]),
        ([-1e30, -1e29], [0]),
        ([1e29, 1e30], [0]),
    ],
)
def test_large_integers_fall_in_their_own_bin(dtype, edges, counts):
    values = line([0, BIG, BIG + 1, BIG + 2, BIG + 3], dtype)
    assert_array_equal(sidr.query(values, x=...).histogram(edges), counts)


def test_filter_limits_are_exact():
    def passing(values, **limits):
        return sidr.query(line(values)).filter(**limits).compute().x.values.tolist()

    assert passing([BIG, BIG + 1], above=float(BIG)) == [1]
    assert passing([BIG + 3, BIG + 4], below=float(BIG + 4)) == [0]
    assert passing([float(BIG), BIG + 2.0], below=BIG + 1) == [0]
    assert passing([1, 2], above=-1e300, below=np.inf) == [0, 1]


@pytest.mark.parametrize("lazy", [False, True])
def test_a_quantity_is_refused_by_name(lazy):
    pint = pytest.importorskip("pint")
    metres = xr.DataArray(pint.Quantity((da if lazy else np).ones(4), "m"), dims="x", name="h")
    plain = line([1.0, 2, 3, 4])
    for name, mistake in [
        ("'h'", lambda: sidr.query(metres, x=2)),
        ("'h'", lambda: sidr.query(metres).filter(above=0)),
        ("'h'", lambda: sidr.query(metres.to_dataset(), x=2)),
        ("'h'", lambda: sidr.query(plain.assign_coords(h=metres), x=2)),
        ("weights", lambda: sidr.query(plain, x=2).mean(weights=metres)),
    ]:
        with pytest.raises(sidr.SidrError, match=f"{name} is a pint Quantity.*dequantify"):
            mistake()
    beside = xr.Dataset({"h": metres, "v": plain.rename(x="y")})
    assert sidr.query(beside, y=2).mean().h.data.units == metres.data.units


def test_masked_chunks():
    def masked(dtype):
        values = np.ma.masked_array(np.array([1, 99, 3, 5], dtype), [0, 1, 0, 0])
        return xr.DataArray(da.from_array(values, 3, asarray=False), dims="x")

    assert_array_equal(sidr.query(masked("f4"), x=2).mean(), [1, 4])
    assert sidr.query(masked("f4")).filter(above=4).compute().x.values.tolist() == [3]
    assert_array_equal(sidr.query(masked("i2"), x=2).max(), [1, 5])
    with pytest.raises(sidr.SidrError, match="fillna"):
        sidr.query(line([1, 2, 3, 4]), x=2).sum(weights=masked("f8")).compute()


def test_any_other_array_type_is_refused_by_name():
    class Sparse:
        shape, ndim, dtype = (4,), 1, np.dtype("f8")
        __array_function__ = __array_ufunc__ = None

    with pytest.raises(sidr.SidrError, match="Sparse of float64"):
        sidr.query(xr.DataArray(xr.Variable("x", Sparse())), x=2)


@pytest.mark.parametrize("dtype", ["Int64", "Float32", "category", "int64[pyarrow]"])
def test_pandas_arrays_are_right_or_refused(dtype):
    values = xr.Dataset({"v": ("x", pd.Series([1, None, 3, 5], dtype=dtype).array)}).v
    for operate in (
        lambda: sidr.query(values, x=2).mean(),
        lambda: sidr.query(values).filter(above=0),
        lambda: sidr.query(line([1, 2, 3, 4]), x=2).sum(weights=values),
    ):
        with pytest.raises(sidr.SidrError, match=dtype.partition("[")[0]):
            operate()
