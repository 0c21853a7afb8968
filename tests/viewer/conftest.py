"""Headless Chromium, on a real server on loopback. Any script error or request to another address fails a test."""

import shutil

import pytest

import heedful
from heedful.serve.app import create_app
from tests.chatting import chatting
from tests.live import serving
from tests.tiny import tiny_lm
from tests.viewer.pages import settle

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MAX_CONTEXT = 12_000


@pytest.fixture(scope="package")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    playwright.expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture(scope="package")
def models():
    tiny = {operator: tiny_lm(operator) for operator in ("selective", "dilution")}
    chatting(tiny["dilution"])
    return tiny | {name: heedful.load(name, device="cpu") for name in ("en-fr", "fr-en", "bags")}


@pytest.fixture(scope="package")
def server(browser, models):
    with serving(create_app(models, max_context=MAX_CONTEXT)) as url:
        yield url


@pytest.fixture
def visit(browser, server):
    """Opens a view, and waits for its example."""
    pages, faults = [], []

    def open_view(view, url=server, **options):
        page = browser.new_page(**{"viewport": {"width": 1280, "height": 1000}} | options)
        pages.append(page)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: line.text.startswith("Failed to load resource") or faults.append(line.text))
        page.on("request", lambda request: request.url.startswith((url, "data:")) or faults.append(request.url))
        page.goto(f"{url}/#{view}")
        page.wait_for_selector("main :is(section, form)")
        return settle(page)

    yield open_view
    for page in pages:
        page.close()
    assert faults == []
