"""Real servers in processes of their own, and a client for one session. Forking spares each the import of ADK."""

import contextlib
import importlib
import json
import logging
import os
import signal
import sys
from pathlib import Path

import httpx
from google.adk.events import Event

from kitaru_adk import cli
from tests.serving import shop
from tests.support.processes import Child, wait_until
from tests.support.servers import free_port

_PRELOADED = ("kitaru_adk.serving", "google.adk.cli.cli_tools_click", "google.adk.flows.llm_flows.auto_flow", "uvicorn")


def ours(port, *words):
    cli.main(["serve", "agents", "--port", str(port), *words])


def stock(port, *words):
    from google.adk.cli.cli_tools_click import main

    main(["api_server", "agents", "--port", str(port), *words])


def stock_with_plugin(port, *words):
    stock(port, "--extra_plugins", "kitaru_adk.Durable", *words)


class Server:
    """`program` is given a port and the words. It ends by `kill -9`, unless it is stopped first."""

    def __init__(self, program=ours, *words):
        for module in _PRELOADED:
            importlib.import_module(module)
        self._program, self._words, self.port = program, words, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = Path(f"server-{self.port}.log").resolve()
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, headers={"Connection": "close"})
        self._child = None

    def start(self):
        self._child = Child(self._main)
        self.pid = self._child.pid
        wait_until(self._answers, 120)
        return self

    def _main(self):
        log = self.log.open("a", buffering=1)
        sys.stdout = sys.stderr = log
        logging.root.handlers.clear()  # pytest's
        os.environ["HOME"] = os.getcwd()  # ADK's command keeps its settings there
        try:
            self._program(self.port, *self._words)
        except SystemExit as stop:
            return stop.code

    def _answers(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health")

    def terminate(self):
        os.kill(self.pid, signal.SIGTERM)

    def exit_code(self):
        child, self._child = self._child, None
        return child.result()

    def kill(self):
        if self._child is not None:
            os.kill(self.pid, signal.SIGKILL)
            self.exit_code()

    def restart(self):
        self.kill()
        return self.start()

    def session(self, session_id="s1", **others):
        return Session(self.http, session_id, **others)


def server_sent(lines):
    """Each message's data, with its SSE id under "cursor"."""
    fields = {}
    for line in lines:
        if line:
            fields.update([line.split(": ", 1)])
        elif fields:
            yield json.loads(fields["data"]) | {"cursor": fields.get("id")}
            fields = {}


def story(events):
    """`shop.story`, of events as JSON."""
    contents = [event["content"] for event in events if "content" in event and not event.get("partial")]
    return shop.story([Event(author="any", content=content) for content in contents])


class Session:
    def __init__(self, http, session_id, app="shop", user="ann"):
        self.http = http
        self.ids = {"app_name": app, "user_id": user, "session_id": session_id}
        self.path = f"/apps/{app}/users/{user}/sessions/{session_id}"

    def create(self):
        self.http.post(self.path.rpartition("/")[0], json={"session_id": self.ids["session_id"]}).raise_for_status()
        return self

    def request(self, message, key=None, route="/run_sse", **more):
        message = shop.text(message) if isinstance(message, str) else message
        body = self.ids | {"new_message": message.model_dump(mode="json", exclude_none=True)} | more
        return self.http.build_request(
            "POST", route, json=body, headers={} if key is None else {"Idempotency-Key": key}
        )

    def post(self, *args, **more):
        return self.http.send(self.request(*args, **more))

    def begin(self, *args, **more):
        """The response, whose body is yet to be read."""
        return self.http.send(self.request(*args, **more), stream=True)

    def send(self, *args, **more):
        return read(self.begin(*args, **more))

    def following(self, turn_id, after=None):
        headers = {"Last-Event-ID": after} if after else {}
        return self.http.build_request("GET", f"{self.path}/turns/{turn_id}/events", headers=headers)

    def follow(self, turn_id, after=None):
        return self.http.send(self.following(turn_id, after), stream=True)

    def cancel(self, turn_id):
        return self.http.post(f"{self.path}/turns/{turn_id}/cancel")

    def turns(self):
        return self.http.get(f"{self.path}/turns").raise_for_status().json()

    def statuses(self):
        return [turn["status"] for turn in self.turns()]

    def get(self):
        return self.http.get(self.path).raise_for_status().json()

    def story(self):
        return story(self.get()["events"])


def read(response):
    with contextlib.closing(response):
        return list(server_sent(response.raise_for_status().iter_lines()))
