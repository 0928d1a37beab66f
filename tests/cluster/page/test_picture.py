"""The live page's picture shows each value where its labels say, and leaves none out."""

import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_sidr as sidr
from tests.cluster.page.browsing import colour, expect, field, read, show_finished, ticks
from tests.cluster.trial import wait_for

slow = pytest.mark.slow
HOURS = pd.date_range("2000-01-01", periods=24_000, freq="h")


@pytest.mark.parametrize(
    "to", [None, "detached.zarr", *(pytest.param(to, marks=slow) for to in ("o.zarr", "o.nc"))]
)
def test_values_are_where_their_labels_say(page, client, tmp_path, to):
    other = "other" if to else "<img src=x onerror=alert(1)>"
    result = xr.Dataset({"depth": field(), other: -field().T})
    show_finished(page, client, result, to=to and tmp_path / to, detach=to == "detached.zarr")
    assert read(page, 0.35, 0.05) == "lat 7, lon 3, 1073"
    page.locator("input[type=range]").fill("1")
    assert read(page, 0.95, 0.95) == "lat 0, lon 9, 2009"
    page.get_by_label("Variable").select_option(label=other)
    assert read(page, 0.35, 0.05) == "lat 7, lon 3, -2073"
    page.get_by_label("Rows").select_option("(none: a line)")
    assert read(page, 0.35, 0.5) == "lon 3, -2003"
    assert not page.locator("img").count()


@pytest.mark.parametrize(
    "turn",
    [
        lambda grid: grid,
        pytest.param(lambda grid: grid[::-1, ::-1], marks=slow),
        pytest.param(lambda grid: grid.T, marks=slow),
    ],
)
def test_north_is_up_on_a_grid_with_only_2d_latitudes(page, client, turn):
    j, i = np.mgrid[:4, :5]
    coords = {"lat": (("j", "i"), 40 + j + i / 10), "lon": (("j", "i"), (358 + i - j / 10) % 360)}
    show_finished(page, client, turn(xr.DataArray(10 * j + i, coords, ("j", "i"))).chunk(2))
    assert read(page, 0.05, 0.05).endswith("latitude 43, longitude 357.7, 30")
    assert read(page, 0.95, 0.95).endswith("latitude 40.4, longitude 2, 4")


@slow
def test_north_is_up_on_a_real_lambert_grid(page, client, data_dir):
    t2m = sidr.open(data_dir / "lambert.grib2").t2m
    show_finished(page, client, sidr.query(t2m, y=4, x=4, boundary="trim").mean())
    top, bottom = (re.search(r"latitude about ([\d.]+)", read(page, 0.5, y)) for y in (0.1, 0.9))
    assert float(top[1]) > float(bottom[1]) + 5


@pytest.mark.parametrize(
    ("calendar", "date", "to"),
    [
        ("360_day", "1990-02-30", None),
        pytest.param("standard", "1990-07-12", "o.zarr", marks=slow),
        pytest.param("standard", "1990-07-12", None, marks=slow),
        pytest.param("standard", "1990-07-12", "o.nc", marks=slow),
    ],
)
def test_dates_are_dates(page, client, tmp_path, calendar, date, to):
    time = xr.date_range("1990-01-01", periods=360, calendar=calendar)
    cells = xr.DataArray(np.zeros((360, 1, 3)).repeat(2, 1), {"time": time}, ("time", "y", "x"))
    cells[time.strftime("%Y-%m-%d") == date, 0] = 1
    cells[:, :, 2] = np.nan
    lazy = sidr.query(cells.rename("v"), time=...).idxmax()
    show_finished(page, client, lazy, to=to and tmp_path / to)
    assert read(page, 0.1, 0.1) == f"y 0, x 0, {date}"
    assert read(page, 0.9, 0.1) == "y 0, x 2, no value"
    assert ticks(page, "scale") == ["1990-01-01", date]
    assert colour(page, 0.1, 0.1) != colour(page, 0.1, 0.9)


def test_digits_follow_the_range_and_cells_their_coordinates(page, client):
    coords = {"depth": [0, 10, 100], "x": [5_000_000.25, 5_000_000.75]}
    values = 101325 + np.array([[0, 1.5], [7, 9], [12, 20]])
    show_finished(page, client, xr.DataArray(values, coords).chunk(1))
    # The cells' edges are at -5, 5, 55 and 145.
    assert read(page, 0.9, 0.97) == "depth 0, x 5000000.75, 101326.5"
    assert read(page, 0.1, 0.9) == "depth 10, x 5000000.25, 101332"
    assert read(page, 0.1, 0.55) == "depth 100, x 5000000.25, 101337"
    assert {"101325", "101335", "101345"} <= set(ticks(page, "scale"))


def hourly():
    values = 285 + 10 * np.sin(np.arange(len(HOURS)) * np.pi / 12)
    return xr.DataArray(values, {"time": HOURS}, name="t").expand_dims(lat=[50.0], lon=[8.0])


def test_one_points_series_is_a_line_with_an_envelope(page, client):
    show_finished(page, client, hourly().chunk(time=5000))
    wait_for(lambda: ticks(page, "rows") == ["275", "280", "285", "290", "295"])
    assert re.fullmatch(r"time (\S+) to \1 23:00:00, mean 285 \(275 to 295\)", read(page, 0.9, 0.5))
    assert [colour(page, 0.9, down)[3] > 0 for down in (0.01, 0.1, 0.9)] == [False, True, True]


def test_a_pixel_counts_all_its_hits(page, client):
    cells = hourly().copy(data=np.random.default_rng(0).random((1, 1, len(HOURS))))
    replies = []
    page.on("response", lambda reply: reply.url.endswith("previews") and replies.append(reply))
    show_finished(page, client, sidr.query(cells.chunk(time=5000), keyblocks=5).filter(above=0.95))
    expect(page.locator("figcaption")).to_have_text("hits of t in each pixel, by time")
    for across in 0.2085, 0.5005, 0.9995:  # The first of these pixels lies in two blocks.
        day, count = re.match(r"time (\S+) to .*?, (\d+) hit", read(page, across, 0.5)).groups()
        assert int(count) == (cells.sel(time=day) > 0.95).sum()
    wait_for(
        lambda: (
            page.wait_for_timeout(5)
            or sum(row[2] for reply in replies for row in reply.json()["rows"])
            == (cells > 0.95).sum()
        )
    )


@slow
def test_a_single_value_and_an_empty_variable(page, client):
    show_finished(page, client, xr.Dataset({"one": field().max(), "none": field()[:0]}))
    assert read(page, 0.5, 0.5) == "2079"
    page.get_by_label("Variable").select_option("none")
    expect(page.locator("#readout")).to_have_text("This variable is empty.")
