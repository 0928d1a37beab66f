"""Chromium, on a desktop and on a phone. Set SIDR_SCREENSHOTS to a folder to keep pictures."""

import os
import re
import shutil

import pytest

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {"viewport": {"width": 390, "height": 664}, "has_touch": True, "is_mobile": True},
}


@pytest.fixture(scope="module")
def browser():
    browsers = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("there is no chromium on the PATH")
    with browsers.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture(params=[pytest.param("desktop", marks=pytest.mark.slow), "phone"])
def screen(request):
    return request.param


@pytest.fixture
def page(browser, screen, request):
    with browser.new_context(**SCREENS[screen]) as context:
        page, errors, hosts = context.new_page(), [], set()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: hosts.add(request.url.split("/")[2].split(":")[0]))
        yield page
        if folder := os.environ.get("SIDR_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{re.sub(r'[^a-z0-9]+', '_', request.node.name)}.png")
        assert not errors
        assert hosts == {"127.0.0.1"}
        width = SCREENS[screen]["viewport"]["width"]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
