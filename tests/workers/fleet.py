"""Real worker processes: forks that run the command line. By default they serve `tests.workers.flows`."""

import functools
import os
import signal
import sys
from pathlib import Path

from kitaru_adk.cli import main
from kitaru_adk.testing.preload import Preload
from tests.support.processes import Child, in_child, wait_until
from tests.workers import flows


class Worker:
    def __init__(self, words, log):
        def run():
            descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(descriptor, 1)
            os.dup2(descriptor, 2)
            sys.stdout, sys.stderr = (os.fdopen(n, "w", buffering=1, closefd=False) for n in (1, 2))
            try:
                main(["worker", *map(str, words)])
            except SystemExit as stop:
                return stop.code

        self._log, self._is_reaped = log, False
        log.touch()
        self._child = Child(run)
        self.pid = self._child.pid

    @property
    def log(self):
        return self._log.read_text()

    @property
    def is_alive(self):
        return not self._is_reaped and not self._child._results.poll()

    def signal(self, number):
        os.kill(self.pid, number)

    def exit_code(self, timeout=30):
        """Wait for it to end. `KILLED` if a signal ended it."""
        self._is_reaped = True
        return self._child.result(timeout)

    def stop(self):
        self.signal(signal.SIGTERM)
        return self.exit_code()

    def kill(self):
        if self.is_alive:
            self.signal(signal.SIGKILL)
        if not self._is_reaped:
            self.exit_code()


class Fleet:
    """`options` go to every worker, as in `Fleet("--temporal", address)`. Leaving the `with` kills them all."""

    def __init__(self, *options):
        self._options, self.workers = options, []
        _warm_up()

    def __enter__(self):
        return self

    def __exit__(self, *details):
        for worker in self.workers:
            worker.kill()
            print(f"worker {worker.pid}:\n{worker.log}")  # shown if the test failed

    def start(self, *options, modules=(flows.__name__,)):
        """A worker that has announced itself, or has already ended."""
        worker = Worker([*modules, *self._options, *options], Path(f"worker-{len(self.workers)}.log").resolve())
        self.workers.append(worker)
        wait_until(lambda: "concurrency" in worker.log or not worker.is_alive)
        return worker

    def start_many(self, count=3, *options):
        return [self.start(*options) for _ in range(count)]

    @property
    def alive(self):
        return [worker for worker in self.workers if worker.is_alive]

    def holding(self, call):
        """Wait until a worker has started this call, and return the one that did so last."""
        wait_until(lambda: flows.pids(call))
        return next(worker for worker in self.workers if worker.pid == flows.pids(call)[-1])


@functools.cache
def _warm_up():
    """Once here, what each fork would otherwise spend on its first turn."""
    import kitaru_adk.cli.worker  # noqa: F401

    def first_turn():
        flows.order.with_options(store=Path("warm-up.db").resolve()).run("warm-up")
        return Preload.of_this_process()

    in_child(first_turn).apply()
    for name in ("ledger.txt", "pids.txt", "sessions.db"):
        Path(name).unlink(missing_ok=True)
