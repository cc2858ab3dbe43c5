"""Creating a child for a running flow, and running it in that flow's process."""

import contextlib
import dataclasses
import sys
from collections.abc import Coroutine
from typing import Any

from kitaru_adk import settings
from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.runtime.engine.concurrency.threads import current_work
from kitaru_adk.runtime.engine.lifecycle import Overtaken
from kitaru_adk.runtime.engine.replay import Plan, derived_id, plan_for_child
from kitaru_adk.runtime.engine.scope import Scope, outside_scopes
from kitaru_adk.runtime.execution.launcher import Launcher, new_execution
from kitaru_adk.runtime.execution.registry import find_flow
from kitaru_adk.runtime.execution.views import require_execution
from kitaru_adk.runtime.host import wake_from
from kitaru_adk.runtime.sync_async import IOMode, in_thread
from kitaru_adk.store import children
from kitaru_adk.store.records import CheckpointRecord, ExecutionRecord, ExecutionStatus, QueuedChild
from kitaru_adk.values import Packed


class ChildLauncher(Launcher):
    """A `Launcher` for a flow's body to call. Its own coroutines run in the I/O mode of that call, not the child's."""

    def is_plain_submission(self, scope: Scope) -> bool:
        """Whether nothing in the store has a say in it, as a chosen id or a replay's source would."""
        return self.queues and self.options.exec_id is None and scope.attempt.consent is None

    def put_in_journal(self, scope: Scope, start: CheckpointRecord, inputs: dict[str, Packed]) -> ExecutionRecord:
        """For a plain submission: have the commit of the call `start` queue its child."""
        with scope.journal.guarded():
            child, blobs = self._new_child(scope, start, inputs, is_queued=True)
        scope.journal.put_child(QueuedChild(child, blobs, self.options.tags or ()))
        return child

    async def create(
        self, scope: Scope, start: CheckpointRecord, inputs: dict[str, Packed], io: IOMode
    ) -> ExecutionRecord:
        """The child of the call `start`. A new one is queued, or else has been run until it ended or parked."""
        journal, consent = scope.journal, scope.attempt.consent
        if consent is not None and not scope.mode.is_dry_run:
            await consent.takeover.complete(io)  # or the source could go on to start the same children
        child, is_new = await journal.ask_store(io, self._create, scope, start, inputs)
        if is_new and child.status == ExecutionStatus.RUNNING:
            return await self._run_here(scope, child, self._drive(child), io)
        if child.status == ExecutionStatus.QUEUED and not child.inline:
            await wake_from(io, self.store, child)
        return child

    async def carry_on(self, scope: Scope, child: ExecutionRecord, io: IOMode) -> ExecutionRecord:
        """Run a child for as long as it can go on and no one else has it. Gives it as it then stands."""
        if child.status == ExecutionStatus.WAITING and self.host.kind != "worker":
            child = await self._carry_on_below(scope, child, io)
        while await scope.journal.ask_store(io, self.store.executions.can_continue, child):
            if self.host.leaving.is_set():
                scope.attempt.lifecycle.hand_back()
                raise await scope.park_after_others(io)
            child = await self._run_here(scope, child, self.resume(child), io)
        return child

    async def _carry_on_below(self, scope: Scope, child: ExecutionRecord, io: IOMode) -> ExecutionRecord:
        """The answer that it waits for may have been given to a child of its own."""
        store, ask = self.store, scope.journal.ask_store
        for below in reversed(await ask(io, children.unfinished_inline, store.database, child.exec_id)):
            seen = await ask(io, require_execution, store, below.exec_id)  # the last one may have woken it
            if await ask(io, store.executions.can_continue, seen):
                launcher = ChildLauncher(await ask(io, find_flow, store, seen), store, host=self.host)
                await launcher._run_here(scope, seen, launcher.resume(seen), io)
        return await ask(io, require_execution, store, child.exec_id)

    def _create(self, scope: Scope, start: CheckpointRecord, inputs: dict[str, Packed]) -> tuple[ExecutionRecord, bool]:
        store, consent = self.store, scope.attempt.consent
        if start.attempts > 1 and (child := store.executions.get(derived_id(scope.history.execution, start.slot))):
            return child, False
        source_id, plan = (consent and plan_for_child(store, consent, start)) or (None, None)
        # A replay is there to try this process's code, which a worker need not have.
        is_queued = self.queues and (plan is None or (self.host.kind == "worker" and not plan.mode.is_dry_run))
        child, blobs = self._new_child(scope, start, inputs, source_id, plan, is_queued=is_queued)
        tags, lease = self.options.tags or (), scope.journal.lease
        if created := store.attempts.create(child, blobs, tags, settings.lease_seconds(), lease):
            return created, True
        existing = require_execution(store, child.exec_id)
        self._refuse_other_inputs(existing, source_id, None, inputs)
        if existing.parent_id != scope.exec_id and start.attempts == 1:
            store.attempts.requeue(existing)  # as for anyone who starts a failed execution again
        return self.last_to_take_over(require_execution(store, child.exec_id)), False

    def _new_child(
        self,
        scope: Scope,
        start: CheckpointRecord,
        inputs: dict[str, Packed],
        source_id: str | None = None,
        plan: Plan | None = None,
        *,
        is_queued: bool,
    ) -> tuple[ExecutionRecord, dict[str, bytes]]:
        chosen_id = self.options.exec_id if plan is None else None  # in a replay, that is the id of the source's child
        definition, options = self.definition, dataclasses.replace(self.options, exec_id=chosen_id)
        if plan is not None:  # a replay does not keep to the source's clock
            options = dataclasses.replace(options, start_at=None, deadline=None)
        child, blobs = new_execution(
            self.store, definition.name, definition.reference, inputs, options, source_id, plan, is_queued=is_queued
        )
        child.exec_id = chosen_id or derived_id(scope.history.execution, start.slot)
        child.parent_id = scope.exec_id
        child.inline = not is_queued
        return child, blobs

    @property
    def _io(self) -> IOMode:
        return self.definition.io  # also if it was submitted, since its parent may run it all the same

    async def _run_here(
        self, scope: Scope, child: ExecutionRecord, work: Coroutine[Any, Any, object], io: IOMode
    ) -> ExecutionRecord:
        is_entangled = current_work() is not None or sys.exception() is not None
        with scope.journal.guarded(KitaruBackendError), contextlib.suppress(Overtaken), outside_scopes():
            if not io.blocking:
                await self.definition.run_async(work)
            elif is_entangled:  # the child would take the parent's thread, or the error in hand, for its own
                in_thread(lambda: self.definition.run(work)).result()
            else:
                self.definition.run(work)
        child = await scope.journal.ask_store(io, require_execution, self.store, child.exec_id)
        if child.wake_at is not None:
            await wake_from(io, self.store, child)
        return child
