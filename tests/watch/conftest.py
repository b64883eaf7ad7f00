import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.inference.runs import chase, connect_four, tic_tac_toe  # noqa: F401

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    """Chromium, or the Firefox whose path is in FIREFOX."""
    if not (path := os.environ.get("FIREFOX") or shutil.which("chromium")):
        pytest.skip("needs chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        if "FIREFOX" in os.environ:
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=path)
        else:
            yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def page(browser):
    """An uncaught error in it fails the test."""
    with browser.new_page() as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []
