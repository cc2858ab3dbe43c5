"""Whether a call that has no usable record may run, and asking a person where that is not clear.

A person is asked about a call in doubt that has `on_interrupt="ask"`, about one whose failure was followed by an undo,
and about an acting call of a replay that the user has not asked for.
"""

from dataclasses import dataclass, replace
from typing import Any

from kitaru_adk import values
from kitaru_adk.runtime.engine import undo
from kitaru_adk.runtime.engine.call import Call, Given
from kitaru_adk.runtime.engine.input_diff import describe_changes
from kitaru_adk.runtime.engine.questions import (
    RETRY,
    RETRY_ALL,
    REUSE,
    USE,
    Concern,
    choices_in,
    question_for,
    written_out,
)
from kitaru_adk.runtime.engine.replay import Consent, Objection, is_finished, is_in_doubt
from kitaru_adk.runtime.engine.scope import Scope
from kitaru_adk.runtime.engine.waits import read_question
from kitaru_adk.runtime.sync_async import IOMode
from kitaru_adk.store import Store
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus, Influence, WaitRecord, WaitStatus
from kitaru_adk.values import View


@dataclass(frozen=True)
class Reuse:
    """A person or a backtest says to take the result of this call of the source, although its inputs were others."""

    original: CheckpointRecord
    takes_all: bool = False
    """Its effects are applied whatever state they were made on, which only a backtest's sandbox can afford."""


