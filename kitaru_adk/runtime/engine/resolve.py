"""The decision at every call: answer it from its own record, from a replay's source or from the cache, or run it."""

import dataclasses
import functools
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Final

from kitaru_adk import values
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime.engine import tracing
from kitaru_adk.runtime.engine.call import Adopted, Call, Given
from kitaru_adk.runtime.engine.concurrency.task_names import task_name
from kitaru_adk.runtime.engine.delivery import Delivery
from kitaru_adk.runtime.engine.history import History
from kitaru_adk.runtime.engine.input_diff import as_digests, changed_names, contrast, describe_changes
from kitaru_adk.runtime.engine.interception import Interception, model_seconds, note_reuse
from kitaru_adk.runtime.engine.invoke import CallRun
from kitaru_adk.runtime.engine.permission import Permission, Reuse
from kitaru_adk.runtime.engine.replay import Mode, Source, is_finished, is_undecided
from kitaru_adk.runtime.engine.scope import Scope
from kitaru_adk.runtime.failures import rebuild_error
from kitaru_adk.runtime.interruptions import Cancelled, Interruption
from kitaru_adk.runtime.sync_async import POLL_SECONDS, IOMode
from kitaru_adk.runtime.trial import Trial
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus, Influence

_GRACE_SECONDS: Final = 1.0


async def perform(scope: Scope, call: Call, io: IOMode) -> Any:
    """The call's result, or its error."""
    async with Delivery(scope, call, io) as delivery:
        return await resolve(scope, call, io, delivery)


async def resolve(scope: Scope, call: Call, io: IOMode, delivery: Delivery) -> Any:
    """`perform`, for a call that has more to do inside its `Delivery` before its caller gets the outcome."""
    attempt = scope.attempt
    try:
        attempt.lifecycle.check()
        with tracing.of_call(attempt, call):
            call.record = record = await _find_record(scope, call, io)
            scope.failures.note_call(record)
            delivery.begin(record)
            decision = _Decision(scope, call, record, io)
            if record.cancellation is not None:
                if not (delivery.is_in_thread or record.cancellation_terms.get("went_on")):
                    await decision.restore_effects()
                await delivery.repeat_cancellation(record)
            if record.has_outcome and record.kind == "function":
                await delivery.await_turn()  # what it changed in its arguments is applied in order too
            return await decision.result()
    except Cancelled:
        if scope.parent is not None:  # or ADK would take the calls on its other branches down with this one
            await scope.park_after_others(io)
        raise
    except Exception as error:
        if call.record is not None and call.record.failure is not None:
            scope.failures.note_error(error, call.record)
        raise


async def _find_record(scope: Scope, call: Call, io: IOMode) -> CheckpointRecord:
    """The record in the call's slot, or a new one that is not yet written."""
    claims, signature = scope.claims, call.signature()
    task = task_name() if call.task is None else call.task
    if claims.has_records:
        await _grace(io, lambda: claims.contested(call.branch, signature, task))
        if record := claims.claim(call.branch, signature, task):
            return record
        passed_over = functools.partial(claims.passed_over, call.name, task, is_container=call.is_container)
        await _grace(io, lambda: passed_over() is not None)
        if record := passed_over():
            raise await _divergence(scope, call, record, io)
    return CheckpointRecord(
        position=scope.journal.next_position(),
        slot=claims.new_slot(call.branch, signature),
        parent=scope.slot,
        kind=call.kind,
        name=call.name,
        signature=signature,
        branch=call.branch,
        task=task,
        started_at=time.time(),
        sequence=0,
    )


async def _grace(io: IOMode, unclaimed: Callable[[], bool]) -> None:
    """Give other tasks a moment to come for a record."""
    deadline = time.monotonic() + _GRACE_SECONDS
    while unclaimed() and time.monotonic() < deadline:
        await io.sleep(POLL_SECONDS)


async def _divergence(scope: Scope, call: Call, record: CheckpointRecord, io: IOMode) -> Interruption:
    attempt = scope.attempt
    old = (await attempt.journal.load(io, record.inputs)).get("arguments", {})
    changed = changed_names(old, call.arguments)
    changed = [name for name in changed if name in call.arguments] or changed  # the rest may be defaults
    past = "finished" if record.status == CheckpointStatus.COMPLETED else "started"
    what = f"{call.label} {past} in another branch or with other arguments"
    if changed:
        before, now = contrast(attempt.journal.store, record.inputs, "arguments", call.arguments, changed[0])
        what = f"{call.label} {past} with {changed[0]}={before} and is now called with {changed[0]}={now}"
    return scope.diverge(what, "Compute changing values inside a @checkpoint and retry")


