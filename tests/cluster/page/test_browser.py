"""The live page, in Chromium. Set SIDR_SCREENSHOTS to a folder to keep pictures of it."""

import os
import shutil
from concurrent.futures import CancelledError

import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from tests.cluster.trial import PATIENCE, local_client, wait_for

browsers = pytest.importorskip("playwright.sync_api")
expect = browsers.expect
expect.set_options(timeout=PATIENCE * 1000)
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
# The picture's margins, in pixels.
LEFT, RIGHT, TOP, BOTTOM = 104, 112, 24, 48


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("there is no chromium on the PATH")
    with browsers.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1000, "height": 720}) as context:
        page, errors, hosts = context.new_page(), [], set()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: hosts.add(request.url.split("/")[2].split(":")[0]))
        yield page
        assert not errors
        assert hosts == {"127.0.0.1"}


def keep_picture(page, name):
    if folder := os.environ.get("SIDR_SCREENSHOTS"):
        page.wait_for_timeout(1500)
        page.screenshot(path=f"{folder}/{name}.png")


def place(page, across, down):
    box = page.locator("canvas").bounding_box()
    width, height = box["width"] - LEFT - RIGHT, box["height"] - TOP - BOTTOM
    return box["x"] + LEFT + across * width, box["y"] + TOP + down * height


def wait_for_readout(page, across, down, text):
    def shows():
        page.mouse.move(*place(page, across + 1e-3, down))
        page.mouse.move(*place(page, across, down))
        return page.locator("#readout").inner_text() == text

    wait_for(shows)


def field():
    """Its value tells a cell's place: the level in thousands, then the latitude and longitude."""
    coords = {"level": [1, 2], "lat": np.arange(8), "lon": np.arange(10)}
    level, lat, lon = (xr.DataArray(values, {dim: values}) for dim, values in coords.items())
    cells = (1000.0 * level + 10 * lat + lon).expand_dims(step=3).rename("depth")
    return sidr.query(cells.chunk(lat=2, lon=2), step=..., keyblocks=20).mean()


def one_line(trial):
    return trial.lazy.isel(y=0)


def test_a_click_and_a_drag_run_their_regions_next(page, make_trial, turnstile):
    trial = make_trial(140)
    trial.on_read(turnstile)
    with local_client(1) as client:
        job = sidr.submit(trial.lazy.T, client, paused=True)
        page.goto(job.url)
        expect(page.locator("#status")).to_have_text("paused")
        page.get_by_label("Columns").select_option("t")
        page.mouse.move(*place(page, 0.41, 0.5))
        page.mouse.down()
        page.mouse.move(*place(page, 0.45, 0.6))
        page.mouse.up()
        expect(page.locator("#readout")).to_contain_text("Runs next")
        page.mouse.move(*place(page, 0.81, 0.5))
        page.mouse.click(*place(page, 0.81, 0.5))
        expect(page.locator("#readout")).to_contain_text("Runs next")
        page.click("#resume")
        turnstile.allow(20)
        blocks = job.as_completed()
        order = [int(next(blocks).data.t[0]) // 14 for _ in range(4)]
        assert (order[0], sorted(order[1:])) == (40, [20, 21, 22])
        keep_picture(page, "running")
        turnstile.allow()
        xr.testing.assert_allclose(job.result(PATIENCE), trial.expected.T)


def test_by_keyboard_on_a_line(page, client, trial, turnstile):
    trial.on_read(turnstile)
    job = sidr.submit(one_line(trial), client, paused=True)
    page.goto(job.url)
    expect(page.locator("#status")).to_have_text("paused")
    page.locator("canvas").focus()
    for key in [*["ArrowRight"] * 7, "Enter"]:
        page.keyboard.press(key)
    expect(page.locator("#readout")).to_contain_text("Runs next")
    page.locator("#resume").press("Enter")
    wait_for(lambda: len(trial.reads()) == 2)
    assert set(trial.reads()) <= trial.cone(7)
    turnstile.allow()
    expect(page.locator("#status")).to_have_text("done")
    keep_picture(page, "line")


def test_each_button(page, client, trial, turnstile):
    trial.on_read(turnstile)
    job = sidr.submit(trial.lazy, client)
    page.goto(job.url)
    for button, status in [("#pause", "paused"), ("#resume", "running")]:
        page.click(button)
        expect(page.locator("#status")).to_have_text(status)
        assert job.progress().status == status
    page.click("#cancel")
    page.get_by_text("Keep it").click()
    assert job.progress().status == "running"
    page.click("#cancel")
    page.click("#confirm")
    expect(page.locator("#status")).to_have_text("cancelled")
    turnstile.allow()
    with pytest.raises(CancelledError):
        job.result(PATIENCE)


@pytest.mark.parametrize(
    "to",
    [
        None,
        "detached.zarr",
        *(pytest.param(to, marks=pytest.mark.slow) for to in ("o.zarr", "o.nc")),
    ],
)
def test_values_are_where_their_labels_say(page, client, tmp_path, to):
    result = xr.Dataset({"depth": field(), "<img src=x onerror=alert(1)>": -field().T})
    if to:
        result = result.rename({"<img src=x onerror=alert(1)>": "other"})
    job = sidr.submit(result, client, to=to and tmp_path / to, detach=to == "detached.zarr")
    job.result(PATIENCE)
    page.goto(job.url)
    wait_for_readout(page, 0.35, 0.05, "lat 7, lon 3, 1073")
    keep_picture(page, "finished")
    page.locator("input[type=range]").fill("1")
    wait_for_readout(page, 0.95, 0.95, "lat 0, lon 9, 2009")
    page.get_by_label("Variable").select_option(label=list(result)[1])
    wait_for_readout(page, 0.35, 0.05, "lat 7, lon 3, -1073")
    assert not page.locator("img").count()


def test_a_failure_is_shown_as_text(page, client, trial):
    def fail(chunk):
        if chunk == 20:
            raise ValueError("<b>bad</b> tape")

    trial.on_read(fail)
    job = sidr.submit(trial.lazy, client)
    page.goto(job.url)
    expect(page.locator("#reason")).to_contain_text("<b>bad</b> tape")
    expect(page.locator("#status")).to_have_text("failed")
    keep_picture(page, "failed")


def test_the_list_leads_to_progress_alone_behind_a_prefix(page):
    with local_client(0) as client:
        job = sidr.submit(field(), client)
        page.goto(job.url.partition("/sidr/")[0] + "/user/ada/proxy/8787/sidr")
        page.get_by_role("link", name=job.id).click()
        expect(page.locator("#status")).to_have_text("waiting for workers")
        expect(page.locator("#locked")).to_be_visible()
        expect(page.locator("#pause")).to_be_hidden()
        page.goto(job.url)
        expect(page.locator("#pause")).to_be_visible()
        keep_picture(page, "waiting")
        job.cancel()
