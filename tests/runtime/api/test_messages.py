import time
from datetime import date

import pydantic
import pytest

import kitaru_adk
from kitaru_adk import KitaruStateError, KitaruUsageError, checkpoint, flow, wait
from kitaru_adk.store import open_store
from kitaru_adk.store.cleanup import checkup
from tests.cli.terminal import executions as command
from tests.support.leaks import places_holding
from tests.support.ledger import Ledger
from tests.support.processes import KILLED, Child, die, in_child

pytestmark = pytest.mark.both_stores


class Order(pydantic.BaseModel):
    count: int
    day: date

    @pydantic.field_validator("count")
    @classmethod
    def is_even(cls, count):
        if count % 2:
            raise ValueError("must be even")
        return count


@checkpoint
def handle(value, dies_at=()):
    if Ledger().note(f"handle {value}") == 1 and value in dies_at:
        die()
    return value


@flow
def collect(count, dies_at=()):
    return [handle(wait(name="event"), dies_at) for _ in range(count)]


@flow
def take_order():
    return wait(name="order", schema=Order)


def statuses(executions, exec_id):
    return [message.status for message in executions.get(exec_id).messages]


def test_messages_sent_before_the_flow_began_are_taken_in_order_and_by_name(mode, executions):
    announced = []
    kitaru_adk.configure(on_wait=announced.append)

    @mode.flow
    async def main():
        return [wait(name="b"), wait(name="a"), wait(name="a")]

    started = main.submit()
    for name, value in [("a", 1), ("a", (2, date(2026, 1, 1))), ("b", 3), ("a", 4)]:
        executions.send(started.exec_id, name, value)
    assert executions.resume(started.exec_id).result == [3, 1, (2, date(2026, 1, 1))]
    assert statuses(executions, started.exec_id) == ["taken", "taken", "taken", "kept"]
    assert announced == []


def test_a_message_that_comes_while_the_flow_runs_is_not_missed(executions):
    announced = []
    kitaru_adk.configure(on_wait=announced.append)

    @checkpoint
    def call_out():
        in_child(lambda: kitaru_adk.KitaruClient().executions.send("early", "hook", "done") and None)

    @flow
    def main():
        call_out()
        return wait(name="hook", expires_in=0)

    assert main.with_options(exec_id="early").run().get() == "done"
    assert announced == []


def test_a_key_counts_once_among_racing_senders_and_after_the_end(executions):
    started = collect.run(6)

    def send():
        for number in range(6):
            kitaru_adk.KitaruClient().executions.send(started.exec_id, "event", number, key=f"k{number}")

    for sender in [Child(send) for _ in range(3)]:
        sender.result()
    assert started.wait(30) == list(range(6))
    again = executions.send(started.exec_id, "event", "other", key="k0")
    assert (again.status, again.value) == ("taken", 0)
    assert len(executions.get(started.exec_id).messages) == 6


def test_a_message_that_fails_the_schema_is_set_aside_and_the_wait_stays_open(executions):
    started = take_order.run()
    [asked] = executions.pending_waits(started.exec_id)
    at_once = executions.send(started.exec_id, "order", {"count": "2", "day": "2026-01-01"})
    assert (at_once.status, at_once.rejection) == ("set_aside", "it fails the schema's 'type' (integer) at $.count")
    executions.send(started.exec_id, "order", {"count": 3, "day": "2026-01-01"})
    executions.send(started.exec_id, "order", None)
    execution = executions.resume(started.exec_id)
    assert (execution.pending_wait, execution.wake_at) == (asked, None)
    assert [message.status for message in execution.messages] == ["set_aside"] * 3
    assert "must be even" in execution.messages[1].rejection
    executions.send(started.exec_id, "order", order := Order(count=2, day=date(2026, 1, 1)))
    assert started.wait(30) == order == take_order.replay(started.exec_id).get()


def test_sending_to_an_unknown_or_finished_execution_is_an_error(executions):
    with pytest.raises(KitaruStateError, match="no execution 'nobody'"):
        executions.send("nobody", "event", 1)
    waiting = collect.run(1)
    with pytest.raises(KitaruUsageError, match="name"):
        executions.send(waiting.exec_id, " ", 1)
    executions.cancel(waiting.exec_id)
    for over in (waiting, collect.run(0)):
        with pytest.raises(KitaruStateError, match=f"is {over.status}.*not kept"):
            executions.send(over.exec_id, "event", 1)
        assert statuses(executions, over.exec_id) == []


def test_a_message_never_answers_a_call_in_doubt(executions, ledger):
    @checkpoint(on_interrupt="ask")
    def pay():
        ledger.note("pay")
        die()

    main = flow(name="main")(lambda: pay()).with_options(exec_id="pay")
    assert in_child(main.run) == KILLED
    main.run()
    [asked] = executions.pending_waits("pay")
    executions.send("pay", asked.name, {"action": "retry"})
    execution = executions.resume("pay")
    assert (execution.pending_wait, execution.wake_at, ledger.calls) == (asked, None, ["pay"])
    assert statuses(executions, "pay") == ["kept"]


def test_an_answer_cannot_overtake_a_message_nor_a_message_an_answer(executions):
    started = collect.run(3)
    executions.input(started.exec_id, wait="event", value="typed")
    executions.send(started.exec_id, "event", "first")
    executions.resume(started.exec_id)
    executions.send(started.exec_id, "event", "second")
    with pytest.raises(KitaruStateError, match="came first"):
        executions.input(started.exec_id, wait="event", value="late")
    assert started.wait(30) == ["typed", "first", "second"]


