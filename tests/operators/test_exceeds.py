"""exceeds, against a bootstrap that builds every replica, and against xclim's."""

import re
import warnings

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from dask.utils import parse_bytes
from distributed import Client

import dask_sidr as sidr
from dask_sidr.operators.arguments import QUANTILE_METHODS
from tests import oracle

BASE = {"time": slice("1999", "2002")}
DAYS = sidr.Cycle("dayofyear", 5, "interpolate")


@pytest.fixture(autouse=True)
def in_this_thread():
    with dask.config.set(scheduler="sync"):
        yield


def weather(times, seed=0, cells=3):
    values = np.random.default_rng(seed).normal(size=(len(times) + 2, cells))
    spells = values[2:] + values[1:-1] + values[:-2]
    return xr.DataArray(spells, {"time": times}, ("time", "x"), "tas", {"units": "K"})


def thresholds(series, members, rule, q, method):
    """The threshold of each label of a cycle whose groups have these members."""
    found = {}
    for label, steps in members.items():
        columns = [column[column == column] for column in series[steps].T]
        found[label] = np.array(
            [np.quantile(c, q, method=method) if len(c) else np.nan for c in columns]
        )
    if rule.leap != "interpolate":
        return found
    if 366 not in found:
        return found | {366: found.get(365)}
    stretched, nothing = {}, np.full(series.shape[1], np.nan)
    for day in range(366):
        place = day * 364 / 365
        a, b = (found.get(int(end(place)) + 1, nothing) for end in (np.floor, np.ceil))
        stretched[day + 1] = np.where(a != a, b, np.where(b != b, a, (b - a) * (place % 1) + a))
    return stretched


