"""The real command, serving in a process of its own, and executions to show."""

import contextlib
import os
import signal
import sys
from urllib.parse import urlsplit

import httpx

from kitaru_adk import KitaruClient, KitaruExecutionError
from kitaru_adk.cli import main
from tests.support.processes import Child, in_child


class Site:
    def __init__(self, port=0, store=None):
        reader, writer = os.pipe()

        def serve():
            sys.stdout = os.fdopen(writer, "w")
            try:
                main(["dashboard", "--port", str(port), *(["--store", str(store)] if store else [])])
            except SystemExit as stop:
                return stop.code

        self._child = Child(serve)
        os.close(writer)
        with os.fdopen(reader) as output:
            self.link = output.readline().split()[-1]
            assert "Ctrl-C" in output.readline()
        self.origin, self.port = self.link.partition("/?")[0], urlsplit(self.link).port
        self.http = httpx.Client(base_url=self.origin, trust_env=False, timeout=30)

    def sign_in(self):
        self.http.get(self.link).raise_for_status()

    def stop(self):
        self.http.close()
        os.kill(self._child.pid, signal.SIGTERM)
        return self._child.result()


def run(flow, exec_id, *args, tags=None, **kwargs):
    """In a process of its own, which it may kill. Playwright also keeps an event loop running in this one."""

    def child():
        with contextlib.suppress(KitaruExecutionError):
            flow.with_options(exec_id=exec_id, tags=tags).run(*args, **kwargs)

    in_child(child)


def resume(exec_id):
    return in_child(lambda: KitaruClient().executions.resume(exec_id).result)


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def call_row(page, name):
    return page.locator(".call", has=page.locator("b", has_text=name))


def update(page):
    """Have the page fetch itself now, as it does when its tab is shown again, and not at its next turn."""
    with page.expect_response(lambda response: response.url == page.url.partition("#")[0]):
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
