"""What a message costs does not grow with its session, and its record is as whole as if it did."""

import asyncio
import collections
import contextlib
import sqlite3

import pytest
from google.adk.agents.run_config import RunConfig
from google.adk.events import Event, EventActions
from google.adk.sessions.base_session_service import GetSessionConfig
from google.genai import types

from kitaru_adk import KitaruClient, KitaruExecutionError, configure, flow, values
from kitaru_adk.adk import chains
from kitaru_adk.adk.sessions import window
from kitaru_adk.adk.sessions.snapshot import SessionSnapshot
from kitaru_adk.store import blobs, open_store
from tests.adk.turn.shop import Shop, ask, fail_once
from tests.support.services import SERVICES

PLACE = {"app_name": "shop", "user_id": "u", "session_id": "s"}
LAST_SIX = GetSessionConfig(num_recent_events=6)


def said(number, text=None, **fields):
    role, author = ("model", "clerk") if number % 2 else ("user", "user")
    content = types.Content(role=role, parts=[types.Part(text=text or f"line{number}")])
    return Event(
        id=f"e{number}",
        invocation_id=f"i{number // 2}",
        author=author,
        content=content,
        timestamp=number + 1e9,
        **fields,
    )


class Chat(Shop):
    """A shop with a history, and one execution for each message."""

    def __init__(self, ledger, service="sqlite", strategy="calls", *, length=40, recent=None, **options):
        super().__init__(ledger, service, strategy, **options)
        self.recent = recent
        self.count = 0
        if length:
            self.rewrite(map(said, range(length)))

        @flow(name="reply")
        async def reply(message):
            config = RunConfig(get_session_config=self.recent)
            return await self.durable.run(ask(message, run_kwargs={"run_config": config}))

        self.reply = reply

    def rewrite(self, events):
        async def rewrite():
            await self.sessions.delete_session(**PLACE)
            session = await self.sessions.create_session(**PLACE)
            for event in events:
                await self.sessions.append_event(session, event)

        asyncio.run(rewrite())

    def send(self, message="hello"):
        self.count += 1
        handle = self.reply.with_options(exec_id=f"m{self.count}").run(message)
        assert not handle.get().warnings
        return handle.exec_id

    def lines(self, session_id="s"):
        return lines(self.session(session_id).events)


def lines(events):
    return [(event.id, event.content.parts[0].text) for event in events]


def recorded(exec_id):
    """The history that an execution's turn started from."""
    store = open_store()
    start = SessionSnapshot.read(store, store.executions.entries(store.executions.get(exec_id).number))
    history = store.load_chain(start.history)
    assert len(history) == start.length
    return lines(history)


def keys(exec_id):
    store = open_store()
    return [record.key for record in store.executions.checkpoints(store.executions.get(exec_id).number)]


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    """Calling it makes the process know no chain, like a new one."""

    def forget():
        monkeypatch.setattr(chains, "_memory", chains.PerProcess(chains._Memory))

    forget()
    return forget


@pytest.fixture
def work(monkeypatch):
    """Counts the values that are hashed or packed, and the bytes of the blobs that are sent to the store."""
    counts = collections.Counter()

    def count(owner, name, amount):
        real = getattr(owner, name)

        def counted(*arguments, **options):
            counts[name] += amount(*arguments)
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    count(values, "pack", lambda *_: 1)
    count(values, "fingerprint", lambda *_: 1)
    count(blobs, "write", lambda db, holder, written, *_: sum(map(len, written.values())))
    return counts


@pytest.mark.parametrize(("kind", "recent"), [("calls", None), ("calls", LAST_SIX), ("runner_call", None)])
def test_a_message_encodes_and_writes_no_more_on_a_longer_session(work, kind, recent):
    costs = []
    chat = Chat(None, "memory", kind, recent=recent)
    for length in (16, 160):
        chat.rewrite(map(said, range(length)))
        chat.send()
        work.clear()
        chat.send()
        costs.append(dict(work))
    assert costs[1] == pytest.approx(costs[0], rel=0.1)


