"""Executions that hold names of this library's own code: a module, classes, errors and a coroutine.

`python -m tests.release.names FILE` records them, as `recorder.py` does the others. Add, never edit.
"""

import contextlib
import gzip
import os
import sqlite3
import sys
import tempfile
from pathlib import Path

from google.adk.agents import LlmAgent
from google.adk.runners import InMemoryRunner

from kitaru_adk import (
    ADKRunRequest,
    KitaruADKRunner,
    KitaruClient,
    KitaruError,
    checkpoint,
    flow,
    wait,
)
from kitaru_adk.testing import ScriptedModel
from tests.support.ledger import Ledger

AGENT = '''
from google.adk.agents import LlmAgent
from google.adk.tools import FunctionTool
from kitaru_adk.testing import ScriptedModel, call


def refund() -> str:
    """Pay money back."""
    return "paid"


tools = [FunctionTool(refund, require_confirmation=True)]
root_agent = LlmAgent(name="desk", model=ScriptedModel([call("refund"), "Refunded."]), tools=tools)
'''


def write_agent_folder():
    Path("desk").mkdir()
    Path("desk/agent.py").write_text(AGENT)


@checkpoint
def keep(value):
    Ledger().note("keep")
    return value


@checkpoint
def look_around():
    Ledger().note("look_around")
    executions = KitaruClient().executions
    folder = executions.get("folder")
    spending = executions.diff("folder", "folder").spending_a
    return [folder.usage, folder.pending_wait, folder.checkpoints[0], folder.status, spending]


@checkpoint
def preview_pruning():
    Ledger().note("preview_pruning")
    return KitaruClient().executions.prune(older_than="1y", dry_run=True)


@checkpoint
def return_a_lambda():
    Ledger().note("return_a_lambda")
    return lambda: None


@checkpoint
def look_up_nothing():
    Ledger().note("look_up_nothing")
    KitaruClient().executions.get("nothing")


@flow
async def own_names() -> list[str]:
    model = ScriptedModel(["Hello."], on_call=lambda request: Ledger().note("model"))
    runner = KitaruADKRunner(InMemoryRunner(agent=LlmAgent(name="greeter", model=model)))
    request = ADKRunRequest(user_id="u1", session_id="chat", message=Path("message").read_text())
    *_, result = [item async for item in runner.run_stream(request)]
    seen = [keep(result), *keep(look_around()), keep(preview_pruning())]
    for failing in (return_a_lambda, look_up_nothing):
        try:
            failing()
        except KitaruError as error:
            seen.append(error)
    wait(name="go_on")
    return [type(each).__name__ for each in seen]


def main(target):
    from kitaru_adk.adk.agent_folder import agent_folder

    os.environ |= {"ADK_DISABLE_LOCAL_STORAGE": "1", "KITARU_ADK_STORE": "store.db"}
    write_agent_folder()
    Path("message").write_text("Hello")
    agent_folder.with_options(exec_id="folder").run("desk", "Refund it", "u1", "chat")
    own_names.with_options(exec_id="names").run()
    with contextlib.closing(sqlite3.connect("store.db")) as db:
        db.execute("VACUUM INTO 'whole.db'")
    target.write_bytes(gzip.compress(Path("whole.db").read_bytes()))


if __name__ == "__main__":
    file = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        main(file)
