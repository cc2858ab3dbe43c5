"""One tool call. Explicit wrappers and `auto_wrap` both lead to `run_tool`."""

import contextvars
import functools
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Final

from google.adk.tools.agent_tool import AgentTool

from kitaru_adk import values
from kitaru_adk.adk import internals
from kitaru_adk.adk.calls import acting, after_tool, live_state
from kitaru_adk.adk.calls.effects import Watch, apply_effects
from kitaru_adk.adk.calls.from_events import SourceEvents
from kitaru_adk.adk.gates import gated_calls
from kitaru_adk.adk.gates.base import GatedCheckpoint, active_gates
from kitaru_adk.adk.handoffs import reapproval
from kitaru_adk.adk.serialization import frozen_arguments, is_storable, json_form, keyed_form
from kitaru_adk.adk.sessions import state
from kitaru_adk.adk.sessions.events import Lane
from kitaru_adk.adk.sessions.recording_service import transcript_of
from kitaru_adk.adk.sessions.state import Frozen, ToolBatch, fingerprints
from kitaru_adk.adk.turn_context import TurnContext, Wrapping, recording_place
from kitaru_adk.runtime import ASYNC, Adopted, Given, IOMode, Scope, changed_names, contrast, perform
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus
from kitaru_adk.values import Packed, Sealer, UnstorableError

RUNS_OTHER_NODES: Final = "it runs other nodes, whose calls are recorded"

_entered: contextvars.ContextVar[Any] = contextvars.ContextVar("kitaru_adk.tool_context", default=None)


async def run_tool(
    tool: Any,
    args: dict[str, Any],
    context: Any,
    invoke: gated_calls.Invoke,
    wrapping: Wrapping | None = None,
) -> Any:
    """A tool's result, from its record if it has one. `invoke` really calls the tool."""
    # With the same context again, it is a tool's super() or delegate.
    if _entered.get() is context or internals.is_task_tool(tool) or not internals.invocation(context):
        return await invoke(args)
    run: Callable[[], Awaitable[Any]]
    step, run = None, functools.partial(invoke, args)
    if active_gates():
        step = gated_calls.tool_step(tool, wrapping.name if wrapping else tool.name, args, context)
        run = functools.partial(gated_calls.tool_result, step, invoke)
    token = _entered.set(context)
    try:
        if isinstance(tool, internals.STEERING_TOOLS):
            return await (run() if step is None else gated_calls.delegation_result(step, invoke))
        if (call := ToolCall.make(tool, args, context, run, wrapping)) is None:
            given = await acting.before_unrecorded(tool, wrapping.name if wrapping else tool.name, wrapping, ASYNC)
            return await run() if given is None else given.value
        call.step = step
        return await call.perform()
    finally:
        _entered.reset(token)


