"""Users chat with two replicas on PostgreSQL, while replicas are killed or stopped and clients reconnect.

It is judged from outside the store: by a log that every call writes to as it starts, by what the clients received, and
by the session of the same chat on ADK's own server. `nox -s soak-serving -- --help`.
"""

import argparse
import asyncio
import collections
import contextlib
import importlib
import itertools
import json
import os
import random
import signal
import tempfile
import time
from pathlib import Path
from unittest import mock

import httpx
from google.adk.agents import LlmAgent
from google.adk.sessions import Session as AdkSession
from google.adk.tools import FunctionTool

from kitaru_adk.store import liveness
from kitaru_adk.testing import ScriptedModel, call, comparable_session, last_user_text
from tests.serving import shop
from tests.serving.servers import Server, Session, ours, server_sent, stock, story
from tests.support.postgres import Postgres
from tests.support.processes import Child

LOG = Path("calls.log")
STEPS = {"buy": ["model-0", "charge", "model-1", "ship", "model-2"], "refund": ["model-0", "refund", "model-1"]}
PRELOADED = [
    *("asyncpg", "sqlalchemy.dialects.postgresql.asyncpg", "google.adk.sessions.database_session_service"),
    *("kitaru_adk.store.postgres.database", "genai_prices.data", "google.adk.models.google_llm"),
]
"""Or each restart would spend seconds on them."""
VERBS = ["buy", "buy", "refund"]


def note(*words):
    with LOG.open("a") as file:
        file.write(" ".join(map(str, words)) + "\n")


async def work(item, step):
    note("start", item, step, os.getpid())
    await asyncio.sleep(random.uniform(0, 0.5))


async def charge(item: str, tool_context):
    await work(item, "charge")
    tool_context.state["charged"] = [*tool_context.state.get("charged", []), item]
    return {"charged": item}


async def ship(item: str):
    await work(item, "ship")
    return {"shipped": item}


async def refund(item: str):
    await work(item, "refund")
    return {"refunded": item}


async def reply(request):
    verb, item = last_user_text(request).split()
    result = request.contents[-1].parts[0].function_response
    done = STEPS[verb].index(result.name) + 1 if result else 0
    await work(item, STEPS[verb][done])
    return call(STEPS[verb][done + 1], item=item) if STEPS[verb][done + 1 :] else f"Done with {item}."


def agent():
    tools = [charge, ship, FunctionTool(refund, require_confirmation=True)]
    return LlmAgent(name="shop", model=ScriptedModel(reply), tools=tools)


class User:
    """Sends each message until it has the whole answer. Unless it is calm, it often hangs up and tries any replica."""

    def __init__(self, name, clients, chance, counts, is_calm):
        self.name, self._chance, self._counts, self._is_calm = name, chance, counts, is_calm
        self._sessions = [Session(http, "main", user=name) for http in clients]

    async def chat(self):
        """All the events that it received."""
        first, second, third = (f"{verb} {self.name}-{number}" for number, verb in enumerate(VERBS))
        is_admitted = asyncio.Event()
        answering = asyncio.create_task(self._send(first, "m0", is_admitted))
        answering.add_done_callback(lambda _: is_admitted.set())
        await (answering if self._is_calm else is_admitted.wait())  # the second comes in mid-turn
        later = await self._send(second, "m1")
        asked = await self._send(third, "m2")
        request = asked[1]["content"]["parts"][0]["functionCall"]["id"]
        return [*await answering, *later, *asked, *await self._send(shop.confirmation(request), "m3")]

    async def _send(self, message, key, is_admitted=None):
        events, turn = [], None
        while True:
            session = self._chance.choice(self._sessions)
            request, known = session.request(message, key), list(events)
            if turn and self._chance.random() < 0.5:
                request, known = session.following(turn, events[-1]["cursor"] if events else None), []
            try:
                async with contextlib.aclosing(await session.http.send(request, stream=True)) as response:
                    if response.status_code == 500:  # as when ADK's pool of database connections is used up
                        self._counts["500s"] += 1
                        assert self._counts["500s"] < 100, "the replicas fail, or are overloaded: see their logs"
                        continue
                    turn = response.raise_for_status().headers.get("Turn-Id", turn)
                    if is_admitted and turn:
                        is_admitted.set()
                    if await self._read(response, known, events):
                        return events
            except httpx.TransportError:
                await asyncio.sleep(self._chance.uniform(0.2, 1))
            self._counts["reconnects"] += 1

    async def _read(self, response, known, events):
        """False if the stream was cut short. `known` are the events that it must begin with."""
        lines = []
        async for line in response.aiter_lines():
            lines.append(line)
            if line:
                continue
            [event], lines = server_sent(lines), []
            if "error" in event:
                assert event["error"].startswith("HandedBack"), (self.name, event["error"])
                return False
            if known:
                assert event["id"] == known.pop(0)["id"], self.name
                continue
            events.append(event)
            for part in event["content"]["parts"]:
                result = part.get("functionResponse", {"response": {}})
                for item in (item for name, item in result["response"].items() if name != "error"):
                    note("seen", item, result["name"], 0)
            if not self._is_calm and self._chance.random() < 0.1:
                return False
        return True


def chat(urls, users, seed, is_calm, at_once=1):
    """In a process of its own, so that no replica is forked with its sockets. What each user received, and counts."""

    async def everyone():
        counts, limits = collections.Counter(), httpx.Limits(max_connections=None, max_keepalive_connections=0)
        clients = [httpx.AsyncClient(base_url=url, timeout=600, trust_env=False, limits=limits) for url in urls]
        room = asyncio.Semaphore(at_once)

        async def one(name):
            async with room:
                return story(await User(name, clients, random.Random(f"{seed} {name}"), counts, is_calm).chat())

        return dict(zip(users, await asyncio.gather(*map(one, users)), strict=True)), counts

    try:
        return asyncio.run(everyone())
    finally:
        Path("over").touch()