@pytest.mark.costly
@pytest.mark.parametrize("service", ["sqlite", pytest.param("database", marks=pytest.mark.thorough)])
def test_a_window_is_all_that_is_read_and_the_record_is_whole(monkeypatch, forget, service):
    chat = Chat(None, service, recent=LAST_SIX)
    chat.send()
    read, get = [], chat.sessions.get_session

    async def counted(**arguments):
        session = await get(**arguments)
        read.append(len(session.events))
        return session

    for _ in range(2):
        before = chat.lines()
        forget()
        with monkeypatch.context() as patch:
            patch.setattr(chat.sessions, "get_session", counted)
            exec_id = chat.send("add tea")
        assert recorded(exec_id) == before
    assert read == [14, 1, 14, 1]  # its last event is looked at again before a tool runs


@pytest.mark.thorough
@pytest.mark.parametrize("service", SERVICES)
@pytest.mark.parametrize(
    "recent", [LAST_SIX, GetSessionConfig(num_recent_events=0), GetSessionConfig(after_timestamp=1e9 + 14)]
)
def test_a_model_sees_the_window_that_plain_adk_shows_it(service, recent):
    chat = Chat(None, service, length=30, recent=recent)

    async def plain(message):
        content = types.Content(role="user", parts=[types.Part(text=message)])
        config = RunConfig(get_session_config=recent)
        async for _ in chat.runner.run_async(user_id="u", session_id="s", new_message=content, run_config=config):
            pass

    seen, messages = [], ["hello", "pay a, pay b, pay c, pay d, pay e", "hello"]
    chat.model.on_call = lambda request: seen.append([content.parts[0].text for content in request.contents])
    for message in messages:
        before = chat.lines()
        assert recorded(chat.send(message)) == before
    ours, seen[:] = seen[:], []
    chat.rewrite(map(said, range(30)))
    for message in messages:
        asyncio.run(plain(message))
    assert ours == seen != []


def test_a_carried_chain_gives_the_keys_of_a_new_process_and_notices_an_edit(forget, strategy):
    chat, found = Chat(None, "memory", strategy), []
    edited = [said(number, "edited" if number == 3 else None) for number in range(40)]
    for history in (list(map(said, range(40))), edited):
        for is_new_process in (False, False, True):
            chat.rewrite(history)
            if is_new_process:
                forget()
            exec_id = chat.send()
            assert recorded(exec_id) == lines(history)
            found.append(keys(exec_id))
    assert found[0] == found[1] == found[2] != found[3] == found[4] == found[5]


def test_blocks_that_json_would_confuse_have_different_checksums():
    def checksum(value):
        part = types.Part.from_function_response(name="f", response={"value": value})
        return chains._checksum([types.Content(parts=[part])] * chains.BLOCK)

    different = [None, float("nan"), 1, 1.0, True, [1], (1,), {1}, "a", b"a"]
    assert len(set(map(checksum, different)) - {None}) == len(different)
    assert checksum(lambda: None) is None


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@pytest.mark.parametrize("recent", [None, LAST_SIX])
def test_a_carried_chain_outlives_the_executions_that_wrote_it(client, ledger, recent):
    chat = Chat(ledger, recent=recent)
    first, second = chat.send(), chat.send()
    before = chat.lines()
    chat.hooks["pay now"] = lambda: asyncio.to_thread(
        lambda: [client.executions.delete(each) for each in (first, second)]
    )
    last = chat.send("pay now")
    assert recorded(last) == before
    client.executions.export(last, to="last.zip")
    client.executions.delete(last)
    assert open_store().database.read(lambda db: db.execute("SELECT count(*) FROM blobs").fetchone())[0] == 0
    now = chat.lines()
    assert recorded(chat.send()) == now
    configure(store="elsewhere.db")
    KitaruClient().executions.import_("last.zip")
    assert recorded(last) == before


