"""The dashboard's pages, on a large store and on a long execution."""

import contextlib
import functools
import sqlite3

from kitaru_adk import configure
from kitaru_adk.store.schema import POSITIONS
from tests.benchmarks.checkpoints import many_checkpoints
from tests.benchmarks.figures import Figure, medians, ms
from tests.benchmarks.listing import SIZES, fill
from tests.dashboard.site import Site

LENGTHS = (500, 5000)


@contextlib.contextmanager
def serving(store):
    configure(store=store)
    site = Site()
    site.sign_in()
    try:
        yield lambda path: site.http.get(path).raise_for_status()
    finally:
        site.stop()


def spread(store, size):
    """500 executions a day, which ten users have started in sessions of five. Every fifth is a child."""
    with contextlib.closing(sqlite3.connect(store)) as db, db:
        age = f"({size} - number) * 86400.0 / 500"
        db.execute(f"UPDATE executions SET started_at = started_at - {age}, ended_at = ended_at - {age}")
        before = "SELECT exec_id FROM executions parent WHERE parent.number = executions.number - 1"
        db.execute(f"UPDATE executions SET parent_id = ({before}) WHERE number % 5 = 0")
        session = f"id / {POSITIONS} / 5"
        names = f"app_name = 'shop', user_id = 'u' || ({session} % 10), session_id = 's' || ({session})"
        db.execute(f"UPDATE checkpoints SET {names}")


async def figure(measure, small, large):
    few, many = (await medians({"small": small, "large": large}, rounds=15)).values()
    return Figure(f"Dashboard: {measure}", many / few, f"{ms(many)} against {ms(few)}")


async def measure():
    for size in SIZES:
        fill(f"{size}.db", size)
        spread(f"{size}.db", size)
    for length in LENGTHS:
        many_checkpoints.with_options(exec_id=f"long-{length}", store=f"{SIZES[1]}.db").run(length)
    with serving(f"{SIZES[0]}.db") as small, serving(f"{SIZES[1]}.db") as large:
        for name, path in (
            ("the list", "/"),
            ("a filtered list", "/?flow=order&status=failed"),
            ("a user's last week", "/?user=u3&since=7d"),
            ("the last hour", "/?flow=order&since=1h"),
            ("a search by id", "/?q=copy-"),
            ("the overview of a day", "/overview?flow=order"),
            ("the inbox", "/inbox"),
        ):
            pages = (functools.partial(get, path) for get in (small, large))
            yield await figure(f"{name} at 100,000 executions, against 1,000", *pages)
        for name, path in (("a timeline", "/executions/long-{0}"), ("a comparison", "/compare?a=long-{0}&b=long-{0}")):
            pages = (functools.partial(large, path.format(length)) for length in LENGTHS)
            yield await figure(f"{name} of 5,000 checkpoints, against 500", *pages)
