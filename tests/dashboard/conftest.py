import contextlib
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from kitaru_adk.testing.preload import Preload
from tests.dashboard import flows
from tests.dashboard.site import Site
from tests.support.processes import in_child
from tests.support.servers import require


@pytest.fixture(scope="session", autouse=True)
def warm(tmp_path_factory):
    """Once here, what each fork would otherwise spend on importing the server and on its first turn."""
    import kitaru_adk.dashboard.server  # noqa: F401

    def first_turn():
        flows.support.with_options(store="store.db").run(governed=True)
        assert flows.turn([flows.thoughtful("Hello")]).estimated_cost_usd
        return Preload.of_this_process()

    with contextlib.chdir(tmp_path_factory.mktemp("warm-up")):
        in_child(first_turn).apply()


@pytest.fixture(scope="package")
def shared_site(warm, tmp_path_factory):
    """One server for all the tests on SQLite. Its store is a link, which each of them points at its own."""
    link = tmp_path_factory.mktemp("site") / "store.db"
    served = Site(store=link)
    yield served, link
    assert served.stop() == 0


@pytest.fixture
def site(store, shared_site):
    if isinstance(store, Path):
        served, link = shared_site
        link.unlink(missing_ok=True)
        link.symlink_to(store)
        served.http.cookies.clear()
        yield served
    else:
        served = Site()
        yield served
        assert served.stop() == 0


@pytest.fixture(scope="package")
def browser(shared_site):
    """After the shared server, whose fork would otherwise hold the browser's pipes open."""
    chromium = require(shutil.which("chromium"), "Chromium", "install Debian's package `chromium`")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser, site):
    """Signed in by the printed link. A script's error, or a request that leaves the dashboard, fails the test."""
    faults = []
    with browser.new_context(base_url=site.origin, viewport={"width": 1280, "height": 800}) as context:
        opened = context.new_page()
        opened.on("pageerror", faults.append)
        opened.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        opened.on("request", lambda request: request.url.startswith(site.origin) or faults.append(request.url))
        opened.goto(site.link)
        yield opened
    assert faults == []
