"""A replay acts on the world only when asked, and one piece of work is finished once."""

import asyncio
import contextlib
import multiprocessing
import os
import sys

import pytest

from kitaru_adk import (
    KitaruClient,
    KitaruExecutionError,
    KitaruStateError,
    KitaruUsageError,
    KitaruWaitValidationError,
    checkpoint,
    configure,
    flow,
    probes,
    wait,
)
from kitaru_adk.runtime import calls_run_again, find_execution, queue_replay
from kitaru_adk.store import open_store
from tests.runtime.steps import answer, failure_of
from tests.support.processes import KILLED, Child, die, in_child

pytestmark = pytest.mark.both_stores


class Desk:
    """A flow that looks up, refunds and emails. `word` differs between runs, as a model's choice of word would."""

    def __init__(self, mode, ledger, **options):
        self.word, self.hooks = "broken", {}

        def note(name, line):
            self.hooks.pop(name, lambda: None)()
            ledger.note(line)
            return line

        @mode.checkpoint(read_only=True)
        async def look_up(reason):
            return note("look_up", f"look_up {reason}")

        @mode.checkpoint(**options)
        async def refund(reason):
            return note("refund", f"refund {reason}")

        @mode.checkpoint
        async def email(reason):
            return note("email", f"email {reason}")

        @mode.flow
        async def job():
            await look_up(self.word)
            self.hooks.pop("between", lambda: None)()
            return [await refund(self.word), await email(self.word)]

        self.job, self.ledger = job, ledger

    def record(self, **hooks):
        self.hooks = hooks
        with contextlib.suppress(KitaruExecutionError):
            self.job.with_options(exec_id="x").run()
        self.ledger.clear()

    def replay(self, word="Broken", source="x", exec_id="y", **options):
        self.word = word
        return self.job.with_options(exec_id=exec_id).replay(source, **options)


def fail():
    raise ConnectionError


@pytest.fixture
def desk(mode, ledger):
    return Desk(mode, ledger)


def test_a_changed_acting_call_asks_and_shows_both_calls(desk, executions, ledger):
    desk.record()
    handle = desk.replay()
    assert (handle.status, ledger.calls) == ("waiting", ["look_up Broken"])
    [asked] = executions.pending_waits("y")
    assert (asked.metadata["arguments"], asked.metadata["source"]["arguments"], asked.metadata["differences"]) == (
        {"reason": "Broken"},
        {"reason": "broken"},
        "argument 'reason' differs",
    )
    with pytest.raises(KitaruStateError) as caught:
        handle.get()
    for part in ("refund(reason='broken')", "refund(reason='Broken')", "executions input y", "live=", "read_only"):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("given", "result", "ran"),
    [
        ({"action": "retry"}, "refund Broken", ["refund Broken"]),
        ({"action": "reuse"}, "refund broken", []),
        ({"action": "use", "result": "by hand"}, "by hand", []),
    ],
)
def test_an_answer_settles_one_call(given, result, ran, desk, executions, ledger):
    desk.record()
    desk.replay()
    assert answer(executions, "y", given).pending_wait.name == "email"
    assert answer(executions, "y", {"action": "reuse"}).result == [result, "email broken"]
    assert ledger.calls == ["look_up Broken", *ran]


def test_one_answer_runs_all_that_follow_and_overrules_no_other(executions, ledger):
    words = ["a", "b", "c"]

    @checkpoint
    async def send(word):
        return ledger.note(word) and word

    @flow
    async def job():
        return [*await asyncio.gather(*map(send, words)), await send(words[0] * 2)]

    source = job.run().exec_id
    words[:] = "ABC"
    handle = job.replay(source)
    _, second, third = executions.pending_waits(handle.exec_id)
    executions.input(handle.exec_id, wait=second.wait_id, value={"action": "retry_all"})
    executions.input(handle.exec_id, wait=third.wait_id, value={"action": "reuse"})
    assert executions.resume(handle.exec_id).result == ["A", "B", "c", "AA"]


def test_reuse_is_offered_only_where_the_source_has_a_result(desk, executions):
    desk.record(refund=fail)
    executions.replay("x", live=True)
    desk.replay()
    with pytest.raises(KitaruWaitValidationError):
        executions.input("y", wait="refund", value={"action": "reuse"})


