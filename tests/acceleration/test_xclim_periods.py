"""xclim's dates, seasons, spells and bootstrap are the same under ``accelerate``."""

import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr

pytestmark = pytest.mark.filterwarnings("ignore")
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def xc():
    return pytest.importorskip("xclim.compute")


def weather(start="2003-03-10", end="2005-05-20", calendar="standard", seed=0):
    """Sites that are missing, always warm, always cold, have a gap, and change every few days."""
    time = xr.date_range(start, end, calendar=calendar)
    noise = np.random.default_rng(seed).normal(size=(time.size + 2, 12))
    values = 280 + 3 * (noise[2:] + noise[1:-1] + noise[:-2]) + np.linspace(-9, 9, 12)
    values[:, :3], values[100:104, 3] = [np.nan, 320, 250], np.nan
    attrs = {"units": "K", "standard_name": "air_temperature"}
    return xr.DataArray(values.astype("f4"), {"time": time}, ("time", "site"), "tas", attrs)


def check(call, *arrays, taken="resample_map"):
    """Compare the accelerated call with xclim's own on the same chunks."""
    arrays = [each.chunk(time=500) for each in arrays]
    expected = call(*arrays).compute()
    with sidr.accelerate(force=True) as report:
        found = call(*arrays).compute()
    assert taken in str(report.taken), report
    assert not any(each.call.startswith("xclim") for each in report.declined), report
    assert (found.name, found.dtype, found.attrs) == (expected.name, expected.dtype, expected.attrs)
    xr.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("which", "window", "date", "freq", "indexer"),
    [
        ("first", 1, None, "YS", {}),
        pytest.param("first", 3, "07-01", "YS", {}, marks=slow),
        pytest.param("first", 1, "01-01", "YS", {}, marks=slow),
        pytest.param("first", 2, None, "YS-JUL", {"month": [1, 2, 11]}, marks=slow),
        pytest.param("last", 1, None, "QS-DEC", {}, marks=slow),
        pytest.param("last", 4, "03-01", "YS", {}, marks=slow),
        pytest.param("last", 1, "12-31", "YE", {}, marks=slow),
    ],
)
def test_first_and_last_days(xc, which, window, date, freq, indexer):
    options = {"date": date, "which": which, "window": window, **indexer}
    check(lambda x: xc.generic.day_threshold_reached(x, ">", "281 K", freq, **options), weather())


@slow
@pytest.mark.parametrize("aspect", ["start", "end", "length"])
@pytest.mark.parametrize(
    ("window", "date", "calendar"),
    [(5, "07-01", "standard"), (1, "04-01", "360_day"), (4, None, "noleap"), (1, None, "standard")],
)
def test_seasons(xc, aspect, window, date, calendar):
    cells = weather(calendar=calendar).T
    check(lambda x: xc.generic.season(x, ">", "281 K", window, aspect, "YS", date), cells)


@slow
@pytest.mark.parametrize(
    ("after", "never", "total"), [(None, None, 30), ("07-01", "12-01", 400), ("02-01", 366, 0)]
)
def test_degree_day_dates(xc, after, never, total):
    options = {"after_date": after, "never_reached": never, "sum_thresh": f"{total} K days"}
    check(lambda x: xc.degree_days_exceedance_date(x, "281 K", **options), weather())


@pytest.mark.parametrize(
    ("window", "gap", "statistic"),
    [
        (3, 1, "mean"),
        pytest.param(1, 3, "count", marks=slow),
        pytest.param(4, 2, "max", marks=slow),
        pytest.param(2, 5, "sum", marks=slow),
    ],
)
def test_wider_spells_cross_the_ends_of_periods(xc, window, gap, statistic):
    spells = xc.generic.spell_length_statistics
    cells = weather(end="2004-08-20")
    check(
        lambda x: spells(x, window, "min", ">", "281 K", statistic, "YS", gap), cells, taken="mask"
    )


@slow
@pytest.mark.parametrize("reducer", ["all", "any"])
def test_spells_of_two_variables_compare_in_double_precision(xc, reducer):
    def mask(*both):
        return xc.helpers.spell_mask(list(both), 2, "min", ">", [280.1, 279], var_reducer=reducer)

    check(mask, weather().round(1), weather(seed=1), taken="spell_mask")


@slow
@pytest.mark.parametrize(
    ("name", "per", "freq", "calendar"),
    [("tx90p", 90, "YS", "standard"), ("tn10p", [10, 30], "MS", "noleap")],
)
def test_bootstrap(xc, name, per, freq, calendar):
    from xclim.core.calendar import percentile_doy

    cells = weather("2002-02-01", "2006-10-10", calendar)
    usual = percentile_doy(cells.sel(time=slice("2003", "2005")), per=per)
    index = getattr(xc, name)
    check(lambda x: index(x, usual, freq=freq, bootstrap=True), cells, taken="bootstrap_func")


@slow
def test_the_bootstrap_goes_by_stamps_and_not_by_time_bounds(xc, tmp_path):
    from xclim.core.calendar import percentile_doy

    cells = weather("2003", "2005-10-10")
    ends = cells.time.values
    stored = cells.to_dataset().assign(
        time_bnds=(("time", "nv"), np.c_[ends - np.timedelta64(1, "D"), ends])
    )
    stored.to_netcdf(tmp_path / "ends.nc")
    usual = percentile_doy(cells.sel(time=slice("2003", "2004")), per=90)
    opened = sidr.open(tmp_path / "ends.nc").tas
    check(lambda x: xc.tx90p(x, usual, freq="YS", bootstrap=True), opened, taken="bootstrap_func")


@pytest.mark.parametrize(
    ("condition", "reason"),
    [(lambda x: (x > 281) * 2, "other numbers"), (lambda x: (x > 281).where(x > 270), "NaN")],
)
def test_runs_of_other_numbers_are_left_to_xclim(xc, condition, reason):
    cells, runs = condition(weather(end="2003-05-01").chunk()), xc.run_length
    with sidr.accelerate(force=True) as report:
        runs.resample_and_rl(cells, True, runs.longest_run, freq="YS")
    assert reason in report.declined[0].reason


def test_periods_that_xclim_maps_by_chunk_are_left_to_it(xc):
    import xclim

    pytest.importorskip("flox")
    with xclim.set_options(resample_map_blocks=True), sidr.accelerate(force=True) as report:
        xc.generic.day_threshold_reached(weather(end="2003-05-01").chunk(), ">", "281 K", "YS")
    assert "resample_map_blocks" in report.declined[0].reason


@slow
def test_a_bootstrap_of_years_from_april_is_left_to_xclim(xc):
    from xclim.core.calendar import percentile_doy

    cells = weather("2003", "2005-10-10")
    usual = percentile_doy(cells.sel(time=slice("2003", "2004")), per=90)
    with sidr.accelerate(force=True) as report:
        xc.tx90p(cells.chunk(), usual, freq="QS-APR", bootstrap=True)
    assert "calendar years" in report.declined[0].reason
