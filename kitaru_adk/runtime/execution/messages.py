"""Sending a value to an execution, from any process."""

from typing import Any

from kitaru_adk import hints, values
from kitaru_adk.errors import KitaruStateError
from kitaru_adk.runtime.engine.mailbox import refusal
from kitaru_adk.runtime.engine.waits import read_question
from kitaru_adk.runtime.execution.answers import mentions
from kitaru_adk.runtime.execution.views import Message, message_view, require_execution
from kitaru_adk.runtime.host import wake
from kitaru_adk.settings import checked_name
from kitaru_adk.store import Store, messages
from kitaru_adk.store.records import ExecutionRecord, MessageStatus, WaitStatus, searchable
from kitaru_adk.values import Secret, View


def send_message(store: Store, execution: ExecutionRecord, name: str, value: Any, key: str | None) -> Message:
    """Keep a value for the execution's waits of this name. With the key of an earlier message, that one is given."""
    checked_name(name, "A message's name")
    key = None if key is None else searchable(checked_name(key, "A message's key"))
    values.fingerprint(value, f"Message {name!r}", envelope=False)  # its limits
    # The sender need not know which names the flow keeps secret, so they are read from the execution.
    secret_names = store.load(execution.options, View.JSON).get("secret_names", [])
    waits = [wait for wait in store.executions.waits(execution.number) if not wait.timer]
    if waits:
        secret_names += read_question(store, waits[-1], View.JSON)["secret_names"]
    unfit = {}
    for wait in waits:
        is_open = wait.name == name and wait.status == WaitStatus.PENDING
        if is_open and (reason := refusal(value, read_question(store, wait, View.JSON)["schema"])):
            unfit[wait.wait_id] = values.pack(reason, store.sealer)
    is_secret = mentions(value, secret_names) or any(wait.secret and wait.name == name for wait in waits)
    answer = {"value": Secret(value) if is_secret else value, "by": None, "comment": None}
    packed = values.pack(answer, store.sealer, f"Message {name!r}", envelope=True)
    message = messages.send(store.database, execution, name, key, packed, unfit)
    if message is None:
        raise _too_late(store, require_execution(store, execution.exec_id), name)
    if message.status == MessageStatus.KEPT:
        wake(store, execution)
    return message_view(store, execution, message)


def _too_late(store: Store, execution: ExecutionRecord, name: str) -> KitaruStateError:
    advice = ""
    if execution.taken_over_by is not None:
        advice = f" Its replay {execution.taken_over_by} has taken it over: send the message there."
    elif execution.status == "failed" and not execution.imported:
        advice = f" Use `{hints.command(store, 'retry', execution.exec_id)}` first."
    return KitaruStateError(
        f"Execution {execution.exec_id} is {execution.status}, so no wait would take message {name!r}. "
        f"It was not kept.{advice}"
    )
