"""Random flows made of threads, gathers, races, timeouts, handled errors and waits.

A plan is a tree of tuples, each of which names a method of `Interpreter`. A part returns what it would on any run, so
runs can be compared. Where it also sees an order, which timing decides, it acts on that in a checkpoint of its own.
"""

import asyncio
import concurrent.futures
import itertools
import random
import time

from kitaru_adk import checkpoint, flow, wait
from tests.support.ledger import Ledger

LEAVES = ["step", "step", "handled_error", "in_thread", "pool", "thread_timeout"]
BRANCHES = ["sequence", "gather", "task_group", "as_completed", "race", "wait_for", "timeout", "nested"]


def make_plan(seed):
    dice, numbers = random.Random(seed), itertools.count()

    def part(depth, may_wait):
        name = f"p{next(numbers)}"
        kind = dice.choice(LEAVES + ["ask"] * may_wait + BRANCHES * (depth > 0))
        if kind not in BRANCHES:
            return kind, name
        may_wait = may_wait and kind in ("sequence", "gather", "task_group")
        return kind, name, *(part(depth - 1, may_wait) for _ in range(dice.randint(2, 3)))

    return "sequence", "all", part(2, True), ("ask", "middle"), part(2, True)


@checkpoint
async def work(name, seconds):
    Ledger().note(name)
    await asyncio.sleep(seconds)
    if name.endswith("fails"):
        raise ConnectionError(name)
    return name


@checkpoint
def blocking_work(name, seconds):
    Ledger().note(name)
    time.sleep(seconds)
    return name


@checkpoint
async def act_on(name, seen):
    Ledger("seen.txt").note(f"{name} {seen}")


class Interpreter:
    """Runs a plan once. Its plain code takes another time on each attempt."""

    def __init__(self, seed):
        self.seed = seed
        self.jitter = random.Random(f"{seed} {Ledger('attempts.txt').note('attempt')}")

    async def run(self, part):
        kind, *arguments = part
        await asyncio.sleep(self.jitter.choice([0, 0, 0.002, 0.02]))
        return await getattr(self, kind)(*arguments)

    def seconds(self, name):
        return random.Random(f"{self.seed} {name}").choice([0, 0.001, 0.01])

    async def step(self, name):
        return await work(name, self.seconds(name))

    async def handled_error(self, name):
        try:
            await self.step(f"{name} fails")
        except ConnectionError as error:
            return repr(error), await self.step(name)

    async def ask(self, name):
        return wait(name=name)

    async def in_thread(self, name):
        return await asyncio.get_running_loop().run_in_executor(None, blocking_work, name, self.seconds(name))

    async def pool(self, name):
        def spread():
            with concurrent.futures.ThreadPoolExecutor(2) as pool:
                futures = [pool.submit(blocking_work, f"{name}{item}", 0.03 + self.seconds(item)) for item in "abc"]
                return [future.result() for future in futures]

        return await asyncio.to_thread(spread)

    async def thread_timeout(self, name):
        try:
            await asyncio.wait_for(asyncio.to_thread(blocking_work, f"{name} optional", 0.08), 0.05)
            await act_on(name, "in time")
        except TimeoutError:
            await act_on(name, "late")

    async def sequence(self, name, *parts):
        return [await self.run(part) for part in parts]

    async def gather(self, name, *parts):
        return await asyncio.gather(*map(self.run, parts))

    async def task_group(self, name, *parts):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self.run(part)) for part in parts]
        return [task.result() for task in tasks]

    async def nested(self, name, *parts):
        @checkpoint(name=name)
        async def around():
            return await self.gather(name, *parts)

        return await around()

    async def then_step(self, part):
        return await self.run(part), await self.step(f"{part[1]} last")

    async def as_completed(self, name, *parts):
        tasks = [asyncio.create_task(self.then_step(part)) for part in parts]
        await act_on(name, [(await done)[1] for done in asyncio.as_completed(tasks)])
        return [task.result() for task in tasks]

    async def race(self, name, *parts):
        async def runner(letter):
            await asyncio.sleep(self.jitter.choice([0, 0.01]))
            return await self.step(f"{name}{letter} optional")

        done, losers = await asyncio.wait(
            [asyncio.create_task(runner(letter)) for letter in "abc"], return_when=asyncio.FIRST_COMPLETED
        )
        for loser in losers:
            loser.cancel()
        await act_on(name, sorted(task.result() for task in done))
        return await self.sequence(name, *parts)

    async def wait_for(self, name, *parts):
        try:
            await asyncio.wait_for(work(f"{name} optional", 60), 0.05)
        except TimeoutError:
            return await self.gather(name, *parts)

    async def timeout(self, name, *parts):
        try:
            async with asyncio.timeout(0.05):
                await self.step(f"{name}a optional")
                await asyncio.gather(work(f"{name}b optional", 60), work(f"{name}c optional", 60))
        except TimeoutError:
            return await self.sequence(name, *parts)


@flow
async def generated(seed):
    return await Interpreter(seed).run(make_plan(seed))
