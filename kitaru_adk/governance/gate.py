"""The gate of one run: it puts each call to the authority and the deciders, and reports how the call ended."""

import collections
import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from google.adk.events.event import Event
from google.adk.tools.agent_tool import AgentTool
from google.genai import types

from kitaru_adk import values
from kitaru_adk.adk import internals, usage
from kitaru_adk.adk.gates.base import Gate, Refusal, Step
from kitaru_adk.adk.serialization import json_form
from kitaru_adk.errors import KitaruBackendError, KitaruError
from kitaru_adk.governance import asking, descriptions, masks, pii
from kitaru_adk.governance.authority import DecisionRequest, Report, Unreachable
from kitaru_adk.governance.deciders import DeciderChain
from kitaru_adk.governance.decisions import ALLOW, Decision, GateContext, GatedCall, Outcome, Verdict, combined
from kitaru_adk.governance.descriptions import Run
from kitaru_adk.governance.pii import masking
from kitaru_adk.governance.setup import Setup
from kitaru_adk.store.attempts import Superseded, WasCancelled

logger = logging.getLogger("kitaru_adk")


@dataclass(frozen=True)
class _Admitted:
    """One attempt at a call that has been let through."""

    call: GatedCall
    chain: DeciderChain
    is_masked: bool = False
    """Whether a mask has changed the arguments in `call`."""
    began: float = field(default_factory=time.monotonic)


@dataclass
class _Review:
    """What the gate knows of one tool call's results. A node, the tool and a callback may each give one."""

    passed: list[dict[str, Any]] = field(default_factory=list)
    """Those that it has let out, as JSON, which need no second check."""
    decisions: list[Decision] = field(default_factory=list)
    """Those that are not yet in the evidence."""
    has_raised: bool = False

    def take_decisions(self) -> list[Decision]:
        decisions = self.decisions
        self.decisions = []
        return decisions


