"""Executions on PostgreSQL and Temporal, while workers are killed at random and each server crashes once.

It is judged from a ledger that every call writes to as it starts, outside the store. `nox -s soak -- --help`.
"""

import argparse
import asyncio
import collections
import contextlib
import io
import itertools
import os
import random
import statistics
import tempfile
import time
from typing import NamedTuple
from unittest import mock

import kitaru_adk
import kitaru_adk.workers.temporal
from kitaru_adk.store import liveness
from tests.support.ledger import Ledger
from tests.support.postgres import Postgres
from tests.support.processes import Child
from tests.support.temporal import Temporal
from tests.workers import families, flows
from tests.workers.fleet import Fleet

WORKERS = 3
PARENT_EVERY = 10
CALL_SECONDS = 0.2
OUTAGE_SECONDS = 3.0
TAKEOVER_SECONDS = 15.0


class Call(NamedTuple):
    name: str
    pid: int
    at: float


@contextlib.contextmanager
def servers():
    """Both, in a new folder, with a store that this process and its forks use."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.ExitStack() as stack:
        stack.callback((postgres := Postgres()).remove)
        postgres.stop("fast")
        postgres.start(fsync="on")
        stack.callback((temporal := Temporal()).remove)
        kitaru_adk.configure(store=postgres.url("kitaru_adk"), encryption_key="the key of the soak")
        yield postgres, temporal


async def slow_effect(name):
    with open("calls.txt", "a") as ledger:
        ledger.write(f"{name} {os.getpid()} {time.monotonic()}\n")
    await asyncio.sleep(CALL_SECONDS)


def application(address, count, rate):
    """Submits at a steady rate, and approves the one order in five that asks. One in ten comes with a parent."""
    kitaru_adk.configure(temporal=address)
    executions, start, submitted, unanswered = kitaru_adk.KitaruClient().executions, time.monotonic(), 0, set()
    while submitted < count or unanswered:
        if submitted < count and time.monotonic() >= start + submitted / rate:
            tag, asks = f"order-{submitted}", submitted % 5 == 0
            (flows.approved_order if asks else flows.order).with_options(exec_id=tag).submit(tag)
            unanswered |= {tag} if asks else set()
            if submitted % PARENT_EVERY == 0:
                families.household.with_options(exec_id=f"parent-{submitted}").submit(f"parent-{submitted}")
            submitted += 1
            continue
        for waiting in executions.list(status="waiting"):
            if waiting.exec_id in unanswered:
                executions.input(waiting.exec_id, wait="approval", value=True)
                unanswered.remove(waiting.exec_id)
        time.sleep(0.1)


def harass(fleet, postgres, temporal, options):
    """Until every execution has finished. Returns when each worker was killed, and when each server was away."""
    chance, executions = random.Random(options.seed), kitaru_adk.KitaruClient().executions
    start, span = time.monotonic(), options.executions / options.rate
    restarts = [(span / 3, postgres, {"fsync": "on"}), (span * 2 / 3, temporal, {})]
    kills, outages, next_kill = {}, [], chance.uniform(2, 8)
    while (elapsed := time.monotonic() - start) < options.limit:
        if restarts and elapsed > restarts[0][0]:
            _, server, settings = restarts.pop(0)
            server.stop()
            time.sleep(OUTAGE_SECONDS)
            server.start(**settings)
            outages.append((start + elapsed, time.monotonic()))
        elif next_kill < min(elapsed, span):
            victim = chance.choice(fleet.alive)
            kills[victim.pid] = time.monotonic()
            victim.kill()
            fleet.start()
            next_kill = elapsed + chance.uniform(2, 8)
        elif elapsed > span and not any(executions.list(status=s, limit=1) for s in ("queued", "waiting", "running")):
            break
        time.sleep(0.2)
    return kills, outages


def calls_by_execution():
    calls = collections.defaultdict(list)
    for line in Ledger("calls.txt").calls:
        tag, *name, pid, at = line.split()
        calls[tag].append(Call(" ".join(name), int(pid), float(at)))
    return calls


def judge(calls, kills):
    """A call has finished once its successor starts. So only the last call of a killed worker may come again."""
    repeats, faults = 0, []
    for tag, made in calls.items():
        if [name for name, _ in itertools.groupby(call.name for call in made)] != flows.ORDER_CALLS:
            faults.append(f"{tag} made the calls {made}")
        for first, second in itertools.pairwise(made):
            repeats += first.name == second.name
            if first.name == second.name and not first.at < kills.get(first.pid, 0) + 1 < second.at + 1:
                faults.append(f"{tag} repeated {first}, whose worker was alive")
    return repeats, faults


def takeovers(calls, kills, outages):
    """The seconds from a kill to the repeat of its call in flight: with both servers up throughout, and not."""
    calm, troubled = [], []
    for first, second in (pair for made in calls.values() for pair in itertools.pairwise(made)):
        if first.name == second.name and (killed := kills.get(first.pid)):
            is_troubled = any(down < second.at and killed < up for down, up in outages)
            (troubled if is_troubled else calm).append(second.at - killed)
    return calm, troubled


def spread(seconds):
    return f"{len(seconds)}, median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s" if seconds else 0


def soak(options):
    with servers() as (postgres, temporal), contextlib.redirect_stdout(io.StringIO()) as logs:
        words = families.__name__, "--temporal", temporal.address, "--concurrency", 20
        with Fleet(*words) as fleet, contextlib.ExitStack() as patches:
            patches.enter_context(mock.patch.object(flows, "effect", slow_effect))
            # As on separate machines, where nobody sees a death and the lease has to run out.
            patches.enter_context(mock.patch.object(liveness, "is_gone", lambda token: False))
            fleet.start_many(WORKERS)
            start, submitter = time.monotonic(), Child(application, temporal.address, options.executions, options.rate)
            patches.callback(submitter.result, timeout=5)
            kills, outages = harass(fleet, postgres, temporal, options)
            seconds, survivors = time.monotonic() - start, len(fleet.alive)
        executions, calls = kitaru_adk.KitaruClient().executions.list(), calls_by_execution()
        parents = [found for found in executions if found.flow_name == families.household.name]
        about_families, family_faults = families.judge(parents, kills)
        if len(parents) != len(range(0, options.executions, PARENT_EVERY)):
            family_faults.append(f"only {len(parents)} parents were submitted")
        completed = sum(found.status == "completed" and found.result == "Shipped." for found in executions)
    (repeats, faults), (calm, troubled) = judge(calls, kills), takeovers(calls, kills, outages)
    faults += family_faults
    print(f"completed: {completed} of {options.executions}, in {seconds:.0f} s (seed {options.seed})")
    print(f"workers killed: {len(kills)}; that ended by themselves: {WORKERS - survivors}")
    print("PostgreSQL and Temporal were away for:", " and ".join(f"{up - down:.1f} s" for down, up in outages))
    print(f"calls: {sum(map(len, calls.values()))}; in flight at a kill and repeated: {repeats}; faults: {len(faults)}")
    print(about_families)
    print(f"takeovers with both servers up: {spread(calm)}; over {TAKEOVER_SECONDS:g} s: ", end="")
    print(sum(seconds > TAKEOVER_SECONDS for seconds in calm))
    print(f"takeovers across an outage: {spread(troubled)}")
    if faults or not completed == len(calls) == options.executions or survivors != WORKERS:
        raise SystemExit("\n".join([logs.getvalue(), *faults, "The soak failed."]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--executions", type=int, default=500)
    parser.add_argument("--rate", type=float, default=4.0, help="submissions a second")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--limit", type=float, default=420.0, help="seconds after which it fails")
    soak(parser.parse_args())