def test_a_timeout_a_null_and_an_arrival_stay_apart_across_kills(executions, monkeypatch):
    @flow
    def main():
        outcomes = [wait(name="event", expires_in=3600, default="timeout") for _ in range(4)]
        return handle(str(outcomes), dies_at=[str(outcomes)])

    def two_hours_pass():
        database = open_store().database
        now = database.now() + 7200
        monkeypatch.setattr(type(database), "now", lambda self: now)

    exec_id = main.run().exec_id
    executions.send(exec_id, "event", None)
    two_hours_pass()  # it came in time, although nobody was there to take it
    in_child(lambda: executions.resume(exec_id).status)
    two_hours_pass()
    executions.send(exec_id, "event", "late")  # for the next wait, since the second has expired
    in_child(lambda: executions.resume(exec_id).status)
    two_hours_pass()
    assert in_child(executions.resume, exec_id) == KILLED
    executions.send(exec_id, "event", "too late")
    assert executions.resume(exec_id).result == str([None, "timeout", "late", "timeout"])


def test_processes_that_recover_together_take_the_same_message_for_each_wait(executions, ledger):
    exec_id = collect.run(8, dies_at=[1, 4, 6]).exec_id
    for number in range(9):
        executions.send(exec_id, "event", number)

    def recover():
        while executions.get(exec_id).status != "completed":
            kitaru_adk.recover(collect)
            time.sleep(0.02)

    assert [child.result() for child in [Child(recover) for _ in range(4)]].count(KILLED) == 3
    assert executions.get(exec_id).result == list(range(8))
    assert ledger.calls == [f"handle {number}" for number in (0, 1, 1, 2, 3, 4, 4, 5, 6, 6, 7)]
    assert statuses(executions, exec_id) == ["taken"] * 8 + ["kept"]


def test_a_wait_from_before_messages_existed_takes_one(executions):
    started = collect.run(1)
    open_store().database.write(lambda db: db.execute("UPDATE waits SET takes_messages = FALSE"))
    executions.send(started.exec_id, "event", "new")
    assert started.wait(30) == ["new"]


def test_a_replay_gets_its_sources_messages_also_where_the_question_has_changed(executions):
    source = flow(name="main")(lambda: [wait(name="event") for _ in range(2)]).run()
    for value in "abc":
        executions.send(source.exec_id, "event", value, key=value)
    assert source.wait(30) == ["a", "b"]

    @flow(name="main")
    def reworded():
        return [wait(name="event", question="Next?") for _ in range(3)]

    assert reworded.replay(source.exec_id).get() == ["a", "b", "c"]
    assert statuses(executions, source.exec_id) == ["taken", "taken", "kept"]


def test_a_replay_that_takes_over_gets_what_was_sent_to_the_source_meanwhile(executions):
    source = collect.run(3)
    executions.send(source.exec_id, "event", "a")
    executions.resume(source.exec_id)
    replay = collect.replay(source.exec_id, live=True)
    executions.send(source.exec_id, "event", "b", key="b")
    executions.send(replay.exec_id, "event", "b", key="b")
    executions.send(source.exec_id, "event", "c")
    assert replay.wait(30) == ["a", "b", "c"]
    with pytest.raises(KitaruStateError, match=f"replay {replay.exec_id} has taken it over"):
        executions.send(source.exec_id, "event", "d")


def test_exports_deletion_and_the_check_know_messages(executions, store):
    large, left = "large " * 500, "left over " * 500
    source = collect.run(1)
    executions.send(source.exec_id, "event", large)
    executions.send(source.exec_id, "event", left)
    source.wait(30)
    replay = collect.replay(source.exec_id)
    executions.export(source.exec_id, to="run.gz")
    executions.delete(source.exec_id)
    assert [message.value for message in executions.get(replay.exec_id).messages] == [large, left]
    executions.delete(replay.exec_id)
    found = checkup.check(database := open_store().database)
    assert (found.rows, found.values, found.faults) == (0, 0, [])

    assert [message.value for message in executions.import_("run.gz").messages] == [large, left]
    assert collect.replay(source.exec_id).get() == [large]
    assert checkup.check(database).faults == []
    database.write(lambda db: db.execute("UPDATE messages SET value = '[' WHERE status = 'kept'"))
    assert {fault.kind for fault in checkup.check(database).faults} == {"undecodable_row"}


def test_a_secret_stays_sealed_although_the_sender_does_not_know_its_name(executions):
    secret = "hunter2-" + "x" * 12

    @flow
    def main():
        return len(wait(name="login", schema=dict[str, str])["token"])

    kitaru_adk.configure(secret_state_keys=["token"])
    exec_id = main.submit().exec_id
    kitaru_adk.configure(secret_state_keys=None)
    executions.send(exec_id, "login", {"token": [secret]})
    executions.send(exec_id, "login", {"token": secret})
    assert executions.resume(exec_id).result == len(secret)
    executions.export(exec_id, to="run.gz")
    assert statuses(executions, exec_id) == ["set_aside", "taken"]
    assert secret not in command("get", exec_id, "-o", "json").out
    assert places_holding(secret) == []


@pytest.mark.sqlite
def test_the_command_sends_and_shows_what_was_set_aside():
    started = take_order.run()
    refused = command("send", started.exec_id, "order", "--value", '{"count": 2}')
    assert refused.code == 1
    assert "set aside" in refused.out
    assert "'day' is a required property" in command("get", started.exec_id).out
    value = '{"count": 2, "day": "2026-01-01"}'
    misnamed = command("send", started.exec_id, "orders", "--value", value)
    assert "is kept. No wait of that name is open: it waits for 'order'." in misnamed.out
    sent = command("send", started.exec_id, "order", "--value", value, "--key", "k", "-o", "json").json["item"]
    assert (sent["status"], sent["key"]) == ("kept", "k")
    assert started.wait(30).count == 2
