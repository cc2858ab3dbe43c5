"""ADK's own web UI, in headless Chromium."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.serving.servers import ours
from tests.serving.shop import hold, release
from tests.serving.test_server import completed
from tests.support.processes import wait_until
from tests.support.servers import require


@pytest.mark.thorough
def test_a_chat_survives_a_reload_and_restarts_and_its_tool_is_approved(serve, client, ledger):
    chromium = require(shutil.which("chromium"), "Chromium", "install Debian's package `chromium`")
    server = serve(ours, "--web")
    with sync_playwright() as playwright, contextlib.ExitStack() as ending:
        ending.callback(server.kill)  # first: once restarted, it is a fork that holds the browser's pipes open
        # The UI names fonts on other hosts.
        only_here = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        page = playwright.chromium.launch(executable_path=chromium, args=[only_here, "--no-proxy-server"]).new_page()
        page.goto(f"{server.url}/dev-ui/?app=shop")
        page.get_by_role("button", name="No Thanks").click()

        def send(text):
            page.get_by_role("textbox", name="Type a message...").fill(text)
            page.keyboard.press("Enter")

        def shows(text):
            expect(page.get_by_text(text).last).to_be_visible(timeout=60_000)

        hold("ship")
        send("buy tea")
        wait_until(lambda: ledger.counts["ship"], 60)
        page.reload()
        shows('charge("tea")')
        assert client.executions.latest().status == "running"

        server.kill()
        release("ship")
        server.start()
        wait_until(lambda: completed(client))
        page.reload()
        shows("{'shipped': 'tea'}")

        send("refund jam")
        shows("Approval requested")
        wait_until(lambda: client.executions.latest().status == "waiting")
        server.restart()
        page.reload()
        page.get_by_role("button", name="Approve", exact=True).click()
        shows("{'refunded': 'jam'")
        wait_until(lambda: completed(client))
    assert ledger.counts == {"model": 5, "charge": 1, "ship": 2, "refund": 1}