def test_a_terminal_offers_the_choices(desk, monkeypatch, capsys):
    desk.record()
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        keys.write(b'9\n1\n4\n"by hand"\n')
        assert desk.replay().wait() == ["refund broken", "by hand"]
    assert "3) run it and all that follow" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "ran"),
    [
        ({"live": True}, ["refund", "email"]),
        ({"live": ["refund"]}, ["refund"]),
        ({"live": "email"}, []),
        ({"at": "refund"}, ["refund", "email"]),
        ({"at": "email"}, []),
    ],
)
def test_live_and_at_let_calls_run_unasked(options, ran, desk, ledger):
    desk.record()
    assert desk.replay(**options).status == ("completed" if "email" in ran else "waiting")
    assert ledger.calls[1:] == [f"{name} Broken" for name in ran]


def test_a_queued_replay_keeps_its_live_calls_and_says_what_at_runs(desk, executions, ledger):
    desk.record()
    store, desk.word = open_store(), "Broken"
    source = find_execution(store, "x")
    assert [call.name for call in calls_run_again(store, source, "look_up")] == ["refund", "email"]
    assert executions.resume(queue_replay(store, source, None, live=["refund"]).exec_id).pending_wait.name == "email"


@pytest.mark.sqlite
def test_malformed_options_are_refused(desk):
    desk.record()
    with pytest.raises(KitaruUsageError, match="live must be"):
        desk.replay(live=[1])
    with pytest.raises(KitaruUsageError, match="read_only must be True or False"):
        checkpoint(read_only="yes")(fail)


def test_a_new_version_reaches_what_follows_only_through_a_new_result(mode, executions, ledger):
    noise = [0]

    def build(version, result):
        @mode.checkpoint(version=version)
        async def price():
            return result

        @mode.checkpoint
        async def pay(amount, noise):
            return ledger.note("pay") and amount

        @mode.flow
        async def job():
            amount = await price()
            wait(question=str(version))
            return await pay(amount, noise[0])

        return job

    answer(executions, source := build(1, 5).run().exec_id, None)
    noise[0] = 1
    assert answer(executions, build(2, 5).replay(source).exec_id, None).pending_wait.name == "pay"
    assert answer(executions, build(3, 7).replay(source).exec_id, None).result == 7


@pytest.mark.sqlite
def test_the_question_shows_no_secret(executions):
    configure(secret_state_keys=["token"])
    login = {"token": "first-secret", "user": "ann"}
    sign_in = checkpoint(name="sign_in")(lambda login: None)
    job = flow(name="job")(lambda: sign_in(login))
    source = job.run().exec_id
    login.update(token="second-secret", user="bob")
    [asked] = executions.pending_waits(job.replay(source).exec_id)
    assert "bob" in asked.question
    assert "-secret" not in repr(asked)


def test_a_repair_runs_and_takes_its_source_over(desk, executions, ledger):
    desk.record(refund=fail)
    assert desk.replay().get() == ["refund Broken", "email Broken"]
    source = executions.get("x")
    assert (source.status, source.taken_over_by, source.failure.exception_type) == ("cancelled", "y", "ConnectionError")
    for carry_on in (executions.retry, executions.resume):
        with pytest.raises(KitaruStateError, match="replay y has taken it over"):
            carry_on("x")
    assert desk.job.with_options(exec_id="x").run().exec_id == "y"
    assert desk.replay(exec_id="z").status == "waiting"
    assert ledger.counts["refund Broken"] == 1


def test_a_deleted_repair_leaves_nothing_to_another_replay_with_its_id(desk, executions, ledger):
    desk.record(refund=fail)
    desk.replay()
    executions.delete("y")
    assert (desk.replay().status, ledger.counts["refund Broken"]) == ("waiting", 1)
    assert desk.job.with_options(exec_id="x").run().exec_id == "x"


def test_a_repair_asks_about_a_call_that_finished_and_leaves_its_source_as_it_was(desk, executions, ledger):
    desk.record(email=fail)
    assert desk.replay().status == "waiting"
    desk.word = "broken"
    assert executions.retry("x").status == "completed"
    desk.word = "Broken"
    assert answer(executions, "y", {"action": "reuse"}).status == "waiting"
    assert ledger.calls == ["look_up Broken", "email broken"]


