"""`kitaru-adk serve` in real processes, which are really killed."""

import contextlib
import itertools
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kitaru_adk.runtime.engine.tries import backoff
from tests.cli.terminal import cli, executions
from tests.serving import shop
from tests.serving.servers import ours, read, server_sent, story
from tests.serving.shop import ONE_PURCHASE, bought, hold, release
from tests.support.processes import KILLED, wait_until

thorough = pytest.mark.thorough
both_stores = pytest.mark.both_stores(on_request=True)


def app_with(plugins, name="shop"):
    imports = "from google.adk.apps import App\nimport kitaru_adk.governance\n"
    shop.write_folder(name=name, more=f"{imports}app = App(name={name!r}, root_agent=root_agent, plugins=[{plugins}])")


def held_in(tool, ledger, session, message="buy tea", key=None):
    """A response whose turn stands still in this call."""
    hold(tool)
    before = ledger.counts[tool]
    response = session.begin(message, key)
    wait_until(lambda: ledger.counts[tool] > before)
    return response


def completed(client):
    return {execution.status for execution in client.executions.list()} == {"completed"}


def answer(client, exec_id):
    [wait] = client.executions.pending_waits(exec_id)
    client.executions.input(exec_id, wait=wait.wait_id, value=True, by="boss")


@pytest.mark.costly
@both_stores
def test_a_killed_turn_goes_on_with_no_client_and_its_reader_misses_nothing(serve, client, ledger):
    server = serve()
    session = server.session().create()
    response = held_in("ship", ledger, session, key="k1")
    turn, before = response.headers["Turn-Id"], list(itertools.islice(server_sent(response.iter_lines()), 2))
    server.kill()
    release("ship")
    server.start()
    wait_until(lambda: completed(client))
    assert ledger.counts == ONE_PURCHASE | {"ship": 2}  # it was in flight
    events = before + read(session.follow(turn, after=before[-1]["cursor"]))
    assert story(events) == bought("tea")
    assert [event["cursor"] for event in events] == [event["id"] for event in events]
    assert session.send("buy tea", "k1") == events
    assert session.story() == ["buy tea", *bought("tea")]
    assert [(each["id"], each["status"]) for each in session.turns()] == [(turn, "completed")]


@pytest.mark.costly
@both_stores
def test_a_key_names_one_message_of_one_session_and_bad_input_starts_nothing(serve, client, ledger):
    server = serve(ours, "--allow_origins", "http://front.test")
    session, other = server.session().create(), server.session("s2").create()
    events = session.send("buy tea", "k1", streaming=True)
    assert {bool(event.get("partial")) for event in events} == {True, False}
    assert all((event["cursor"] is None) == bool(event.get("partial")) for event in events)
    again = session.post("buy tea", "k1", "/run")
    assert [event["id"] for event in again.json()] == [event["cursor"] for event in events if event["cursor"]]
    assert ledger.counts == ONE_PURCHASE
    turn, missing = again.headers["Turn-Id"], server.session("missing")
    server.http.headers["Origin"] = "http://front.test"
    for route in ("/run", "/run_sse"):
        refused = session.post("buy jam", "k1", route)
        assert (refused.status_code, refused.headers["Access-Control-Allow-Origin"]) == (409, "http://front.test")
        assert "another message" in refused.json()["detail"]
        assert session.post("hi", "", route).status_code == 400
        assert missing.post("hi", "k2", route).status_code == 404
        assert server.session(app="absent").post("hi", "k2", route).status_code == 404
        assert server.http.post(route, json={"app_name": "shop"}).status_code == 422
    assert "error" in session.send(shop.confirmation("no-such-call"))[0]
    for stranger in (other, server.session(user="bob"), server.session(app="absent")):
        assert stranger.follow(turn).status_code == stranger.cancel(turn).status_code == 404
    assert session.follow("%00").status_code == server.http.get(f"{missing.path}/turns").status_code == 404
    assert session.follow(turn, after="unknown").status_code == 400
    assert session.cancel(turn).json()["status"] == "completed"
    assert (other.turns(), len(client.executions.list())) == ([], 1)
    assert story(other.send("buy jam", "k1")) == bought("jam")
    server.http.headers["Origin"] = "http://elsewhere.test"
    assert session.cancel(turn).status_code == 403


@pytest.mark.costly
@both_stores
@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=thorough)])
def test_cancel_aborts_a_model_call_and_lets_a_tool_finish_before_the_next_message(serve, ledger, replicas):
    servers = [serve() for _ in range(replicas)]
    session, elsewhere = servers[0].session().create(), servers[-1].session()
    thinking = held_in("model", ledger, session, "hello")
    assert elsewhere.cancel(thinking.headers["Turn-Id"]).json()["status"] == "cancelled"
    [notice] = read(thinking)
    assert (notice["errorCode"], notice["cursor"]) == ("INVOCATION_ABORTED", None)
    release("model")
    charging = held_in("charge", ledger, session)
    assert elsewhere.cancel(charging.headers["Turn-Id"]).json()["status"] == "cancelled"
    following = elsewhere.begin("hi")
    release("charge")
    assert story(read(following)) == ["You said hi"]
    assert session.story() == ["hello", "buy tea", "call charge", "result charge", "hi", "You said hi"]
    assert session.get()["state"]["charged"] == ["tea"]
    assert session.statuses() == ["cancelled", "cancelled", "completed"]


