"""What Temporal knows of an execution."""

import base64
import json

from kitaru_adk.store import open_store
from kitaru_adk.temporal.names import Names


def _id(exec_id):
    store = open_store()
    return Names.of(store).workflow(store.executions.get(exec_id))


def events(temporal, exec_id):
    """Those of its workflow's latest run."""
    return temporal.ask("workflow", "show", "--workflow-id", _id(exec_id))["events"]


def details(history, kind):
    return [event[f"{kind}EventAttributes"] for event in history if f"{kind}EventAttributes" in event]


def has(temporal, exec_id, kind):
    return bool(details(events(temporal, exec_id), kind))


def payloads(part):
    if isinstance(part, dict) and "data" in part:
        yield json.loads(base64.b64decode(part["data"]))
    elif isinstance(part, dict | list):
        for inner in part.values() if isinstance(part, dict) else part:
            yield from payloads(inner)