@pytest.mark.parametrize(("word", "status"), [("broken", "completed"), ("Broken", "waiting")])
def test_a_repair_asks_about_a_call_in_doubt_only_under_other_arguments(word, status, desk):
    assert in_child(desk.record, refund=die) == KILLED
    assert desk.replay(word).status == status


def test_a_takeover_withdraws_the_sources_questions(mode, executions, ledger):
    @mode.checkpoint
    async def pay():
        ledger.note("pay")

    @mode.flow
    async def job(asks):
        return wait() if asks else await pay()

    source = job.run(True)
    replay = job.replay(source.exec_id, flow_overrides={"asks": False})
    assert (executions.pending_waits(source.exec_id), ledger.calls) == ([], ["pay"])
    with pytest.raises(KitaruExecutionError, match=f"taken over by its replay {replay.exec_id}"):
        source.wait()


def test_a_replay_asks_if_its_source_went_on_after_it_was_read(desk, ledger):
    desk.record(refund=fail)
    desk.hooks["between"] = lambda: in_child(lambda: KitaruClient().executions.retry("x").exec_id)
    handle = desk.replay("broken")
    assert (handle.status, ledger.counts["refund broken"]) == ("waiting", 1)
    assert KitaruClient().executions.resume("y").result == ["refund broken", "email broken"]
    assert ledger.counts == {"refund broken": 1, "email broken": 1}


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_replay_of_an_unfinished_experiment_is_no_repair(dry_run, desk, ledger):
    desk.record()
    desk.replay(dry_run=dry_run)
    assert desk.replay(source="y", exec_id="z").status == "waiting"
    assert "refund Broken" not in ledger.calls


@pytest.mark.sqlite
def test_a_repair_of_a_repair_knows_what_the_first_source_did(ledger):
    steps = ["refund", "email"]
    down = ["email", "archive"]

    def act(name):
        if name in down:
            down.remove(name)
            fail()
        ledger.note(name)

    job = flow(name="job")(lambda: [checkpoint(name=name)(act)(name) for name in steps])
    source = failure_of(job.run).exec_id
    steps[:] = ["archive", "refund"]
    assert job.replay(failure_of(job.replay, source).exec_id).status == "waiting"
    assert ledger.calls == ["refund", "archive"]


@pytest.mark.sqlite
def test_a_replay_of_an_import_repairs_nothing(desk, executions, ledger):
    desk.record(refund=fail)
    executions.export("x", to="x.gz")
    executions.delete("x")
    executions.import_("x.gz")
    assert (desk.replay("broken").status, ledger.calls) == ("waiting", [])


@pytest.mark.thorough(but=1)
def test_of_replays_that_race_for_one_source_one_acts(desk, executions, ledger):
    desk.record(refund=fail)
    desk.hooks["between"] = multiprocessing.get_context("fork").Barrier(3).wait
    racers = [Child(lambda name=name: desk.replay(exec_id=name).status) for name in "abc"]
    statuses = dict(zip("abc", (racer.result() for racer in racers), strict=True))
    assert sorted(statuses.values()) == ["completed", "waiting", "waiting"]
    assert statuses[executions.get("x").taken_over_by] == "completed"
    assert (ledger.counts["refund Broken"], ledger.counts["email Broken"]) == (1, 1)


@pytest.mark.thorough(but=3)
@pytest.mark.parametrize("points_passed", range(4))
def test_a_replay_killed_around_the_takeover_leaves_the_work_to_one(points_passed, desk, executions, ledger):
    points = iter(range(points_passed))

    def observe(point):
        if next(points, None) is None:
            die()

    desk.record(refund=fail)
    desk.hooks["between"] = lambda: setattr(probes, "observer", observe)
    assert in_child(desk.replay, "broken") == KILLED
    desk.hooks.clear()
    assert (executions.get("x").taken_over_by == "y") == (points_passed > 0)
    with contextlib.suppress(KitaruStateError):
        executions.retry("x")
    assert desk.replay("broken").wait(timeout=30) == ["refund broken", "email broken"]
    assert ledger.calls == ["refund broken", "email broken"]