@dataclass(eq=False)
class Permission:
    """One call's way from "it has no usable record" to running, or to what stands in for that."""

    scope: Scope
    call: Call
    record: CheckpointRecord
    inputs: dict[str, Any]
    io: IOMode

    async def obtain(self) -> Given | Reuse | None:
        """None if the call is to run. Parks until each question has its answer."""
        consent, call = self.scope.attempt.consent, self.call
        if consent is None and not (self.record.asks or self.scope.cleanups):
            return None
        if consent is not None and not self.record.attempts:
            return await self._obtain_in_replay(consent)
        if (concern := self._undo_concern() or self._own_doubt()) and (instead := await self._ask(concern)):
            return instead
        if consent is not None and call.acts:
            await consent.takeover.complete(self.io)
        return None

    def _own_doubt(self) -> Concern | None:
        record = self.record
        if not record.asks or not (is_in_doubt(record) or record.status == CheckpointStatus.UNTRACKED):
            return None
        return Concern(text=f"The {self.call.label} started and has no result, so it may already have taken effect.")

    def _undo_concern(self) -> Concern | None:
        call = self.call
        if (cleanup := undo.find(self.scope, self.record, may_act=call.acts or call.is_container)) is None:
            return None
        doubt = " It may also have taken effect already." if is_in_doubt(self.record) else ""
        is_own_doubt = self._own_doubt() is not None
        return Concern(
            text=f"The {call.label} is to run, but {cleanup.name!r} finished while the last error was being handled, "
            f"and may have undone what it depends on.{doubt} To do again what was undone, use replay(at=...) with the "
            "name of that earlier call.",
            actions=(RETRY, USE) if is_own_doubt else (RETRY, RETRY_ALL, USE),
            metadata={"undone_by": {"name": cleanup.name, "checkpoint_id": cleanup.slot}},
            situation=f"after {cleanup.slot}",
            arose_at=cleanup.ended_at or 0.0,
        )

    async def _obtain_in_replay(self, consent: Consent) -> Given | Reuse | None:
        call, record = self.call, self.record
        earlier = consent.source.counterpart(record)
        if call.calls_model:
            record.influence = Influence.CHANCE
        elif call.is_build_step and earlier is not None and await self._has_other_version(earlier):
            record.influence = Influence.CHANGE
        if instead := await self._ask_if_needed(consent, earlier):
            return instead
        repeats = earlier is not None and is_finished(earlier) and not call.is_container
        if repeats and (given := await call.before_repeating()):
            return given
        takeover = consent.takeover
        is_too_late = call.acts and takeover.obstacle is None and not await takeover.complete(self.io)
        if is_too_late and (instead := await self._ask_if_needed(consent, earlier)):
            return instead
        consent.note_running(record)
        return None

    async def _has_other_version(self, earlier: CheckpointRecord) -> bool:
        if earlier.key == self.record.key:
            return False
        old = await self.scope.journal.load(self.io, earlier.inputs, View.LENIENT) or {}
        return values.fingerprint(old.get("version")) != values.fingerprint(self.inputs.get("version"))

    async def _ask_if_needed(self, consent: Consent, earlier: CheckpointRecord | None) -> Given | Reuse | None:
        concern, objection = self._undo_concern(), self._objection(consent, earlier)
        if objection is not None:
            repeat = await self._replay_concern(consent, objection)
            concern = repeat if concern is None else _joined(repeat, concern)
        if concern is None:
            return None
        concern = replace(concern, situation=concern.situation + ("" if consent.why_no_repair is None else " apart"))
        return await self._ask(concern, objection.earlier if objection else None)

    def _objection(self, consent: Consent, earlier: CheckpointRecord | None) -> Objection | None:
        call, record = self.call, self.record
        is_live = consent.is_live(call.name, call.acting_parts)
        if record.asks and earlier is not None and is_in_doubt(earlier):
            return Objection("started it and has no result, so it may already have taken effect", earlier)
        if record.asks and earlier is not None and is_finished(earlier) and not is_live:
            return Objection("finished it, so it has already taken effect", earlier)
        if is_live or not call.acts or consent.is_forced(earlier):
            return None
        return None if call.is_build_step and consent.is_reached_by_change(record) else consent.objection(record)

    async def _replay_concern(self, consent: Consent, objection: Objection) -> Concern:
        call, record, earlier, journal = self.call, self.record, objection.earlier, self.scope.journal
        source_id = consent.source.history.execution.exec_id
        now = await journal.ask_store(self.io, self._arguments_in_json)
        now = now and await call.shown_arguments(now, self.io)
        lines = [f"The {call.label} would run in this replay, and its source {source_id} {objection.reason}."]
        theirs, differences, actions = None, "not in the source", {RETRY, RETRY_ALL, USE}
        if earlier is not None:
            old = (await journal.load(self.io, earlier.inputs, View.JSON) or {}).get("arguments", {})
            old = await call.shown_arguments(old, self.io) if call.keeps_inputs else None
            status = CheckpointStatus.IN_DOUBT if is_in_doubt(earlier) else CheckpointStatus(earlier.status)
            theirs = {
                "exec_id": source_id,
                "checkpoint_id": earlier.slot,
                "status": status.value,
                "arguments": old or {},
            }
            differences = await self._differences(earlier)
            lines.append(f"  source: {written_out(call.name, old)}, {status.replace('_', ' ')}")
            if earlier.status == CheckpointStatus.COMPLETED and consent.source.is_unused(earlier):
                actions.add(REUSE)
            if record.asks and is_in_doubt(earlier):
                actions.remove(RETRY_ALL)  # nor does an earlier "run all" cover it
        lines += [f"  now:    {written_out(call.name, now)}", f"  why:    {differences}"]
        return Concern(
            text="\n".join(lines),
            actions=actions,
            metadata={"source": theirs, "differences": differences},
            situation="" if earlier is None else f"for {earlier.slot}",
        )

    async def _differences(self, earlier: CheckpointRecord) -> str:
        if earlier.key == self.record.key:
            return self.record.reason or "its inputs are the same"
        journal = self.scope.journal
        return await journal.ask_store(self.io, describe_changes, journal.store, earlier.inputs, self.inputs)

    def _arguments_in_json(self) -> dict[str, Any] | None:
        if not self.call.keeps_inputs:
            return None
        store = self.scope.journal.store
        arguments = values.pack(self.inputs.get("arguments", {}), store.sealer, envelope=True)
        shown: dict[str, Any] = store.peek(arguments, View.JSON)
        return shown

    async def _ask(self, concern: Concern, earlier: CheckpointRecord | None = None) -> Given | Reuse | None:
        scope, call, record = self.scope, self.call, self.record
        if RETRY_ALL in concern.actions and await _is_answered_in_advance(scope, record.slot, concern, self.io):
            return None
        arguments = await scope.journal.ask_store(self.io, self._arguments_in_json) or {}
        shown = await call.shown_arguments(arguments, self.io)
        metadata = {
            "checkpoint_id": record.slot,
            "idempotency_key": scope.history.idempotency_key(record),
            "arguments": call.arguments if call.keeps_inputs and shown == arguments else shown,
        }
        concern = replace(concern, metadata=metadata | concern.metadata)
        if record.status != CheckpointStatus.FAILED:
            record.status = CheckpointStatus.IN_DOUBT
        scope.journal.put(record)
        question = question_for(call.name, concern, f"doubt {record.slot} {record.attempts}", call)
        answer = (await scope.ask_or_park(question, self.io)).value
        if answer["action"] == REUSE and earlier is not None:
            return Reuse(earlier)
        return Given(answer["result"], "result supplied by a person") if answer["action"] == USE else None


