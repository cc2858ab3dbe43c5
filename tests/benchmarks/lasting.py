"""What goes on for long: a chat of thousands of turns, a large state, a polling loop, a queue of messages."""

import asyncio
import os
import time

from google.adk.agents import LlmAgent
from google.adk.agents.run_config import RunConfig
from google.adk.events import Event
from google.adk.runners import InMemoryRunner
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.genai import types

from kitaru_adk import ADKRunRequest, KitaruADKRunner, flow, sleep
from kitaru_adk.testing import ScriptedModel, call
from tests.benchmarks.agents import make_runner, new_id
from tests.benchmarks.checkpoints import nothing
from tests.benchmarks.figures import Figure, medians, ms
from tests.benchmarks.growth import bytes_and_memory, file_bytes, kb, tenfold

WINDOW = RunConfig(get_session_config=GetSessionConfig(num_recent_events=20))
runners = {}


async def chat_of(turns):
    """The name of a runner whose session "s" has this many turns."""
    sessions = SqliteSessionService(f"{new_id()}.db")
    session = await sessions.create_session(app_name="bench", user_id="u", session_id="s")
    said = [
        Event(invocation_id=f"i{turn}", author=author, content=content(f"{turn} " + "word " * 40))
        for turn in range(turns)
        for author, content in (("user", types.UserContent), ("clerk", types.ModelContent))
    ]
    await sessions.append_events(session, said)
    runners[name := new_id()] = make_runner(0, sessions=sessions)
    return name


@flow
async def reply(chat, has_window):
    run_kwargs = {"run_config": WINDOW} if has_window else {}
    request = ADKRunRequest(user_id="u", session_id="s", message="Go.", run_kwargs=run_kwargs)
    await KitaruADKRunner(runners[chat]).run(request)


async def bare_reply(chat):
    async for _ in runners[chat].run_async(user_id="u", session_id="s", new_message=types.UserContent("Go.")):
        pass


async def bytes_a_message(chat):
    store, messages = f"{new_id()}.db", 8
    send = reply.with_options(store=store).run_async
    await send(chat, False)
    before = file_bytes(store)
    for _ in range(messages):
        await send(chat, False)
    return (file_bytes(store) - before) / messages


async def long_chats():
    short, long, plain = [await chat_of(turns) for turns in (200, 2000, 2000)]
    contenders = {chat: lambda chat=chat: reply.run_async(chat, True) for chat in (short, long)}
    yield tenfold("turns, with a window of 20: a message", *(await medians(contenders, 15)).values(), ms)
    times = await medians({"ours": lambda: reply.run_async(long, False), "bare": lambda: bare_reply(plain)}, 7)
    detail = f"{ms(times['ours'])} against {ms(times['bare'])}"
    yield Figure("A message after 2,000 turns, with no window, against bare ADK", times["ours"] / times["bare"], detail)
    yield tenfold("turns: bytes for a message", await bytes_a_message(short), await bytes_a_message(long), kb)


def count(number: int, tool_context) -> dict:
    tool_context.state["count"] = number
    return {}


@flow
async def with_large_state():
    model = ScriptedModel([*(call("count", number=number) for number in range(100)), "Done."])
    runner = KitaruADKRunner(InMemoryRunner(agent=LlmAgent(name="clerk", model=model, tools=[count])))
    state = {f"page {number}": os.urandom(500).hex() for number in range(1000)}
    await runner.run(ADKRunRequest(user_id="u", session_id="s", message="Go.", initial_state=state))


def poll(times, seconds):
    for number in range(times):
        nothing(number)
        sleep(seconds)


sync_polls = flow(poll)


@flow
async def async_polls(times, seconds):
    poll(times, seconds)


async def cpu_seconds(work):
    began = time.process_time()
    await work
    return time.process_time() - began


async def polling():
    async def in_sync_flow(times, seconds):
        await asyncio.to_thread(lambda: sync_polls.run(times, seconds).wait())

    async def in_async_flow(times, seconds):
        await (await async_polls.run_async(times, seconds)).wait_async()

    for what, run, seconds in [
        ("sleeps whose time has passed", in_async_flow, 0),
        ("sleeps of 10 ms in sync code", in_sync_flow, 0.01),
        ("sleeps of 10 ms on an event loop", in_async_flow, 0.01),
    ]:
        await run(2, seconds)
        yield tenfold(f"{what}: CPU", *[await cpu_seconds(run(times, seconds)) for times in (30, 300)], ms)


async def queued(messages):
    """With a window, or the chat's growing history would count too."""
    chat = await chat_of(10)
    return await cpu_seconds(asyncio.gather(*(reply.run_async(chat, True) for _ in range(messages))))


async def measure():
    async for figure in long_chats():
        yield figure
    stored, _ = await bytes_and_memory(with_large_state)
    yield Figure("Bytes stored for 1 MB of state and 100 calls that change it, against that", stored / 1e6, kb(stored))
    async for figure in polling():
        yield figure
    yield tenfold("messages queued on one session: CPU", await queued(10), await queued(100), ms)
