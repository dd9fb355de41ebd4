"""Open pages in headless Chromium, offline."""

import os
import shutil
from contextlib import contextmanager

import pytest

HOSTILE_TEXT = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'> $a_{$ &amp; {{ 7 }} <!--"
_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def launch_chromium(allowed_directory=None):
    """Yield a function that opens a file.

    A script error fails the test, as does a request for any URL but that file and those in `allowed_directory`.
    """
    if not (executable := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    errors = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=_FLAGS)

        def open_page(path):
            page = browser.new_page(offline=True, viewport={"width": 1200, "height": 700})
            page.on("pageerror", errors.append)
            page.on("console", lambda message: message.type == "error" and errors.append(message.text))
            allowed_prefixes = ((allowed_directory or path).as_uri(), "data:", "blob:")
            page.on("request", lambda request: request.url.startswith(allowed_prefixes) or errors.append(request.url))
            page.goto(path.as_uri())
            return page

        yield open_page
        browser.close()
    assert not errors
