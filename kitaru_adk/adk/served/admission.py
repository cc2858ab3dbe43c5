"""Deciding which execution a request means: the one of its name, an equal one that was left behind, or a new one."""

import asyncio
import contextvars
import dataclasses
import itertools
import secrets
from dataclasses import dataclass
from typing import Any

from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.runners import Runner
from google.adk.sessions.base_session_service import GetSessionConfig

from kitaru_adk import values
from kitaru_adk.adk import internals
from kitaru_adk.adk.exchange import Conflict, UnknownEvent, current_exchange
from kitaru_adk.adk.handoffs import first_answer
from kitaru_adk.adk.results import ADKRunRequest
from kitaru_adk.adk.serialization import keyed_form
from kitaru_adk.adk.served import flows
from kitaru_adk.adk.served.checking import check_with_adk
from kitaru_adk.adk.served.live import LiveTurn, live_turns
from kitaru_adk.adk.sessions.publisher import ASSIGNED_ID
from kitaru_adk.adk.sessions.services import is_persistent
from kitaru_adk.client.retention import Cleanup
from kitaru_adk.errors import KitaruStateError, KitaruUsageError
from kitaru_adk.runtime import ASYNC, Launcher, Options, recorded_events
from kitaru_adk.store import served
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus


@dataclass(frozen=True)
class Admitted:
    """A request's execution, and its task if the request has started it."""

    exec_id: str
    turn: LiveTurn | None = None


