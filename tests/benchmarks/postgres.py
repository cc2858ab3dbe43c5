"""One turn of tool calls, with this library and DBOS on the same PostgreSQL server."""

import contextlib

from dbos_google_adk import DBOSPlugin

from kitaru_adk import configure
from tests.benchmarks.agents import bare_turn, make_runner, new_id
from tests.benchmarks.figures import Figure, medians, ms
from tests.benchmarks.turns import case_name, dbos_launched, dbos_turn, fetch_step, our_turn, runners
from tests.support.postgres import Postgres

CASES = [(1, 16, 40), (10, 16, 15), (100, 16, 7)]


@contextlib.contextmanager
def server():
    postgres = Postgres()
    try:
        postgres.stop("fast")
        postgres.start(fsync="on")
        yield postgres.url()
    finally:
        postgres.remove()


async def measure():
    with server() as url, dbos_launched(url.partition("?")[0]):
        configure(store=url)
        for calls, size, rounds in CASES:
            runners["plain"] = make_runner(calls, size)
            runners["DBOS"] = make_runner(calls, size, tool=fetch_step, plugins=[DBOSPlugin()])
            contenders = {
                "bare": lambda: bare_turn(runners["plain"], new_id()),
                "calls": lambda: our_turn.run_async("calls"),
                "DBOS": dbos_turn,
            }
            bare, ours, theirs = (await medians(contenders, rounds)).values()
            yield Figure(
                f"{case_name(calls, size)} on PostgreSQL: time added, against what DBOS adds",
                (ours - bare) / (theirs - bare),
                f"bare {ms(bare)}; calls {ours / bare:.2f}x, DBOS {theirs / bare:.2f}x",
                is_share=True,
            )
