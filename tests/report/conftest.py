"""A real browser. Without one these tests fail, so that no run can pass them by."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture
def open_page():
    """Opens a file. The page must raise no error, and ask for nothing outside it."""
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert path, "The report is tested in Chromium. Put it on PATH, or its path in CHROMIUM."
    errors = []
    requests = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-quic"])

        def opened(file, **options):
            page = browser.new_page(**options)
            page.set_default_timeout(10_000)
            page.on("pageerror", lambda error: errors.append(error))
            page.on("request", lambda request: requests.append(request.url))
            page.goto(file.as_uri())
            return page

        yield opened
    assert not errors and all(url.startswith(("file:", "data:")) for url in requests)


def values(page, panel=0):
    """Those that the explorer shows, in the order of their places."""
    return (
        page.locator(".panel")
        .nth(panel)
        .locator("[data-place]")
        .evaluate_all(
            "all => all.sort((a, b) => a.dataset.place - b.dataset.place).map(c => +c.dataset.value)"
        )
    )