class _Decision:
    def __init__(self, scope: Scope, call: Call, record: CheckpointRecord, io: IOMode) -> None:
        self.scope, self.call, self.record, self.io = scope, call, record, io
        self.attempt = scope.attempt
        self.inputs: dict[str, Any] = {}
        self.is_backtest = self.attempt.mode is Mode.BACKTEST
        own = call.config.get("cache")
        may_be_cached = not call.is_container and scope.host.trial is None  # no case answers another's call
        self.cache_lifetime: bool | timedelta = may_be_cached and (self.attempt.cache if own is None else own)

    async def result(self) -> Any:
        record, call, source = self.record, self.call, self.attempt.source
        if record.has_outcome:
            return await self.restore()
        is_new = record.slot not in self.attempt.history.checkpoints
        await self.take_inputs()
        if source is not None and is_undecided(record):  # also after a question: the source may have moved since
            return await self.replay(source)
        if not is_new:
            await call.wait_for_order(None, recorded=False)
            self.explain_rerun()
            return await self.run()
        return await self.from_cache_or_run()

    def explain_rerun(self) -> None:
        if self.record.attempts and self.record.status != CheckpointStatus.UNTRACKED:
            if self.record.status == CheckpointStatus.FAILED:
                self.record.reason = f"{'continued' if self.call.is_container else 'run again'} after an error"
            else:  # a turn is also continued after it has waited for a person
                self.record.reason = "continued" if self.call.is_container else "run again after an interruption"

    async def take_inputs(self) -> None:
        call, record = self.call, self.record
        record.key, self.inputs = await call.keyed_inputs()
        with self.attempt.journal.guarded():
            record.inputs = self.attempt.journal.pack(self.inputs if call.keeps_inputs else as_digests(self.inputs))
        record.asks = not call.is_container and (record.asks or call.config.get("on_interrupt") == "ask")
        record.read_only = not (call.acts or call.is_container)

    async def restore(self) -> Any:
        """History rules: the call ends as it did before."""
        record, attempt = self.record, self.attempt
        effects = await attempt.journal.load(self.io, record.effects)
        await self.call.wait_for_order(effects, recorded=True)
        await self.call.review(effects)
        await self.call.apply(effects)
        attempt.note_reuse(record)
        if record.failure is not None:
            raise rebuild_error(await attempt.journal.load(self.io, record.failure))
        return self.call.restored(await attempt.journal.load(self.io, record.result), effects)

    async def restore_effects(self) -> None:
        """For a call that was cancelled: what it had done by then."""
        effects = await self.attempt.journal.load(self.io, self.record.effects)
        await self.call.wait_for_order(effects, recorded=True)
        await self.call.apply(effects)
        self.attempt.note_reuse(self.record)

    async def replay(self, source: Source) -> Any:
        """Content rules: the call runs only if something that it depends on has changed."""
        record, call = self.record, self.call
        record.origin = record.reason = record.idempotency_key = record.influence = None
        if (trial := self.scope.host.trial) is not None:
            trial.called.add(call.name)
        original = source.pair(record)
        is_replaced, output = source.output_for(record)
        if is_replaced:
            with self.attempt.journal.guarded(KitaruUsageError):
                output = call.check_substitute(output)
            await call.wait_for_order(None, recorded=True)
            return await CallRun(self.scope, call, record, self.io).finish_with(Given(output, "output was replaced"))
        if call.is_container or (self.is_backtest and await self.interception().is_opened()):
            return await self.run()
        if original is not None and original.key == record.key:
            record.reason = source.reason_to_run(original)
            if record.reason is None:
                effects = await self.attempt.journal.load(self.io, original.effects)
                await call.wait_for_order(effects, recorded=True)
                record.reason = call.reuse_blocker(effects)
                if record.reason is None:
                    source.use_up(original, record)
                    return await self.reuse(source.history, original, effects, "unchanged")
        return await self.run_in_replay(source, original)

    async def run_in_replay(self, source: Source, original: CheckpointRecord | None) -> Any:
        record = self.record
        before = source.counterpart(record)
        if before is None or before.key == record.key:
            record.reason = record.reason or "not in the source"
        else:
            record.reason = await self.attempt.journal.ask_store(
                self.io, describe_changes, self.attempt.journal.store, before.inputs, self.inputs
            )
        if original is not None and not is_finished(original):
            record.idempotency_key = source.history.idempotency_key(original)
        record.asks = record.asks or (before is not None and bool(before.asks))
        return await self.from_cache_or_run()

    async def from_cache_or_run(self) -> Any:
        record, call, attempt = self.record, self.call, self.attempt
        lifetime = self.cache_lifetime
        if lifetime and (attempt.source is None or attempt.source.allows_cache):
            since = time.time() - lifetime.total_seconds() if isinstance(lifetime, timedelta) else 0.0
            if found := await attempt.journal.ask_store(self.io, attempt.find_cached, self.cache_key(), since):
                history, original = found
                effects = await attempt.journal.load(self.io, original.effects)
                if call.reuse_blocker(effects) is None:
                    record.origin = None
                    if attempt.consent is not None and call.calls_model:
                        record.influence = Influence.CHANCE
                        attempt.consent.note_running(record)
                    await call.wait_for_order(None, recorded=True)
                    return await self.reuse(history, original, effects, f"cached by {history.execution.exec_id}")
        await call.wait_for_order(None, recorded=False)
        return await self.run()

    def cache_key(self) -> str:
        """Equal calls in one execution are separate calls, so each occurrence has a cache entry of its own."""
        key = self.record.key
        occurrences = self.attempt.cache_occurrences[key]
        return values.hash_of(key, self.call.cache_scope, occurrences.setdefault(self.record.slot, len(occurrences)))

    async def reuse(self, history: History, original: CheckpointRecord, effects: Any, reason: str) -> Any:
        record, attempt = self.record, self.attempt
        result = await attempt.journal.load(self.io, original.result)
        record.status, record.reused, record.reason = original.status, True, reason
        record.result, record.effects, record.usage = original.result, original.effects, original.usage
        record.metadata, record.failure, record.ended_at = original.metadata, original.failure, time.time()
        record.asks = record.asks or bool(original.asks)
        if self.scope.orders(record):
            self.scope.finish_order.number(record)
        attempt.journal.put_copy(history, original, record)
        if (trial := self.scope.host.trial) is not None:
            note_reuse(trial, self.call, history, original)
        await attempt.journal.commit(self.io)
        await self.call.apply(effects)
        attempt.note_reuse(record)
        if record.failure is not None:
            raise rebuild_error(await attempt.journal.load(self.io, record.failure))
        return self.call.restored(result, effects)

    async def adopt(self, source: Source, reuse: Reuse) -> Any:
        """Take what can be taken of a call of the source whose inputs were others."""
        call, journal, original = self.call, self.attempt.journal, reuse.original
        result, effects = await journal.load(self.io, original.result), await journal.load(self.io, original.effects)
        if reuse.takes_all:
            adopted: Adopted | Given = Adopted(result, call.effects_elsewhere(effects))
        else:
            adopted = await call.adopt(original, result, effects)
        source.use_up(original, self.record)
        if isinstance(adopted, Given):
            return await CallRun(self.scope, call, self.record, self.io).finish_with(adopted)
        taken = dataclasses.replace(original)
        with journal.guarded():
            if adopted.result is not result:
                taken.result = journal.keep(call.pack(adopted.result, journal.sealer)[0])
            if adopted.effects is not effects:
                taken.effects = journal.pack(adopted.effects) if adopted.effects else None
        await journal.commit(self.io)  # what was packed anew is read back from the store
        return await self.reuse(source.history, taken, adopted.effects, adopted.reason)

    async def run(self) -> Any:
        """Run the call, unless a person who is asked first supplies a result."""
        record, call, attempt = self.record, self.call, self.attempt
        instead = None
        if self.is_backtest:
            instead = await self.interception().obtain()
        elif not attempt.mode.is_dry_run:
            instead = await Permission(self.scope, call, record, self.inputs, self.io).obtain()
        elif not call.is_container:
            record.status = CheckpointStatus.WOULD_RUN
            attempt.journal.put(record)
            raise self.scope.end_dry_run(f"{call.label} would run: {record.reason}")
        if isinstance(instead, Reuse):
            assert attempt.source is not None
            return await self.adopt(attempt.source, instead)
        if instead is None and not call.is_container and (trial := self.scope.host.trial) is not None:
            return await self.run_in_trial(trial)
        call_run = CallRun(self.scope, call, record, self.io, self.cache_key() if self.cache_lifetime else None)
        return await (call_run.run() if instead is None else call_run.finish_with(instead))

    async def run_in_trial(self, trial: Trial) -> Any:
        """Run the call within the budget, unless the same trial did so before it was interrupted."""
        record, call, attempt = self.record, self.call, self.attempt
        cache_key = None if call.kind == "turn" else trial.cache_key(attempt.exec_id, record)
        if cache_key and (found := await attempt.journal.ask_store(self.io, attempt.find_cached, cache_key, 0.0)):
            history, original = found
            if not history.children.get(original.slot):  # else the calls inside it may have changed again
                effects = await attempt.journal.load(self.io, original.effects)
                if call.reuse_blocker(effects) is None:
                    return await self.reuse(history, original, effects, "made before an interruption")
        call_run = CallRun(self.scope, call, record, self.io, cache_key)
        if call.kind != "model":
            return await call_run.run()
        try:
            return await call_run.run()
        finally:
            if record.attempts:
                trial.model_seconds += model_seconds(attempt.history, record)
                trial.budget.note_paid(record)

    def interception(self) -> Interception:
        assert self.attempt.source is not None
        return Interception(self.scope, self.call, self.record, self.inputs, self.io, self.attempt.source)
