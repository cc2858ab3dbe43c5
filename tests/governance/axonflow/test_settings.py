"""The constructor, and the MCP helper."""

import importlib.metadata
import inspect

import pytest

from kitaru_adk import KitaruUsageError
from kitaru_adk.governance import AxonFlow, axonflow_mcp_toolset
from tests.adk.shapes import mcp_server
from tests.governance.axonflow.calls import verdict

CLIENT = {"X-Axonflow-Client": f"kitaru-adk/{importlib.metadata.version('kitaru-adk')}"}
BASIC = "Basic bG9hbi1kZXNrOmV4YW1wbGUtc2VjcmV0"


def test_the_defaults_are_those_of_axonflows_own_plugin():
    defaults = {name: parameter.default for name, parameter in inspect.signature(AxonFlow).parameters.items()}
    expected = {
        "fail_open": True,
        "call_timeout_seconds": 5,
        "approval_poll_interval_seconds": 2,
        "approval_max_wait_seconds": 300,
        "breaker_failure_threshold": 5,
        "breaker_recovery_seconds": 30,
    }
    assert {name: defaults[name] for name in expected} == expected


async def test_the_environment_gives_what_the_arguments_do_not(platform, axonflow, closed_port, monkeypatch):
    monkeypatch.setenv("AXONFLOW_AGENT_URL", platform.url)
    await verdict(axonflow(None, None, None))
    monkeypatch.setenv("AXONFLOW_AGENT_URL", closed_port)
    monkeypatch.setenv("AXONFLOW_ENDPOINT", f"{platform.url}/\r\n")
    monkeypatch.setenv("AXONFLOW_CLIENT_ID", "loan-desk")
    monkeypatch.setenv("AXONFLOW_CLIENT_SECRET", "example-secret\n")
    await verdict(axonflow(None, None, None))
    sent = [(request.headers["X-Client-ID"], request.headers["Authorization"]) for request in platform.requests]
    assert sent == [("community", "Basic Y29tbXVuaXR5Og=="), ("loan-desk", BASIC)]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("endpoint", None),
        ("endpoint", "http://user:hidden@localhost"),
        ("client_id", "a\r\nb"),
        ("client_secret", b"hidden"),
        ("default_user_token", b"hidden"),
        ("fail_open", "false"),
        ("call_timeout_seconds", 0),
        ("approval_max_wait_seconds", None),
        ("breaker_recovery_seconds", float("nan")),
        ("breaker_failure_threshold", 0.5),
        ("tenant_id", ""),
        ("extra_context", {"when": object()}),
        ("argument_redactor", "mask"),
        ("pep_audience", "two words"),
        ("on_requires_redaction", "ignore"),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, value):
    with pytest.raises(KitaruUsageError, match=name) as caught:
        AxonFlow(**{"endpoint": "http://localhost", name: value})
    assert "hidden" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "headers"),
    [
        ({}, {}),
        ({"client_id": "loan-desk", "client_secret": "example-secret"}, {"Authorization": BASIC}),
        ({"client_id": "loan-desk", "bearer_token": "t"}, {"Authorization": "Bearer t"}),
        ({"extra_headers": {"x-axonflow-client": "other", "X-Team": "loans"}}, {"X-Team": "loans"}),
    ],
)
def test_the_toolsets_headers_always_name_the_installed_version(options, headers):
    parameters = axonflow_mcp_toolset("http://localhost:8080/", **options)._connection_params
    assert (parameters.url, parameters.headers) == ("http://localhost:8080/mcp/", headers | CLIENT)


@pytest.mark.parametrize("options", [{"endpoint": "localhost"}, {"bearer_token": "a\nb"}, {"extra_headers": ["a"]}])
def test_the_toolset_refuses_what_it_could_not_send(options):
    with pytest.raises(KitaruUsageError, match="axonflow_mcp_toolset"):
        axonflow_mcp_toolset(**{"endpoint": "http://localhost", **options})


async def test_the_toolset_lists_the_tools_of_a_real_server(platform):
    def serve(handler):
        body = mcp_server.reply(handler.request_body).encode() if "id" in (handler.request_body or ()) else b""
        head = b"HTTP/1.1 %d X\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        handler.wfile.write(head % (200 if body else 202, len(body)) + body)

    platform.on("/api/v1/mcp-server", serve)
    toolset = axonflow_mcp_toolset(platform.url, bearer_token="t", mcp_path="api/v1/mcp-server")
    try:
        assert [tool.name for tool in await toolset.get_tools()] == ["double"]
    finally:
        await toolset.close()
    assert {request.headers["Authorization"] for request in platform.requests} == {"Bearer t"}
