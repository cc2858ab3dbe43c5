"""One run of a scenario in a forked process, which ends with all that it started."""

import asyncio
import contextlib
import faulthandler
import gc
import inspect
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, NamedTuple, NoReturn, TypeAlias

from kitaru_adk import settings
from kitaru_adk.testing.ledger import Ledger
from kitaru_adk.testing.preload import Preload
from kitaru_adk.testing.watcher import Watcher

Scenario: TypeAlias = Callable[[Path], Any]

_GRACE_SECONDS: Final = 2.0
_OUTPUT_SHOWN: Final = 4000
_FRAMES_SHOWN: Final = 20


class Actors(NamedTuple):
    """What one process runs: the second actor, if there is one, and then the scenario."""

    scenario: Scenario
    meanwhile: Scenario | None


@dataclass
class Ending:
    """How a scenario's process ended: killed at a crash point, with a failure, or with its outcome."""

    points: list[str] = field(default_factory=list)
    killed: bool = False
    failure: str | None = None
    outcome: Any = None
    preload: Preload | None = None


class Process:
    """A fork that runs the scenario at once. Call `collect` or `stop`, once. A test's first reports its `Preload`."""

    def __init__(
        self, actors: Actors, folder: Path, ledger: Ledger, kill_at: int | None, timeout: float, *, is_first: bool
    ) -> None:
        self._folder, self._timeout, self._is_first = folder, timeout, is_first
        self._ending, self._output = folder / "ending.pickle", folder / "output.txt"
        self._stacks = folder / "stacks.txt"
        self._ending.unlink(missing_ok=True)
        self._expires = time.monotonic() + timeout
        self.deadline = self._expires + _GRACE_SECONDS
        self._sentinel, held = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                os.setsid()
                self._run_in_child(actors, ledger, kill_at)
            finally:
                os._exit(1)
        os.close(held)

    def fileno(self) -> int:
        """Readable once the process has ended."""
        return self._sentinel

    def stop(self) -> int:
        os.kill(self._pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError, PermissionError):  # its group is empty, or not yet made
            os.killpg(self._pid, signal.SIGKILL)
        os.close(self._sentinel)
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])

    def collect(self) -> Ending:
        code = self.stop()
        if self._ending.exists():
            ending: Ending = pickle.loads(self._ending.read_bytes())
            return ending
        what = f"the scenario's process ended by itself, with status {code}"
        if time.monotonic() >= self._expires:
            what = f"the scenario did not finish within {self._timeout:g} s. If it is only slow, raise timeout="
        # Each thread's stack starts with its innermost frame, whereas output says most at its end.
        frames = [line for stack in _text(self._stacks).split("\n\n") for line in stack.splitlines()[:_FRAMES_SHOWN]]
        return Ending(failure="\n".join([what, *frames, _text(self._output)[-_OUTPUT_SHOWN:]]).strip())

    def _run_in_child(self, actors: Actors, ledger: Ledger, kill_at: int | None) -> NoReturn:
        watcher = Watcher(ledger, kill_at, die=lambda: self._end(Ending(watcher.points, killed=True)))
        try:
            work = self._isolate()
            ledger.settle()
            check = actors.meanwhile and _completed(actors.meanwhile(work))
            watcher.install()
            outcome = _completed(actors.scenario(work))
            if callable(check):
                _completed(check())
            ending = Ending(
                watcher.points, outcome=outcome, preload=Preload.of_this_process() if self._is_first else None
            )
        except BaseException:
            ending = Ending(failure=f"the scenario raised an error\n{traceback.format_exc()}")
        self._end(ending)

    def _isolate(self) -> Path:
        gc.freeze()  # a collection would copy every page that is shared with the parent
        output = self._output.open("a", buffering=1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        sys.stdout = sys.stderr = output
        # A hung process shows where it stands and ends by itself, even if the harness is gone by then.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGALRM, self._stacks.open("w"), chain=True)
        signal.setitimer(signal.ITIMER_REAL, self._timeout)
        work = self._folder / "work"
        work.mkdir(exist_ok=True)
        os.chdir(work)
        os.environ["KITARU_ADK_STORE"] = str(work / settings.DEFAULT_STORE)
        settings.configure(store=None)
        return work

    def _end(self, ending: Ending) -> NoReturn:
        try:
            data = pickle.dumps(ending)
            pickle.loads(data)
        except Exception as error:
            failure = f"the scenario's outcome cannot leave its process ({error}). Return plain data"
            data = pickle.dumps(Ending(failure=failure))
        draft = self._ending.with_suffix(".draft")
        draft.write_bytes(data)
        draft.replace(self._ending)
        os.killpg(0, signal.SIGKILL)
        raise AssertionError("SIGKILL was survived")


def _completed(outcome: Any) -> Any:
    return asyncio.run(outcome) if inspect.iscoroutine(outcome) else outcome


def _text(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""
