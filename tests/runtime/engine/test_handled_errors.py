"""A handler sees on a later attempt what it saw on the first."""

import asyncio
import gzip
import http.server
import logging
import re
import subprocess
import threading
import urllib.request
from pathlib import Path

import aiohttp
import httpx
import pydantic
import pytest
import requests
from google.genai import errors as genai_errors

import kitaru_adk
from kitaru_adk import KitaruClient, KitaruExecutionError, KitaruStateError, checkpoint, configure, flow, wait
from kitaru_adk.runtime.failures.logs import LOGGERS
from tests.support.leaks import places_holding
from tests.support.processes import in_child
from tests.support.servers import free_port

KEY = "AIza/marker-of-errors+="
TOKEN = "ya29-header-marker-0123"
HEADERS = {"Authorization": f"Bearer {TOKEN}"}


class Busy(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = gzip.compress(f'{{"error": {{"status": "BUSY"}}, "you": "{self.headers["Authorization"]}"}}'.encode())
        self.send_response(429, "Slow Down")
        for header in {"Retry-After": "7", "Content-Encoding": "gzip", "Content-Length": str(len(body))}.items():
            self.send_header(*header)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def url():
    with http.server.HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/geo"
        server.shutdown()


def seen_twice(fail, look):
    """What a handler sees when the call fails, and in another process when it is restored."""
    ran = []

    @checkpoint(name="fail")
    def recorded():
        ran.append(True)
        fail()

    @flow(name="handles")
    def handles():
        try:
            recorded()
        except Exception as error:
            seen.append([type(error).__name__, str(error), look(error)])
        wait(name="go")

    def attempt(is_first):
        if not is_first:
            KitaruClient().executions.input("x", wait="go", value=True)
        handles.with_options(exec_id="x").run()
        assert len(ran) == is_first
        return seen[-1]

    seen = []
    return in_child(attempt, True), in_child(attempt, False)


def response_of(error):
    response = error.response
    sent = response.request.method, str(response.request.url), response.request.headers["authorization"]
    return [repr(response), bool(response), response.headers["retry-after"], response.json(), str(response.url), sent]


def with_httpx(url):
    httpx.get(url, headers=HEADERS, trust_env=False).raise_for_status()


def with_requests(url):
    session = requests.Session()
    session.trust_env = False
    session.get(url, headers=HEADERS).raise_for_status()


def with_genai(url):
    genai_errors.APIError.raise_for_response(httpx.get(url, headers=HEADERS, trust_env=False))


def with_aiohttp(url, *, as_genai=False):
    async def get():
        async with aiohttp.ClientSession() as session, session.get(url, headers=HEADERS) as response:
            await genai_errors.APIError.raise_for_async_response(response) if as_genai else response.raise_for_status()

    asyncio.run(get())


CLIENTS = {
    "httpx": (with_httpx, lambda e: [*response_of(e), e.response.reason_phrase, str(e.request.url)]),
    "requests": (with_requests, lambda e: [*response_of(e), e.response.reason, e.request.url]),
    "genai": (with_genai, lambda e: [*response_of(e), e.code, e.status]),
    "aiohttp": (with_aiohttp, lambda e: [e.status, e.headers["retry-after"], dict(e.request_info.headers)]),
    "genai on aiohttp": (
        lambda url: with_aiohttp(url, as_genai=True),
        lambda e: [e.response.status, e.response.headers["retry-after"], asyncio.run(e.response.json())],
    ),
    "urllib": (
        lambda url: urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url),
        lambda e: [e.code, e.reason, e.headers["retry-after"]],
    ),
}


@pytest.mark.thorough(but=2)
@pytest.mark.parametrize("client_name", CLIENTS)
def test_an_http_error_comes_back_whole_and_its_credentials_are_not_stored(client_name, url):
    fail, look = CLIENTS[client_name]
    first, again = seen_twice(lambda: fail(url), look)
    assert again == first
    KitaruClient().executions.export("x", to="x.gz")
    assert places_holding(TOKEN) == []


