import contextlib
import json
from pathlib import Path

import pytest

import kitaru_adk
from kitaru_adk import (
    ADKCallCheckpointPolicy,
    KitaruClient,
    KitaruExecutionError,
    KitaruTimeoutError,
    checkpoint,
    flow,
    wait,
)
from kitaru_adk.testing import StillWaiting, replay_export
from tests.adk.handoffs import desk, test_credentials
from tests.adk.handoffs.leaks import spellings
from tests.adk.handoffs.test_credentials import API_KEY, CLIENT_SECRET, CODE, PROOF, SECRET, redirect
from tests.adk.turn.shop import Shop, ask, fail_once, text
from tests.client.exports import files
from tests.support.ledger import Ledger
from tests.support.services import STRATEGIES

oauth = test_credentials.oauth


@checkpoint
def charge(amount):
    Ledger().note("charge")
    return {"charged": amount}


def job(body):
    return flow(body, name="job")


def export():
    KitaruClient().executions.export("x", to="x.gz")
    Ledger().clear()


def record(the_flow, *arguments, answer=None):
    with contextlib.suppress(KitaruExecutionError):
        the_flow.with_options(exec_id="x").run(*arguments)
        if answer is not None:
            desk.give(answer)
            the_flow.with_options(exec_id="x").run(*arguments)
    export()


@pytest.mark.both_stores
def test_a_crash_on_a_real_answer_fails_the_test_until_it_is_fixed(store, client, ledger):
    def reading(parse):
        return job(lambda order: parse(text(Shop(ledger).durable.run_sync(ask(order)))))

    record(reading(json.loads), "pay now")
    with pytest.raises(json.JSONDecodeError):
        replay_export(reading(json.loads), "x.gz")
    assert replay_export(reading(str.upper), "x.gz") == "TURN 1: [{'PAID': 'NOW'}]"
    assert (ledger.calls, len(client.executions.list())) == ([], 1)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_recorded_tool_error_is_raised_again(ledger, strategy):
    record(Shop(ledger, strategy=strategy, hooks={"pay now": fail_once}).visit, "pay now")
    with pytest.raises(ConnectionError, match="the line dropped"):
        replay_export(Shop(ledger, strategy=strategy).visit, "x.gz")

    @flow(name="visit")
    async def careful(*messages, state=None):
        with contextlib.suppress(ConnectionError):
            return await Shop(ledger, strategy=strategy).durable.run(ask(messages[0]))
        return "Try later."

    assert (replay_export(careful, "x.gz"), ledger.calls) == ("Try later.", [])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_changed_instruction_is_named_with_both_texts(ledger, strategy):
    record(Shop(ledger, strategy=strategy).visit, "pay now")
    shop = Shop(ledger, strategy=strategy)
    shop.agent.instruction = "Serve with a smile."
    with pytest.raises(AssertionError, match=r"would run: instructions? changed") as failure:
        replay_export(shop.visit, "x.gz")
    assert strategy != "calls" or 'now:      "Serve with a smile.' in str(failure.value)
    assert ledger.calls == []


@pytest.mark.parametrize("service", ["memory", "sqlite"])
def test_it_writes_to_no_session_artifact_or_store(ledger, store, service, monkeypatch):
    messages = ("add tea, like tea", "save bill")
    record(Shop(ledger).visit, *messages)
    monkeypatch.delenv("KITARU_ADK_STORE")
    shop = Shop(ledger, service)
    assert text(replay_export(shop.visit, "x.gz")[1]) == "turn 2: [{'version': 0}]"
    assert (shop.session_ids(), shop.bills(), ledger.calls, Path(".kitaru").exists()) == ([], [], [], False)


def test_a_model_that_is_never_recorded_does_not_run_either(ledger):
    policy = ADKCallCheckpointPolicy(model_checkpoint_config=False)
    record(Shop(ledger, call_checkpoint_policy=policy).visit, "pay now")
    with pytest.raises(AssertionError, match="model 'model' would run: not in the source"):
        replay_export(Shop(ledger, call_checkpoint_policy=policy).visit, "x.gz")
    assert ledger.calls == []


def test_a_new_call_fails_the_test_unless_it_is_given_an_output(ledger):
    record(job(lambda: charge(5)))
    with pytest.raises(
        AssertionError, match=r"charge\(\) would run: argument 'amount'.*\n.*\n  recorded: 5\n  now: +6"
    ):
        replay_export(job(lambda: charge(6)), "x.gz")
    longer = job(lambda: [charge(5), checkpoint(lambda: ledger.note("mail"), name="mail")()])
    with pytest.raises(AssertionError, match=r"mail\(\) would run: not in the source"):
        replay_export(longer, "x.gz")
    assert (replay_export(longer, "x.gz", outputs={"mail": "sent"}), ledger.calls) == ([{"charged": 5}, "sent"], [])
    with pytest.raises(AssertionError, match="outputs names 'mail'"):
        replay_export(job(lambda: charge(5)), "x.gz", outputs={"mail": "sent"})


def asking(question):
    return job(lambda: charge(wait(name="amount", schema=int, question=question)))


def test_a_parked_execution_replays_to_the_same_wait():
    record(asking("How much?"))
    kitaru_adk.configure(on_wait=lambda wait: Ledger().note("told"))
    assert (replay_export(asking("How much?"), "x.gz"), Ledger().calls) == (StillWaiting("amount"), [])
    with pytest.raises(AssertionError, match="wait 'amount' would be asked"):
        replay_export(asking("How many?"), "x.gz")


async def test_an_answer_carries_over_also_inside_an_event_loop():
    record(asking("How much?"), answer=7)
    assert replay_export(asking("How much?"), "x.gz") == {"charged": 7}


def test_a_wait_that_expired_expires_again():
    impatient = job(lambda: wait(expires_in=0))
    record(impatient)
    with pytest.raises(KitaruTimeoutError):
        replay_export(impatient, "x.gz")


@pytest.mark.thorough(but=3)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("root", [test_credentials.in_agent, test_credentials.in_function_node])
@pytest.mark.parametrize("scheme", ["key", "oauth"])
def test_a_sign_in_replays_without_its_credential(root, strategy, scheme, request, ledger):
    config = API_KEY if scheme == "key" else request.getfixturevalue("oauth")
    signing_in = desk.desk(lambda: root(config), strategy)
    assert desk.settle(signing_in, SECRET if scheme == "key" else redirect)[-1] == PROOF
    export()
    data = files.unpacked("x.gz")
    assert not [form for secret in (SECRET, CODE, CLIENT_SECRET) for form in spellings(secret) if form in data]
    assert (replay_export(signing_in, "x.gz")[-1], ledger.calls) == (PROOF, [])