@pytest.mark.costly
def test_a_secret_that_is_named_later_is_sealed_in_the_history_from_then_on(client):
    for recent, secret in ((None, "first-secret-of-the-chat"), (LAST_SIX, "second-secret-of-the-chat")):
        chat = Chat(None, length=0, recent=recent)
        chat.count = len(secret) * 10
        writes = EventActions(state_delta={secret[:5]: secret})
        chat.rewrite([said(0, actions=writes), *map(said, range(1, 40))])
        chat.send()
        configure(secret_state_keys=[secret[:5]])
        store, exec_id = open_store(), chat.send()
        link = SessionSnapshot.read(store, store.executions.entries(store.executions.get(exec_id).number)).history
        assert secret not in repr(store.load_chain(link, values.View.LENIENT))


def test_a_replay_of_a_turn_with_a_window_forks_the_whole_history():
    chat = Chat(None, recent=LAST_SIX)
    chat.send()
    before, exec_id = chat.lines(), chat.send()
    asyncio.run(chat.sessions.delete_session(**PLACE))
    chat.agent.instruction = "Serve quickly."
    assert chat.lines(chat.reply.replay(exec_id, live=True).get().session_id)[:-2] == before


@pytest.mark.costly
def test_a_tool_that_reads_its_session_gets_more_than_the_window():
    chat, seen = Chat(None, recent=LAST_SIX), []

    async def look(item: str, tool_context):
        session = await tool_context._invocation_context.session_service.get_session(**PLACE)
        seen.extend(lines(session.events))

    chat.agent.tools.append(look)
    chat.send()
    before = chat.lines()
    chat.send("look back")
    assert seen[:-2] == before


@pytest.mark.costly
def test_old_events_that_were_deleted_stay_deleted_and_leave_the_records(ledger, monkeypatch):
    monkeypatch.setattr(window, "WHOLE_EVERY", 44)
    chat = Chat(ledger, recent=LAST_SIX, hooks={"model#3": fail_once})
    chat.send()
    with contextlib.closing(sqlite3.connect("sessions.db")) as db, db:
        db.execute("DELETE FROM events WHERE id IN ('e0', 'e1')")
    before = chat.lines()
    with pytest.raises(KitaruExecutionError):
        chat.send("pay now")
    chat.count -= 1
    chat.send("pay now")
    assert ledger.counts["pay now"] == 1
    assert chat.lines()[:-4] == before
    for _ in range(4):
        before, exec_id = chat.lines(), chat.send()
    assert recorded(exec_id) == before


def test_an_erased_message_is_in_no_execution_that_follows_the_deletion_of_those_that_saw_it(client, ledger):
    chat = Chat(ledger, recent=LAST_SIX)
    saw_it = [chat.send(), chat.send()]
    chat.rewrite([said(0, "erased"), *chat.session().events[1:]])
    chat.send()
    for exec_id in saw_it:
        client.executions.delete(exec_id)
    fork = chat.reply.replay(chat.send(), flow_overrides={"message": "other"}, live=True).get().session_id
    assert chat.lines(fork)[0] == ("e0", "erased")


def test_a_large_state_is_stored_once_for_all_tool_calls_and_exported_whole(client):
    shop, state = Shop(None), {f"doc{number}": values.hash_of(number) * 15 for number in range(300)}

    @flow
    async def fill():
        await shop.durable.run(ask(", ".join(f"add {number}" for number in range(10)), initial_state=state))

    exec_id = fill.run().exec_id
    stored = open_store().database.read(lambda db: db.execute("SELECT sum(length(data)) FROM blobs").fetchone())[0]
    assert stored < 2 * len(str(state))
    client.executions.export(exec_id, to="fill.zip")
    configure(store="elsewhere.db")
    KitaruClient().executions.import_("fill.zip")
    store = open_store()
    *_, last = (
        each for each in store.executions.checkpoints(store.executions.get(exec_id).number) if each.kind == "tool"
    )
    assert store.load(last.inputs)["state"] == state | {"cart": list(map(str, range(9)))}
