"""One turn of tool calls: bare ADK, this library, ADK's SQLite sessions and DBOS."""

import contextlib

from dbos import DBOS
from dbos_google_adk import DBOSPlugin
from google.adk.sessions.sqlite_session_service import SqliteSessionService

from kitaru_adk import flow
from tests.benchmarks.agents import bare_turn, durable_turn, fetch, make_runner, new_id
from tests.benchmarks.figures import Figure, medians, ms

CASES = [(1, 16, 40), (1, 10_000, 40), (10, 16, 25), (10, 10_000, 25), (100, 16, 5), (100, 10_000, 5)]
runners = {}


@flow
async def our_turn(strategy):
    await durable_turn(runners["plain"], new_id(), strategy)


@DBOS.workflow()
async def dbos_turn():
    await bare_turn(runners["DBOS"], new_id())


fetch_step = DBOS.step()(fetch)


@contextlib.contextmanager
def dbos_launched(url):
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    DBOS.launch()
    try:
        yield
    finally:
        DBOS.destroy()


def case_name(calls, size):
    return f"{calls} call{'s' if calls > 1 else ''} of {'16 B' if size == 16 else '10 KB'}"


async def measure():
    with dbos_launched("sqlite:///dbos.db"):
        for calls, size, rounds in CASES:
            runners["plain"] = make_runner(calls, size)
            runners["SQLite"] = make_runner(calls, size, sessions=SqliteSessionService("sessions.db"))
            runners["DBOS"] = make_runner(calls, size, tool=fetch_step, plugins=[DBOSPlugin()])
            contenders = {
                "bare ADK": lambda: bare_turn(runners["plain"], new_id()),
                "runner_call": lambda: our_turn.run_async("runner_call"),
                "calls": lambda: our_turn.run_async("calls"),
                "ADK's SQLite sessions": lambda: bare_turn(runners["SQLite"], new_id()),
                "DBOS": dbos_turn,
            }
            times = await medians(contenders, rounds)
            bare = times["bare ADK"]
            multiples = ", ".join(f"{name} {seconds / bare:.2f}x" for name, seconds in list(times.items())[1:])
            yield Figure(
                f"{case_name(calls, size)}: time added, against what DBOS adds",
                (times["calls"] - bare) / (times["DBOS"] - bare),
                f"bare {ms(bare)}; {multiples}",
                is_share=True,
                times=times,
            )
