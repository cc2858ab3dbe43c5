"""The stage for refund_flow.py: a process for each act, the faults, and a ledger of the calls that really ran.

Your own flows need none of this.
"""

import collections
import logging
import multiprocessing
import os
import shlex
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from google.adk.models import Gemini

from kitaru_adk import KitaruError

fault: str | None = None
"""What goes wrong in this process."""

_ledger = tempfile.TemporaryFile("a+", buffering=1)  # noqa: SIM115 - every act's process appends to it
_acts = 0


def note(call: str, detail: str = "") -> None:
    """Called from inside the model and the tools, so a result that comes from the store leaves no line."""
    print(_acts, call, file=_ledger)
    print(f"   ran {call:<14} {detail}".rstrip(), flush=True)


class CountedGemini(Gemini):
    async def generate_content_async(self, llm_request, stream=False):
        note("model")
        async for response in super().generate_content_async(llm_request, stream):
            yield response


def crash_if_told(tool, args, tool_context, tool_response) -> None:
    """An ADK callback. It picks the worst moment: the money has moved, and the agent has not yet heard."""
    if fault == "crash" and "refunded" in tool_response:
        os.kill(os.getpid(), signal.SIGKILL)


def act(title: str, work: Callable[[], str], *, with_fault: str | None = None) -> None:
    """Do some work in a new process, and say how it ended. Anything but the planned end stops the story."""
    global _acts, fault
    _acts, fault = _acts + 1, with_fault
    print(f"\n{_acts}. {title}", flush=True)
    process = multiprocessing.get_context("fork").Process(target=_perform, args=[work])
    process.start()
    process.join()
    if process.exitcode == -signal.SIGKILL:
        print(f"   -> process {process.pid} was killed by SIGKILL")
    if process.exitcode != {"crash": -signal.SIGKILL, "mail": 1, None: 0}[with_fault]:
        sys.exit(f"Error: step {_acts} did not end as planned, so the example stops here.")


def _perform(work: Callable[[], str]) -> None:
    logging.getLogger("kitaru_adk").setLevel(logging.ERROR)  # it would suggest the command for the next act
    try:
        print(f"   -> {work()}")
    except KitaruError as error:
        print(f"   -> {error}")
        sys.exit(1)


def show_ledger() -> None:
    _ledger.seek(0)
    acts_by_call = collections.defaultdict(list)
    for number, call in map(str.split, _ledger):
        acts_by_call[call].append(int(number))
    numbers = range(1, _acts + 1)
    print("\nCalls that really ran, counted outside the store:")
    print(f"   {'in step':<14}", *(f"{number:>3}" for number in numbers), "  total")
    for call, acts in acts_by_call.items():
        print(f"   {call:<14}", *(f"{acts.count(number) or '.':>3}" for number in numbers), f"{len(acts):>7}")


def show_commands(*commands: str) -> None:
    """With the program's path, because the virtual environment may not be active."""
    program = Path(sys.executable).with_name("kitaru-adk")
    shown = str(program).removeprefix(os.getcwd() + os.sep) if program.exists() else program.name
    print("\nAll of it is in the store. Try:")
    for command in commands:
        print(f"   {shlex.quote(shown)} {command}")
