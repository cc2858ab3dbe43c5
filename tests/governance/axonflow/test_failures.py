"""The failure table and the breaker, on real sockets."""

import asyncio
import socket
import time

import httpx
import pytest

from tests.governance.axonflow.calls import TOOL, all_three, context, verdict
from tests.governance.axonflow.platform import (
    HALF_AN_ANSWER,
    INPUT,
    OUTPUT,
    PRE_CHECK,
    USUAL,
    closing_after,
    hang,
    reset_after,
    trickle,
)
from tests.support.processes import in_child, wait_until

YES = {"allowed": True, "approved": True}
ANSWERS = {
    **{str(status): (status, YES) for status in (302, 401, 402, 403, 404, 429, 500, 502, 503)},
    "html": (200, b"<html>Sign in</html>"),
    "empty": (200, b""),
    "a list": [True],
    "no verdict": {},
    "a verdict in quotes": {"allowed": "true", "approved": "true"},
    "cut off": closing_after(HALF_AN_ANSWER),
    "closed with no reply": closing_after(b""),
    "not http": closing_after(b"SSH-2.0-OpenSSH_9.6\r\n\r\n"),
    "bad gzip": closing_after(b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: 2\r\n\r\n{}"),
}
SILENCES = {"reset": reset_after(b""), "reset mid-answer": reset_after(HALF_AN_ANSWER), "hang": hang, "slow": trickle}
RESET = SILENCES["reset"]


def on_checks(platform, reply):
    for path in (PRE_CHECK, INPUT, OUTPUT):
        platform.on(path, reply)


async def assert_denies(decider, cause="the check failed"):
    model, tool, result = decisions = await all_three(decider)
    assert [(each.verdict, each.replacement) for each in decisions] == [("deny", None)] * 3
    assert model.reason.startswith("[AxonFlow policy denial] ")
    assert tool.reason.startswith("[AxonFlow] ") and result.reason.startswith("[AxonFlow] ")
    assert all(cause in each.reason for each in decisions)


async def assert_follows_fail_open(make, caplog, cause):
    assert [each.verdict for each in await all_three(make())] == ["allow"] * 3
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    for warning, subject in zip(warnings, ("model 'scripted'", "tool 'lookup'", "result of 'lookup'"), strict=True):
        assert subject in warning and cause in warning
    await assert_denies(make(fail_open=False), "no answer")


@pytest.mark.parametrize("name", ANSWERS)
async def test_any_answer_but_an_allow_denies_and_never_opens_the_breaker(platform, axonflow, name):
    on_checks(platform, ANSWERS[name])
    await assert_denies(axonflow(fail_open=True, breaker_failure_threshold=1))
    assert len(platform.requests) == 3


@pytest.mark.parametrize(
    "url", ["localhost:8080", "ftp://localhost", "http://", "http://[::1", "http://localhost:99999"]
)
async def test_a_malformed_url_denies(axonflow, url):
    await assert_denies(axonflow(url), "is malformed")


async def test_a_refusing_proxy_denies(platform, axonflow, closed_port, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", platform.url)
    await assert_denies(axonflow(closed_port.replace("http:", "https:")), "a proxy refused")
    assert {request.method for request in platform.requests} == {"CONNECT"}


async def test_a_missing_certificate_file_does_not_pass_for_an_outage(axonflow, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "missing.pem")
    await assert_denies(axonflow(), "SSL_CERT_FILE")


@pytest.mark.parametrize("name", SILENCES)
async def test_silence_follows_fail_open(platform, axonflow, caplog, name):
    on_checks(platform, SILENCES[name])
    timeout, cause = (5, "ReadError") if "reset" in name else (0.04, "timed out after 0.04 s")
    await assert_follows_fail_open(lambda **more: axonflow(call_timeout_seconds=timeout, **more), caplog, cause)


async def test_a_refused_connection_follows_fail_open(axonflow, closed_port, caplog):
    await assert_follows_fail_open(lambda **more: axonflow(closed_port, **more), caplog, "ConnectError")


async def test_a_failed_tls_handshake_follows_fail_open(axonflow, caplog):
    async def speak_plainly(reader, writer):
        await reader.read(1)
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(speak_plainly, "127.0.0.1", 0) as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        await assert_follows_fail_open(lambda **more: axonflow(url, **more), caplog, "SSL")


async def test_an_unknown_name_follows_fail_open(axonflow, caplog, monkeypatch):
    def resolve(*arguments, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    await assert_follows_fail_open(lambda **more: axonflow("http://axonflow.invalid", **more), caplog, "not known")


async def test_the_breaker_opens_after_five_silences_in_a_row(platform, axonflow, caplog):
    platform.on(INPUT, *[RESET] * 4, (500, {}), RESET)
    decider = axonflow()
    assert [await verdict(decider) for _ in range(12)] == ["allow"] * 4 + ["deny"] + ["allow"] * 7
    assert len(platform.requests) == 10
    assert caplog.text.count("the breaker is open") == 2


async def test_the_breaker_admits_one_probe_whose_answer_closes_it(platform, axonflow):
    platform.on(INPUT, RESET, hang, USUAL[INPUT])
    decider = axonflow(fail_open=False, breaker_failure_threshold=1, breaker_recovery_seconds=0.02)
    await verdict(decider)
    await asyncio.sleep(0.03)
    probe = asyncio.create_task(verdict(decider))
    await asyncio.to_thread(wait_until, lambda: len(platform.requests) == 2)
    others = await asyncio.gather(*(decider.decide(TOOL, context()) for _ in range(10)))
    assert all("the breaker is open" in each.reason for each in others)

    probe.cancel()  # which is no silence, and leaves room for another probe
    while await verdict(decider) == "deny":
        assert len(platform.requests) == 2
    assert await asyncio.gather(*(verdict(decider) for _ in range(5))) == ["allow"] * 5


async def test_cancellations_never_open_the_breaker(platform, axonflow):
    platform.on(INPUT, hang, USUAL[INPUT])
    decider = axonflow(fail_open=False, breaker_failure_threshold=1)
    waiting = asyncio.create_task(verdict(decider))
    await asyncio.to_thread(wait_until, lambda: platform.requests)
    waiting.cancel()
    await asyncio.wait([waiting])
    assert [await verdict(decider) for _ in range(3)] == ["allow"] * 3


def test_one_connection_serves_every_event_loop_but_no_fork(platform, axonflow, monkeypatch):
    decider = axonflow(fail_open=False)

    def ask():
        return asyncio.run(verdict(decider))

    assert ask() == "allow"
    monkeypatch.setattr(httpx, "create_ssl_context", None)  # it is not needed again
    assert [ask(), in_child(ask), ask()] == ["allow"] * 3
    first, second, forked, _ = [request.port for request in platform.requests]
    assert first == second != forked


async def test_a_connection_that_has_been_idle_for_a_second_is_not_used(platform, axonflow, monkeypatch):
    decider, monotonic = axonflow(), time.monotonic
    await verdict(decider)
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 1.1)
    await verdict(decider)
    assert len({request.port for request in platform.requests}) == 2