@dataclass(kw_only=True, eq=False)
class ToolCall(GatedCheckpoint):
    kind = "tool"

    scope: Scope
    turn_context: TurnContext
    tool: Any
    args: dict[str, Any]
    context: Any
    invoke: Callable[[], Awaitable[Any]]
    ignored_keys: frozenset[str]
    is_set_to_record: bool
    batch: ToolBatch = field(init=False)
    watch: Watch = field(init=False)
    answers: dict[str, Any] = field(init=False)
    """What people have told it, which makes it another call than the one that asked them."""
    warning: str | None = field(default=None, init=False)
    """About its result, and so given again whenever that is reused."""
    was_called_back: bool = field(default=False, init=False)
    """Its result is what the after-tool callbacks made of one that could not be stored."""

    @classmethod
    def make(
        cls,
        tool: Any,
        args: dict[str, Any],
        context: Any,
        invoke: Callable[[], Awaitable[Any]],
        wrapping: Wrapping | None = None,
    ) -> Any:
        """None if the call is not to be recorded."""
        if (place := recording_place(wrapping)) is None:
            return None
        scope, turn_context = place
        name, rules = wrapping.name if wrapping else tool.name, turn_context.rules(wrapping)
        if (config := turn_context.config_for("tool", name, wrapping)) is None:
            return None
        return cls(
            name=name,
            config=acting.with_own_hint(config, tool),
            keeps_inputs=rules.keeps_inputs,
            ignored_keys=rules.ignored_keys,
            is_set_to_record=turn_context.records_tool(name, wrapping),
            scope=scope,
            turn_context=turn_context,
            tool=tool,
            args=args,
            context=context,
            invoke=invoke,
        )

    def __post_init__(self) -> None:
        context, sealer = self.context, self.scope.journal.sealer
        self.lane, self.transcript = Lane.of_context(context), transcript_of(context)
        self.branch, self.cache_scope = str(self.lane), context.session.id
        with self.scope.journal.guarded():
            self.arguments = frozen_arguments(self.args, sealer, self.label)
        self.answers, self.watch = {}, Watch(context)
        if confirmation := context.tool_confirmation:
            self.answers["confirmation"] = [confirmation.confirmed, keyed_form(confirmation.payload)]
        if self.transcript is None:  # under a plain runner, live state is all there is
            self.batch = ToolBatch(state.updated({}, context.state.to_dict(), sealer, self.turn_context.warn))
        elif batch := self.transcript.state.batch_of(context.function_call_id):
            self.batch, self.task = batch, context.function_call_id
        else:
            self.batch, self.task = ToolBatch(self.transcript.state.seen_from(self.lane)), self.branch
            if context.function_call_id in _open_call_ids(context):
                self.task, self.answers["asked in an earlier turn"] = context.function_call_id, True

    @property
    def starting_state(self) -> Frozen:
        state = self.batch.state.items()
        return {key: value for key, value in state if key not in self.ignored_keys and value.exact_digest is None}

    @property
    def unkeyed(self) -> dict[str, str]:
        """The fingerprints of inputs, such as a `defaultdict` or a NumPy value, to which a key of format 1 is blind."""
        found = {}
        for noun, group in (("argument", self.arguments), ("state key", self.batch.state)):
            for name, packed in group.items():
                if packed.exact_digest and (group is self.arguments or name not in self.ignored_keys):
                    found[f"{noun} {name!r}"] = packed.exact_digest
        return found

    @property
    def only_holds_calls(self) -> bool:
        return isinstance(self.tool, AgentTool) and type(self.tool).run_async is AgentTool.run_async

    async def perform(self) -> Any:
        try:
            return await perform(self.scope, self, ASYNC)
        finally:
            self._finish({})

    def signature(self) -> str:
        return values.hash_of(super().signature(), values.fingerprint(self.answers) if self.answers else "")[:16]

    async def inputs(self) -> dict[str, Any]:
        session, agent = self.context.session, _agent_name(self.context)
        caller = {"app": session.app_name, "user": session.user_id, "agent": agent}
        return {**caller, "arguments": self.arguments, **self.answers, "state": values.Sectioned(self.starting_state)}

    async def run(self) -> Any:
        if self.transcript is not None:
            self.transcript.show_newer_state(self.context.session.state)
        with self.watch.collecting():
            try:
                result = await self.invoke()
            except Exception:
                values.note_credentials(vars(self.tool))  # its error may quote one
                raise
            self.context.actions.artifact_delta.update(await self.watch.saves.end_try())
            callbacks = after_tool.callbacks_of(self.tool, self.context)
            if callbacks is None or not callbacks.exist(self.context) or is_storable(result):
                return result
            result = await callbacks.run(self.context, result)
        self.was_called_back = True
        if callbacks.error is not None:
            self.give_up("its result cannot be stored, and an after-tool callback failed on it")
        return result

    def pack(self, result: Any, sealer: Sealer) -> tuple[Packed, Any]:
        try:
            return super().pack(result, sealer)
        except UnstorableError as error:
            if error.past_limit:
                raise
            self.warning = f"{error} It is kept in JSON form."
            self.turn_context.warn(self.warning)
        packed = values.pack(result, sealer, f"The result of {self.label}", fallback=json_form)
        return packed, self.scope.journal.store.peek(packed)

    def effects(self) -> Any:
        found = self.watch.effects()
        written, changed = found.get("state", {}), found.get("in_place", {})
        if found:
            found = self._recordable(found, written | changed)
            self._note_changes(changed, is_recorded=False)
        for key, digest in self.watch.live.found(changed).items():
            if key not in self.ignored_keys:
                found.setdefault("read", {})[key] = digest
        if unkeyed := self.unkeyed:
            found["unkeyed"] = unkeyed
        if self.was_called_back:
            found["called_back"] = True
        if self.batch.finished:
            found["after"] = list(self.batch.finished)
        if self.warning:
            found["warning"] = self.warning
        self._finish(written, is_recorded=False)
        return found | (super().effects() or {}) or None

    def _recordable(self, found: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
        """What the watch has found, as a record holds it. Nothing, if some of it cannot be stored."""
        if loose_keys := [key for key, value in state.items() if not is_storable(value)]:
            self.give_up(f"it writes the state key {loose_keys[0]!r}, whose value cannot be stored")
            return {}
        if not is_storable([found.get(name) for name in ("actions", "requests", "node", "events")]):
            self.give_up("it makes an action, output or event that cannot be stored")
            return {}
        if "state" in found:
            found["overwrote"] = self._held([*found["state"], *self.watch.pending, *self.batch.temporary])
        return found | {name: live_state.sealed(found[name]) for name in ("state", "in_place") if name in found}

    def give_up(self, reason: str) -> None:
        """What it did cannot be done again from a record, so every attempt runs it."""
        assert self.record is not None
        self.repeatable, self.record.reason = False, reason
        self.record.rerun = True  # also if it has failed
        self.turn_context.warn(f"The {self.label} is untracked, and runs again after a crash: {reason}.")

    async def apply(self, effects: Any) -> None:
        if effects:
            live_state.stop_if_needed(effects.get("state", {}) | effects.get("in_place", {}), self.scope)
            await apply_effects(effects, self.context)
            self._note_changes(effects.get("in_place", {}), is_recorded=True)
            if "called_back" in effects and (callbacks := after_tool.callbacks_of(self.tool, self.context)):
                callbacks.are_done = True
            self._finish(effects.get("state", {}))
            if "warning" in effects:
                self.turn_context.warn(effects["warning"])

    async def wait_for_order(self, effects: Any, *, recorded: bool) -> None:
        if self.transcript is None:
            return
        expected, batch = self.transcript.expected, self.batch
        if recorded:
            earlier = {index for index in (effects or {}).get("after", ()) if index < len(batch.call_ids)}
        else:
            earlier = self._siblings_with_records()
        if expected.remaining or earlier:
            await expected.hold_until(lambda: expected.is_next(self.lane) and earlier.issubset(batch.finished), ASYNC)

    async def review(self, effects: Any) -> None:
        assert self.record is not None
        scope, now = self.scope, self.starting_state
        before = (await scope.journal.load(ASYNC, self.record.inputs))["state"]
        changed = [key for key in changed_names(before, now) if key not in self.ignored_keys]
        if not changed:
            return
        if {"state", "in_place"}.isdisjoint(effects or {}):
            self.turn_context.warn(
                f"The recorded result of {self.label} was used, although state key {changed[0]!r} differs."
            )
            return
        old, new = await scope.journal.ask_store(
            ASYNC, contrast, scope.journal.store, self.record.inputs, "state", now, changed[0]
        )
        raise scope.diverge(
            f"{self.label} changed state when key {changed[0]!r} held {old}, and it now holds {new}",
            "Undo the change, or add the key to ignore_state_keys, and retry",
        )

    def reuse_blocker(self, effects: Any) -> str | None:
        if differing_input := next(self._differing_inputs(effects or {}), None):
            return f"{differing_input} differs"
        overwrote = (effects or {}).get("overwrote", {})
        held = self._held([*overwrote, *self.watch.pending] if overwrote else ())
        differing = (f"state key {key!r} differs" for key in held if held[key] != overwrote.get(key))
        return next(differing, super().reuse_blocker(effects))

    async def adopt(self, original: CheckpointRecord, result: Any, effects: Any) -> Adopted:
        before = (await self.scope.journal.load(ASYNC, original.inputs)).get("state", {})
        is_same = not changed_names(before, self.starting_state) and self.reuse_blocker(effects) is None
        adopted = acting.adopted(result, effects, has_same_state=is_same)
        if adopted.left_out:
            self.turn_context.warn(f"For {self.label}, {adopted.reason}.")
        return adopted

    async def unrecorded_in_source(self, io: IOMode) -> list[CheckpointRecord]:
        return await SourceEvents(self.scope, self.name, io).tool_calls(is_recorded=self.is_set_to_record)

    def effects_elsewhere(self, effects: Any) -> Any:
        return acting.adopted(None, effects, has_same_state=True).effects

    async def before_repeating(self) -> Given | None:
        confirmation = self.context.tool_confirmation
        return await self.ask_again() if confirmation and confirmation.confirmed else None

    async def ask_again(self) -> Given | None:
        call_id = self.context.function_call_id
        if self.task == self.branch:  # a node's own call id is random
            call_id = internals.NODE_CONFIRMATION_PREFIX + self.lane.node_path
        shown = await self.shown_arguments(json_form(self.args), ASYNC)
        if await reapproval.still_stands(self.scope, call_id, self.name, shown):
            return None
        return Given(dict(internals.REJECTION), "running it again was denied")

    def _differing_inputs(self, effects: dict[str, Any]) -> Iterator[str]:
        """Those that the key does not cover."""
        now, live = self.unkeyed, self.context.session.state
        yield from (name for name, digest in effects.get("unkeyed", {}).items() if now.get(name) != digest)
        for key, digest in effects.get("read", {}).items():
            if key not in self.ignored_keys and live_state.digest_of(key, live) != digest:
                yield f"state key {key!r}"

    def _held(self, keys: Any) -> dict[str, str | None]:
        """What these keys hold, counting its callbacks and the siblings that have finished."""
        start, later = self.batch.state, self.batch.temporary | self.batch.written | self.watch.pending
        watched = (key for key in keys if key not in self.ignored_keys)
        return {key: later.get(key) or (start[key].digest if key in start else None) for key in watched}

    def _note_changes(self, in_place: dict[str, Any], *, is_recorded: bool) -> None:
        if in_place and self.transcript is not None:
            self.transcript.note_writes(in_place, is_recorded=is_recorded)

    def _finish(self, written: dict[str, Any], *, is_recorded: bool = True) -> None:
        if written and self.transcript is not None:
            self.transcript.note_writes(written, is_recorded=is_recorded)
        batch, call_id = self.batch, self.context.function_call_id
        if len(batch.call_ids) > 1 and (index := batch.call_ids.index(call_id)) not in batch.finished:
            batch.finished.append(index)
            batch.written.update(fingerprints(written))
            if self.transcript is not None:
                self.transcript.expected.note_progress()

    def _siblings_with_records(self) -> set[int]:
        call_ids = self.batch.call_ids
        if len(call_ids) < 2 or self.scope.record is None or self.scope.record.attempts < 2:
            return set()
        records = self.scope.history.children.get(self.scope.slot, ())
        finished = {r.task for r in records if r.status == CheckpointStatus.COMPLETED and r.branch == self.branch}
        return {index for index, call_id in enumerate(call_ids) if call_id in finished and call_id != self.task}


def _agent_name(context: Any) -> str | None:
    invocation = internals.invocation(context)
    return invocation.agent.name if invocation and invocation.agent else None


def _open_call_ids(context: Any) -> set[str | None]:
    return {call.id for event in context.session.events for call in event.get_function_calls()} - {None}
