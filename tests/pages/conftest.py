import os
import shutil

import pytest


@pytest.fixture(scope="package")
def browser():
    found = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    if found is None and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH")
    assert found, "CI needs chromium on PATH"
    from playwright.sync_api import sync_playwright

    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=found, args=["--no-first-run", *(f"--disable-{one}" for one in quiet)]
        )
        yield chromium
        chromium.close()


@pytest.fixture
def visit(browser):
    """Open a page. The test fails if the page logs a problem or asks for anything else."""
    page = browser.new_page(viewport={"width": 1400, "height": 900}, offline=True)
    opened, requests, problems = set(), [], []
    page.on("request", lambda request: requests.append(request.url.partition("#")[0]))
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error.message))

    def open_page(path, fragment="", ready="#rows .row"):
        opened.add(path.as_uri())
        page.goto(path.as_uri() + fragment)
        page.wait_for_selector(ready)
        return page

    yield open_page
    page.close()
    assert not problems
    assert {url for url in requests if not url.startswith("data:")} == opened
