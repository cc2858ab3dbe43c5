"""The plugin under servers that are not ours, which are really killed: `adk api_server` and `to_a2a`."""

import asyncio
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from a2a import types as a2a
from a2a.client import A2AClientError, ClientConfig, create_client

from tests.cli.terminal import executions
from tests.serving import shop
from tests.serving.conftest import until
from tests.serving.servers import ours, stock_with_plugin, story
from tests.serving.shop import ONE_PURCHASE, bought, hold, release
from tests.serving.test_server import completed, held_in
from tests.support.processes import wait_until
from tests.workers.fleet import Worker

thorough = pytest.mark.thorough


@pytest.mark.costly
@pytest.mark.both_stores(on_request=True)
@pytest.mark.parametrize("comes", ["another", *(pytest.param(each, marks=thorough) for each in ("named", "unnamed"))])
def test_a_killed_stock_server_continues_the_turn_at_the_next_request(serve, ledger, comes):
    server = serve(stock_with_plugin)
    session = server.session().create()
    name = {"custom_metadata": {"request_id": "r1"}} if comes == "named" else {}
    hold("ship")
    with contextlib.closing(session.begin("buy tea", **name)):
        wait_until(lambda: ledger.counts["ship"])
        server.kill()
    release("ship")
    server.start()
    if comes != "another":
        assert story(session.send("buy tea", **name)) == bought("tea")
    assert story(session.send("hi")) == ["You said hi"]
    assert session.story() == ["buy tea", *bought("tea"), "hi", "You said hi"]
    assert ledger.counts == {"model": 4, "charge": 1, "ship": 2}


@thorough
@pytest.mark.parametrize("route", ["/run", "/run_sse"])
def test_a_turn_outlives_its_client_on_a_stock_server(serve, client, ledger, route):
    session = serve(stock_with_plugin).session().create()
    session.send("hi")
    hold("charge")
    session.http.timeout = 1
    with pytest.raises(httpx.ReadTimeout):
        session.post("buy tea", route=route)
    session.http.timeout = 60
    wait_until(lambda: ledger.counts["charge"])
    release("charge")
    wait_until(lambda: completed(client))
    assert session.story()[2:] == ["buy tea", *bought("tea")]


@thorough
def test_a_worker_recovers_a_stock_servers_turn_into_its_session_service(serve, client, ledger):
    server = serve(stock_with_plugin, "--session_service_uri", "sqlite:///sessions.db")
    held_in("ship", ledger, server.session().create())
    server.kill()
    release("ship")
    worker = Worker(["agents"], Path("worker.log"))
    try:
        wait_until(lambda: completed(client))
    finally:
        worker.kill()
    assert server.start().session().story() == ["buy tea", *bought("tea")]
    assert ledger.counts["charge"] == 1


MAIN = """
from google.adk.apps import App
from google.adk.runners import Runner
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from kitaru_adk import Durable
from tests.serving import shop

app = App(name="shop", root_agent=shop.agent(), plugins=[Durable()])
runner = Runner(app=app, session_service=SqliteSessionService("sessions.db"))
"""


def to_a2a(port):
    import uvicorn
    from google.adk.a2a.utils.agent_to_a2a import to_a2a

    Path("main.py").write_text(MAIN)
    exec(MAIN, names := {})
    uvicorn.run(to_a2a(names["app"].root_agent, host="127.0.0.1", port=port, runner=names["runner"]), port=port)


def with_a_card(program):
    def run(port):
        interface = {"url": f"http://127.0.0.1:{port}/a2a/shop", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        card = {"name": "shop", "description": "A shop", "version": "1", "supportedInterfaces": [interface]}
        Path("agents/shop/agent.json").write_text(json.dumps(card | {"capabilities": {"streaming": True}}))
        program(port, "--a2a")

    return run


A2A_SERVERS = {
    "to_a2a": (to_a2a, ""),
    "stock": (with_a_card(stock_with_plugin), "/a2a/shop"),
    "ours": (with_a_card(ours), "/a2a/shop"),
}


@contextlib.asynccontextmanager
async def connected(url):
    async with httpx.AsyncClient(timeout=60, trust_env=False) as http:
        yield await create_client(url, ClientConfig(httpx_client=http))


async def ask(url, message_id, text, answers=None):
    """All that the server answers."""
    answers = [] if answers is None else answers
    message = a2a.Message(message_id=message_id, context_id="c1", role=a2a.Role.ROLE_USER, parts=[a2a.Part(text=text)])
    async with connected(url) as remote:
        async for answer in remote.send_message(a2a.SendMessageRequest(message=message)):
            answers.append(answer)
    return "".join(map(str, answers))


@pytest.mark.costly
@pytest.mark.parametrize(
    "kind", ["to_a2a", pytest.param("stock", marks=thorough), pytest.param("ours", marks=thorough)]
)
def test_an_a2a_message_runs_once_across_a_kill(serve, client, ledger, kind):
    program, path = A2A_SERVERS[kind]
    server = serve(program)

    async def until_killed():
        asking = asyncio.create_task(ask(server.url + path, "m1", "buy tea"))
        await until(lambda: ledger.counts["ship"])
        server.kill()
        with pytest.raises(A2AClientError):
            await asking

    hold("ship")
    asyncio.run(until_killed())
    release("ship")
    server.start()
    for _ in range(2):
        answer = asyncio.run(ask(server.url + path, "m1", "buy tea"))
        assert "TASK_STATE_COMPLETED" in answer and "shipped" in answer
    assert ledger.counts == ONE_PURCHASE | {"ship": 2}
    assert "TASK_STATE_FAILED" in asyncio.run(ask(server.url + path, "m1", "buy jam"))
    assert "You said hi" in asyncio.run(ask(server.url + path, "m2", "hi"))
    assert len(client.executions.list()) == 2


@thorough
def test_cancelling_an_a2a_task_cancels_its_turn(serve, client, ledger):
    server = serve(with_a_card(ours))
    url, answers = server.url + "/a2a/shop", []

    async def cancel():
        asking = asyncio.create_task(ask(url, "m1", "hello", answers))
        await until(lambda: ledger.counts["model"] and answers)
        async with connected(url) as remote:
            await remote.cancel_task(a2a.CancelTaskRequest(id=answers[0].task.id))
        await asking

    hold("model")
    asyncio.run(cancel())
    wait_until(lambda: client.executions.latest().status == "cancelled")


@thorough
def test_a_turn_of_no_agent_folder_is_retried_with_its_code(serve, client, ledger):
    server = serve(to_a2a)
    Path("ship.fails").touch()
    assert "TASK_STATE_FAILED" in asyncio.run(ask(server.url, "m1", "buy tea"))
    Path("ship.fails").unlink()
    turn = client.executions.latest().exec_id
    assert "--code" in executions("retry", turn).err
    assert executions("retry", turn, "--code", "main.py").code == 0
    assert "TASK_STATE_COMPLETED" in asyncio.run(ask(server.url, "m1", "buy tea"))
    assert ledger.counts == shop.ONE_PURCHASE | {"ship": 2}


@pytest.mark.costly
def test_a_crashed_turn_of_no_agent_folder_is_recovered_with_its_code(serve, client, ledger):
    server = serve(to_a2a)
    hold("ship")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, ask(server.url, "m1", "buy tea"))
        wait_until(lambda: ledger.counts["ship"])
        server.kill()
    shop.release("ship")
    assert "--code" in executions("recover").err
    assert executions("recover", "--code", "main.py").code == 0
    assert client.executions.latest().status == "completed"
    assert ledger.counts == shop.ONE_PURCHASE | {"ship": 2}