@pytest.mark.costly
@both_stores
def test_sigterm_hands_a_turn_back_after_its_call_in_flight(serve, client, ledger):
    server = serve()
    session = server.session().create()
    streaming = held_in("charge", ledger, session, key="k1")
    with ThreadPoolExecutor() as pool:
        queued = pool.submit(session.post, "hi", "k2", "/run")
        wait_until(lambda: len(session.turns()) == 2)
        server.terminate()
        assert queued.result().status_code == 503
    release("charge")
    assert "Send the same request again" in read(streaming)[-1]["error"]
    assert server.exit_code() == 0
    assert [execution.status for execution in client.executions.list()] == ["queued", "queued"]
    assert "Traceback" not in server.log.read_text()
    assert ledger.counts == {"model": 1, "charge": 1}
    server.start()
    wait_until(lambda: completed(client))
    assert session.story() == ["buy tea", *bought("tea"), "hi", "You said hi"]
    assert ledger.counts == ONE_PURCHASE | {"model": 4}


@thorough
def test_a_second_signal_ends_the_server_at_once(serve, ledger):
    server = serve()
    with contextlib.closing(held_in("charge", ledger, server.session().create())):
        server.terminate()
        wait_until(lambda: "Shutting down" in server.log.read_text())
        server.terminate()
        assert server.exit_code() == KILLED


@thorough
@pytest.mark.both_stores(every_case=True)
def test_a_replica_takes_over_and_its_reader_never_notices(serve, ledger):
    first, second = serve(), serve()
    response = held_in("ship", ledger, first.session().create())
    following = second.session().follow(response.headers["Turn-Id"])
    first.kill()
    release("ship")
    assert story(read(following)) == bought("tea")
    assert ledger.counts == ONE_PURCHASE | {"ship": 2}


@thorough
@both_stores
def test_a_turn_whose_client_has_left_goes_on_and_is_handed_back_too(serve, client, ledger):
    server = serve()
    session = server.session().create()
    held_in("charge", ledger, session).close()
    hold("ship")
    release("charge")
    wait_until(lambda: ledger.counts["ship"])
    assert session.story() == ["buy tea", "call charge", "result charge"]
    server.terminate()
    wait_until(lambda: "Waiting for application shutdown" in server.log.read_text())
    release("ship")
    assert server.exit_code() == 0
    assert client.executions.latest().status == "queued"
    server.start()
    wait_until(lambda: completed(client))
    assert ledger.counts == ONE_PURCHASE


@thorough
@both_stores
def test_answered_waits_go_on_with_no_client_also_after_a_restart(serve, client, ledger):
    Path("policy.yaml").write_text("rules: [{id: shipping, tool: ship, action: ask}]")
    app_with("kitaru_adk.governance.Governance('policy.yaml')")
    server = serve()
    session = server.session().create()
    assert session.send("buy tea")[-1]["customMetadata"]["kitaru_adk"]["status"] == "waiting"
    assert story(session.send("refund jam"))[1] == "call adk_request_confirmation"
    by_policy, by_tool = (turn["id"] for turn in session.turns())
    answer(client, by_tool)
    wait_until(lambda: session.statuses() == ["waiting", "completed"])
    server.restart()
    answer(client, by_policy)
    wait_until(lambda: completed(client))
    assert [ledger.counts[name] for name in ("charge", "ship", "refund")] == [1, 1, 1]


@thorough
def test_an_app_with_a_store_of_its_own_goes_on_retrying_after_a_restart(serve, ledger):
    policy = "kitaru_adk.ADKCallCheckpointPolicy(tool_checkpoint_config={'retries': 20})"
    app_with(f"kitaru_adk.Durable(store='own.db', call_checkpoint_policy={policy})")
    Path("ship.fails").touch()
    server = serve()
    session = server.session().create()
    response = session.begin("buy tea")
    wait_until(lambda: ledger.counts["ship"])
    server.kill()
    response.close()
    Path("ship.fails").unlink()
    server.start()
    wait_until(lambda: ledger.counts["model"] == 3)
    wait_until(lambda: session.story() == ["buy tea", *bought("tea")])
    assert ledger.counts["charge"] == 1
    assert not Path("store.db").exists()