class PolicyGate(Gate):
    """Judges the calls of one run by a `Governance` plugin's policy and deciders, and records them as evidence."""

    def __init__(self, source: object, setup: Setup) -> None:
        self.source, self._setup = source, setup
        self._store = setup.open_store()
        self._authority = setup.authority(self._store)
        self._run = Run()
        self._answered: set[tuple[str, str]] = set()
        """The agents, with their branches, whose latest model call got past the callbacks."""
        self._steps: dict[str, Step] = {}
        self._results: dict[str, dict[str, Any] | None] = {}
        """By call id, each tool call that got past the callbacks, with the result that was recorded for it."""
        self._reviews = collections.defaultdict[str, _Review](_Review)
        """By call id, until the call's result is in the session."""

    async def begin(self, invocation: Any, message: types.Content | None) -> None:
        self._run.enter(invocation)
        for response in descriptions.late_results(message):
            call = self._run.call_of(response, invocation.invocation_id)
            admitted = _Admitted(call, self._chain())
            response.response, decisions = await self._reviewed(admitted, response.response or {})
            await self._record(call, "ok", {"result": response.response}, decisions=decisions)

    def expect_model(self, context: Any) -> None:
        self._answered.discard(descriptions.agent_and_branch(context))

    def notice(self, step: Step) -> None:
        if step.kind == "tool":
            self._results[step.call_id], self._steps[step.call_id] = None, step
            self._reviews.pop(step.call_id, None)
        elif step.context is not None:
            self._answered.add(descriptions.agent_and_branch(step.context))

    async def admit(self, step: Step) -> _Admitted:
        label = f"{step.kind} {step.name!r}"
        try:
            with self._stopping_the_attempt(step):
                return await self._admit(step)
        except Refusal:
            raise
        except Exception as error:
            logger.error("The gate denied %s, because it could not decide: %s", label, error, exc_info=_is_bug(error))
            raise Refusal(f"The call was denied, because the gate could not decide: {error}") from error

    @contextlib.contextmanager
    def _stopping_the_attempt(self, step: Step) -> Iterator[None]:
        """Trouble with the flow's own store is no verdict on a call. The execution goes on once it is put right."""
        try:
            yield
        except (KitaruBackendError, Superseded, WasCancelled):
            scope = step.scope
            with (
                scope.journal.guarded() if scope and self._setup.lease(self._store, scope) else contextlib.nullcontext()
            ):
                raise

    async def _admit(self, step: Step) -> _Admitted:
        authority = self._setup.authority(self._store, step.scope)
        call, chain, decisions = self._run.describe(step), self._chain(), list[Decision]()
        try:
            if call.kind == "tool" and (untrusted := await authority.untrusted_tools()):
                call = dataclasses.replace(call, untrusted=self._run.untrusted_values(call.args, untrusted))
            if chain.deciders:
                decisions = await chain.decide(call, await authority.judge(call))
            request = DecisionRequest(
                call=call,
                decisions=decisions,
                asked_args=self._run.changed_arguments(step, call),
                given_args=None if repr(given := json_form(step.args)) == repr(call.args) else given,
                hold_seconds=None if step.scope else self._setup.hold_seconds,
                keeps_approval=_may_be_repeated(step),
            )
            response = await asking.settled(authority, request, step)
        except Unreachable as outage:
            if await asking.has_needed_a_person(step) or not self._setup.fail_open:
                raise
            logger.warning("The %s %r runs with no policy and no evidence: %s", call.kind, call.name, outage)
            response = asking.without_authority(decisions or await chain.decide(call, ALLOW))
        decision = response.decision
        if decision.verdict == Verdict.DENY:
            self._results[step.call_id] = {"error": (reason := decision.reason or "The call was denied by policy.")}
            raise Refusal(reason, is_personal=response.approval_status == "rejected")
        if decision.verdict == Verdict.FLAG:
            logger.warning("The %s %r was flagged: %s", call.kind, call.name, decision.reason or decision.rule)
        if decision.replacement is not None and call.kind == "tool":
            _hide(call.args, decision.replacement)
            step.args = masks.with_changes(step.args, call.args, decision.replacement)
            call = dataclasses.replace(call, args=decision.replacement, args_with_defaults=None)
        step.is_approved |= response.approval_status == "approved"
        return _Admitted(call, chain, is_masked=decision.replacement is not None)

    def _admitted(self, step: Step) -> _Admitted:
        admitted: _Admitted = step.notes.get(self) or _Admitted(self._run.describe(step), self._chain())
        return admitted

    async def finish(self, step: Step, result: Any) -> Any:
        admitted = self._admitted(step)
        if step.kind == "model":
            await self._note_response(admitted, result)
            return result
        if descriptions.is_paused(step, result):
            await self._record(admitted.call, "paused", {})
            return result
        status: Any = "error" if isinstance(result, dict) and result == internals.REJECTION else "ok"
        review = self._reviews[step.call_id] if step.call_id else _Review()
        result, shown = await self._screened(admitted, review, result)
        decisions = review.take_decisions()
        self._results[step.call_id] = shown
        self._run.note_result(step.name, shown)
        record_id = f"outcome {step.call_id}" if step.notes[self] is None or step.tool is None else None
        await self._record(admitted.call, status, {"result": shown}, decisions=decisions, record_id=record_id)
        await admitted.chain.report(admitted.call, Outcome(result=shown, seconds=time.monotonic() - admitted.began))
        return result

    async def screen(self, name: str, call_id: str, result: Any) -> Any:
        if isinstance(result, dict) and result == internals.REJECTION:
            return result
        if step := self._steps.get(call_id):
            admitted = self._admitted(step)
        else:
            admitted = _Admitted(self._run.call(kind="tool", name=name, call_id=call_id), self._chain())
        return (await self._screened(admitted, self._reviews[call_id], result))[0]

    async def _screened(self, admitted: _Admitted, review: _Review, result: Any) -> tuple[Any, dict[str, Any]]:
        """A result in which only what is masked has changed, and the JSON that the model reads of it."""
        result = masks.rereadable(result)
        response = descriptions.as_response(result)
        shown = json_form(response)
        if shown not in review.passed:
            real = shown
            shown, decisions = await self._reviewed(admitted, real)
            response = masks.with_changes(response, real, shown)
            review.passed.append(shown)
            review.decisions += decisions
        is_wrapped = not isinstance(result, dict) and response.keys() == {"result"}
        # A masked object has become a dict, which ADK would not wrap again.
        return response["result"] if is_wrapped and not isinstance(response["result"], dict) else response, shown

    def note_raised(self, call_id: str) -> None:
        self._reviews[call_id].has_raised = True

    def note_returned(self, call_id: str, result: Any) -> None:
        review = self._reviews[call_id]
        # Also a denial, a pause and a reused result, which was checked when it was made.
        if call_id in self._steps and not review.has_raised and not review.passed:
            review.passed.append(json_form(descriptions.as_response(result)))

    async def screen_error(self, name: str, error: Exception) -> bool:
        texts = descriptions.error_texts(error)
        try:
            decision = await self._authority.screen(self._run.call(kind="tool", name=name), texts)
        except Exception:  # the error itself must go on, and it is not known what the policy would mask
            decision = Decision(Verdict.DENY)
        if decision and decision.replacement is not None:
            _hide(texts, decision.replacement)
        elif decision and decision.verdict == Verdict.DENY:
            with contextlib.suppress(KitaruError):  # a signer's client may lack the extra that finds phone numbers
                _hide(texts, masking.masked(texts, pii.KINDS)[0])
        return bool(decision and (decision.replacement is not None or decision.verdict == Verdict.DENY))

    async def masked_arguments(self, name: str, call_id: str, args: dict[str, Any]) -> dict[str, Any]:
        step = self._steps.get(call_id) if call_id else None
        admitted: _Admitted | None = step.notes.get(self) if step else None
        if admitted is not None:
            return admitted.call.args if admitted.is_masked else args
        try:
            decision = await self._authority.judge(self._run.call(kind="tool", name=name, args=args))
        except Unreachable:
            return args if self._setup.fail_open else dict.fromkeys(args, "[WITHHELD]")
        return args if decision.replacement is None else decision.replacement

    async def _reviewed(self, admitted: _Admitted, result: dict[str, Any]) -> tuple[dict[str, Any], list[Decision]]:
        """The result that the model may read."""
        call = admitted.call
        try:
            local = await self._authority.screen(call, result)
        except Exception as error:
            is_open = isinstance(error, Unreachable) and self._setup.fail_open
            logger.warning("The result of %r could not be checked: %s", call.name, error, exc_info=_is_bug(error))
            local = (
                None
                if is_open
                else Decision(Verdict.DENY, f"The result was withheld, as it could not be checked: {error}")
            )
        result, decisions = await admitted.chain.review(call, result, local)
        if (worst := combined(decisions)).verdict == Verdict.FLAG and worst.replacement is None:
            logger.warning("The result of %r was flagged: %s", call.name, worst.reason or worst.rule)
        return result, decisions

    async def _note_response(self, admitted: _Admitted, response: Any) -> None:
        status: Any = "error" if response.error_code else "ok"
        contents, call_ids, text = descriptions.of_response(response.content)
        await self._record(admitted.call, status, contents, call_ids=call_ids)
        count = usage.of_responses([response], admitted.call.name)
        outcome = Outcome(
            result=text, error=response.error_code, seconds=time.monotonic() - admitted.began, usage=count
        )
        await admitted.chain.report(admitted.call, outcome)

    async def fail(self, step: Step, error: Exception) -> None:
        await self.screen_error(step.name, error)
        admitted = self._admitted(step)
        text = values.hide_secrets(f"{type(error).__name__}: {error}")
        await self._record(admitted.call, "error", {"error": text})
        await admitted.chain.report(admitted.call, Outcome(error=text, seconds=time.monotonic() - admitted.began))

    async def observe(self, event: Event) -> None:
        """Record what reaches the session other than from a call that was let through."""
        for response in descriptions.late_results(event.content):
            result = json_form(descriptions.as_response(response.response))
            decisions = self._reviews.pop(response.id or "", _Review()).decisions
            call = self._run.call_of(response, event.invocation_id)
            call = dataclasses.replace(call, agent=event.author)
            if (step := self._steps.pop(response.id or "", None)) is None:
                status: Any = "error" if "error" in result else "not_executed"
            elif step.refusal is not None and self._results[step.call_id] is None:  # a gate before this one refused
                status = "not_executed"
            elif self._results.pop(response.id or "") in (None, result):
                continue
            else:
                status = "replaced"
            await self._record(
                call,
                status,
                {"result": result},
                decisions=decisions,
                record_id=f"{status} {event.invocation_id} {response.id}",
            )
        if descriptions.is_model_response(event) and (event.author, event.branch or "") not in self._answered:
            contents, call_ids, _ = descriptions.of_response(event.content)
            call = self._run.call(kind="model", name="", agent=event.author, invocation_id=event.invocation_id)
            await self._record(call, "not_executed", contents, call_ids=call_ids, record_id=f"response {event.id}")

    async def close(self) -> None:
        if self._run.run_id:
            with self._only_warning("The end of the run"):
                await self._authority.close(self._run.run_id)

    async def _record(
        self,
        call: GatedCall,
        status: Literal["ok", "error", "paused", "not_executed", "replaced"],
        contents: dict[str, Any],
        **details: Any,
    ) -> None:
        kind: Any = "outcome" if call.kind == "tool" else "model_response"
        with self._only_warning(f"The outcome of {call.kind} {call.name!r}"):
            await self._authority.record(Report(kind=kind, call=call, status=status, contents=contents, **details))

    @contextlib.contextmanager
    def _only_warning(self, what: str) -> Iterator[None]:
        """The call has taken effect, and failing now would lose its result."""
        try:
            yield
        except Exception as error:
            logger.warning("%s is missing from the evidence: %s", what, error, exc_info=_is_bug(error))

    def _chain(self) -> DeciderChain:
        return DeciderChain(
            self._setup.deciders, lambda: GateContext(store=self._store, read_state=self._run.read_state)
        )


def _hide(real: dict[str, Any], masked: dict[str, Any]) -> None:
    """Keep what a mask hides out of the errors and log lines that follow."""
    for text in masks.hidden_texts(real, masked):
        values.note_sensitive(text)


def _may_be_repeated(step: Step) -> bool:
    """An `AgentTool` only continues: its inner calls are recorded, and one of them may be what parked it."""
    call = step.scope and step.scope.call
    return bool(call and (call.config.get("on_interrupt") == "retry" or isinstance(step.tool, AgentTool)))


def _is_bug(error: Exception) -> bool:
    return not isinstance(error, Unreachable | KitaruError)
