"""The report as text, as JSON and as a page."""

import json
import shutil
from pathlib import Path

import pytest

from kitaru_adk import backtest
from kitaru_adk.testing import call
from tests.backtests.support import Support, look, pay, steps
from tests.support.servers import require

MARKUP = '<img src="x.png"><b id="bold">\x1b[31m'


@pytest.fixture
def report():
    support = Support()
    support.change(steps(look, pay, "The refund is on its way."), "Help.")
    support.flow.with_options(exec_id="<i>1</i>").run(MARKUP)
    support.record("B")

    def last(words):
        return call("escalate", order=MARKUP) if words == "B" else "The money is on its way."

    return backtest(support.change(steps(look, pay, last)), scorers={"<u>.": lambda case: 1 / 0})


def test_recorded_text_stays_text_in_each_form(report):
    report.save("r.html")
    report.save("r.json")
    page = Path("r.html").read_text()
    assert [raw for raw in ("<img", '<b id="bold"', "<i>1", "<u>", "\x1b", "<script") if raw in page] == []
    assert "failed on 2" in page
    assert "\x1b" not in str(report)
    stopped, reworded = json.loads(Path("r.json").read_text())["cases"]
    assert (stopped["stopped_at"]["arguments"], reworded["outcome"]) == ({"order": MARKUP}, "new_wording")


@pytest.mark.thorough
def test_a_browser_needs_only_the_file_and_shows_the_changed_words_side_by_side(report):
    from playwright.sync_api import sync_playwright

    report.save("r.html")
    chromium = require(shutil.which("chromium"), "Chromium", "install Debian's package `chromium`")
    with sync_playwright() as playwright:
        page, fetched = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(address := Path("r.html").resolve().as_uri())
        old, new = (page.locator(f".case.new_wording .reply {tag}") for tag in ("del", "ins"))
        assert (old.inner_text(), new.inner_text(), fetched) == ("refund", "money", [address])
        assert old.bounding_box()["y"] == new.bounding_box()["y"]
        assert '<img src="x.png">' in page.locator(".case.new_wording .item.user").first.inner_text()
        assert page.locator(".case .chip").all_inner_texts() == ["stopped", "new wording"]
