"""Outputs have the CF bounds of calendar bins and cycles, though the input had none."""

import numpy as np
import pytest
import xarray as xr
from xarray.groupers import SeasonResampler, TimeResampler

import dask_sidr as sidr
from dask_sidr.io.write import opening
from dask_sidr.io.write.bounds import with_bounds


def series(calendar="standard", periods=800, freq="D"):
    times = xr.date_range("2001-01-10T06", periods=periods, freq=freq, calendar=calendar)
    return xr.DataArray(np.arange(periods, dtype="f8"), {"time": times}, name="v")


def text(dates):
    return [str(date).replace("T", " ")[:13].removesuffix(" 00") for date in dates.values.ravel()]


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day", "julian", "all_leap"])
@pytest.mark.parametrize(
    ("rule", "first"),
    [
        ("MS", ["2001-01-01", "2001-02-01"]),
        ("ME", ["2001-01-01", "2001-02-01"]),
        ("QS-DEC", ["2000-12-01", "2001-03-01"]),
        ("YE", ["2001-01-01", "2002-01-01"]),
        ("5D", ["2001-01-10", "2001-01-15"]),
        (TimeResampler("48h", closed="right", label="right"), ["2001-01-10", "2001-01-12"]),
        (SeasonResampler(["JJAS", "ON"]), ["2001-06-01", "2001-10-01"]),
    ],
)
def test_bins_hold_exactly_their_steps(calendar, rule, first):
    cells = series(calendar)
    counts = sidr.query(cells, time=rule).count()
    bounds = with_bounds(counts.to_dataset()).time_bnds
    assert text(bounds[0]) == first
    times, (lower, upper) = cells.time.values[:, None], bounds.values.T
    np.testing.assert_array_equal(((lower <= times) & (times < upper)).sum(0), counts)


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
@pytest.mark.parametrize(
    ("part", "label", "expected"),
    [
        ("month", 12, ["2001-12-01", "2003-01-01"]),
        ("season", "DJF", ["2000-12-01", "2003-03-01"]),
        ("dayofyear", 5, ["2002-01-05", "2003-01-06"]),
    ],
)
def test_cycles(calendar, part, label, expected):
    means = sidr.query(series(calendar), time=sidr.Cycle(part)).mean()[::-1]
    assert text(with_bounds(means.to_dataset()).climatology_bounds.sel({part: label})) == expected


def test_hours():
    means = sidr.query(series(periods=9, freq="6h"), time=sidr.Cycle("hour")).mean()
    bounds = with_bounds(means.to_dataset()).climatology_bounds
    assert text(bounds.sel(hour=6)) == ["2001-01-10 06", "2001-01-12 07"]


def test_labels_that_no_longer_name_their_bins_get_none():
    daily = sidr.query(series(), time="D").mean()
    for result in (
        sidr.query(daily, time=sidr.Rolling(3)).mean(),
        sidr.query(daily, time=5).mean(),
        daily.assign_coords(time=daily.time + np.timedelta64(1, "D")),
        daily.resample(time="YS").mean()[1:],
        daily.coarsen(time=5).mean(),
    ):
        assert "time_bnds" not in with_bounds(result.to_dataset())
    assert text(with_bounds(daily[3:9].to_dataset()).time_bnds[0]) == ["2001-01-13", "2001-01-14"]


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
def test_files(tmp_path, name, calendar):
    cells = series(calendar)
    result = sidr.query(cells, time="YS").mean().to_dataset()
    result["normal"] = sidr.query(cells, time=sidr.Cycle("month")).mean()
    returned = sidr.submit(result, to=tmp_path / name).result()
    xr.testing.assert_identical(returned.compute(), result.compute())
    returned.close()
    with xr.open_dataset(tmp_path / name) as stored:
        assert list(stored.data_vars) in (["v", "normal"], ["normal", "v"])
        assert text(stored[stored.time.attrs["bounds"]][-1]) == ["2003-01-01", "2004-01-01"]
        bounds = stored[stored.normal.climatology_time.attrs["climatology"]]
        assert text(bounds[0]) == ["2001-01-01", "2003-02-01"]
    normal = sidr.open(tmp_path / name).normal
    anomalies = cells - sidr.query(cells, time=sidr.Cycle("month")).expand(normal)
    np.testing.assert_allclose(anomalies, cells.groupby("time.month") - result.normal)


def test_a_store_without_bounds_is_reused_and_updated(tmp_path, monkeypatch):
    path, cells = tmp_path / "out.zarr", series()
    with monkeypatch.context() as patch:
        patch.setattr(opening, "with_bounds", lambda node: node)
        sidr.submit(sidr.query(cells[:400], time="MS").sum(), to=path).result()
    sidr.submit(sidr.query(cells[:400], time="MS").sum(), to=path).result()
    assert "time_bnds" not in xr.open_zarr(path)
    result = sidr.submit(sidr.query(cells, time="MS").sum(), to=path, update=True).result()
    xr.testing.assert_equal(result.compute(), cells.resample(time="MS").sum())
    assert text(xr.open_zarr(path).time_bnds[-1]) == ["2003-03-01", "2003-04-01"]
