"""Which errors of a model's provider will pass, how long to wait for that, and when the agent sees to them itself.

Errors are told by the package and the name of their classes, since most of those packages are optional.
"""

import contextlib
import email.utils
import logging
import math
import random
import time
from collections.abc import Iterator, Mapping
from datetime import UTC
from typing import Any, Final

from google.adk.models.llm_request import LlmRequest
from google.adk.plugins.base_plugin import BasePlugin
from google.genai import errors

from kitaru_adk.adk import internals
from kitaru_adk.runtime import Retries, RetryRule, cause_chain

logger = logging.getLogger("kitaru_adk")

DEFAULT_RETRIES: Final = 4
DEFAULT_SECONDS: Final = 120.0
FIRST_DELAY_SECONDS: Final = 1.0
_FIRST_DELAY_OF_OTHER_ERRORS: Final = 0.2
_LONGEST_BACKOFF_SECONDS: Final = 30.0
_LONGEST_ASKED_SECONDS: Final = 24 * 3600.0

_CLIENTS: Final = {"anthropic", "google", "httpx", "httpx2", "litellm", "openai"}
_BROKEN_CONNECTIONS: Final = {
    "aiohttp": {"ClientConnectionError", "ClientPayloadError"},
    "anthropic": {"APIConnectionError"},
    # What the system raises. A bare ConnectionError comes from a program, and may mean anything.
    "builtins": {"BrokenPipeError", "ConnectionAbortedError", "ConnectionRefusedError", "ConnectionResetError"},
    "google": {"APIConnectionError"},
    "httpx": {"NetworkError", "RemoteProtocolError", "TimeoutException"},
    "httpx2": {"NetworkError", "RemoteProtocolError", "TimeoutException"},
    "openai": {"APIConnectionError"},
}
_LITELLM_RETRY_OPTIONS: Final = ("num_retries", "max_retries", "retry_policy", "fallbacks")
_SDK_DEFAULT_RETRIES: Final = 2
"""What a client of Anthropic or OpenAI has when nobody has chosen."""


def retry_rule(retries: Retries | None, model: Any, request: LlmRequest, context: Any) -> RetryRule | None:
    """How a model call is tried again. None if its `retries` is zero or a tenacity policy, which need no rule."""
    if retries is not None and not (isinstance(retries, int) and retries):
        return None

    def delay_after(error: Exception, failures: int, elapsed: float) -> float | None:
        is_passing = will_pass(error)
        first = FIRST_DELAY_SECONDS if is_passing else _FIRST_DELAY_OF_OTHER_ERRORS
        delay = asked_delay(error) or _backoff(first, failures)
        if retries is None:
            is_within = failures <= DEFAULT_RETRIES and elapsed + delay <= DEFAULT_SECONDS
            if not (is_passing and is_within) or _is_handled(model, request, context):
                return None
        elif failures > retries or is_passing is False:
            return None
        if is_passing:
            name = getattr(model, "model", "")
            logger.info("Model %r failed with %s. It is called again in %.1f s.", name, type(error).__name__, delay)
        return delay

    return delay_after


def will_pass(error: BaseException) -> bool | None:
    """True for a passing fault, False for a refusal that would only come again, and None for any other error."""
    underlying = cause_chain(error).values()
    if any(("ssl", "SSLCertVerificationError") in _classes(link) for link in underlying):
        return False
    for link in _with_causes(error):
        classes = _classes(link)
        if ("litellm", "APIResponseValidationError") in classes:  # its status of 500 is made up
            return None
        if ("litellm", "APIConnectionError") in classes:  # also LiteLLM's word for any error that it does not know
            others = [other for other in underlying if ("litellm", "APIConnectionError") not in _classes(other)]
            return True if not others or any(map(_is_broken_connection, others)) else None
        if _is_broken_connection(link):
            return True
        if (status := _status(link)) is not None:
            return status in (408, 429) or status >= 500
    return None


