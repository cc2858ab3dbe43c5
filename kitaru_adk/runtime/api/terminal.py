"""Asking an execution's pending questions on the terminal."""

import getpass
import json
import sys
from typing import Any

from kitaru_adk import hints
from kitaru_adk.errors import KitaruStateError, KitaruWaitValidationError
from kitaru_adk.runtime.engine.questions import USE, without_answers
from kitaru_adk.runtime.execution.answers import give_answer
from kitaru_adk.runtime.execution.views import PendingWait, choices_of, pending_waits
from kitaru_adk.store import Store
from kitaru_adk.store.records import ExecutionRecord


def has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def ask_on_terminal(store: Store, execution: ExecutionRecord) -> bool:
    """Ask the oldest pending question on the terminal. False once there is no one there."""
    for pending in pending_waits(store, execution)[:1]:
        kind = (pending.schema or {}).get("type")
        form = {"boolean": "y/n", "string": "text"}.get(str(kind), "JSON")
        prompt = f"{hints.printable(pending.question or pending.name)} [{form}] "
        try:
            if choices_of(pending):
                give_answer(store, execution, pending.wait_id, _choose(pending), by="terminal")
                continue
            typed = _read_line(prompt, secret=pending.secret)
            if pending.secret and not typed.lstrip().startswith("{"):
                kind = "string"  # a key of digits is no number
            give_answer(store, execution, pending.wait_id, _as_typed(typed, kind), by="terminal")
        except EOFError:
            return False
        except (KitaruWaitValidationError, KitaruStateError) as error:
            print(hints.printable(str(error)), file=sys.stderr)
    return True


def _choose(pending: PendingWait) -> Any:
    """The answer to a question about a call: a choice by its number or its name, or else the answer's JSON."""
    choices = choices_of(pending)
    numbered = {str(number): action for number, action in enumerate(choices, 1)}
    menu = [f"  {number}) {choices[action]}" for number, action in numbered.items()]
    print(hints.printable(without_answers(pending.question or pending.name)), *menu, sep="\n", file=sys.stderr)
    while True:
        typed = _read_line(f"Choose [1-{len(choices)}] ", secret=False).strip()
        if typed.startswith("{"):
            return _as_typed(typed, None)
        if (action := numbered.get(typed, typed.lower())) == USE:
            return {"action": USE, "result": _as_typed(_read_line("Its result [JSON] ", secret=False), None)}
        if action in choices:
            return {"action": action}


def _read_line(prompt: str, *, secret: bool) -> str:
    if secret:
        return getpass.getpass(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # standard output may be a program's input
    return input()


def _as_typed(text: str, kind: Any) -> Any:
    if kind == "string":
        return text
    if kind == "boolean":
        return {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}.get(text.strip().lower())
    try:
        return json.loads(text)
    except ValueError:
        return text
