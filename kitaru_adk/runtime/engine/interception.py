"""What a call gets in a backtest when it has no exact record. It takes the place of `Permission`, and asks no one.

Without a `Trial` the backtest is at its strictest, and stops at whatever would run.
"""

import asyncio
import difflib
import inspect
import json
from dataclasses import dataclass
from typing import Any, NoReturn

from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime.engine.call import Call, Given
from kitaru_adk.runtime.engine.history import History
from kitaru_adk.runtime.engine.permission import Reuse
from kitaru_adk.runtime.engine.replay import Source, is_finished
from kitaru_adk.runtime.engine.scope import Scope
from kitaru_adk.runtime.sync_async import IOMode, on_new_loop
from kitaru_adk.runtime.trial import Note, Trial
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus, ExecutionStatus, WaitStatus
from kitaru_adk.values import View


@dataclass(frozen=True)
class _Candidate:
    """A call of the source, with its inputs as JSON."""

    record: CheckpointRecord
    inputs: dict[str, Any]


@dataclass(eq=False)
class Interception:
    """One call's way from "it has no exact record" to a stand-in, a real run, or the end of its case."""

    scope: Scope
    call: Call
    record: CheckpointRecord
    inputs: dict[str, Any]
    io: IOMode
    source: Source

    async def is_opened(self) -> bool:
        """Whether the call runs whatever its record says, so that the model calls inside it are tried."""
        call, source = self.call, self.source
        if self.scope.host.trial is None or call.kind in ("model", "turn"):
            return False
        if call.only_holds_calls:  # unless the source has only its result, and nothing to answer its tools with
            return all(source.history.children.get(past.slot) for past in await self._unused())
        earlier = source.counterpart(self.record) if self._may_run else None
        return earlier is not None and _holds_models(source.history, earlier)

    async def obtain(self) -> Given | Reuse | None:
        """None if the call is to run."""
        call, record, trial = self.call, self.record, self.scope.host.trial
        if call.is_container:
            return None
        earlier = self.source.history.checkpoints.get(record.origin or "")
        if record.reused and earlier is not None and earlier.key == record.key:
            return Reuse(earlier, takes_all=True)  # its recorded error was raised, and it is being tried again
        if trial is None:
            past = next((past for past in await self._unused() if not past.key), None)
            return Reuse(past, takes_all=True) if past else self._stop(f"{call.label} would run: {record.reason}")
        if await self.is_opened():
            return None
        if not trial.has_parted and self._is_past_the_source(earlier):
            trial.reached_end = True
            self._stop("its source ends")
        if call.kind in ("model", "turn"):
            trial.has_parted = True
            return None
        return await self._stand_in(trial)

    async def _stand_in(self, trial: Trial) -> Given | Reuse | None:
        call, journal = self.call, self.scope.journal
        await journal.commit(self.io, durable=False)  # its inputs are read back as the source's are
        now = await journal.load(self.io, self.record.inputs, View.JSON)
        arguments = now.get("arguments", {})
        best = await self._closest(now)
        if best is not None and not self._may_run:
            if best.record.status == CheckpointStatus.UNTRACKED and self.source.history.children.get(best.record.slot):
                self._stop(f"{call.label} would run, since its record cannot stand in for it: name it in live=")
            self.source.use_up(best.record, self.record)  # now, or a call beside this one could choose the same
        theirs = best.inputs.get("arguments", arguments) if best else {}
        keys = _differing(best.inputs["state"], now.get("state", {})) if best and "state" in best.inputs else []
        if best is not None and theirs == arguments and not keys and not (best.record.key and self._may_run):
            return Reuse(best.record, takes_all=True)
        trial.has_parted = True
        shown = await call.shown_arguments(arguments, self.io)
        if self._may_run:
            if call.acts:
                trial.notes.append(Note("live", call.name, shown))
            return None
        if best is not None:
            kind: Any = "state" if theirs == arguments else "arguments"
            trial.notes.append(Note(kind, call.name, shown, await call.shown_arguments(theirs, self.io), keys))
            return Reuse(best.record, takes_all=theirs == arguments or "state" not in best.inputs)
        if call.name not in trial.stubs:
            self._stop(f"{call.label} is called, and the source has no unused call of that name")
        trial.notes.append(Note("stub", call.name, shown))
        return Given(call.check_substitute(await self._stubbed(trial)), "a stub gave its result")

    async def _closest(self, now: dict[str, Any]) -> _Candidate | None:
        """An unused call with these arguments, else a used one, else the unused one that is most alike."""
        unused = [past for past in await self._unused() if _has_outcome(past)]
        if not unused:
            return None
        slots = {past.slot for past in unused}
        used = [past for past in self.source.named(self.call.kind, self.call.name) if past.slot not in slots]
        candidates = [
            _Candidate(past, await self.scope.journal.load(self.io, past.inputs, View.JSON) or {})
            for past in (*unused, *filter(_has_outcome, used))
        ]
        arguments = now.get("arguments", {})
        slots = {past.slot for past in unused if self.source.is_unused(past)}  # reading them may have taken a while

        def closeness(candidate: _Candidate) -> tuple[bool, bool, bool, float]:
            theirs = candidate.inputs.get("arguments", arguments)
            is_unused = candidate.record.slot in slots
            # A call that asks for a confirmation has the arguments of the one that follows it.
            is_as_far = ("confirmation" in candidate.inputs) == ("confirmation" in now)
            is_eligible = is_unused or (theirs == arguments and is_as_far)
            return is_eligible, is_as_far, theirs == arguments, is_unused * (1 + _likeness(theirs, arguments))

        best = max(candidates, key=closeness)
        return best if closeness(best)[0] else None

    async def _unused(self) -> list[CheckpointRecord]:
        call, source = self.call, self.source
        if not source.has_looked_for(call.kind, call.name):
            source.add_unrecorded(call.kind, call.name, await call.unrecorded_in_source(self.io))
        parents = source.history.checkpoints
        unused = source.unused(call.kind, call.name)
        return [past for past in unused if past.key or source.is_unused(parents[past.parent or ""])]

    @property
    def _may_run(self) -> bool:
        call, consent = self.call, self.scope.attempt.consent
        assert consent is not None
        return not call.acts or consent.is_live(call.name)

    def _is_past_the_source(self, earlier: CheckpointRecord | None) -> bool:
        """Whether the source was cut short or waits, and all that it had finished has been reused."""
        history = self.source.history
        if history.execution.status in (ExecutionStatus.COMPLETED, ExecutionStatus.FAILED):
            return False
        if earlier is None and any(wait.status in (WaitStatus.PENDING, WaitStatus.WITHDRAWN) for wait in history.waits):
            return False  # what it came to next was that question
        if earlier is not None and earlier.key != self.record.key:
            return False
        own = (call for call in history.checkpoints.values() if not history.children.get(call.slot))
        return not any(is_finished(call) and call.kind != "flow" and self.source.is_unused(call) for call in own)

    async def _stubbed(self, trial: Trial) -> Any:
        stub, store = trial.stubs[self.call.name], self.scope.journal.store
        arguments = {name: store.peek(packed) for name, packed in self.inputs.get("arguments", {}).items()}
        signature = inspect.signature(stub)
        if "tool_context" in signature.parameters:
            arguments["tool_context"] = getattr(self.call, "context", None)
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise KitaruUsageError(
                f"The stub for {self.call.name!r} must take ({', '.join(arguments)}): {error}."
            ) from None
        result = stub(**arguments)
        if not asyncio.iscoroutine(result):
            return result
        return on_new_loop(result) if self.io.blocking else await result

    def _stop(self, what: str) -> NoReturn:
        self.record.status = CheckpointStatus.WOULD_RUN
        self.scope.journal.put(self.record)
        raise self.scope.end_dry_run(what)