@thorough
@both_stores
def test_a_turn_that_fails_in_recovery_frees_the_session_and_the_command_line_retries_it(serve, client, ledger):
    server = serve(ours, "--session_service_uri", "sqlite:///sessions.db")
    session = server.session().create()
    turn = held_in("ship", ledger, session).headers["Turn-Id"]
    server.kill()
    release("ship")
    Path("ship.fails").touch()
    server.start()
    assert story(session.send("hi")) == ["You said hi"]
    assert read(session.follow(turn))[-1]["error"] == "ConnectionError: ship is down"
    server.kill()
    Path("ship.fails").unlink()
    assert executions("retry", turn).code == 0
    assert executions("replay", turn, "-o", "json").json["item"]["status"] == "completed"
    assert executions("export", turn, "--to", "turn.jsonl.gz").code == 0
    assert (ledger.counts["charge"], ledger.counts["ship"]) == (1, 3)
    assert server.start().session().story()[-1] == bought("tea")[-1]


@thorough
@both_stores
def test_of_two_replicas_that_reject_one_takes_the_message(serve, client):
    app_with("kitaru_adk.Durable(on_busy='reject')")
    servers = serve(), serve()
    hold("model")
    with ThreadPoolExecutor() as pool:
        for number in range(10):
            servers[0].session(f"s{number}").create()
            sessions = [server.session(f"s{number}") for server in servers]
            responses = list(pool.map(lambda session: session.begin("hi"), sessions))
            assert sorted(response.status_code for response in responses) == [200, 409]
            assert sessions[0].statuses() == ["running"]


@thorough
@pytest.mark.parametrize("how", ["rewind", "delete"])
def test_a_session_that_is_rewound_or_deleted_after_a_restart_has_its_question_withdrawn(serve, client, how):
    server = serve()
    session = server.session().create()
    invocation = session.send("refund tea")[0]["invocationId"]
    server.restart()
    if how == "delete":
        ended = server.http.delete(session.path)
    else:
        ended = server.http.post(f"{session.path}/rewind", json={"rewind_before_invocation_id": invocation})
        if ended.status_code == 404 and ended.json() == {"detail": "Not Found"}:
            pytest.skip("this ADK's server has no route for rewinding")
    assert ended.is_success
    execution = client.executions.latest()
    assert (execution.status, client.executions.pending_waits(execution.exec_id)) == ("cancelled", [])


OVERLOADED = """
import httpx
from google.genai import errors
from kitaru_adk.testing import ScriptedModel
async def reply(request):
    if shop.Ledger().note("request") == 2:
        return errors.ClientError(429, {"error": {"code": 429}}, httpx.Response(429, headers={"Retry-After": "3"}))
    return await shop.reply(request)
root_agent.model = ScriptedModel(reply)
"""


@thorough
@both_stores
def test_a_retry_that_falls_due_after_a_restart_is_made_with_no_client(serve, client, ledger, monkeypatch):
    monkeypatch.setattr(backoff, "PATIENCE_SECONDS", 0)
    shop.write_folder(more=OVERLOADED)
    server = serve()
    session = server.session().create()
    assert story(session.send("buy tea"))[-1] == "This has to wait for a while, and goes on later."
    server.restart()
    wait_until(lambda: completed(client))
    assert session.story() == ["buy tea", *bought("tea")]
    assert ledger.counts == ONE_PURCHASE | {"request": 4}


SAVING = """
from google.genai import types
async def ship(item: str, tool_context):
    await tool_context.save_artifact("label.txt", types.Part(text=item))
    return {"shipped": item}
root_agent.tools[1] = ship
"""


@thorough
def test_an_event_with_an_artifact_has_its_id_on_its_second_half(serve):
    shop.write_folder(more=SAVING)
    session = serve().session().create()
    events = session.send("buy tea")
    assert [event["cursor"] is None for event in events] == [False, False, False, True, False, False]
    assert read(session.follow(session.turns()[0]["id"])) == events


@thorough
def test_apps_share_a_process_and_none_is_loaded_or_moved_for_another(serve, client, ledger):
    shop.write_folder(name="idle", more="shop.Ledger().note('idle was loaded')")
    shop.write_folder(name="broken", more="from kitaru_adk import Durable\nraise RuntimeError('no')")
    (shop.write_folder(name="other") / ".env").write_text("KITARU_ADK_STORE=elsewhere.db")
    shop.write_folder()
    server = serve(ours, "--url_prefix", "/adk")
    for app in ("other", "shop"):
        assert story(server.session(app=app).create().send("hi", "k1")) == ["You said hi"]
    assert server.session().post("ho", "k1", "/adk/run").status_code == 409
    assert [execution.flow_name for execution in client.executions.list()] == ["served:shop", "served:other"]
    assert ledger.counts == {"model": 2}
    wait_until(lambda: "App 'broken' does not load" in server.log.read_text())


def test_the_command_explains_what_it_cannot_serve():
    shop.write_folder()
    assert "does not exist" in cli("serve", "absent").err
    unknown = cli("serve", "agents", "--artifact_service_uri", "nothing://here")
    assert (unknown.code, "nothing://here" in unknown.err) == (2, True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run = cli("serve", "agents", "--port", taken.getsockname()[1], "-o", "json")
    assert run.code == 1
    assert "could not start on 127.0.0.1:" in run.json["error"]["message"]
