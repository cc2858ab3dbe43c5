"""What a tool does through its context besides returning: noting it, and doing it again."""

import contextlib
import copy
import operator
import time
from collections.abc import Iterator
from typing import Any, Final

from google.adk.events.event import Event
from google.adk.events.event_actions import EventActions

from kitaru_adk.adk import internals
from kitaru_adk.adk.calls import live_state
from kitaru_adk.adk.sessions import artifacts, recording_service
from kitaru_adk.adk.sessions.artifacts import CallSaves, Saved
from kitaru_adk.adk.sessions.state import fingerprints

_BY_CALL_ID: Final = ("requested_auth_configs", "requested_tool_confirmations")
_PLAIN_ACTIONS: Final = [
    name for name in EventActions.model_fields if name not in (*_BY_CALL_ID, "state_delta", "artifact_delta")
]
_NODE_FIELDS: Final = ("output", "route")
_plain_actions: Final = operator.attrgetter(*_PLAIN_ACTIONS)
_node_fields: Final = operator.attrgetter(*_NODE_FIELDS)


class Watch:
    """Made just before the call: callbacks may already have written to its context."""

    def __init__(self, context: Any) -> None:
        self._context, actions = context, context.actions
        self.pending = fingerprints(actions.state_delta)
        self._actions = [action if action is None else copy.copy(action) for action in _plain_actions(actions)]
        self._node = dict(zip(_NODE_FIELDS, _node_fields(context), strict=True))
        self._had_ended = _has_ended(context)
        self.live = live_state.StateWatch(context)
        self.saves = CallSaves()
        self._appended: list[Event] = []

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """While the tool runs: note what it hands to the artifact service and the session service."""
        self.saves.begin_try()
        saves = artifacts.collectors.set((*artifacts.collectors.get(), self.saves))
        appended = recording_service.collector.set((recording_service.transcript_of(self._context), self._appended))
        try:
            with self.live.watching():
                yield
        finally:
            recording_service.collector.reset(appended)
            artifacts.collectors.reset(saves)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """While ADK copies a yielded event's output and route to the context, as it will again for a reused event."""
        before = {name: getattr(self._context, name) for name in _NODE_FIELDS}
        yield
        self._node |= {name: now for name in before if (now := getattr(self._context, name)) is not before[name]}

    def effects(self) -> dict[str, Any]:
        context, actions = self._context, self._context.actions
        delta, found = actions.state_delta, dict[str, Any]()
        if delta:
            rewritten = fingerprints(delta, self.pending)
            changed = (key for key in delta if key not in self.pending or rewritten[key] != self.pending[key])
            found["state"] = {key: delta[key] for key in changed}
        found["in_place"] = self.live.changed(besides=delta)
        found["aliases"] = self.live.aliases_of(found.get("state", {}) | found["in_place"])
        if (now := list(_plain_actions(actions))) != self._actions:
            compared = zip(_PLAIN_ACTIONS, self._actions, now, strict=True)
            found["actions"] = {name: new for name, old, new in compared if new != old}
        for name in _BY_CALL_ID:
            if asked := getattr(actions, name).get(context.function_call_id):
                found.setdefault("requests", {})[name] = asked
        for name, old in self._node.items():
            if getattr(context, name) is not old:
                found.setdefault("node", {})[name] = getattr(context, name)
        found["artifacts"] = list(map(Saved._asdict, self.saves.made))
        found["events"] = self._appended
        found["ends_invocation"] = not self._had_ended and _has_ended(context)
        return {name: effect for name, effect in found.items() if effect}


async def apply_effects(effects: dict[str, Any], context: Any) -> None:
    invocation = internals.invocation(context)
    assert invocation is not None
    for event in effects.get("events", ()):
        event.invocation_id = event.invocation_id and invocation.invocation_id
        await invocation.session_service.append_event(invocation.session, renewed(event))
    context.state.update(effects.get("state", {}))
    live_state.change_again(effects.get("in_place", {}), context)
    live_state.join_again(effects.get("aliases", ()), context)
    for name, value in effects.get("actions", {}).items():
        setattr(context.actions, name, value)
    for name, request in effects.get("requests", {}).items():
        getattr(context.actions, name)[context.function_call_id] = request
    for name, value in effects.get("node", {}).items():
        setattr(context, name, value)
    for saved in effects.get("artifacts", ()):
        await context.save_artifact(saved["filename"], saved["part"], saved["metadata"])
    if effects.get("ends_invocation"):
        invocation.end_invocation = True


def renewed(event: Event) -> Event:
    """A reused event is a new one, unless the transcript knows better."""
    event.id, event.timestamp = Event.new_id(), time.time()
    return event


def _has_ended(context: Any) -> bool:
    invocation = internals.invocation(context)
    return invocation is not None and invocation.end_invocation