def _joined(repeat: Concern, undone: Concern) -> Concern:
    return replace(
        repeat,
        text=f"{repeat.text}\n{undone.text}",
        metadata=repeat.metadata | undone.metadata,
        situation=f"{repeat.situation} {undone.situation}",
        arose_at=undone.arose_at,
    )


async def permit_unrecorded(scope: Scope, name: str, io: IOMode) -> Given | None:
    """Before an acting call that is not recorded: None if it may run, or else its result. In a replay it may park."""
    consent = scope.attempt.consent
    if consent is None:
        return None
    is_wanted = consent.is_live(name) or consent.is_forced(None)
    if is_wanted or consent.why_not_unrecorded(scope.record) is None:
        await consent.takeover.complete(io)
    about = f"unrecorded {scope.slot} {name}"
    reason = None if is_wanted else consent.why_not_unrecorded(scope.record)
    if reason is not None:
        concern = Concern(
            text=f"The tool {name!r} is not recorded, and would run in this replay. It may have run in the source "
            f"{consent.source.history.execution.exec_id}, which {reason}.",
            actions=(RETRY, RETRY_ALL, USE),
            metadata={"unrecorded": about, "source": None, "differences": "it is not recorded"},
        )
        if not await _is_answered_in_advance(scope, about, concern, io):
            answer = (await scope.ask_or_park(question_for(name, concern, about), io)).value
            if answer["action"] == USE:
                return Given(answer["result"], "result supplied by a person")
    await consent.takeover.complete(io)
    return None


async def _is_answered_in_advance(scope: Scope, subject: str, concern: Concern, io: IOMode) -> bool:
    """Whether someone has said to run all that follow, and has given no answer of its own for this call."""
    attempt = scope.attempt
    if attempt.actions_chosen is None:
        waits = list(attempt.history.waits)
        attempt.actions_chosen = await scope.journal.ask_store(io, _actions_chosen, scope.journal.store, waits)
    chosen = attempt.actions_chosen
    if subject in chosen and chosen[subject][0] != RETRY_ALL:
        return False
    return any(action == RETRY_ALL and when >= concern.arose_at for action, when in chosen.values())


def _actions_chosen(store: Store, waits: list[WaitRecord]) -> dict[str, tuple[str, float]]:
    chosen: dict[str, tuple[str, float]] = {}
    for wait in waits:
        if wait.status == WaitStatus.ANSWERED and not wait.timer:
            question = read_question(store, wait, View.JSON)
            if choices_in(question["schema"]):
                metadata = question["metadata"] or {}
                subject = metadata.get("checkpoint_id") or metadata["unrecorded"]
                chosen[subject] = store.load(wait.answer, View.JSON)["value"]["action"], wait.settled_at or 0.0
    return chosen
