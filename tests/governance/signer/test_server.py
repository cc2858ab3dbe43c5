"""The signer's process and its protocol."""

import asyncio
import json
import os
import signal
import socket
import threading
import time

import pytest

from kitaru_adk import KitaruUsageError, probes
from kitaru_adk.governance import GatedCall
from kitaru_adk.governance.approvals import Approvals
from kitaru_adk.governance.authority import Report, Unreachable
from kitaru_adk.governance.signer import client, messages
from kitaru_adk.governance.signer.client import Refused, SignerClient
from kitaru_adk.store import open_store
from kitaru_adk.store.governance import approvals as rows
from tests.cli.terminal import cli
from tests.governance.signer.rig import decision_request
from tests.support.processes import KILLED, Child, die, in_child

pytestmark = pytest.mark.both_stores


async def test_the_signers_policy_judges_calls_and_masks_results(signer):
    authority = signer.start().client
    responses = [await authority.decide(decision_request("refund", amount=amount)) for amount in (5, 5000, 500)]
    assert [response.decision.verdict for response in responses] == ["allow", "deny", "ask"]
    assert (await authority.judge(decision_request("refund", amount=5000).call)).reason == "Too much"
    masked = await authority.screen(decision_request("refund").call, {"card": "4111 1111 1111 1111"})
    assert "4111 1111" not in masked.replacement["card"]
    assert await authority.is_pending(responses[2].approval_id)
    await authority.withdraw(responses[2].approval_id)
    assert not await authority.is_pending(responses[2].approval_id)


def test_odd_values_arrive_exactly(signer):
    args = {"big": 10**400, "nan": float("nan"), "inf": float("-inf"), "text": "é\ud800\n\0"}
    approval_id = signer.start().ask(**args)
    store = open_store(signer.store)
    stored = store.load(store.database.read(lambda db: rows.by_id(db, approval_id)).request)
    assert repr(stored["args"]) == repr(args)
    assert signer.approvals("show", approval_id, "-o", "json").json["item"]["args"].keys() == args.keys()
    prompt = GatedCall(kind="model", name="m", prompt=args["text"])
    assert asyncio.run(signer.client.judge(prompt)).verdict == "allow"


def test_one_client_serves_many_loops_threads_and_forks(signer):
    verdicts = []

    async def many():
        calls = (signer.client.judge(decision_request("refund", amount=5000).call) for _ in range(20))
        return {str(decision.verdict) for decision in await asyncio.gather(*calls)}

    signer.start()
    threads = [threading.Thread(target=lambda: verdicts.append(asyncio.run(many()))) for _ in range(2)]
    before = set(threading.enumerate())
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [*verdicts, in_child(lambda: asyncio.run(many()))] == [{"deny"}] * 3
    assert set(threading.enumerate()) <= before


def test_a_bad_message_is_refused_and_harms_no_other_client(signer):
    def line(action, **more):
        return messages.encode({"id": "1", "action": action, **more})

    call = {"kind": "tool", "name": "refund"}
    bad = [
        b"hello\n",
        b"\xff\xfe\xfd\n",
        b"[]\n",
        b"[" * 100_000 + b"\n",
        line({"op": "sign"}),
        line({"op": "untrusted_tools"}, user="daemon"),
        line({"op": "judge", "call": call | {"requester": "daemon"}}),
        line({"op": "decide", "request": {"call": call, "hold_seconds": float("nan")}}),
        line({"op": "decide", "request": {"call": call, "hold_seconds": -1e308}}),
        line({"op": "decide", "request": {"call": call, "decisions": [{"verdict": "maybe"}]}}),
        line({"op": "answer", "approval_id": "a", "is_approved": "yes"}),
    ]
    signer.start()
    with socket.socket(socket.AF_UNIX) as stalled:
        stalled.connect(signer.socket)
        stalled.sendall(b'{"id": ')
        assert [text[:40] for text in bad if "cannot be read" not in signer.send(text).get("refusal", "")] == []
        assert "refusal" in signer.send(line({"op": "close", "run_id": "\ud800"}))
        deep = {"op": "screen", "call": call, "result": {"rows": json.loads("[" * 600 + "]" * 600)}}
        assert "nested too deep" in signer.send(line(deep))["refusal"]
        assert "limit of 8 MiB" in signer.send(b" " * (messages.MAX_REQUEST_BYTES + 1))["refusal"]
        assert signer.send(line({"op": "untrusted_tools"})) == {"result": []}
    assert signer.log.read_text().count("Refused ") == len(bad) + 3


async def test_a_message_past_a_limit_is_no_outage(signer):
    for value, cause in [("x" * messages.MAX_REQUEST_BYTES, "limit of 8 MiB"), (10**5000, "4300")]:
        with pytest.raises(KitaruUsageError, match=cause):
            await signer.client.decide(decision_request("wire", value=value))


