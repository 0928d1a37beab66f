"""``expand``, and anomalies against a baseline."""

import pickle

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

import dask_sidr as sidr
from tests import oracle
from tests.api.samples import cases, climate, line, refuse_to_compute


@given(cases())
def test_each_cell_gets_its_groups_value(case):
    query = case.query()
    if oracle.is_disjoint(*case.question):
        expected = np.asarray(case.array.values, "f8") - oracle.anomaly(*case.question)
        found = query.expand(query.mean(min_count=1)).values
        known = case.array.notnull().values
        assert_allclose(found[known], expected[known], rtol=1e-5, atol=1e-5)


def record(calendar="standard", years=4):
    times = xr.date_range("2001", f"{2000 + years}-12-30", calendar=calendar)
    values = np.random.default_rng(0).normal(280, 5, (3, len(times))).astype("f4")
    coords = {"lat": [60.0, 40, 20], "valid": times}
    return xr.DataArray(values, coords, name="t", attrs={"units": "K"})


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize(
    "rule", [sidr.Cycle("dayofyear", 5), sidr.Cycle("dayofyear", 3, "interpolate")]
)
@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_a_windowed_cycle_gives_each_step_its_own_day(calendar, rule, loaded):
    t = record(calendar)
    query = sidr.query(t.chunk(valid=100), valid=rule)
    stat = query.quantile([0.1, 0.9])
    found = query.expand(stat.compute() if loaded else stat)
    assert found.dims == ("lat", "valid", "quantile")
    assert_array_equal(found, stat.compute().sel(dayofyear=t.valid.dt.dayofyear))
    assert_array_equal(found.valid, t.valid)


def test_a_statistic_from_elsewhere_is_matched_by_label():
    t = record()
    stat = xr.DataArray([[1, 2], [3, 4]], {"lat": np.array([20, 60], "f4"), "month": [7, 1]}).T
    found = sidr.query(t, valid=sidr.Cycle("month")).expand(stat)
    assert_array_equal(found.sel(valid="2002-07-04"), [3, np.nan, 1])
    assert_array_equal(found.sel(valid="2004-01-31"), [4, np.nan, 2])
    assert found.sel(valid="2002-03").isnull().all()


def test_types_stay_unless_a_cell_has_no_value():
    pairs = sidr.query(line(range(5), "i2"), x=2, boundary="trim")
    assert_array_equal(pairs.expand(pairs.max()), [1, 1, 3, 3, np.nan])
    everything = sidr.query(line(range(5), "i2"), x=...)
    assert_array_equal(everything.expand(everything.max()), np.full(5, 4, "i2"), strict=True)


