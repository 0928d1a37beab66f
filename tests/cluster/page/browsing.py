"""What a user does and sees on the live page."""

import re

import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from tests.cluster.trial import PATIENCE, wait_for

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=PATIENCE * 1000)
on_a_desktop = pytest.mark.parametrize("screen", ["desktop"])
on_a_phone = pytest.mark.parametrize("screen", ["phone"])


def field():
    """Its value tells a cell's place: the level in thousands, then the latitude and longitude."""
    coords = {"level": [1, 2], "lat": np.arange(8), "lon": np.arange(10)}
    level, lat, lon = (xr.DataArray(values, {dim: values}) for dim, values in coords.items())
    cells = (1000.0 * level + 10 * lat + lon).expand_dims(step=3).rename("depth")
    return sidr.query(cells.chunk(lat=2, lon=2), step=..., keyblocks=20).mean()


def show(page, job):
    page.job = job  # Without its handle, a job has no values in memory to show.
    page.goto(job.url)
    expect(page.locator("figcaption")).not_to_be_empty()
    return job


def show_finished(page, client, lazy, **options):
    job = sidr.submit(lazy, client, **options)
    job.result(PATIENCE)
    return show(page, job)


def place(page, across, down):
    page.locator("canvas").scroll_into_view_if_needed()
    box = page.locator("canvas").bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def has_touch(page):
    return page.evaluate("navigator.maxTouchPoints > 0")


def read(page, across, down):
    """Point at a place, by finger or by mouse, and return the readout once its values are there."""

    def text():
        point = page.touchscreen.tap if has_touch(page) else page.mouse.move
        point(*place(page, across + 1e-5, down))
        found = page.locator("#readout").inner_text()
        return not re.search("Loading|not fetched", found) and found

    return wait_for(text)


def steer(page, across, down):
    if has_touch(page):
        page.touchscreen.tap(*place(page, across, down))
        page.tap("#next")
    else:
        page.mouse.click(*place(page, across, down))


def ticks(page, side):
    return page.locator(f"#{side} span").all_inner_texts()


def colour(page, across, down):
    """Return the red, green, blue and opacity of the canvas at a place."""
    script = """(canvas, [x, y]) => [...canvas.getContext("2d")
        .getImageData(x * canvas.width, y * canvas.height, 1, 1).data]"""
    return page.locator("canvas").evaluate(script, [across, down])
