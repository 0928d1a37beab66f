"""The live page when requests are lost, the scheduler is silent or the job fails."""

import threading

import pytest
import xarray as xr

import dask_sidr as sidr
from tests.cluster.page.browsing import colour, expect, field, read, show, show_finished
from tests.cluster.trial import PATIENCE, scheduler_of


@pytest.mark.slow
def test_the_first_request_of_each_kind_is_lost(page, client):
    for action in "about", "plane", "states", "previews":
        page.route(f"**/{action}", lambda route: route.abort(), times=1)
    show_finished(page, client, field())
    assert read(page, 0.35, 0.05) == "lat 7, lon 3, 1073"
    expect(page.locator("#locked")).to_be_hidden()


def test_one_variable_is_never_shown_under_anothers_name(page, client):
    show_finished(page, client, xr.Dataset({"a": field(), "b": -field()}))
    assert read(page, 0.35, 0.05) == "lat 7, lon 3, 1073"
    page.route("**/plane", lambda route: route.fulfill(status=502))
    with page.expect_response("**/plane"):
        page.get_by_label("Variable").select_option("b")
    assert (page.inner_text("#readout"), colour(page, 0.35, 0.05)) == ("Loading…", [0, 0, 0, 0])
    page.unroute("**/plane")
    assert read(page, 0.35, 0.05) == "lat 7, lon 3, -1073"


@pytest.mark.slow
def test_a_lost_cancel_is_reported_and_sent_again(page, client):
    job = show(page, sidr.submit(field(), client, paused=True))
    page.route("**/cancel", lambda route: route.abort())
    page.click("#cancel")
    page.click("#confirm")
    expect(page.locator("#unsent")).to_contain_text("Cancel: not confirmed")
    assert job.progress().status == "paused"
    page.unroute("**/cancel")
    expect(page.locator("#status")).to_have_text("cancelled")
    expect(page.locator("#unsent")).to_be_hidden()


def test_a_frozen_scheduler_is_not_called_running(page, client, trial, turnstile):
    trial.on_read(turnstile)
    turnstile.allow(8)
    page.clock.install()
    job, thaw = show(page, sidr.submit(trial.lazy, client)), threading.Event()
    expect(page.locator("#counts")).to_contain_text("left")
    scheduler_of(client).loop.add_callback(thaw.wait, PATIENCE)
    try:
        page.wait_for_event("request")
        page.clock.fast_forward(5000)
        expect(page.locator("#status")).to_have_text("no answer")
        expect(page.locator("#notice")).to_contain_text("Last heard from the job at")
        expect(page.locator("#counts")).not_to_contain_text("left")
    finally:
        thaw.set()
    expect(page.locator("#status")).to_have_text("running")
    expect(page.locator("#notice")).to_be_hidden()
    turnstile.allow()
    job.result(PATIENCE)


def test_a_failure_is_shown_as_text(page, client, trial):
    def fail(chunk):
        if chunk == 20:
            raise ValueError("<b>bad</b> tape")

    trial.on_read(fail)
    job = show(page, sidr.submit(trial.lazy, client))
    expect(page.locator("#reason")).to_contain_text("<b>bad</b> tape")
    expect(page.locator("#status")).to_have_text("failed")
    with pytest.raises(ValueError, match="tape"):
        job.result(PATIENCE)
