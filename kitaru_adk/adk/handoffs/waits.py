"""Parking a flow until a person has answered its agent's handoffs."""

import dataclasses
from datetime import timedelta
from typing import Any

from google.genai import types

from kitaru_adk.adk.handoffs import first_answer, reapproval, responses
from kitaru_adk.adk.results import ADKHandoffRequest, ADKRunRequest, ADKRunResult
from kitaru_adk.adk.sessions.pending import read
from kitaru_adk.errors import KitaruTimeoutError, KitaruUsageError
from kitaru_adk.runtime import Question, Scope, ask_all, flow_body, make_question
from kitaru_adk.settings import UNSET


def wait_for_tool_confirmation(
    result: ADKRunResult,
    *,
    user_id: str,
    session_id: str,
    handoff_index: int | None = None,
    name: str | None = None,
    question: str | None = None,
    expires_in: float | timedelta | None = None,
    payload: Any = UNSET,
    run_kwargs: dict[str, Any] | None = None,
    metadata: dict[str, Any] | None = None,
) -> ADKRunRequest:
    """Wait for a yes or a no to each pending tool call, and return the turn that passes them on. Expiry denies."""
    scope = flow_body("wait_for_tool_confirmation")
    handoffs = _chosen(result, "tool_confirmation", handoff_index)
    parts = answer_parts(scope, handoffs, _Asking(name, question, expires_in, metadata), payload)
    return responses.request(parts, user_id, session_id, run_kwargs, metadata)


def wait_for_credential(
    result: ADKRunResult,
    *,
    user_id: str,
    session_id: str,
    handoff_index: int | None = None,
    name: str | None = None,
    question: str | None = None,
    expires_in: float | timedelta | None = None,
    run_kwargs: dict[str, Any] | None = None,
    metadata: dict[str, Any] | None = None,
) -> ADKRunRequest:
    """Wait for each pending credential, and return the turn that passes them on. The answers are stored sealed."""
    scope = flow_body("wait_for_credential")
    handoffs = _chosen(result, "credential_request", handoff_index)
    parts = answer_parts(scope, handoffs, _Asking(name, question, expires_in, metadata))
    return responses.request(parts, user_id, session_id, run_kwargs, metadata)


def wait_for_human_input(
    result: ADKRunResult,
    *,
    user_id: str,
    session_id: str,
    handoff_index: int | None = None,
    name: str | None = None,
    question: str | None = None,
    expires_in: float | timedelta | None = None,
    run_kwargs: dict[str, Any] | None = None,
    metadata: dict[str, Any] | None = None,
) -> ADKRunRequest:
    """Wait for an answer to each pending `RequestInput`, in its schema, and return the turn that passes them on."""
    scope = flow_body("wait_for_human_input")
    handoffs = _chosen(result, "human_input", handoff_index)
    parts = answer_parts(scope, handoffs, _Asking(name, question, expires_in, metadata))
    return responses.request(parts, user_id, session_id, run_kwargs, metadata)


@dataclasses.dataclass(frozen=True)
class _Asking:
    """What a flow has chosen of its waits."""

    name: str | None = None
    question: str | None = None
    expires_in: float | timedelta | None = None
    metadata: dict[str, Any] | None = None


def answer_parts(
    scope: Scope, handoffs: list[ADKHandoffRequest], asking: _Asking | None = None, payload: Any = UNSET
) -> list[types.Part]:
    """Park until each handoff is settled, and return the parts of the message that says so."""
    questions = [_question(handoff, asking or _Asking()) for handoff in handoffs]
    settled = ask_all(scope, questions)
    parts = []
    for handoff, question, answer in zip(handoffs, questions, settled, strict=True):
        if handoff.kind == "tool_confirmation":
            if not answer.carried:
                reapproval.note_fresh(scope, handoff)
            parts.append(responses.confirmation_part(handoff, bool(answer.value), payload))
        elif answer.expired:
            error = KitaruTimeoutError(
                f"Wait {question.name!r} of execution {scope.exec_id} expired unanswered. "
                "Retry the execution to ask again, or catch KitaruTimeoutError to go on without an answer."
            )
            for expired in (other for other in settled if other.expired):
                scope.waits.note_expiry(error, expired)
            raise error
        else:
            parts.append(answer.value)
    return parts


def _question(handoff: ADKHandoffRequest, asking: _Asking) -> Question:
    def made(schema: Any, name: str, text: str | None, *, secret: bool = False) -> Question:
        name = name if asking.name is None else asking.name
        about = _about(handoff, asking.metadata)
        question = make_question(schema, name, asking.question or text, asking.expires_in, about, secret=secret)
        return dataclasses.replace(question, stands_for=first_answer.request_key(handoff))

    if handoff.kind == "tool_confirmation":
        text = reapproval.question_text(handoff.tool_name, handoff.tool_args, handoff.message)
        return made(bool, f"confirm_{handoff.tool_name}", text)
    if handoff.kind == "credential_request":
        asked = made(str | dict[str, Any], "credential", _credential_question(handoff), secret=True)
        return dataclasses.replace(asked, parse=lambda answer: responses.credential_part(handoff, answer))
    return dataclasses.replace(
        made(None, "human_input", handoff.message),
        json_schema=handoff.response_schema,
        parse=lambda answer: responses.input_part(handoff, answer),
    )


def _chosen(result: ADKRunResult, kind: str, index: int | None) -> list[ADKHandoffRequest]:
    if not isinstance(result, ADKRunResult):
        raise KitaruUsageError(f"Pass the ADKRunResult of the turn that asked; got {type(result).__name__}.")
    if index is not None and (type(index) is not int or not 0 <= index < len(result.handoffs)):
        raise KitaruUsageError(f"handoff_index is {index!r}, and the result has {len(result.handoffs)} handoffs.")
    chosen = (
        [handoff for handoff in result.handoffs if handoff.kind == kind] if index is None else [result.handoffs[index]]
    )
    if not chosen:
        raise KitaruUsageError(f"The result has no pending {kind}. Look at result.handoffs before waiting.")
    for handoff in chosen:
        responses.request_id_of(handoff, kind)
    # ADK refuses a message that answers two invocations. The others stay in the next result's handoffs.
    return [handoff for handoff in chosen if handoff.invocation_id == chosen[-1].invocation_id]


def _about(handoff: ADKHandoffRequest, metadata: dict[str, Any] | None) -> dict[str, Any]:
    """A wait's metadata. It has none of ADK's random ids, which would keep a replay from inheriting the answer."""
    about = handoff.model_dump(include={"author", "tool_name", "tool_args", "message", "payload"}, exclude_none=True)
    return {"handoff_kind": handoff.kind, **about} | ({"user_metadata": metadata} if metadata else {})


def _credential_question(handoff: ADKHandoffRequest) -> str:
    needs = f"{handoff.tool_name or handoff.author} needs a credential."
    if address := read(read(read(handoff.auth_config, "exchanged_auth_credential"), "oauth2"), "auth_uri"):
        return f"{needs} Open {address} and answer with the URL that it sends you to."
    return f"{needs} Answer with the key or token."