async def test_a_stranger_is_refused_even_while_it_is_still_sending(signer):
    other = str(os.geteuid() + 1)
    signer.start("--agent", other, "--approver", other)
    with pytest.raises(Refused, match="is not known to it"):
        await signer.client.decide(decision_request("wire", text="x" * 2**20))


@pytest.mark.costly
@pytest.mark.thorough(but=1)
def test_a_request_sent_again_is_applied_once_even_across_a_restart(signer):
    approval_id = signer.start().ask(amount=1)
    approvals = Approvals(open_store(signer.store))
    approvals.answer(approval_id, True, by="ann")
    spend = messages.request_line(messages.Decide(request=decision_request("wire", amount=1)))
    report = messages.request_line(
        messages.Record(report=Report(kind="outcome", call=decision_request("wire").call, status="ok"))
    )
    first = [signer.send(spend), signer.send(report)]
    signer.stop(signal.SIGKILL)
    signer.start()
    assert [signer.send(spend), signer.send(report)] == first
    assert first[0]["result"]["decision"]["verdict"] == "allow"
    assert approvals.list() == []
    asyncio.run(signer.client.close("run-1"))
    assert [record["kind"] for record in signer.records("run-1")].count("outcome") == 1
    assert signer.ask(amount=1) != approval_id  # a new request finds the approval spent


@pytest.mark.costly
def test_the_client_gets_the_reply_that_a_killed_signer_owed_it(signer, monkeypatch):
    monkeypatch.setattr(client, "_RESEND_PAUSES", [0.05] * 400)
    approval_id = signer.start().ask(amount=1)
    Approvals(open_store(signer.store)).answer(approval_id, True, by="ann")
    signer.stop()
    signer.start(prepare=lambda: setattr(probes, "reach", lambda point: point == "after commit" and die()))
    agent = Child(lambda: asyncio.run(signer.client.decide(decision_request("wire", amount=1))))
    assert signer.child.result() == KILLED
    signer.start()
    response = agent.result()
    assert (response.decision.verdict, response.approval_id) == ("allow", approval_id)


async def test_no_answer_is_an_outage_that_names_its_cause(signer, monkeypatch):
    monkeypatch.setattr(client, "_RESEND_PAUSES", [0])
    with pytest.raises(Unreachable, match=r"signer.sock is not running \(No such file"):
        await signer.client.untrusted_tools()
    os.kill(signer.start().child.pid, signal.SIGSTOP)
    with pytest.raises(Unreachable, match=r"gave no answer in 0\.05 s"):
        await SignerClient(signer.socket, timeout=0.05).untrusted_tools()
    waiting = asyncio.create_task(signer.client.untrusted_tools())
    await asyncio.sleep(0.02)
    signer.stop(signal.SIGKILL)
    with pytest.raises(Unreachable, match="closed the connection"):
        await waiting
    with pytest.raises(Unreachable, match="Connection refused"):
        await signer.client.untrusted_tools()


@pytest.mark.costly
async def test_a_blocked_event_loop_is_no_outage(signer):
    waiting = asyncio.create_task(SignerClient(signer.start().socket, timeout=0.5).untrusted_tools())
    await asyncio.sleep(0)
    time.sleep(0.6)
    assert await waiting == []


@pytest.mark.costly
def test_it_refuses_a_live_socket_clears_a_stale_one_and_leaves_none(signer):
    signer.start()
    second = cli(*signer.words())
    assert (second.code, "Another process is listening" in second.err) == (1, True)
    assert signer.ask()
    signer.stop(signal.SIGKILL)
    assert os.path.exists(signer.socket)
    assert signer.start().ask()
    assert signer.stop() == 0
    assert not os.path.exists(signer.socket)


def test_it_says_when_its_users_defeat_its_purpose(signer):
    log = signer.start().log.read_text()
    assert "can read the signer's key" in log
    assert "no one can approve" in log


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--agent", "no such user"], "There is no OS user"),
        (["--socket", "s" * 200], "longer than the system's limit"),
        (["--socket", ""], "path of its Unix socket"),
        (["--socket", "notes.txt"], "is not a socket"),
        (["--policy", "missing.yaml"], "missing.yaml"),
    ],
)
@pytest.mark.sqlite
def test_bad_options_are_named_and_nothing_is_made_or_lost(signer, monkeypatch, options, cause):
    monkeypatch.chdir(signer.folder)
    (notes := signer.folder / "notes.txt").write_text("keep")
    done = cli(*signer.words(*options))
    assert (done.code, cause in done.err) == (2, True), done.err
    assert (notes.read_text(), signer.store.exists(), os.path.exists(signer.socket)) == ("keep", False, False)