def asked_delay(error: BaseException) -> float | None:
    """The seconds that the provider asks to wait, up to a day. None if it does not ask, or makes no sense."""
    for link in _with_causes(error):
        if asked := [seconds for seconds in _asked_delays(link) if 0 < seconds < math.inf]:
            return min(max(asked), _LONGEST_ASKED_SECONDS)
    return None


def _backoff(first: float, failures: int) -> float:
    return min(first * 2.0 ** min(failures - 1, 10), _LONGEST_BACKOFF_SECONDS) * random.uniform(1.0, 1.25)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, then each that it was raised `from`."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _classes(thing: object) -> set[tuple[str, str]]:
    return {(cls.__module__.partition(".")[0], cls.__name__) for cls in thing.__class__.__mro__}


def _is_broken_connection(error: BaseException) -> bool:
    return any(name in _BROKEN_CONNECTIONS.get(package, ()) for package, name in _classes(error))


def _status(error: BaseException) -> int | None:
    """The HTTP status with which the provider refused."""
    classes = _classes(error)
    status: object = None
    if isinstance(error, errors.APIError):
        status = error.code
    elif ("aiohttp", "ClientResponseError") in classes:
        status = getattr(error, "status", None)
    elif any(package in _CLIENTS for package, _ in classes):
        status = getattr(error, "status_code", None) or getattr(getattr(error, "response", None), "status_code", None)
        if status == 200:  # Anthropic reports an error in the middle of a stream so
            kind = _field(getattr(error, "body", None), "error", "type")
            status = 500 if kind in ("overloaded_error", "api_error", "rate_limit_error", "timeout_error") else None
    return status if isinstance(status, int) and status >= 400 else None


def _asked_delays(error: BaseException) -> Iterator[float]:
    response = getattr(error, "response", None)
    for holder, name in ((response, "headers"), (error, "headers"), (error, "litellm_response_headers")):
        headers = getattr(holder, name, None)
        for header, text in headers.items() if isinstance(headers, Mapping) else ():
            if str(header).lower() == "retry-after":
                yield _seconds(str(text))
    if isinstance(error, errors.APIError):
        details = _field(error.details, "error", "details") or _field(error.details, "details")
        for detail in details if isinstance(details, list) else ():
            if str(_field(detail, "@type")).endswith("RetryInfo"):
                yield _seconds(str(_field(detail, "retryDelay")).removesuffix("s"))


def _seconds(text: str) -> float:
    """Of a number, or until an HTTP date. Zero for anything else."""
    with contextlib.suppress(ValueError):
        return float(text)
    with contextlib.suppress(ValueError, OverflowError):
        moment = email.utils.parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time()
    return 0.0


def _field(holder: Any, *path: str) -> Any:
    """What lies at this path of keys or attributes, if anything does."""
    for name in path:
        holder = holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
    return holder


def _is_handled(model: Any, request: LlmRequest, context: Any) -> bool:
    """Whether the agent has a way of its own with a failed call, which more tries would delay or multiply."""
    if ("google", "FallbackModel") in _classes(model) or _client_retries(model, request):
        return True
    if (invocation := internals.invocation(context)) is None:
        return False
    has_callback = bool(getattr(invocation.agent, "on_model_error_callback", None))
    return has_callback or any(map(_may_answer_errors, invocation.plugin_manager.plugins))


def _client_retries(model: Any, request: LlmRequest) -> bool:
    client = _field(model, "client")
    chosen = (
        _field(model, "retry_options"),
        _field(model, "client_kwargs", "http_options", "retry_options"),
        _field(request, "config", "http_options", "retry_options"),
        internals.retry_options_of_client(client),
    )
    return (
        any(options is not None for options in chosen)
        or any(internals.litellm_arguments(model).get(option) for option in _LITELLM_RETRY_OPTIONS)
        or _field(client, "max_retries") not in (None, 0, _SDK_DEFAULT_RETRIES)
    )


def _may_answer_errors(plugin: BasePlugin) -> bool:
    """ADK's own plugins only log a model's error, and this library's only note it."""
    module = getattr(plugin.on_model_error_callback, "__module__", None) or ""
    return not module.startswith(("google.adk.", "kitaru_adk."))
