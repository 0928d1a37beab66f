"""Steering a job from the live page, and getting about in it."""

from concurrent.futures import CancelledError

import pytest
import xarray as xr

import dask_sidr as sidr
from dask_sidr.cluster.scheduler import waves
from tests.cluster.page.browsing import (
    colour,
    expect,
    field,
    on_a_desktop,
    on_a_phone,
    place,
    read,
    show,
    show_finished,
    steer,
)
from tests.cluster.trial import PATIENCE, local_client, plugin_of, wait_for


@on_a_desktop
def test_a_click_and_a_drag_run_their_regions_next(page, make_trial, turnstile):
    trial = make_trial(140)
    trial.on_read(turnstile)
    with local_client(1) as client:
        job = show(page, sidr.submit(trial.lazy.T, client, paused=True))
        page.mouse.move(*place(page, 0.41, 0.5))
        page.mouse.down()
        page.mouse.move(*place(page, 0.45, 0.6))
        page.mouse.up()
        expect(page.locator("#steered")).to_have_text("Runs next: y 40, t 286.5 to 314.5")
        steer(page, 0.81, 0.5)
        expect(page.locator("#steered")).to_have_text("Runs next: y 40, t 566.5")
        page.click("#scale", force=True)
        page.click("#resume")
        turnstile.allow(20)
        blocks = job.as_completed()
        order = [int(next(blocks).data.t[0]) // 14 for _ in range(4)]
        assert (order[0], sorted(order[1:])) == (40, [20, 21, 22])
        turnstile.allow()
        xr.testing.assert_allclose(job.result(PATIENCE), trial.expected.T)


@on_a_desktop
def test_by_keyboard_on_a_line(page, client, trial, turnstile):
    trial.on_read(turnstile)
    job = show(page, sidr.submit(trial.lazy.isel(y=0), client, paused=True))
    page.locator("canvas").focus()
    for key in [*["ArrowRight"] * 7, "Enter"]:
        page.keyboard.press(key)
    expect(page.locator("#steered")).to_contain_text("Runs next")
    page.locator("#resume").press("Enter")
    wait_for(lambda: len(trial.reads()) == 2)
    assert set(trial.reads()) <= trial.cone(7)
    turnstile.allow()
    job.result(PATIENCE)


@on_a_phone
def test_a_swipe_scrolls_and_a_tap_only_reads(page, client):
    asked = []
    page.on("request", lambda request: asked.append(request.url.rpartition("/")[2]))
    job = show(page, sidr.submit(field(), client, paused=True))
    assert page.locator("canvas").bounding_box()["width"] > 370
    assert read(page, 0.35, 0.05) == "lat 7, lon 3, waiting"
    assert page.evaluate("scrollY") == 0
    for part in "#readout", "canvas":
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
    x, y = place(page, 0.8, 0.8)
    touch = page.context.new_cdp_session(page)
    for kind, up in [("touchStart", 0), *(("touchMove", up) for up in range(20, 121, 20))]:
        touch.send(
            "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - up}]}
        )
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    wait_for(lambda: page.evaluate("scrollY") > 50)
    assert "prioritize" not in asked
    page.locator("#next").press("Enter")
    expect(page.locator("#steered")).to_have_text("Runs next: lat 7, lon 3")
    light = colour(page, 0.55, 0.55)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 22, 28)")
    wait_for(lambda: colour(page, 0.55, 0.55)[0] < light[0] / 2)
    job.cancel()


