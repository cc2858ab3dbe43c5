"""A turn as a checkpoint: a copy of the user's runner runs on a private session, and what it appends is recorded."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from google.adk.agents.llm_agent import LlmAgent
from google.adk.events.event import Event
from google.adk.events.event_actions import EventActions
from google.adk.plugins.base_plugin import BasePlugin
from google.adk.runners import Runner
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.sessions.session import Session
from google.genai import types

from kitaru_adk import values
from kitaru_adk.adk import internals, members, patches
from kitaru_adk.adk.calls import error_responses, other_model
from kitaru_adk.adk.gates import tracekit
from kitaru_adk.adk.gates.base import is_governed, without_results
from kitaru_adk.adk.handoffs import first_answer, reapproval
from kitaru_adk.adk.results import ADKRunRequest, ADKRunResult
from kitaru_adk.adk.serialization import (
    answered_ids,
    as_message,
    chosen_settings,
    frozen_arguments,
    json_form,
    keyed_form,
    without_drawn_ids,
)
from kitaru_adk.adk.sessions import artifacts, state
from kitaru_adk.adk.sessions.artifacts import TurnArtifacts
from kitaru_adk.adk.sessions.lock import TurnLocks
from kitaru_adk.adk.sessions.pending import Pending
from kitaru_adk.adk.sessions.publication import Publication, publication_of
from kitaru_adk.adk.sessions.publisher import SessionPublisher
from kitaru_adk.adk.sessions.recording_service import RecordingSessionService
from kitaru_adk.adk.sessions.rescue import hold_session
from kitaru_adk.adk.sessions.services import Services
from kitaru_adk.adk.sessions.settling import RESCUED_PREFIX
from kitaru_adk.adk.sessions.snapshot import START, SessionSnapshot
from kitaru_adk.adk.sessions.transcript import Transcript
from kitaru_adk.adk.sessions.window import reaching_back
from kitaru_adk.adk.turn import agent_tree, whole
from kitaru_adk.adk.turn.report import note_unrecorded
from kitaru_adk.adk.turn_context import EnclosingTurn
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime import ASYNC, Adopted, Given, PoorResult, Scope, current_scope, log
from kitaru_adk.store.records import CheckpointRecord, Value
from kitaru_adk.values import Digest


@dataclass(kw_only=True, eq=False)
class Turn(EnclosingTurn):
    """One message to a runner, and all that its agents do in reply.

    It owns a private copy of the session, as the turn first found it on whichever attempt that was, and the transcript
    of what is appended to it. It has the session's lock before it reads the session. Its agents reach the world through
    `services` alone, and its events through its `publication`: under `calls` as it goes, otherwise at its end.

    Its result is a dict: the ids of its events in order, its warnings, its untracked calls and its tokens.
    """

    kind = "turn"
    has_idempotency_key = False

    scope: Scope
    runner: Runner
    request: ADKRunRequest
    message: types.Content | None
    services: Services
    publisher: SessionPublisher
    listener: Callable[[Event], None] | None
    locks: TurnLocks
    start: SessionSnapshot | None = None
    transcript: Transcript | None = None
    publication: Publication | None = None
    """This and the transcript are set if the turn has run in this attempt."""
    _session: Session | None = field(default=None, init=False)
    _unwritten_start: Value | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        arguments = {"user_id": self.request.user_id, "message": without_drawn_ids(self.message)}
        self.arguments = frozen_arguments(arguments, self.scope.journal.sealer, self.label)
        self.cache_scope = self.request.session_id
        self.is_container = self.turn_context.records_calls
        self.keeps_inputs = self.turn_context.rules().keeps_inputs

    @functools.cached_property
    def tree(self) -> list[Any]:
        return members.under(self.runner.agent)

    @property
    def calls_model(self) -> bool:
        return not self.is_container and any(isinstance(member, LlmAgent) for member in self.tree)

    @property
    def acting_parts(self) -> list[str]:
        return [] if self.is_container else whole.acting_names(self.tree, self.turn_context)

    @property
    def answered_ids(self) -> list[str | None]:
        return answered_ids(self.message)

    async def inputs(self) -> dict[str, Any]:
        assert self.record is not None
        self.record.name_session(self.publisher.app, self.request.user_id, self.request.session_id)
        session = await self._open()
        inputs = {"app": self.publisher.app, "arguments": self.arguments}
        if self.is_container:
            return inputs
        ignored = self.turn_context.rules().ignored_keys
        answered = [
            [call.name, call.args and call.args.get("originalFunctionCall", {}).get("args")]
            for _, call in self._answered(session)
        ]
        run_arguments = {name: chosen_settings(value) for name, value in self.request.run_kwargs.items()}
        return inputs | {
            "run arguments": Digest(values.fingerprint(run_arguments)),
            "history": self.publisher.snapshots.digest(session.events, ignored),
            "answered calls": Digest(values.fingerprint(keyed_form(answered))),
            "state": values.Sectioned(item for item in self._frozen(session).items() if item[0] not in ignored),
            **agent_tree.description(self.tree, self.scope.journal.sealer),
            **other_model.as_input(self.scope, self.tree),
        }

    async def keyed_inputs(self) -> tuple[str, dict[str, Any]]:
        key, inputs = await super().keyed_inputs()
        if self.message and is_governed(self.runner) and (stored := without_results(self.message)):
            message = frozen_arguments({"message": without_drawn_ids(stored)}, self.scope.journal.sealer, self.label)
            inputs["arguments"] = self.arguments | message
        return key, inputs

    async def _open(self) -> Session:
        """The session to run on: as the turn first found it, on whichever attempt that was."""
        if self._session is not None:
            return self._session
        assert self.record is not None
        scope, names = self.scope, sorted({member.name for member in self.tree})
        entries = scope.journal.entries(self.record.slot)
        self.start = self.start or await scope.journal.ask_store(
            ASYNC, SessionSnapshot.read, scope.journal.store, entries
        )
        await hold_session(self.publisher, self.locks, self.record.slot, is_new=self.start is None)
        if self.start is None:
            self.publisher.expect(self.record, self.answered_ids)
            opened = await self.publisher.open(self.request.initial_state, self._window())
            self._session = opened.session
            self.start, self._unwritten_start = await self.publisher.snapshots.take(
                opened,
                self.record.slot,
                self.publisher.requested_id,
                agents=names,
                edits_results=self._edits_results(),
                edits_events=self._has_plugin_with("on_event_callback"),
            )
        else:
            self._session = await self.publisher.reopen(self.start)
        self.publisher.known_agents.update(self.start.agents)
        return self._session

    @property
    def _recent_events(self) -> GetSessionConfig | None:
        return getattr(self.request.run_kwargs.get("run_config"), "get_session_config", None)

    def _window(self) -> GetSessionConfig | None:
        """The events that the runner will ask for, if those are all that the turn needs.

        A turn that is recorded whole has the history in its key, an answer may be to any earlier call, and a turn that
        was begun before looks for its artifacts in it. A turn inside another may share that one's view of the session.
        """
        assert self.record is not None
        is_nested = len(list(self.locks.enclosing())) > 1
        needs_all = not self.is_container or self.answered_ids or self.record.attempts or is_nested
        return None if needs_all else self._recent_events

    def _edits_results(self) -> bool:
        """Whether a callback gets each tool's result before the session does."""
        in_agents = any(getattr(member, "after_tool_callback", None) for member in self.tree)
        return in_agents or self._has_plugin_with("after_tool_callback")

    def _has_plugin_with(self, hook: str) -> bool:
        plugins = self.runner.plugin_manager.plugins
        return any(getattr(type(plugin), hook) is not getattr(BasePlugin, hook) for plugin in plugins)

    async def _begin(self) -> tuple[Session, Transcript]:
        scope, session = current_scope(), await self._open()
        assert scope is not None and scope.slot is not None
        self._session = None  # a retry needs it as it was
        if self._unwritten_start is not None:
            scope.journal.add_entry(scope.slot, START, self._unwritten_start)
            self._unwritten_start = None
        if self.request.metadata:
            log(**self.request.metadata)
        self.transcript = await Transcript.begin(
            scope,
            self._frozen(session),
            history_rules=self.is_container,
            ignored_keys=self.turn_context.rules().ignored_keys,
            warn=self.turn_context.warn,
        )
        assert self.start is not None
        expected = [stored.event for stored in self.transcript.expected.remaining]
        self.publication = await publication_of(
            self.publisher, self.start, scope.slot, self.locks, self.turn_context.warn, expected
        )
        self.transcript.newer = self.publication.newer
        await self.publication.look()
        return session, self.transcript

    async def run(self) -> dict[str, Any]:
        if not self.is_container:
            whole.check_wrappers(self.tree, self.turn_context)
        session, transcript = await self._begin()
        remainder = await self._unanswered(session)
        if remainder.done_elsewhere is not None:
            return self._outcome(transcript) | {"done_elsewhere": remainder.done_elsewhere}
        self._refuse_renamed_agents(session, transcript)
        if self.is_container:
            self.turn_context.warnings.update(
                dict.fromkeys(agent_tree.blind_spots(self.tree, self.request.run_kwargs.get("run_config")))
            )
            configured = self.turn_context.policy.tool_checkpoint_config_by_name if self.turn_context.policy else ()
            for warning in agent_tree.misspelt_tools(self.tree, configured):
                self.turn_context.warn(warning)
        runner = tracekit.adapted(patches.watched(self.runner))
        assert self.start is not None
        window = self._recent_events if len(session.events) < self.start.length else None
        sessions = RecordingSessionService(self.services.sessions, session, transcript, self.publication, window)
        artifact_service = await self._artifacts(session.events)
        dataclasses.replace(self.services, sessions=sessions, artifacts=artifact_service).give_to(runner)
        message = remainder.message and remainder.message.model_copy(deep=True)  # plugins may edit it
        run_kwargs = reaching_back(self.request.run_kwargs, session.events, self.answered_ids)
        events = runner.run_async(user_id=session.user_id, session_id=session.id, new_message=message, **run_kwargs)
        try:
            async with contextlib.aclosing(events):
                async for event in events:
                    await self._show(transcript, event)
        except BaseException as error:
            self._withdraw_abort(transcript)
            if isinstance(error, Exception):
                transcript.fail()
            raise
        finally:
            note_unrecorded(self.scope, self.record, self.turn_context)
        outcome = self._outcome(transcript)
        shown = (stored.event for stored in transcript.events if stored.is_shown)
        if self.config.get("retries") and (failure := error_responses.failure_of(shown)):
            # With that cause, the next try calls that model again, and reuses the other calls.
            raise PoorResult(error_responses.described(failure), outcome) from self.turn_context.error_response
        return outcome

    async def _unanswered(self, session: Session) -> first_answer.Remainder:
        """What the message still has to say. Someone may have answered its requests by another route."""
        assert self.record is not None and self.publication is not None
        if self.message is None or not first_answer.answers_in(self.message):
            return first_answer.Remainder(self.message)
        slot = self.record.slot
        since = [] if self.scope.source_history else self.publication.others()
        if any(call.kind != "model" and not call.failure for call in self.scope.history.descendants(slot)):
            since = [event for event in since if not event.id.startswith(RESCUED_PREFIX)]  # those tell of its own calls
        settlement = first_answer.Settlement(self.scope, slot, self.request.user_id, self.request.session_id)
        return await settlement.settle(self.message, [*session.events, *since])

    def _withdraw_abort(self, transcript: Transcript) -> None:
        """ADK answers the open calls of a cancelled run with errors. A retry would give them a second answer."""
        while transcript.events and transcript.events[-1].event.error_code == internals.ABORTED:
            transcript.events.pop().withdraw(self.scope.journal)

    async def _show(self, transcript: Transcript, event: Event) -> None:
        if not event.partial:
            transcript.show(event)
        if self.listener is not None:
            if not event.partial:  # a reader may come back with its id as a cursor
                await self.scope.journal.commit(ASYNC, durable=False)
            self.listener(event)

    async def _artifacts(self, history: list[Event]) -> TurnArtifacts | None:
        record, scope, publication = self.record, self.scope, self.publication
        assert record is not None and publication is not None
        if self.services.artifacts is None:
            return None
        entries = scope.journal.entries(record.slot)
        recorded = await scope.journal.ask_store(ASYNC, artifacts.read, scope.journal.store, entries)
        return TurnArtifacts(
            self.services.artifacts,
            self.publisher,
            publication.start,
            record.slot,
            recorded,
            earlier_turns=list(history) if record.attempts > 1 else None,
            before_change=publication.before_change,
        )

    def _outcome(self, transcript: Transcript) -> dict[str, Any]:
        assert self.record is not None
        transcript.complete()
        scope = self.scope
        calls = scope.history.descendants(self.record.slot)
        counts = [scope.journal.store.load(call.usage) for call in calls if call.kind == "model" and call.usage]
        counts += [site.usage for site in self.turn_context.unrecorded_sites]
        return {
            "events": [stored.event.id for stored in transcript.events],
            "warnings": list(self.turn_context.warnings),
            "untracked": self.turn_context.untracked,
            "usage": counts,
        }

    def check_substitute(self, value: Any) -> Any:
        value = value.final_output if isinstance(value, ADKRunResult) else value
        if not isinstance(value, str | types.Content) and not (isinstance(value, dict) and "parts" in value):
            raise KitaruUsageError(f"The output given for {self.label} must be text or a Content; got {value!r}.")
        return value

    async def adopt(self, original: CheckpointRecord, result: Any, effects: Any) -> Adopted | Given:
        return await whole.adopt(self.scope, self.turn_context, await self.inputs(), original, result)

    async def substitute(self, value: Any) -> Any:
        """A turn in which the root agent said just this."""
        session, transcript = await self._begin()
        sessions = RecordingSessionService(self.services.sessions, session, transcript)
        said, written = (
            (value.content, value.state_delta) if isinstance(value, whole.Reply) else (as_message(value), {})
        )
        invocation_id = transcript.expected.invocation_id or f"e-{Event.new_id()}"
        assert said is not None
        reply = Event(
            invocation_id=invocation_id,
            author=self.runner.agent.name,
            content=said.model_copy(update={"role": "model"}),
            actions=EventActions(state_delta=written),
        )
        await sessions.append_event(session, Event(invocation_id=invocation_id, author="user", content=self.message))
        await self._show(transcript, await sessions.append_event(session, reply))
        return self._outcome(transcript)

    async def before_repeating(self) -> None:
        """The whole turn runs again, and with it each call that its message approves."""
        if self.message is None:
            return
        self.message = self.message.model_copy(deep=True)
        requests = [json_form(event) for event, _ in self._answered(await self._open())]
        handoffs = {handoff.request_function_call_id: handoff for handoff in Pending().after((), requests)}
        for part in self.message.parts or ():
            answer = part.function_response
            if (
                answer
                and answer.id
                and answer.id in handoffs
                and answer.response
                and answer.response.get("confirmed") is True
            ):
                handoff = handoffs[answer.id]
                answer.response["confirmed"] = await reapproval.still_stands(
                    self.scope, answer.id, handoff.tool_name, handoff.tool_args
                )

    def _answered(self, session: Session) -> list[tuple[Event, types.FunctionCall]]:
        """The calls that the message answers."""
        history = session.events if (ids := self.answered_ids) else ()
        return [(event, call) for event in history for call in event.get_function_calls() if call.id in ids]

    def _refuse_renamed_agents(self, session: Session, transcript: Transcript) -> None:
        """ADK would hand the work to another agent, which would start it afresh."""
        unfinished = [stored.event for stored in transcript.expected.own] if self.is_container else []
        authors = {event.author for event in (*unfinished, *(event for event, _ in self._answered(session)))}
        if gone := (authors & self.publisher.known_agents) - {member.name for member in self.tree}:
            what = f"{self.label} continues the work of agent {min(gone)!r}, which is no longer in the tree"
            raise self.scope.diverge(what, "Give the agent its name back and retry")

    def _frozen(self, session: Session) -> state.Frozen:
        return state.updated({}, session.state, self.scope.journal.sealer, self.turn_context.warn)
