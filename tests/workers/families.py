"""The soak's parents and children, whose calls share one rate limit, and how they are judged."""

import collections
import itertools
import os
import time
from pathlib import Path

from kitaru_adk import RateLimit, checkpoint, flow, gather
from tests.support.ledger import Ledger

CHILDREN = 5
QUOTA = RateLimit("soak", calls=6, per=2, concurrent=2)
CALL_SECONDS = 0.2
_LAG_SECONDS = 0.1
"""A call reads the clock a moment after it has started."""


def _note(what, name):
    with open("limited.txt", "a") as ledger:
        ledger.write(f"{what} {name} {os.getpid()} {time.monotonic()}\n")


@checkpoint(rate_limit=QUOTA)
def look_up(name: str) -> str:
    _note("start", name)
    time.sleep(CALL_SECONDS)
    _note("end", name)
    return name


@flow
def member(name: str) -> str:
    return look_up(name)


@flow
def household(tag: str) -> list[str]:
    return gather(*map(member.submit, names(tag)))


def names(tag):
    return [f"{tag}.{number}" for number in range(CHILDREN)]


def judge(parents, kills):
    """A line for the report, and the faults. `kills` says when each worker was killed, by its process id."""
    faults = [
        f"{parent.exec_id} is {parent.status}, with the children {[child.status for child in parent.children]}"
        for parent in parents
        if parent.status != "completed" or parent.result != names(parent.exec_id) or len(parent.children) != CHILDREN
    ]
    lines = map(str.split, Ledger("limited.txt").calls if Path("limited.txt").exists() else ())
    moments = {(what, name, int(pid), float(at)) for what, name, pid, at in lines}
    starts = sorted((at, name, pid) for what, name, pid, at in moments if what == "start")
    ends = {(name, pid): at for what, name, pid, at in moments if what == "end"}

    pids = collections.defaultdict(list)
    for _, name, pid in starts:
        pids[name].append(pid)
    faults += [f"{name} ran again, and its worker was alive" for name in pids if set(pids[name][:-1]) - kills.keys()]

    spans = (late[0] - early[0] for early, late in zip(starts, starts[QUOTA.calls :], strict=False))
    if (shortest := min(spans, default=float("inf"))) < QUOTA.per - _LAG_SECONDS:
        faults.append(f"{QUOTA.calls + 1} limited calls started within {shortest:.2f} s")
    changes = [(at, 1) for at, _, _ in starts]
    changes += [(ends.get((name, pid)) or kills.get(pid, float("inf")), -1) for _, name, pid in starts]
    if (most := max(itertools.accumulate(change for _, change in sorted(changes)), default=0)) > QUOTA.concurrent:
        faults.append(f"{most} limited calls ran at once")
    return (
        f"parents: {len(parents)}; their children's limited calls: {len(starts)}, of which repeats: "
        f"{len(starts) - len(pids)}; most at once: {most}; shortest span of {QUOTA.calls + 1} starts: {shortest:.2f} s"
    ), faults
