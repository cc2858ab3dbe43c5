"""The command and its guards, over HTTP."""

import html
import re
import socket
from pathlib import Path

import pytest

from kitaru_adk import KitaruClient
from tests.cli.terminal import cli
from tests.dashboard import flows
from tests.dashboard.site import run
from tests.support.processes import Child, in_child, wait_until

PAGES = ["/", "/executions/order", "/inbox", "/compare?a=order&b=order", "/question?execution=order&id=x"]
PAGES += ["/overview", "/conversation?execution=order", "/download?execution=order&section=Inputs", "/attachment"]


def fields_of(text):
    return {name: html.unescape(value) for name, value in re.findall(r'"hidden" name="(\w+)" value="([^"]*)"', text)}


def links(text, pattern):
    return [html.unescape(link) for link in re.findall(rf'{pattern}[^>]*? href="([^"]+)"', text)]


def test_no_token_no_page(site):
    run(flows.shipping, "order")
    assert site.link.startswith("http://127.0.0.1:")
    for path in PAGES:
        for token in ({}, {"token": "wrong"}, {"token": "é"}):
            response = site.http.get(path, params=token or None)
            assert (response.status_code, "shipping" in response.text) == (401, False)
    assert site.http.post("/cancel", data={"execution": "order"}).status_code == 401

    assert site.http.get(site.link, headers={"Host": f"rebound.example:{site.port}"}).status_code == 403
    response = site.http.get(site.link)
    assert "shipping" in response.text
    assert "HttpOnly" in response.headers["set-cookie"]
    assert "default-src 'none'" in response.headers["content-security-policy"]


def test_a_write_needs_a_form_from_the_dashboard_itself(site, client):
    run(flows.shipping, "order")
    site.sign_in()
    form = fields_of(site.http.get("/executions/order").text)
    for path in ("/cancel", "/retry", "/replay", "/answer"):
        assert site.http.post(path, data=form | {"csrf": ""}).status_code == 403
        assert site.http.post(path, data=form, headers={"Origin": "http://127.0.0.1:1"}).status_code == 403
        assert site.http.get(path, params=form).status_code == 405
    assert site.http.post("/cancel", data=form | {"comment": "x" * 2**20}).status_code == 413
    assert [execution.status for execution in client.executions.list()] == ["waiting"]

    assert site.http.post("/cancel", data=form, headers={"Origin": site.origin}).status_code == 303
    assert client.executions.get("order").status == "cancelled"


def test_a_mistake_gets_a_page_that_names_it(site, store):
    site.sign_in()
    assert "There is no store" in site.http.get("/").text
    assert not store.exists()

    run(flows.counting, "order")
    form = fields_of(site.http.get("/executions/order").text)
    for response, status, cause in [
        (site.http.get("/executions/nope"), 404, "nope"),
        (site.http.get("/executions/order?call=nope"), 404, "no checkpoint"),
        (site.http.get("/executions/order?page=0"), 400, "page"),
        (site.http.get("/executions/%00"), 400, "id"),
        (site.http.get("/?status=nope"), 400, "nope"),
        (site.http.get("/?since=31/03/2026"), 400, "is not a date"),
        (site.http.get("/?user=%00"), 400, "user"),
        (site.http.get("/overview?period=nope"), 400, "nope"),
        (site.http.get("/download?execution=order&section=nope"), 404, "nope"),
        (site.http.get("/compare?a=order&b=nope"), 404, "nope"),
        (site.http.post("/retry", data=form), 409, "not failed"),
        (site.http.post("/replay", data=form | {"at": "nope"}), 400, "nope"),
        (site.http.post("/answer", data=form | {"id": "nope"}), 409, "no wait"),
    ]:
        assert response.status_code == status, response.url
        assert cause in re.search(r'role="alert">(.*)', response.text)[1]


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = cli("dashboard", "--port", taken.getsockname()[1])
    assert refused.code == 2
    assert "Choose another --port" in refused.err


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@pytest.mark.both_stores
def test_a_secret_is_on_no_page(site):
    secret = "s3cret-t0ken"
    run(flows.banking, "order")
    site.sign_in()
    inbox = site.http.get("/inbox").text
    assert 'type="password"' in inbox
    assert site.http.post("/answer", data=fields_of(inbox) | {"value": secret}).status_code == 303
    in_child(lambda: KitaruClient().executions.resume("order") and None)
    run(flows.banking, "other")

    execution = site.http.get("/executions/order?whole=1").text
    calls = [site.http.get(f"/executions/order{link}&whole=1").text for link in links(execution, 'id="call-')]
    assert any(f"<dt>token_length</dt><dd>{len(secret)}</dd>" in text for text in calls)
    compared = [site.http.get(f"/compare?a=order&b=other&row={row}").text for row in range(len(calls))]
    chat = site.http.get("/conversation?execution=order").text
    turns = links(chat, '<a class="id"')
    saved = [
        site.http.get(f"/download?execution=order&section=Conversation&{link.partition('?')[2]}") for link in turns
    ]
    assert [response.status_code for response in saved] == [200, 200]
    assert not any(secret in text for text in [execution, *calls, *compared, chat, *(each.text for each in saved)])


