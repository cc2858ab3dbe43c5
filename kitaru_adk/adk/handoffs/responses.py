"""Building the message that answers a handoff."""

from typing import Any
from urllib.parse import parse_qs, urlsplit

from google.adk.auth.auth_credential import AuthCredential
from google.genai import types
from pydantic import ValidationError

from kitaru_adk.adk import internals
from kitaru_adk.adk.results import ADKHandoffRequest, ADKRunRequest
from kitaru_adk.adk.serialization import json_form
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.settings import UNSET


def build_tool_confirmation_message(
    handoff: ADKHandoffRequest, confirmed: bool, *, payload: Any = UNSET
) -> types.Content:
    """The message that approves or denies a tool call. The tool finds `payload` in its `tool_confirmation`."""
    return _message([confirmation_part(handoff, confirmed, payload)])


def build_tool_confirmation_request(
    handoff: ADKHandoffRequest,
    confirmed: bool,
    *,
    user_id: str,
    session_id: str,
    payload: Any = UNSET,
    run_kwargs: dict[str, Any] | None = None,
    metadata: dict[str, Any] | None = None,
) -> ADKRunRequest:
    """The turn that approves or denies a tool call."""
    return request([confirmation_part(handoff, confirmed, payload)], user_id, session_id, run_kwargs, metadata)


def build_credential_request(
    handoff: ADKHandoffRequest,
    credential: AuthCredential | dict[str, Any] | str,
    *,
    user_id: str,
    session_id: str,
    run_kwargs: dict[str, Any] | None = None,
    metadata: dict[str, Any] | None = None,
) -> ADKRunRequest:
    """The turn that supplies a credential. A string is the API key, the bearer token or OAuth's redirect URL."""
    return request([credential_part(handoff, credential)], user_id, session_id, run_kwargs, metadata)


def build_human_input_request(
    handoff: ADKHandoffRequest,
    value: Any,
    *,
    user_id: str,
    session_id: str,
    run_kwargs: dict[str, Any] | None = None,
    metadata: dict[str, Any] | None = None,
) -> ADKRunRequest:
    """The turn that answers a workflow's `RequestInput`."""
    return request([input_part(handoff, value)], user_id, session_id, run_kwargs, metadata)


def request(
    parts: list[types.Part],
    user_id: str,
    session_id: str,
    run_kwargs: dict[str, Any] | None,
    metadata: dict[str, Any] | None,
) -> ADKRunRequest:
    return ADKRunRequest(
        user_id=user_id,
        session_id=session_id,
        message=_message(parts),
        run_kwargs=run_kwargs or {},
        metadata=metadata or {},
    )


def confirmation_part(handoff: ADKHandoffRequest, confirmed: bool, payload: Any) -> types.Part:
    request_id = request_id_of(handoff, "tool_confirmation")
    if not isinstance(confirmed, bool):
        raise KitaruUsageError(f"confirmed must be True or False; got {confirmed!r}.")
    is_node = request_id.startswith(internals.NODE_CONFIRMATION_PREFIX)
    response = {"confirmed": confirmed} | ({} if payload is UNSET else {"payload": payload})
    return _part(request_id, internals.INPUT_REQUEST if is_node else internals.CONFIRMATION_REQUEST, response)


def input_part(handoff: ADKHandoffRequest, value: Any) -> types.Part:
    return _part(request_id_of(handoff, "human_input"), internals.INPUT_REQUEST, {"result": json_form(value)})


def credential_part(handoff: ADKHandoffRequest, credential: Any) -> types.Part:
    request_id, config = request_id_of(handoff, "credential_request"), handoff.auth_config or {}
    try:
        given = AuthCredential.model_validate(
            _from_text(credential, config) if isinstance(credential, str) else credential
        )
    except ValidationError as error:  # its own text would quote the secret
        problem = error.errors()[0]
        raise KitaruUsageError(
            f"The credential is no AuthCredential: {'.'.join(map(str, problem['loc']))}: {problem['msg']}. "
            'Give the secret as a string, or a dict such as {"authType": "apiKey", "apiKey": "..."}.'
        ) from None
    response = config | {"exchangedAuthCredential": json_form(given)}
    return _part(request_id, internals.CREDENTIAL_REQUEST, response)


def _from_text(secret: str, config: dict[str, Any]) -> dict[str, Any]:
    scheme, secret = config.get("authScheme") or {}, secret.strip()
    kind = scheme.get("type")
    if not secret:
        raise KitaruUsageError("The credential is blank. Give the API key, the token or the redirect URL.")
    if kind in ("oauth2", "openIdConnect"):
        started = (config.get("exchangedAuthCredential") or {}).get("oauth2") or {}
        if ":/" not in secret:
            return {"authType": kind, "oauth2": started | {"accessToken": secret}}
        _check_redirect(secret, started.get("state"))
        return {"authType": kind, "oauth2": started | {"authResponseUri": secret}}
    if kind != "http":
        return {"authType": "apiKey", "apiKey": secret}
    name = scheme.get("scheme", "bearer")
    username, _, password = secret.partition(":")
    credentials = {"username": username, "password": password} if name.lower() == "basic" else {"token": secret}
    return {"authType": "http", "http": {"scheme": name, "credentials": credentials}}


def _check_redirect(url: str, state: str | None) -> None:
    """ADK would ignore such an answer or fail on it, and by then the wait would be settled for good."""
    address = urlsplit(url)
    if state is not None and parse_qs(address.fragment or address.query).get("state") != [state]:
        raise KitaruUsageError(
            "The redirect URL is not from this sign-in: its state differs. "
            "Open the address in the request, and give the whole URL that it sends you to."
        )


def request_id_of(handoff: ADKHandoffRequest, kind: str) -> str:
    if not isinstance(handoff, ADKHandoffRequest) or handoff.kind != kind:
        found = getattr(handoff, "kind", type(handoff).__name__)
        raise KitaruUsageError(f"This answers a {kind} handoff, and was given a {found}. Pick from result.handoffs.")
    if not handoff.request_function_call_id:
        raise KitaruUsageError(
            f"The {kind} handoff has no request_function_call_id, so ADK could not tell what the answer is for. "
            "Use a handoff from a turn whose events include ADK's request."
        )
    return handoff.request_function_call_id


def _part(request_id: str, name: str, response: dict[str, Any]) -> types.Part:
    return types.Part(function_response=types.FunctionResponse(id=request_id, name=name, response=response))


def _message(parts: list[types.Part]) -> types.Content:
    return types.Content(role="user", parts=parts)
