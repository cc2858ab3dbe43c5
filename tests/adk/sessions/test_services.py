"""Every ADK session service works, and a fork or a dry run writes nothing of the live user's to any service."""

import asyncio
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.adk.artifacts import FileArtifactService
from google.adk.auth.credential_service.in_memory_credential_service import InMemoryCredentialService
from google.adk.memory import InMemoryMemoryService
from google.adk.models.cache_metadata import CacheMetadata
from google.adk.sessions import BaseSessionService, DatabaseSessionService
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.genai import types

from kitaru_adk import KitaruExecutionError, configure, flow, wait_for_tool_confirmation
from tests.adk.sessions.vertex import ENGINE, vertex_service
from tests.adk.turn.shop import Shop, ask, fail_once, text


def shop_on(sessions, ledger, **options):
    shop = Shop(ledger, **options)
    shop.sessions = shop.runner.session_service = sessions
    return shop


class OwnIds(SqliteSessionService):
    async def create_session(self, *, session_id=None, **arguments):
        return await super().create_session(**arguments)

    async def append_events(self, session, events):
        return [await self.append_event(session, event) for event in events]

    async def append_event(self, session, event):
        await super().append_event(session, event.model_copy(update={"id": uuid.uuid4().hex}))
        return await BaseSessionService.append_event(self, session.model_copy(deep=True), event)


@pytest.mark.thorough(but=2)
@pytest.mark.parametrize("failing", ["pay now", "end"])
def test_a_service_that_assigns_its_own_ids_gets_each_event_once(ledger, strategy, failing):
    shop = shop_on(OwnIds("sessions.db"), ledger, strategy=strategy, hooks={failing: fail_once})
    messages = ("add tea", "add tea, pay now")
    with pytest.raises(KitaruExecutionError):
        shop.run(*messages)
    first, second = shop.run(*messages)
    assert [first.session_id] == [second.session_id] == shop.session_ids() != ["s"]
    session = shop.session(first.session_id)
    assert (len(session.events), session.state, second.warnings) == (10, {"cart": ["tea", "tea"]}, [])

    fork = shop.replay(flow_overrides={"messages": ("add tea", "add jam")})[-1].session_id
    assert (shop.said(fork), shop.session(first.session_id)) == (["add tea", "add jam"], session)


@pytest.mark.parametrize("session_id", ["s", "c" * 60, f"{ENGINE}/sessions/s"])
def test_vertex_ai_takes_a_turn_its_retry_and_its_fork(ledger, monkeypatch, session_id):
    @flow(retries=1)
    async def chat(message):
        return (await shop.durable.run(ask(message, session_id))).session_id

    shop = shop_on(vertex_service(monkeypatch), ledger, hooks={"pay now": fail_once})
    source = chat.run("add tea, pay now")
    before = shop.session(session_id)
    assert (len(before.events), before.state) == (6, {"cart": ["tea"]})
    fork = chat.replay(source.exec_id, flow_overrides={"message": "add jam"}, live=True).get()
    assert shop.session(fork).state == {"cart": ["jam"]}
    assert shop.session(session_id) == before


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@pytest.mark.parametrize("driver", ["aiosqlite", "psycopg", "asyncpg"])
def test_sync_flows_on_many_threads_share_one_database_service(request, ledger, driver):
    url = "sqlite+aiosqlite:///sessions.db"
    if driver != "aiosqlite":
        url = request.getfixturevalue("postgres").sessions_url(driver)
    others_are_done = threading.Event()
    hooks = {"pay slowly": lambda: others_are_done.wait(60)}
    shop = shop_on(DatabaseSessionService(url), ledger, hooks=hooks)
    chat = flow(lambda message: text(shop.durable.run_sync(ask(message, f"{driver} {message}"))), name="chat")
    asyncio.run(shop.sessions.list_sessions(app_name="shop"))  # which leaves a connection of another loop in the pool
    with ThreadPoolExecutor(10) as threads:
        blocked = threads.submit(chat.run, "pay slowly")
        replies = [handle.get() for handle in threads.map(chat.run, [f"like {number}" for number in range(9)])]
        assert not blocked.done()
        others_are_done.set()
    assert replies == [f"turn 1: [{{'liked': '{number}'}}]" for number in range(9)]
    assert len(shop.session(f"{driver} pay slowly").events) == 4
    asyncio.run(shop.sessions.close())