@pytest.mark.costly
@pytest.mark.parametrize("store", ["postgres"], indirect=True)
def test_with_no_key_a_handler_sees_all_but_the_secrets(url, monkeypatch):
    monkeypatch.delenv("KITARU_ADK_KEY")
    first, again = seen_twice(lambda: with_httpx(url), lambda e: [e.response.status_code, e.response.text])
    assert TOKEN in str(first)
    assert str(again) == str(first).replace(TOKEN, "<secret>")
    assert places_holding(TOKEN) == []


def chain_of(error):
    links = []
    while error is not None:
        links.append([type(error).__name__, str(error), error.__suppress_context__, getattr(error, "errno", None)])
        error = error.__cause__ or error.__context__
    return links


@pytest.mark.parametrize("get", [with_httpx, with_requests, with_aiohttp])
def test_the_chain_of_causes_comes_back(get):
    closed = f"http://127.0.0.1:{free_port()}"
    first, again = seen_twice(lambda: get(closed), chain_of)
    assert first[2][-1][0] == "ConnectionRefusedError"
    assert again == first


class Stock(pydantic.BaseModel):
    count: pydantic.PositiveInt
    name: str

    @pydantic.field_validator("name")
    @classmethod
    def known(cls, name):
        raise ValueError("is unknown")


class Slotted(Exception):
    __slots__ = ("code",)

    def __init__(self, code):
        self.code = code


def circular():
    first, second = KeyError("a"), ValueError("b")
    first.other, second.other = second, first
    raise first from second


def slotted():
    raise Slotted(7)


@pytest.mark.thorough(but=2)
@pytest.mark.parametrize(
    ("fail", "look"),
    [
        (lambda: Stock(count=0, name="x"), lambda error: repr(error.errors())),
        (lambda: __import__("not_a_module"), lambda error: error.name),
        (lambda: subprocess.run(["false"], check=True), lambda error: error.returncode),
        (circular, lambda error: [error.other is error.__cause__, error.other.other is error]),
        (slotted, lambda error: error.code),
    ],
)
def test_other_errors_come_back_with_what_they_held(fail, look):
    first, again = seen_twice(fail, look)
    assert again == first


def test_what_cannot_be_restored_prints_as_it_did_and_refuses_to_be_used():
    def fail():
        error = RuntimeError("stuck")
        error.lock = threading.Lock()
        raise error

    def look(error):
        try:
            return repr(error.lock), error.lock.locked()
        except KitaruStateError as refusal:
            return repr(error.lock), str(refusal)

    (*_, first), (*_, again) = seen_twice(fail, look)
    assert again[0] == first[0]
    assert "the lock that it held could not be stored, so it has no 'locked'" in again[1]


def test_a_declared_secret_that_an_error_quotes_is_in_no_file_listing_or_log(url, client, caplog):
    configure(secret_state_keys=["api_key"])

    @checkpoint
    def geocode(quoted_under_another_name):
        httpx.get(url, params={"k": quoted_under_another_name}, trust_env=False).raise_for_status()

    @flow
    def job(api_key):
        geocode(api_key)

    with pytest.raises(KitaruExecutionError, match="k=<secret>") as caught:
        job.with_options(exec_id="x").run(KEY).get()
    client.executions.export("x", to="x.gz")
    ours = [record.getMessage() for record in caplog.records if record.name == "kitaru_adk"]
    Path("shown.txt").write_text(repr([caught.value, client.executions.get("x").failure, ours]))

    assert any("k=<secret>" in line for line in ours)
    assert places_holding("marker-of-errors") == []
    assert KitaruClient(store="other.db").executions.import_("x.gz").failure.message.count("k=<secret>") == 1


def test_a_logged_traceback_holds_no_credential(url, caplog):
    try:
        with_genai(url)
    except genai_errors.APIError:
        logging.getLogger("kitaru_adk.worker").exception("It failed.")
    assert "ClientError" in caplog.text
    assert TOKEN not in caplog.text


def test_every_logger_of_the_library_hides_secrets():
    root = Path(kitaru_adk.__file__).parent
    for path in root.rglob("*.py"):
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        for name in re.findall(r'getLogger\((?:"(kitaru_adk[\w.]*)"|__name__)\)', path.read_text()):
            assert (name or module) in LOGGERS
