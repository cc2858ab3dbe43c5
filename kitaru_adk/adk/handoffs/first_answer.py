"""A request has two routes to its answer: a wait in the store, and a `functionResponse` in the session.

The first answer wins, and settles both. A turn whose message answers a request settles the waits that other executions
have open for it. If the session shows that the request has been dealt with, the turn does not deal with it again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from google.adk.events.event import Event
from google.adk.tools.tool_confirmation import ToolConfirmation
from google.genai import types

from kitaru_adk import values
from kitaru_adk.adk import internals
from kitaru_adk.adk.results import ADKHandoffRequest
from kitaru_adk.adk.sessions.pending import read
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime import ASYNC, Scope, give_answer, read_question, wake
from kitaru_adk.store import Store, served
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus, WaitRecord, WaitStatus


def request_key(handoff: ADKHandoffRequest) -> str:
    """What a wait for this handoff stands for. A workflow uses a request's id again, so the event is part of it."""
    return _key(handoff.event_id, handoff.request_function_call_id)


def _key(event_id: str | None, request_id: str | None) -> str:
    return values.hash_of(event_id or "", request_id or "")[:32]


@dataclass(frozen=True)
class _Reply:
    """A part of a message that answers one of ADK's requests, and the session's events since that request."""

    response: types.FunctionResponse
    key: str
    since: Sequence[Event]

    def value_for(self, store: Store, wait: WaitRecord) -> Any:
        """What it would be as the answer to this wait."""
        given = self.response.response or {}
        if self.response.name == internals.CREDENTIAL_REQUEST:
            return read(given, "exchanged_auth_credential") or given
        is_node = (self.response.id or "").startswith(internals.NODE_CONFIRMATION_PREFIX)
        if not (is_node or self.response.name == internals.CONFIRMATION_REQUEST):
            takes_text = (read_question(store, wait, values.View.JSON)["schema"] or {}).get("type") == "string"
            return given["result"] if takes_text and given.keys() == {"result"} else internals.input_value(given)
        try:
            return ToolConfirmation.from_response_dict(internals.input_value(given) if is_node else given).confirmed
        except (ValueError, TypeError):
            raise KitaruUsageError(
                f'The answer to request {self.response.id!r} is no confirmation. Send {{"confirmed": true}} or false.'
            ) from None

    @property
    def earlier_answers(self) -> int:
        """How many of the session's messages answer the same request."""
        return sum(map(self._is_in, self.since))

    @property
    def sequel(self) -> list[Event]:
        """What the turns of those messages went on to do. A retried turn's events may follow other messages."""
        found = []
        is_last, by_invocation = False, dict[str, bool]()
        for event in self.since:
            if event.author == "user":
                is_last = by_invocation[event.invocation_id] = self._is_in(event)
            elif by_invocation.get(event.invocation_id, is_last):
                found.append(event)
        return found

    def _is_in(self, event: Event) -> bool:
        return event.author == "user" and any(each.id == self.response.id for each in event.get_function_responses())


def _replies(message: types.Content | None, history: Sequence[Event]) -> Iterator[_Reply]:
    for response in answers_in(message):
        for position in reversed(range(len(history))):
            if any(call.id == response.id for call in history[position].get_function_calls()):
                yield _Reply(response, _key(history[position].id, response.id), history[position + 1 :])
                break


def answers_in(message: types.Content | None) -> list[types.FunctionResponse]:
    """The parts of a message that answer a request for a confirmation, a credential or input."""
    responses = (part.function_response for part in (message and message.parts) or ())
    return [each for each in responses if each and (each.name or "").startswith(internals.REQUEST_PREFIX)]


def check_answers(store: Store, session_id: str, message: types.Content | None, history: Sequence[Event]) -> None:
    """Raise if the message gives an answer that a wait would refuse. Nothing is written."""
    for reply in _replies(message, history):
        for execution, wait in served.waits_for(store.database, session_id, [reply.key]):
            if _has_a_say(execution, wait):
                give_answer(store, execution, wait.wait_id, reply.value_for(store, wait), None, only_checks=True)


def _has_a_say(execution: ExecutionRecord, wait: WaitRecord) -> bool:
    """A flow that has merely stopped asking leaves the request to the session."""
    return wait.status != WaitStatus.WITHDRAWN or execution.status == ExecutionStatus.CANCELLED


def passed_on_by(store: Store, wait: WaitRecord) -> str | None:
    """The execution whose turn gave this wait its answer, and takes that answer to the agent."""
    is_answered = wait.status == WaitStatus.ANSWERED
    return store.load(wait.answer).get("passed_on_by") if is_answered else None


@dataclass
class Remainder:
    """What is left for a turn to do, of a message that answers requests."""

    message: types.Content | None
    done_elsewhere: list[Event] | None = None
    """If nothing is left: the events of the turn that came first."""


@dataclass
class Settlement:
    """One turn's look at the requests that its message answers. The turn has the session's lock."""

    scope: Scope
    slot: str
    user_id: str
    session_id: str

    async def settle(self, message: types.Content, history: Sequence[Event]) -> Remainder:
        """Answer the waits, and take out of the message what another turn has answered."""
        journal = self.scope.journal
        done = []
        for reply in _replies(message, history):
            waits = await journal.ask_store(
                ASYNC, served.waits_for, journal.store.database, self.session_id, [reply.key]
            )
            others = [(execution, wait) for execution, wait in waits if execution.exec_id != self.scope.exec_id]
            own = [wait for wait in self.scope.history.waits if wait.stands_for == reply.key]
            if await journal.ask_store(ASYNC, self._is_done, reply, [*own, *(wait for _, wait in others)]):
                done.append(reply)
            elif self.scope.source_history is None:
                for execution, wait in others:
                    if wait.status == WaitStatus.PENDING or (_has_a_say(execution, wait) and not own):
                        await journal.ask_store(ASYNC, self._answer, execution, wait, reply)
        parts = [p for p in message.parts or () if not any(p.function_response is reply.response for reply in done)]
        if parts:
            return Remainder(message.model_copy(update={"parts": parts}))
        return Remainder(None, done[-1].sequel)

    def _is_done(self, reply: _Reply, waits: list[WaitRecord]) -> bool:
        """A request that no one has waited for is left to ADK, and so is a flow's own second try."""
        calls = self.scope.history.checkpoints.values()
        own_failures = sum(call.kind == "turn" and call.slot != self.slot and bool(call.failure) for call in calls)
        if not waits or reply.earlier_answers <= own_failures:
            return False
        if any(not event.error_code for event in reply.sequel):
            return True
        store = self.scope.journal.store
        givers = {passed_on_by(store, wait) for wait in waits} - {self.scope.exec_id}
        unfinished = (store.executions.get(exec_id) for exec_id in givers if exec_id)
        return any(execution is not None and execution.ended_at is None for execution in unfinished)

    def _answer(self, execution: ExecutionRecord, wait: WaitRecord, reply: _Reply) -> None:
        store = self.scope.journal.store
        give_answer(
            store, execution, wait.wait_id, reply.value_for(store, wait), self.user_id, passed_on_by=self.scope.exec_id
        )
        wake(store, execution)