def test_datasets_and_trees():
    ds = climate()
    expected = ds.tas.resample(time="MS").max().reindex(time=ds.time, method="ffill")
    months = sidr.query(ds, time="MS")
    found = months.expand(months.max())
    assert_array_equal(found.tas, expected)
    xr.testing.assert_identical(found.time_bnds, ds.time_bnds)
    months = sidr.query(xr.DataTree.from_dict({"a/b": ds}), time="MS")
    assert_array_equal(months.expand(months.max())["a/b/tas"], expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: sidr.query(t, valid=sidr.Rolling(3)).expand(t), "needs disjoint groups"),
        (
            lambda t: sidr.query(t, valid=sidr.Cycle("month")).expand(t),
            "lacks the dimension 'month'",
        ),
        (lambda t: sidr.query(t, valid=...).expand(t), "has the dimension 'valid'"),
        (lambda t: sidr.query(t, valid=...).expand(3), "takes a DataArray or Dataset"),
        (lambda t: sidr.query(t, valid="YS").expand(line([1, 2]).rename(x="valid")), "length 2"),
        (lambda t: sidr.query(t, valid="YS").anomaly({"valid": "1850"}), "matches nothing"),
        (lambda t: sidr.query(t, valid="YS").anomaly({"time": "2001"}), "not a dimension"),
        (lambda t: sidr.query(t, valid="YS").anomaly("2001"), "a region maps"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(sidr.SidrError, match=message):
        call(record())


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("window", [1, 5])
def test_anomalies_against_a_baseline(window, standardize):
    t, rule = record(), sidr.Cycle("dayofyear" if window > 1 else "month", window)
    period = {"valid": slice("2002", "2003")}
    found = sidr.query(t.chunk(valid=99), valid=rule).anomaly(period, standardize)
    base = t.sel(period), {"valid": rule}, "exact"
    own = getattr(t.valid.dt, rule.part).values - 1
    mean, std = (
        np.append(oracle.reduction(*base, name), np.full((3, 1), np.nan), 1)[:, own]
        for name in ("mean", "std")
    )
    assert found.dtype == "f4"
    assert_allclose(found, (t.values - mean) / (std if standardize else 1), rtol=1e-6, atol=1e-6)
    assert found.units == ("1" if standardize else "K")


def test_a_baseline_keeps_the_groups_of_tiles_and_may_cut_other_dimensions():
    cells = xr.DataArray([[0.0, 1, 2, 3, 4, 5]] * 2, {"y": [20, 10], "x": np.arange(6)})
    found = sidr.query(cells, x=2).anomaly({"x": slice(1, 3), "y": slice(5, 15)})
    assert_array_equal(found, [[np.nan] * 6, [-1, 0, -0.5, 0.5, np.nan, np.nan]])


def test_nothing_of_the_records_size_is_built():
    times = xr.date_range("1900", periods=40_000)
    t = xr.DataArray(
        da.zeros((40_000, 40, 50), chunks=(400, -1, -1)), {"time": times}, ("time", "y", "x")
    )
    stat = xr.DataArray(
        np.ones((366, 40, 50)), {"dayofyear": np.arange(1, 367)}, ("dayofyear", "y", "x")
    )
    with dask.config.set(scheduler=refuse_to_compute):
        hot = t > sidr.query(t, time=sidr.Cycle("dayofyear")).expand(stat)
        result = sidr.query(hot, time="YS").sum().data
    assert sum(name.startswith("sidr-reduce") for name in result.dask.layers) == 1
    assert len(pickle.dumps(dict(result.dask))) < 3 * stat.nbytes < t.nbytes / 30


@pytest.mark.parametrize("use_cftime", [False, True])
@pytest.mark.parametrize("as_dataset", [False, True])
def test_the_bounds_of_a_statistic_are_not_expanded(use_cftime, as_dataset):
    days = xr.date_range("2001", periods=59, use_cftime=use_cftime)
    edges = xr.date_range("2001", periods=3, freq="MS", use_cftime=use_cftime).values
    tas = xr.DataArray(np.zeros(59), {"time": days}, name="tas")
    stat = xr.Dataset(
        {
            "tas": (("time", "level"), [[1.0], [2.0]]),
            "time_bnds": (("time", "nv"), np.stack([edges[:-1], edges[1:]], axis=1)),
            "level_bnds": (("level", "nv"), [[0, 10]]),
        },
        {"time": edges[:-1], "level": [5]},
    )
    found = sidr.query(tas.to_dataset() if as_dataset else tas, time="MS").expand(stat)
    assert set(found.data_vars) == {"tas", "level_bnds"}
    assert_array_equal(found.tas, [[1]] * 31 + [[2]] * 28)
    assert_array_equal(found.level_bnds, [[0, 10]])


def test_a_statistic_under_another_name_takes_the_order_of_the_widest_variable():
    months = sidr.query(climate(), time="MS")
    stat = months.max().tas.rename("top").transpose("lon", "lat", "time")
    assert_array_equal(months.expand(stat), months.expand(months.max()).tas)


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
@pytest.mark.parametrize("rule", [..., 2])
def test_an_empty_array_has_an_empty_anomaly(shape, rule):
    query = sidr.query(xr.DataArray(np.zeros(shape), dims=("t", "x")), t=rule)
    assert query.anomaly().values.shape == query.expand(query.mean()).values.shape == shape
