"""Turns on one session run in order of arrival, and none waits for ever on itself."""

import asyncio

import pytest

from kitaru_adk import KitaruExecutionError, flow
from kitaru_adk.store import open_store
from tests.adk.turn.shop import Shop, ask, text
from tests.support.processes import Child, wait_until


def queued():
    return open_store().database.read(lambda db: db.execute("SELECT count(*) FROM turn_queue").fetchone()[0])


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@pytest.mark.both_stores
def test_turns_from_several_processes_run_in_order_of_arrival_and_write_nothing_while_they_wait(ledger):
    async def linger():
        await until(lambda: queued() == 4)

    def send(number):
        shop = Shop(ledger, "sqlite", hooks={"model#1": linger})
        database = open_store().database
        before = database.commits
        shop.run(f"{number}", exec_id=f"m{number}")
        return database.commits - before

    children = []
    for number in range(4):
        children.append(Child(send, number))
        wait_until(lambda: queued() > number or number == 3)  # noqa: B023
    commits = [child.result() for child in children]
    assert Shop(ledger, "sqlite").said() == ["0", "1", "2", "3"]
    assert max(commits) < 25
    assert queued() == 0


@pytest.mark.parametrize("service", ["memory", "sqlite"])
def test_messages_that_arrive_together_run_one_after_another(ledger, service):
    async def send_all():
        await asyncio.gather(*(shop.visit.run_async(f"add {number}") for number in range(5)))

    shop = Shop(ledger, service)
    asyncio.run(send_all())
    assert sorted(shop.session().state["cart"]) == list("01234")
    assert [event.author for event in shop.session().events] == ["user", "clerk", "clerk", "clerk"] * 5


@pytest.mark.parametrize("in_own_flow", [False, True])
def test_a_turn_inside_a_tool_goes_on_in_its_own_turns_session(ledger, in_own_flow):
    async def consult():
        helper = Shop(ledger, "sqlite")
        await (helper.visit.run_async("hello") if in_own_flow else helper.durable.run(ask("hello")))

    shop = Shop(ledger, "sqlite", hooks={"pay now": consult})
    assert "paid" in text(shop.run("pay now")[0])
    assert shop.said() == ["pay now", "hello"]


def test_a_blocking_run_on_the_holders_loop_fails_with_the_cause(ledger):
    async def serve():
        first = asyncio.create_task(shop.visit.run_async("pay now"))
        await until(lambda: "pay now" in ledger.calls)
        with pytest.raises(KitaruExecutionError, match=r"wait for ever for session 's'.*run_async"):
            shop.run("hello")
        release.set()
        return (await first).status

    release = asyncio.Event()
    shop = Shop(ledger, "sqlite", hooks={"pay now": release.wait})
    assert asyncio.run(serve()) == "completed"
    assert text(shop.run("hello")[0]).startswith("turn 2")


def test_of_two_turns_whose_tools_each_need_the_others_session_one_fails_with_the_cause(ledger):
    async def visit_other(session_id):
        await until(lambda: {"pay a", "pay b"} <= set(ledger.calls))
        await shop.durable.run(ask("hello", session_id))

    @flow
    async def crossing(session_id):
        await shop.durable.run(ask(f"pay {session_id}", session_id))

    async def both():
        return await asyncio.gather(*map(crossing.run_async, "ab"), return_exceptions=True)

    shop = Shop(ledger, hooks={"pay a": lambda: visit_other("b"), "pay b": lambda: visit_other("a")})
    [error] = [outcome for outcome in asyncio.run(both()) if isinstance(outcome, Exception)]
    assert "runs inside a tool" in str(error)