def note_reuse(trial: Trial, call: Call, history: History, original: CheckpointRecord) -> None:
    """A call has taken this result, of the source or of an interrupted run of the same trial."""
    trial.model_seconds += model_seconds(history, original)
    is_known_by_events = call.only_holds_calls and not original.key
    if is_known_by_events or (original.kind != "turn" and _holds_models(history, original)):
        trial.notes.append(Note("unopened", original.name))


def model_seconds(history: History, record: CheckpointRecord) -> float:
    """How long the models in a call took to answer. For a turn that was recorded whole, that is all of its time."""
    inside = history.children.get(record.slot, ())
    is_whole = record.kind == "turn" and not any(call.kind == "model" for call in inside)
    if record.kind == "model" or (is_whole and record.usage):
        return (record.ended_at or record.started_at) - record.started_at
    return sum(model_seconds(history, call) for call in inside)


def _holds_models(history: History, record: CheckpointRecord) -> bool:
    return any(inner.kind in ("model", "turn", "flow") for inner in history.descendants(record.slot))


def _has_outcome(call: CheckpointRecord) -> bool:
    return is_finished(call) or call.failure is not None


def _differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return sorted(key for key in old | new if key not in old or key not in new or old[key] != new[key])


def _likeness(old: dict[str, Any], new: dict[str, Any]) -> float:
    """Each equal argument counts one, and each other as much of it as is alike."""

    def alike(name: str) -> float:
        before, now = (json.dumps(side[name], sort_keys=True)[:500] for side in (old, new))
        return 1.0 if old[name] == new[name] else difflib.SequenceMatcher(None, before, now).ratio() / 2

    return sum(map(alike, old.keys() & new.keys()))