def test_the_second_answer_is_refused_and_the_first_stands(site):
    run(flows.asking, "order", "Go?")
    site.sign_in()
    form = fields_of(site.http.get("/inbox").text)
    assert site.http.post("/answer", data=form | {"value": "false"}).status_code == 303
    assert site.http.post("/answer", data=form | {"value": "true"}).status_code == 409
    assert in_child(lambda: KitaruClient().executions.resume("order").result) is False


@pytest.mark.parametrize(
    ("value", "calls", "read"), [("true", ["refund"], "'refunded': 140"), ("false", [], "rejected: Checked")]
)
def test_a_call_that_is_held_outside_a_flow_is_answered_in_the_inbox(site, ledger, value, calls, read):
    site.sign_in()
    agent = Child(flows.refund_turn)
    wait_until(lambda: "Approve refund" in site.http.get("/inbox").text)
    inbox = site.http.get("/inbox").text
    assert "<dt>amount</dt><dd>140</dd>" in inbox
    assert (fields_of(inbox)["execution"], ledger.calls) == ("", [])
    form = fields_of(inbox) | {"value": value, "comment": "Checked"}
    assert "</b> at <time" in site.http.post("/answer", data=form, follow_redirects=True).text
    assert read in agent.result()
    assert ledger.calls == calls


@pytest.mark.parametrize(
    ("action", "typed", "calls", "result"), [("retry", "", 2, "new"), ("use", '{"charge": "found"}', 1, "found")]
)
def test_a_call_in_doubt_is_retried_or_given_its_result_in_the_inbox(site, ledger, action, typed, calls, result):
    Path("power-cut").touch()
    run(flows.charging, "order")
    Path("power-cut").unlink()
    run(flows.charging, "order")
    site.sign_in()
    inbox = site.http.get("/inbox").text
    assert "Run it</button>" in inbox
    refused = site.http.post("/answer", data=fields_of(inbox) | {"field0": '"use"', "field1": ""})
    assert refused.status_code == 400
    assert "result" in re.search(r'role="alert">(.*)', refused.text)[1]
    form = fields_of(inbox) | {"field0": f'"{action}"', "field1": typed}
    assert site.http.post("/answer", data=form).status_code == 303
    assert in_child(lambda: KitaruClient().executions.resume("order").result) == {"charge": result}
    assert ledger.calls == ["charge"] * calls


def test_the_timeline_says_what_became_of_a_result(site):
    site.sign_in()
    for word, read in [("masked", "***"), ("withheld", "was withheld")]:
        run(flows.reviewed, word, word == "masked")
        page = site.http.get(f"/executions/{word}").text
        assert read in page
        assert f'class="chip {word}"' in page


def test_a_question_that_is_cut_is_answered_only_where_all_of_it_shows(site):
    run(flows.asking, "order", "Go?", {"tool_name": "mail", "tool_args": {"body": "x" * 9000 + "the catch"}})
    site.sign_in()
    inbox = site.http.get("/inbox").text
    assert "the catch" not in inbox
    assert "Approve</button>" not in inbox
    whole = site.http.get(links(inbox, '<p><a class="button"')[0]).text
    assert "the catch" in whole
    assert "Approve</button>" in whole


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@pytest.mark.both_stores
def test_paging_reaches_every_execution_question_and_checkpoint_once(site):
    in_child(lambda: [flows.asking.with_options(exec_id=f"e{n}").run("Go?").exec_id for n in range(55)])
    run(flows.counting, "long", 230)
    site.sign_in()

    def collected(path, pattern):
        pages = [site.http.get(path)]
        while following := links(pages[-1].text, 'rel="next"'):
            pages.append(site.http.get(pages[-1].url.join(following[0])))
        found = [each for page in pages for each in re.findall(pattern, page.text)]
        return len(pages), len(found), len(set(found))

    assert collected("/", r'class="id" href="([^"]+)"') == (2, 56, 56)
    assert collected("/inbox", r'id="question-([^"]+)"') == (3, 55, 55)
    assert collected("/executions/long", r'id="call-(\w+)"') == (2, 230, 230)
    assert collected("/compare?a=long&b=long", r'id="row-(\d+)"') == (2, 230, 230)


def test_a_replay_form_that_is_sent_twice_makes_one_execution(site, client):
    run(flows.counting, "order")
    site.sign_in()
    form = fields_of(site.http.get("/executions/order").text)
    assert len({site.http.post("/replay", data=form).headers["location"] for _ in range(2)}) == 1
    site.http.post("/replay", data=fields_of(site.http.get("/executions/order").text))
    assert len(client.executions.list()) == 3