def sessions_of(server, users):
    found = {name: AdkSession.model_validate(server.session("main", user=name).get()) for name in users}
    return {name: comparable_session(session) for name, session in found.items()}


def undisturbed(users):
    server = Server(stock, "--session_service_uri", "memory://", "--auto_create_session").start()
    try:
        received, _ = Child(chat, [server.url], users, 0, is_calm=True).result(3600)
        return received, sessions_of(server, users)
    finally:
        server.kill()
        LOG.unlink()
        Path("over").unlink()


def calls_so_far():
    return LOG.read_text().count("start ") if LOG.exists() else 0


def without_name(name, value):
    """Users' chats differ only in their items' names."""
    return json.dumps(value, sort_keys=True).replace(f"{name}-", "user-")


def disturb(replicas, chance, every):
    """Until the chats are over. Gives the ids of the killed processes, and how many were stopped."""
    killed, stopped = set(), 0
    while True:
        number = len(killed) + stopped + 1
        due = calls_so_far() + every * chance.uniform(0.5, 1.5)  # by progress, so that a slow machine gets there too
        while calls_so_far() < due:
            if Path("over").exists():
                return killed, stopped
            time.sleep(0.1)
        replica = replicas[number % 2]
        if number % 3:
            killed.add(str(replica.pid))
            replica.kill()
        else:
            stopped += 1
            replica.terminate()
            assert replica.exit_code() == 0
        replica.start()


def repeats_in_flight(users, killed):
    """A call may start again only if its process was killed, no later call had begun and no client had its result."""
    starts, seen, repeats = collections.defaultdict(list), set(), 0
    for kind, item, step, process in map(str.split, LOG.read_text().splitlines()):
        if kind == "seen":
            seen.add((item, step))
            continue
        assert (item, step) not in seen, f"{step} of {item} ran after its result had been sent"
        if starts[item] and starts[item][-1][0] == step:
            assert starts[item].pop()[1] in killed, f"{step} of {item} ran twice without a kill"
            repeats += 1
        starts[item].append((step, process))
    for name, (number, verb) in itertools.product(users, enumerate(VERBS)):
        assert [step for step, _ in starts[f"{name}-{number}"]] == STEPS[verb], (name, starts[f"{name}-{number}"])
    return repeats


def soak(store, count, at_once, every, seed):
    """In the current folder. Raises `AssertionError` if a promise is broken, and otherwise gives its figures."""
    users = [f"u{number:05}" for number in range(count)]  # of one length: it counts in the tokens
    Path("agents/shop").mkdir(parents=True)
    Path("agents/shop/agent.py").write_text("from tests.serving.soak import agent\nroot_agent = agent()")
    expected, expected_sessions = undisturbed(users[:1])
    for module in PRELOADED:
        importlib.import_module(module)
    sessions = store.partition("?")[0].replace("postgresql", "postgresql+asyncpg")
    words = ("--store", store, "--session_service_uri", sessions, "--log_level", "WARNING")
    replicas, began = [Server(ours, *words) for _ in range(2)], time.monotonic()
    with contextlib.ExitStack() as stack:
        for replica in replicas:
            stack.callback(replica.start().kill)
        for name in users:
            replicas[0].session("main", user=name).create()
        clients = Child(chat, [replica.url for replica in replicas], users, seed, is_calm=False, at_once=at_once)
        stack.callback(lambda: Path("over").exists() or os.kill(clients.pid, signal.SIGKILL))
        killed, stopped = disturb(replicas, random.Random(seed), every)
        received, counts = clients.result()
        found = sessions_of(replicas[0], users)
        for name in users:
            assert without_name(name, received[name]) == without_name(users[0], expected[users[0]]), (
                name,
                received[name],
            )
            assert without_name(name, found[name]) == without_name(users[0], expected_sessions[users[0]]), (
                name,
                found[name],
            )
            assert replicas[1].session("main", user=name).statuses() == ["completed"] * 4, name
    figures = {"users": count, "messages": 4 * count, "kills": len(killed), "SIGTERMs": stopped, **counts}
    repeats = repeats_in_flight(users, killed)
    return figures | {"calls in flight that ran again": repeats, "seconds": round(time.monotonic() - began)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=200)
    parser.add_argument("--at-once", type=int, default=20, help="how many of them chat at a time")
    parser.add_argument("--every", type=int, default=200, help="about how many calls lie between two faults")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--machines", action="store_true", help="a death is noticed only when the lease runs out")
    options = parser.parse_args()
    os.environ["KITARU_ADK_KEY"] = "the key of the soak"
    folder, postgres = tempfile.mkdtemp(prefix="soak-"), Postgres()
    print(f"The logs are in {folder}.", flush=True)
    apart = mock.patch.object(liveness, "is_gone", return_value=False) if options.machines else contextlib.nullcontext()
    try:
        with contextlib.chdir(folder), apart:
            figures = soak(postgres.url(), options.users, options.at_once, options.every, options.seed)
    finally:
        postgres.remove()
    print(*(f"{name}: {figure}" for name, figure in figures.items()), sep="\n")
    print("No finished call ran twice, no message was lost, and each session equals the undisturbed one.")


if __name__ == "__main__":
    main()
