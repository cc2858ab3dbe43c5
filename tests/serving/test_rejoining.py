"""What a front end needs in order to come back to a turn, after a broken stream or a failure."""

from pathlib import Path

import pytest
from fastapi.responses import JSONResponse
from fastapi.testclient import TestClient

from kitaru_adk.serving import get_fast_api_app
from kitaru_adk.store import open_store
from tests.cli.terminal import cli, executions
from tests.serving import shop
from tests.serving.servers import Session, read, server_sent, story
from tests.serving.shop import ONE_PURCHASE, bought, hold, release
from tests.support.processes import wait_until


def reconnect(session, key, after):
    request = session.request("buy tea", key)
    request.headers["Last-Event-ID"] = after
    return session.http.send(request, stream=True)


@pytest.mark.parametrize("key", ["k1", pytest.param(None, marks=pytest.mark.thorough)])
def test_a_request_that_is_sent_again_goes_on_after_its_last_event_id(serve, ledger, key):
    server = serve()
    session = server.session().create()
    hold("charge")
    response = session.begin("buy tea", key)
    first = next(server_sent(response.iter_lines()))
    response.close()
    wait_until(lambda: "Client disconnected. The turn of session s1 goes on." in server.log.read_text())
    store = open_store(None)
    wait_until(lambda: store.executions.get(response.headers["Turn-Id"]).is_unread)
    refused = reconnect(session, key, "unknown")
    assert (refused.status_code, b"no event 'unknown'" in refused.read()) == (400, True)
    rest = reconnect(session, key, first["cursor"])
    release("charge")
    assert story([first, *read(rest)]) == bought("tea")
    for other_key in ("k2", None):
        refused = reconnect(session, other_key, first["cursor"])
        assert (refused.status_code, b"no turn for it to rejoin" in refused.read()) == (400, True)
    assert (session.statuses(), ledger.counts) == (["completed"], ONE_PURCHASE)
    assert "Aborting" not in server.log.read_text()
    assert "Traceback" not in server.log.read_text()


@pytest.mark.costly
def test_a_failed_run_names_its_turn_and_a_stream_goes_on_after_the_retry(serve, ledger):
    session = serve().session().create()
    Path("ship.fails").touch()
    *_, last, error = session.send("buy tea", "k1")
    assert (last["errorCode"], error["error"]) == ("ConnectionError", "ConnectionError: ship is down")
    failed = session.post("buy tea", "k1", "/run")
    assert (failed.status_code, failed.text) == (500, "Internal Server Error")
    Path("ship.fails").unlink()
    assert executions("retry", failed.headers["Turn-Id"]).code == 0
    assert story(read(reconnect(session, "k1", last["cursor"]))) == bought("tea")[-2:]
    assert ledger.counts == ONE_PURCHASE | {"ship": 2}


@pytest.mark.thorough
def test_an_apps_own_answer_to_errors_is_kept():
    shop.write_folder()
    Path("model.fails").touch()
    app = get_fast_api_app(agents_dir="agents", web=False, auto_create_session=True)
    app.add_exception_handler(Exception, lambda request, error: JSONResponse({"sorry": str(error)}, 502))
    with TestClient(app, raise_server_exceptions=False) as http:
        failed = Session(http, "s1").post("hi", route="/run")
    assert (failed.status_code, failed.json()) == (502, {"sorry": "model is down"})


SLOW_TO_LOAD = """
import pathlib, kitaru_adk.governance
from google.adk.apps import App
from tests.support.processes import wait_until
app = App(name="shop", root_agent=root_agent, plugins=[kitaru_adk.governance.Governance("policy.yaml")])
if pathlib.Path("slow").exists():
    wait_until(lambda: kitaru_adk.KitaruClient().executions.latest().status == "completed")
"""


@pytest.mark.costly
@pytest.mark.parametrize("asker", ["refund", pytest.param("ship", marks=pytest.mark.thorough)])
def test_an_answer_with_resume_succeeds_when_the_server_goes_on_first(serve, ledger, asker):
    Path("policy.yaml").write_text("rules: [{id: shipping, tool: ship, action: ask}]")
    shop.write_folder(more=SLOW_TO_LOAD)
    session = serve().session().create()
    turn = session.post("refund tea" if asker == "refund" else "buy tea").headers["Turn-Id"]
    if asker == "refund":
        words = ["executions", "input", turn, "--value", "true"]
    else:
        words = ["approvals", "approve", cli("approvals", "list", "-o", "json").json["items"][0]["approval_id"]]
    Path("slow").touch()
    run = cli(*words, "--resume", "-o", "json")
    assert (run.code, run.json.get("error")) == (0, None)
    wait_until(lambda: session.statuses() == ["completed"])
    assert ledger.counts[asker] == 1


def test_a_turn_that_a_replay_has_repaired_has_the_replays_status_and_events(serve, client):
    session = serve().session().create()
    Path("ship.fails").touch()
    session.send("buy tea", "m1")
    Path("ship.fails").unlink()
    [turn] = session.turns()
    client.executions.replay(turn["id"])
    assert [(each["id"], each["status"]) for each in session.turns()] == [(turn["id"], "completed")]
    events = read(session.follow(turn["id"]))
    assert story(events) == bought("tea")
    assert read(session.follow(turn["id"], events[1]["cursor"])) == events[2:]