@pytest.mark.slow
def test_a_job_in_waves_is_steered_and_final_blocks_are_not_promised(
    page, make_trial, turnstile, monkeypatch, tmp_path
):
    for name, value in {"WHOLE_TASKS": 10, "WAVE_TASKS": 8, "AHEAD": 12}.items():
        monkeypatch.setattr(waves, name, value)
    trial = make_trial(140)
    trial.on_read(turnstile)
    with local_client(1) as client:
        job = show(page, sidr.submit(trial.lazy.T, client, to=tmp_path / "o.zarr", paused=True))
        assert plugin_of(client)._jobs[job.id].feeder
        steer(page, 0.81, 0.5)
        expect(page.locator("#steered")).to_have_text("Runs next: y 40, t 566.5")
        page.click("#resume")
        turnstile.allow(len(trial.cone(40)) + 2)
        wait_for(lambda: read(page, 0.81, 0.5)[-1].isdigit())
        value = float(read(page, 0.81, 0.5).rpartition(", ")[2])
        assert value == pytest.approx(float(trial.expected[40, 1]), abs=1e-3)
        assert read(page, 0.51, 0.5) == "y 40, t 356.5, waiting"
        steer(page, 0.81, 0.5)
        expect(page.locator("#steered")).to_have_text("Nothing is left to run: y 40, t 566.5")
        turnstile.allow()
        job.result(PATIENCE)


@pytest.mark.parametrize(
    ("to", "words"),
    [
        ("o.nc", "o.nc is thrown away"),
        pytest.param("o.zarr", "o.zarr are kept", marks=pytest.mark.slow),
        pytest.param(None, "stay there", marks=pytest.mark.slow),
    ],
)
def test_each_button(page, client, trial, turnstile, tmp_path, to, words):
    trial.on_read(turnstile)
    job = show(page, sidr.submit(trial.lazy, client, to=to and tmp_path / to))
    for button, status in [("#pause", "paused"), ("#resume", "running")]:
        page.click(button)
        expect(page.locator("#status")).to_have_text(status)
        assert job.progress().status == status
    page.click("#cancel")
    expect(page.locator("#question")).to_contain_text(words)
    page.get_by_text("Keep it").click()
    assert job.progress().status == "running"
    page.click("#cancel")
    page.click("#confirm")
    expect(page.locator("#status")).to_have_text("cancelled")
    turnstile.allow()
    with pytest.raises(CancelledError):
        job.result(PATIENCE)


@pytest.mark.slow
def test_the_choice_outlasts_another_variable_a_reload_and_the_list(page, client, tmp_path):
    output = tmp_path / "<img src=x>.zarr"
    job = show_finished(page, client, xr.Dataset({"a": field(), "b": -field().T}), to=output)
    page.locator("input[type=range]").fill("1")
    page.get_by_label("Variable").select_option("b")
    assert read(page, 0.95, 0.95) == "lat 0, lon 9, -2009"
    page.wait_for_url("**variable=b")
    page.reload()
    assert read(page, 0.95, 0.95) == "lat 0, lon 9, -2009"
    page.get_by_role("link", name="dask-sidr jobs").click()
    row = page.locator(f"[id='{job.id}'] td")
    expect(row.nth(1)).to_have_text("a (mean), b (mean) on 2 level x 8 lat x 10 lon")
    expect(row.nth(2)).to_have_text(str(output))
    expect(row.nth(3)).to_contain_text(str(page.evaluate("new Date().getFullYear()")))
    assert not page.locator("img").count()
    page.get_by_role("link", name=job.id).click()
    assert read(page, 0.95, 0.95) == "lat 0, lon 9, -2009"


def test_without_the_token_there_is_progress_alone_behind_a_prefix_too(page):
    with local_client(0) as client:
        job = sidr.submit(field(), client)
        page.goto(job.url.partition("/sidr/")[0] + "/user/ada/proxy/8787/sidr")
        expect(page.locator("td").nth(1)).to_have_text("(needs its token)")
        expect(page.get_by_text("Dask's dashboard")).to_have_count(0)
        page.get_by_role("link", name=job.id).click()
        for address in None, f"{page.url}?token=wrong%E2%80%A6":
            if address:
                page.goto(address)
            expect(page.locator("#status")).to_have_text("waiting for workers")
            expect(page.locator("#locked")).to_be_visible()
            expect(page.locator("#pause")).to_be_hidden()
            assert "depth" not in page.content()
        job.cancel()