def by_brute_force(array, rule, q, base, method="linear", below=False):
    """Build each replica of the baseline, and take its quantiles with NumPy."""
    array = array.transpose("time", "x")
    times, values = list(array.indexes["time"]), array.values.astype(float)
    labels = getattr(array.time.dt, rule.part).values.tolist()
    if rule.leap == "date" and array.time.dt.calendar != "360_day":
        labels = [
            np.datetime64(f"2000-{t.month:02}-{t.day:02}").item().timetuple().tm_yday for t in times
        ]
    inside = [i for i, t in enumerate(times) if t.year in base]
    inside.sort(key=times.__getitem__)
    members, stretch = {}, oracle.stretches([times[i] for i in inside])
    for n, i in enumerate(inside):
        near = range(max(n - rule.window // 2, 0), min(n + rule.window // 2 + 1, len(inside)))
        members.setdefault(labels[i], []).extend(
            inside[m] for m in near if stretch[m] == stretch[n]
        )

    def passes(series, steps):
        limits = thresholds(series, members, rule, q, method)
        limit = np.array([limits.get(labels[i], values[i] * np.nan) for i in steps], float)
        beyond = values[steps] < limit if below else values[steps] > limit
        return np.where(np.isnan(values[steps] + limit), np.nan, beyond)

    is_monthly = len({(t.year, t.month) for t in times}) == len(times)

    def date(t):
        return t.month if is_monthly else (t.month, t.day, t.hour)

    result, years = passes(values, range(len(times))), {times[i].year for i in inside}
    step_at = {(times[i].year, date(times[i])): values[i] for i in inside}
    for year in years:
        own, shares = [i for i in inside if times[i].year == year], []
        for donor in years - {year}:
            replica = values.copy()
            for i in own:
                replica[i] = step_at.get((donor, date(times[i])), np.nan)
            shares.append(passes(replica, own))
        result[own] = np.mean(shares, axis=0)
    return array.copy(data=result)


def some_days(calendar):
    """A few days around the leap day and the turn of each year, with jumps between them."""
    days = xr.date_range("1998", "2005", calendar=calendar)[:-1]
    day = xr.DataArray(days, [days], "time").dt.dayofyear.values
    return days[(day > 358) | (day < 4) | (abs(day - 60) < 5)]


@pytest.mark.parametrize(
    "seed", [*range(9), *(pytest.param(n, marks=pytest.mark.slow) for n in range(9, 120))]
)
def test_shares_are_those_of_the_replicas(seed):
    rng = np.random.default_rng(seed)
    calendar = ["standard", "noleap", "360_day", "all_leap"][seed // 3 % 4]
    window = int(rng.choice([1, 3, 5, 9]))
    rule = sidr.Cycle("dayofyear", window, ["interpolate", "ordinal", "date"][seed % 3])
    if seed % 5 == 4:
        rule = sidr.Cycle(str(rng.choice(["month", "season"])), window)
    array = weather(some_days(calendar), seed, cells=int(rng.choice([1, 3, 3, 18])))
    array = array.round() if seed % 2 else array
    array = array.where(rng.random(array.shape) >= rng.choice([0, 0.1, 0.7]))
    array = array.astype("f4") if seed > 60 else array
    first = int(rng.choice([1998, 1999, 2001]))
    years = range(first, first + int(rng.choice([2, 3, 4])))
    q, method = rng.choice([0, 0.1, 0.5, 0.75, 0.9, 1]), str(rng.choice(QUANTILE_METHODS))
    below = bool(rng.integers(2))
    expected = by_brute_force(array, rule, q, years, method, below)
    given = array.transpose(*rng.permutation(array.dims)).chunk(time=int(rng.integers(9, 90)), x=7)
    base = {"time": slice(str(years[0]), str(years[-1]))}
    found = sidr.query(given, time=rule).exceeds(q, base, method, below)
    assert (found.dims, found.dtype) == (given.dims, given.dtype)
    np.testing.assert_allclose(found.transpose("time", "x"), expected, atol=1e-7)


@pytest.mark.parametrize("q", [0.2, 0.9])
def test_a_long_baseline_with_more_years_than_a_vector_has_lanes(q):
    days = xr.date_range("1960", "1999-12-31")
    array = weather(days[(days.month == 7) & (days.day < 5)], cells=1)
    rule, base = sidr.Cycle("dayofyear", 3, "date"), {"time": slice("1961", "1995")}
    found = sidr.query(array, time=rule).exceeds(q, base)
    np.testing.assert_allclose(found, by_brute_force(array, rule, q, range(1961, 1996)))


def test_the_middles_of_months_match_in_any_order_and_a_step_without_a_time_is_missing():
    starts = xr.date_range("1998", "2005", freq="MS")
    array = weather(starts[:-1] + (starts[1:] - starts[:-1]) / 2)
    rule, order = sidr.Cycle("month", 3), np.random.default_rng(0).permutation(array.time.size)
    expected = by_brute_force(array, rule, 0.7, range(1999, 2003))[order]
    undated = array[:1].assign_coords(time=[np.datetime64("NaT", "ns")])
    mixed = xr.concat([array[order], undated], "time")
    found = sidr.query(mixed, time=rule).exceeds(0.7, {"time": array.sel(BASE).time.values})
    np.testing.assert_allclose(found[:-1], expected)
    assert found[-1].isnull().all()


def test_yearly_counts_are_xclims():
    atmos = pytest.importorskip("xclim.indicators.atmos")
    from xclim.core.calendar import percentile_doy

    array = weather(xr.date_range("1998", "2004-12-31"))
    hot = sidr.query(array, time=DAYS).exceeds(0.9, BASE, "median_unbiased")
    with warnings.catch_warnings(action="ignore"):
        usual = percentile_doy(array.sel(BASE), window=5, per=90).sel(percentiles=90)
        expected = atmos.tx90p.compute(array, usual, freq="YS", bootstrap=True)
    np.testing.assert_allclose(sidr.query(hot, time="YS").sum(), expected.transpose("time", "x"))


def test_a_stored_record_is_read_twice_at_most(tmp_path):
    array = weather(xr.date_range("1998", "2004-12-31"), cells=40)
    array[:-366].chunk(time=100).to_zarr(tmp_path / "in.zarr", zarr_format=2)

    def counts(**limits):
        stored = sidr.open(tmp_path / "in.zarr")
        hot = sidr.query(stored, time=DAYS, **limits).exceeds(0.9, BASE)
        return sidr.query(hot, time="YS", **limits).sum()

    assert sidr.explain(counts()).bytes_read <= 2 * array[:-366].nbytes
    # The thresholds of 366 days as float64, and a byte for each step of the baseline.
    assert f"about {(366 * 8 + 1461) * 40 / 1024:.2f} kiB of" in str(sidr.explain(counts()))
    xr.testing.assert_allclose(counts(memory="4MiB").compute(), counts().compute())


def test_labels_of_a_dataset():
    array = weather(some_days("standard")).assign_attrs(standard_name="air_temperature")
    data = xr.Dataset({"tas": array, "height": ("x", [1, 2, 3]), "n": array.astype(int)})
    found = sidr.query(data, time=DAYS).exceeds(0.1, BASE, below=True)
    xr.testing.assert_identical(found.height, data.height)
    xr.testing.assert_identical(found.time, data.time)
    assert found.tas.attrs["units"] == "1"
    assert "standard_name" not in found.tas.attrs
    assert "below quantile 0.1" in found.tas.attrs["long_name"]
    np.testing.assert_allclose(
        found.n, by_brute_force(data.n, DAYS, 0.1, range(1999, 2003), below=True)
    )


@pytest.mark.parametrize(
    ("rules", "arguments", "message"),
    [
        ({"time": "YS"}, (0.9, BASE), "one rule, a Cycle"),
        ({"time": DAYS, "x": ...}, (0.9, BASE), "one rule, a Cycle"),
        ({"time": DAYS}, (90, BASE), "pass 0.9"),
        ({"time": DAYS}, ([0.1, 0.9], BASE), "q must be"),
        ({"time": DAYS}, (0.9, {"time": "1999"}), "two years or more"),
        ({"time": DAYS}, (0.9, {"x": 0}), "along 'time' only"),
        ({"time": DAYS}, (0.9, BASE, "best"), "method"),
    ],
)
def test_refusals(rules, arguments, message):
    with pytest.raises(sidr.SidrError, match=message):
        sidr.query(weather(some_days("standard")), rules).exceeds(*arguments)


@pytest.mark.slow
def test_a_job_is_updated_as_the_record_grows_and_refuses_another_question(tmp_path):
    array = weather(xr.date_range("1998", "2006-12-31"), cells=40)
    source, out = tmp_path / "in.zarr", tmp_path / "out.zarr"

    def counts(below=False):
        hot = sidr.query(sidr.open(source), time=DAYS).exceeds(0.9, BASE, below=below)
        return sidr.query(hot, time="YS").sum()

    array[:-730].chunk(time=100).to_zarr(source, zarr_format=2)
    with (
        dask.config.set(scheduler=None),
        Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client,
    ):
        sidr.submit(counts(), client, to=out).result()
        array[-730:].to_zarr(source, append_dim="time")
        found = sidr.submit(counts(), client, to=out, update=True).result().load()
        with pytest.raises(sidr.SidrError):
            sidr.submit(counts(below=True), client, to=out)
    hot = sidr.query(array, time=DAYS).exceeds(0.9, BASE)
    np.testing.assert_allclose(found.tas, hot.resample(time="YS").sum())


@pytest.mark.parametrize("shared", [False, True])
def test_the_thresholds_that_a_task_looks_up_fit_in_memory(tmp_path, shared):
    times, shape = xr.date_range("1999", "2008-12-31"), (3653, 720, 1440)
    blank = xr.DataArray(
        da.empty(shape, chunks=(1, -1, -1), dtype="f4"), {"time": times}, ("time", "y", "x")
    )
    blank.rename("v").to_zarr(tmp_path / "in.zarr", compute=False, zarr_format=2)
    maps = sidr.open(tmp_path / "in.zarr").v
    results = {"hot": sidr.query(sidr.query(maps, time=DAYS).exceeds(0.9, BASE), time="YS").sum()}
    results |= {"mean": sidr.query(maps, time="YS").mean()} if shared else {}
    plan = sidr.explain(xr.Dataset(results), n_workers=2, threads_per_worker=1, memory_limit="2GiB")
    (size,) = re.findall(r"looked up +about (\S+ \S+)", str(plan))
    assert parse_bytes(size) < 1.2 * 2**28