class Hoarder:
    """A shop whose callback writes the user's last message to every service, and reads it back."""

    def __init__(self, ledger):
        self.shop = shop = Shop(ledger, "sqlite", artifacts=FileArtifactService("artifacts"))
        shop.runner.memory_service = InMemoryMemoryService()
        shop.runner.credential_service = InMemoryCredentialService()
        shop.agent.after_agent_callback = self._hoard
        self.suffix, self.seen = "", None

    async def _hoard(self, callback_context):
        context, said = callback_context, callback_context.user_content.parts[0].text + self.suffix
        invocation = context._invocation_context
        await context.save_artifact("user:note", types.Part.from_bytes(data=said.encode(), mime_type="text/plain"))
        await context.add_session_to_memory()
        credential = type("Config", (), {"credential_key": "key", "exchanged_auth_credential": said})
        await context.save_credential(credential)
        await invocation.session_service.create_session(app_name="shop", user_id="u", session_id=f"about {said}")
        self.seen = [
            (await context.load_artifact("user:note")).inline_data.data.decode(),
            await context.load_credential(credential),
            bool((await context.search_memory(said)).memories),
        ]

    def everything(self):
        runner, owner = self.shop.runner, {"app_name": "shop", "user_id": "u"}
        return [
            asyncio.run(runner.artifact_service.list_versions(**owner, filename="user:note")),
            asyncio.run(runner.memory_service.search_memory(**owner, query="tea jam")),
            repr(runner.credential_service._credentials),
            self.shop.session(),
            [name for name in self.shop.session_ids() if "-replay-" not in name],
        ]


def test_a_fork_keeps_its_artifacts_memories_and_credentials_to_itself(ledger):
    hoarder = Hoarder(ledger)
    hoarder.shop.run("tea")
    before = hoarder.everything()
    hoarder.shop.replay(flow_overrides={"messages": ("jam",)})
    assert hoarder.seen == ["jam", "jam", True]
    assert hoarder.everything() == before


def test_a_dry_run_writes_to_no_service(ledger):
    hoarder = Hoarder(ledger)
    hoarder.shop.run("tea")
    before = hoarder.everything(), hoarder.shop.session_ids()
    hoarder.shop.runner.memory_service = memory = InMemoryMemoryService()
    hoarder.suffix = " again"
    hoarder.shop.visit.replay("x", dry_run=True)
    assert hoarder.seen == ["tea again", "tea again", True]
    assert asyncio.run(memory.search_memory(app_name="shop", user_id="u", query="tea")).memories == []
    before[0][1].memories.clear()
    assert (hoarder.everything(), hoarder.shop.session_ids()) == before


def test_a_dry_run_tells_no_one_of_a_question(ledger):
    @flow
    async def refunding():
        wait_for_tool_confirmation(await shop.durable.run(ask("refund tea")), user_id="u", session_id="s")

    told, shop = [], Shop(ledger, "sqlite")
    configure(on_wait=told.append)
    source = refunding.run()
    assert refunding.replay(source.exec_id, dry_run=True).status == "cancelled"
    assert [wait.exec_id for wait in told] == [source.exec_id]


def test_a_repair_writes_to_the_real_services_and_takes_its_source_over(ledger, client):
    hoarder = Hoarder(ledger)
    hoarder.shop.hooks["pay tea"] = fail_once
    with pytest.raises(KitaruExecutionError):
        hoarder.shop.run("pay tea")
    assert hoarder.shop.visit.replay("x").get()[0].session_id == "s"
    versions, found, *_ = hoarder.everything()
    assert (versions, bool(found.memories)) == ([0], True)
    assert client.executions.get("x").taken_over_by is not None


def test_a_replay_of_a_finished_chat_adds_no_turn_to_it_and_does_not_bring_it_back(ledger):
    shop = Shop(ledger, "sqlite")
    shop.run("add tea")
    longer = shop.replay(flow_overrides={"messages": ("add tea", "add jam")})[-1]
    assert (shop.said(), shop.said(longer.session_id)) == (["add tea"], ["add tea", "add jam"])
    asyncio.run(shop.sessions.delete_session(app_name="shop", user_id="u", session_id="s"))
    assert shop.said(shop.replay()[0].session_id) == ["add tea"]
    assert shop.session() is None


def test_a_live_message_does_not_wait_for_a_replay(ledger):
    def live_message():
        with ThreadPoolExecutor(1) as thread:
            thread.submit(Shop(ledger, "sqlite").run, "hello", exec_id="live").result(timeout=30)

    shop = Shop(ledger, "sqlite", hooks={"model#2": live_message})
    shop.run("tea")
    shop.agent.instruction = "Serve quickly."
    shop.replay()
    assert shop.said() == ["tea", "hello"]


def test_a_fork_is_shown_no_context_cache_of_the_live_session(ledger):
    def name_a_cache(callback_context, llm_response):
        shown.append([event.id for event in callback_context.session.events if event.cache_metadata])
        llm_response.cache_metadata = CacheMetadata(fingerprint="live", contents_count=1)

    shown, shop = [], Shop(ledger, "sqlite")
    shop.agent.after_model_callback = name_a_cache
    shop.run("tea", exec_id="first")
    shop.run("add jam")
    [result] = shop.replay(flow_overrides={"messages": ("add oats",)})
    assert [len(each) for each in shown] == [0, 1, 2, 0, 0]
    assert not any(event.cache_metadata for event in shop.session(result.session_id).events)
