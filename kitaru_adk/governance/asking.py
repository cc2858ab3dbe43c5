"""Waiting for a person's answer: a recorded call parks its execution, and any other is held without a thread."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import shlex
import time
from typing import Any, Final

from kitaru_adk import hints
from kitaru_adk.adk.gates.base import Step
from kitaru_adk.adk.handoffs.reapproval import question_text
from kitaru_adk.governance.authority import Authority, DecisionRequest, DecisionResponse, LocalAuthority, Unreachable
from kitaru_adk.governance.decisions import Decision, Verdict, combined
from kitaru_adk.runtime import ASYNC, Question, Scope
from kitaru_adk.store.records import WaitStatus

logger = logging.getLogger("kitaru_adk")

_POLL_SECONDS: Final = (0.02, 1.0)
_RECHECK_SECONDS: Final = (1.0, 300.0)
_OUTAGE_RECHECK_SECONDS: Final = 10.0


async def settled(authority: Authority, request: DecisionRequest, step: Step) -> DecisionResponse:
    """The response on a call, once it is no longer an ask."""
    decide = authority.decide if step.scope is not None else functools.partial(_decide_unless_cancelled, authority)
    response = await decide(request)
    while response.decision.verdict == Verdict.ASK:
        try:
            if step.scope is None:
                await _hold(authority, request, response)
            else:
                await _park(authority, request, response, step.scope, step)
            response = await decide(request)
        except Unreachable as outage:  # even an open gate: it is known that this call needs a person
            return DecisionResponse(decision=Decision(Verdict.DENY, f"The call needs an approval, and {outage}"))
    return response


async def has_needed_a_person(step: Step) -> bool:
    """In an outage: whether the execution has asked about this tool. If it is still asking, it parks again."""
    if (scope := step.scope) is None:
        return False
    waits = [wait for wait in scope.history.waits if wait.name == _wait_name(step.name)]
    if pending := [wait for wait in waits if wait.status == WaitStatus.PENDING]:
        scope.waits.keep_open(pending, recheck_in=_OUTAGE_RECHECK_SECONDS)
        raise await scope.park_after_others(step.io)
    return bool(waits)


def _wait_name(tool: str) -> str:
    return f"approve_{tool}"


def without_authority(decisions: list[Decision]) -> DecisionResponse:
    """An open gate's response in an outage. The deciders still count, and no one can be asked."""
    decision = combined(decisions)
    verdict = Verdict.DENY if decision.verdict == Verdict.ASK else decision.verdict
    return DecisionResponse(decision=dataclasses.replace(decision, verdict=verdict))


async def _decide_unless_cancelled(authority: Authority, request: DecisionRequest) -> DecisionResponse:
    """A decision that is on its way is made all the same, and may open a request that no call would wait for."""
    deciding = asyncio.create_task(authority.decide(request))
    try:
        return await asyncio.shield(deciding)
    except asyncio.CancelledError:
        with contextlib.suppress(Exception):  # then it expires
            response = await deciding
            if response.decision.verdict == Verdict.ASK and response.approval_id is not None:
                await authority.withdraw(response.approval_id)
        raise


async def _hold(authority: Authority, request: DecisionRequest, response: DecisionResponse) -> None:
    assert response.approval_id is not None
    logger.warning("%s\nTo answer: %s", hints.printable(_question(request, response)), _command(authority, response))
    try:
        while await authority.is_pending(response.approval_id):
            await asyncio.sleep(_pause(response, _POLL_SECONDS))
    except asyncio.CancelledError:
        with contextlib.suppress(Exception):  # then it expires
            await authority.withdraw(response.approval_id)
        raise


async def _park(
    authority: Authority, request: DecisionRequest, response: DecisionResponse, scope: Scope, step: Step
) -> None:
    """Returns only if the answer has come in the meantime."""
    assert response.approval_id is not None and response.expires_at is not None
    call = request.call
    is_linked = isinstance(authority, LocalAuthority) and authority.lease is not None
    question = Question(
        name=_wait_name(call.name),
        text=_question(request, response),
        json_schema={"type": "boolean"},
        metadata={"approval_id": response.approval_id, "tool_name": call.name, "tool_args": _shown(request, response)},
        expires_in=max(response.expires_at - scope.journal.store.database.now(), 0),
        command=None if is_linked else _command(authority, response),
        about=f"approval {response.approval_id}",
        wait_id=response.approval_id,
        # An answer that is given elsewhere cannot wake the execution, so that looks for it.
        recheck_in=None if is_linked else _pause(response, _RECHECK_SECONDS),
    )
    is_open = scope.ask(question) is None
    # Whoever answers after this commit finds the wait, and an answer that came before it is found here.
    await scope.journal.commit(ASYNC)
    await asyncio.sleep(_POLL_SECONDS[0])  # for the calls beside it to come to their own asks
    if is_open and await authority.is_pending(response.approval_id):
        raise await scope.park_after_others(step.io)
    scope.waits.note_settled(response.approval_id)


def _pause(response: DecisionResponse, bounds: tuple[float, float]) -> float:
    """The longer no one has answered, the less often it is worth looking."""
    return min(max((time.time() - (response.opened_at or 0)) / 10, bounds[0]), bounds[1])


def _command(authority: Authority, response: DecisionResponse) -> str:
    return shlex.join(["kitaru-adk", "approvals", "approve", response.approval_id or "", *authority.options])


def _question(request: DecisionRequest, response: DecisionResponse) -> str:
    return question_text(request.call.name, _shown(request, response), response.decision.reason)


def _shown(request: DecisionRequest, response: DecisionResponse) -> dict[str, Any]:
    """The arguments that the tool would get, so with their masks."""
    return request.call.args if response.decision.replacement is None else response.decision.replacement