class Admission:
    """Admits one request. Whatever it refuses starts no execution."""

    def __init__(self, launcher: Launcher, runner: Runner, request: ADKRunRequest, on_busy: flows.OnBusy) -> None:
        self._launcher = launcher
        self._store = launcher.store
        self._runner = runner
        self._request = request
        self._on_busy = on_busy
        self._turns = live_turns(launcher.store)
        self._key = flows.session_key(runner.app_name, request.user_id, request.session_id)

    async def admit(self) -> Admitted:
        """Raises `Conflict`, or what ADK would raise for such a request."""
        name = self._name()
        async with self._turns.doors.setdefault(self._key, asyncio.Lock()):
            if name is None:
                exec_id, is_known = await ASYNC.run(self._store.database, self._left_behind)
            else:
                exec_id, is_known = await ASYNC.run(self._store.database, self._named, name)
            if is_known:
                if name is not None:
                    await self._refuse_if_session_was_replaced(name, exec_id)
                return Admitted(exec_id)
            self._refuse_reconnection()
            await self._check()
            turn = self._start(exec_id)
            await turn.is_stored.wait()
        if turn.was_refused:  # another process admitted a message in the same moment. The later leaves no trace
            await asyncio.wait([turn.task])
            await asyncio.to_thread(Cleanup(self._store).delete, exec_id)
            raise self._busy()
        if turn.task.done():
            turn.task.result()  # such as a value that cannot be stored
        return Admitted(exec_id, turn)

    def _name(self) -> str | None:
        config, exchange = self._request.run_kwargs.get("run_config"), current_exchange.get()
        name = ((config and config.custom_metadata) or {}).get("request_id")
        if exchange is not None and exchange.request_id is not None:
            return exchange.request_id
        if not (name is None or (isinstance(name, str | int) and str(name).strip())):
            raise KitaruUsageError(f'custom_metadata["request_id"] must be a non-blank string; got {name!r}.')
        return None if name is None else str(name)

    def _named(self, name: str) -> tuple[str, bool]:
        for generation in itertools.count():  # a deleted session may have used the name
            exec_id = values.hash_of(self._key, name, generation)[:24]
            if (execution := self._store.executions.get(exec_id)) is None:
                return exec_id, False
            if execution.session_key == self._key:
                break
        assert execution is not None
        if not self._is_equal(execution):
            raise Conflict(
                f"Request {name!r} was already sent to session {self._request.session_id!r} with another message. "
                "Give each message a name of its own."
            )
        return exec_id, True

    async def _refuse_if_session_was_replaced(self, name: str, exec_id: str) -> None:
        """Its old answer would be another chat's. Yet if the session was only lost, running it would repeat it."""
        runner, request = self._runner, self._request
        if not is_persistent(runner.session_service):
            return
        if not (made := await ASYNC.run(self._store.database, self._published_by, exec_id)):
            return
        session = await runner.session_service.get_session(
            app_name=runner.app_name, user_id=request.user_id, session_id=request.session_id
        )
        held = {mark for event in (session.events if session else ()) for mark in (event.id, event.invocation_id)}
        if made.isdisjoint(held):
            raise Conflict(
                f"Request {name!r} was answered in session {request.session_id!r}, which no longer holds that turn: "
                "it has been deleted or replaced outside this server. Nothing was run. To send it as a new message, "
                "give it a name that was never used in that session."
            )

    def _published_by(self, exec_id: str) -> set[str]:
        """The ids of the events and invocations that a turn is sure to have left in its session."""
        store = self._store
        if (execution := store.executions.get(exec_id)) is None or execution.status != ExecutionStatus.COMPLETED:
            return set()
        if any(entry.kind == ASSIGNED_ID for entry in store.executions.entries(execution.number)):
            return set()
        events = recorded_events(store, exec_id, None)
        return {mark for event in events for mark in (event.id, event.invocation_id) if mark}

    def _left_behind(self) -> tuple[str, bool]:
        database = self._store.database
        for execution in served.under_way(database, self._key):
            if execution.status not in (ExecutionStatus.RUNNING, ExecutionStatus.QUEUED):
                continue
            turn = self._turns.get(execution.exec_id)
            has_crashed = turn is None and self._store.executions.can_continue(execution)
            is_unread = execution.is_unread and not (turn and turn.readers)
            if not ((has_crashed or is_unread) and self._is_equal(execution)):
                continue
            if served.mark_unread(database, execution.exec_id, False) or has_crashed:  # only one message joins it
                return execution.exec_id, True
        return secrets.token_hex(8), False

    def _is_equal(self, execution: ExecutionRecord) -> bool:
        def said(message: Any, run_kwargs: dict[str, Any]) -> Any:
            return keyed_form(
                [keyed_form(message), run_kwargs.get("state_delta") or {}, run_kwargs.get("invocation_id")]
            )

        inputs = self._launcher.definition.load(self._store, execution.inputs)
        return bool(
            said(inputs["message"], inputs["run_kwargs"]) == said(self._request.message, self._request.run_kwargs)
        )

    def _refuse_reconnection(self) -> None:
        """A client that has seen events of this message does not mean it to run again."""
        if (exchange := current_exchange.get()) is not None and exchange.last_event_id is not None:
            raise UnknownEvent(
                f"The request has a Last-Event-ID, but session {self._request.session_id!r} has no turn for it to "
                "rejoin. To rejoin one, send its first Idempotency-Key again. For a new message, leave the id out."
            )

    async def _check(self) -> None:
        runner, request, store = self._runner, self._request, self._store
        parts = (request.message and request.message.parts) or ()
        is_plain = bool(parts) and not any(part.function_response or part.function_call for part in parts)
        is_plain = is_plain and "invocation_id" not in request.run_kwargs
        session, exchange = None, current_exchange.get()
        needs_session = not (runner.auto_create_session or (is_plain and exchange is not None and exchange.has_session))
        if needs_session or not is_plain:
            session = await runner.session_service.get_session(
                app_name=runner.app_name,
                user_id=request.user_id,
                session_id=request.session_id,
                config=GetSessionConfig(num_recent_events=0) if is_plain else None,
            )
        if session is None and needs_session:
            raise SessionNotFoundError(internals.session_not_found(runner, request.session_id))
        if not is_plain:
            await check_with_adk(runner, session, request)
        if session is not None and first_answer.answers_in(request.message):
            try:
                await ASYNC.run(
                    store.database,
                    first_answer.check_answers,
                    store,
                    request.session_id,
                    request.message,
                    session.events,
                )
            except KitaruStateError as error:
                raise Conflict(str(error)) from None
        if self._on_busy == "reject":
            found = await ASYNC.run(store.database, served.under_way, store.database, self._key)
            if any(flows.is_busy_with(store, execution) for execution in found):
                raise self._busy()

    def _busy(self) -> Conflict:
        return Conflict(
            f"Session {self._request.session_id!r} is busy with an earlier message. "
            "Send this one again when that turn has ended."
        )

    def _start(self, exec_id: str) -> LiveTurn:
        request = self._request
        options = Options(exec_id=exec_id, session_key=self._key)
        arguments = (request.user_id, request.session_id, request.message, flows.storable(request.run_kwargs))
        launcher = dataclasses.replace(self._launcher, options=options)
        return self._turns.start(exec_id, launcher, lambda own: own.start(arguments, {}), contextvars.copy_context())
