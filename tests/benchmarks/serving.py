"""The CPU that a request costs its server: `kitaru-adk serve` beside `adk api_server`, on the same session service."""

import contextlib
import multiprocessing
import statistics
import threading
import time
from pathlib import Path

from tests.benchmarks.agents import new_id
from tests.benchmarks.figures import Figure, ms
from tests.serving.servers import Server, ours, stock

CASES = [
    ("ADK's default sessions", 0, ()),
    ("ADK's default sessions", 3, ()),
    ("sessions in memory", 3, ("--session_service_uri", "memory://")),
]
ROUNDS, SESSIONS, MESSAGES = 7, 4, 3


class Metered(Server):
    """A thread in it tells the CPU time of the whole process."""

    def __init__(self, program, *words):
        self._pipe, inner = multiprocessing.Pipe()

        def tell():
            while inner.recv():
                inner.send(time.process_time())

        def run(*arguments):
            threading.Thread(target=tell, daemon=True).start()
            program(*arguments)

        super().__init__(run, *words)

    def cpu(self):
        self._pipe.send(True)
        return self._pipe.recv()

    def cpu_of_a_request(self, app):
        sessions = [self.session(new_id(), app=app).create() for _ in range(SESSIONS)]
        before = self.cpu()
        for session in sessions * MESSAGES:
            assert session.send("Go.", new_id())[-1]["content"]["parts"] == [{"text": "Done."}]
        return (self.cpu() - before) / (SESSIONS * MESSAGES)


async def measure():
    for number, (sessions, calls, words) in enumerate(CASES):
        folder = Path("agents", app := f"bench{number}")
        folder.mkdir(parents=True)
        code = f"from tests.benchmarks.agents import make_runner\nroot_agent = make_runner({calls}).agent"
        (folder / "agent.py").write_text(code)
        times = {Metered(program, *words): [] for program in (stock, ours)}
        with contextlib.ExitStack() as stack:
            for server in times:
                stack.callback(server.start().kill)
            for round_number in range(ROUNDS + 1):
                for server in list(times)[:: -1 if round_number % 2 else 1]:
                    times[server].append(server.cpu_of_a_request(app))
        theirs, own = (statistics.median(seconds[1:]) for seconds in times.values())
        measured = f"A served request with {calls} tool calls, {sessions}: CPU against `adk api_server`"
        yield Figure(measured, own / theirs, f"{ms(own)} against {ms(theirs)}")
