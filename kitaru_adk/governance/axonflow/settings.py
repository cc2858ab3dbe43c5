"""Where the platform is, who is calling it, and what an `AxonFlow` was asked to do."""

import base64
import functools
import hashlib
import importlib.metadata
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final

import httpx

from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.settings import checked_name, checked_seconds

CLIENT_HEADER: Final = "X-Axonflow-Client"
ANONYMOUS: Final = "anonymous"

_AUDIENCE: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:/-]{0,127}")
_DURATIONS: Final = (
    "call_timeout_seconds",
    "approval_poll_interval_seconds",
    "approval_max_wait_seconds",
    "breaker_recovery_seconds",
)


@functools.cache
def client_name() -> str:
    return f"kitaru-adk/{importlib.metadata.version('kitaru-adk')}"


def text_setting(value: object, name: str, *variables: str) -> str:
    """The argument, else the first variable that is set, without the line end that a file of secrets leaves."""
    if not isinstance(value, str | None):
        raise KitaruUsageError(f"AxonFlow: {name} must be a string; got {type(value).__name__}.")
    if value is not None:
        return value.strip()
    return next((text for variable in variables if (text := os.environ.get(variable, "").strip())), "")


@dataclass(frozen=True)
class Account:
    endpoint: str
    given_id: str
    secret: str = field(repr=False)

    @classmethod
    def of(cls, endpoint: str | None, client_id: str | None, client_secret: str | None) -> "Account":
        endpoint = text_setting(endpoint, "endpoint", "AXONFLOW_ENDPOINT", "AXONFLOW_AGENT_URL").rstrip("/")
        client_id = text_setting(client_id, "client_id", "AXONFLOW_CLIENT_ID")
        if not endpoint:
            raise KitaruUsageError("AxonFlow has no endpoint. Pass the platform's URL, or set $AXONFLOW_ENDPOINT.")
        if "@" in endpoint:  # httpx logs each URL
            raise KitaruUsageError(
                "AxonFlow: the endpoint holds credentials. Pass them as client_id and client_secret instead."
            )
        if ":" in client_id or not (client_id.isascii() and client_id.isprintable()):
            raise KitaruUsageError("AxonFlow: client_id must be printable ASCII with no colon, as it goes in a header.")
        return cls(endpoint, client_id, text_setting(client_secret, "client_secret", "AXONFLOW_CLIENT_SECRET"))

    @property
    def client_id(self) -> str:
        return self.given_id or "community"

    @property
    def authorization(self) -> str:
        return f"Basic {base64.b64encode(f'{self.client_id}:{self.secret}'.encode()).decode()}"

    @functools.cached_property
    def channel(self) -> str:
        """Its name in a store. The secret is no part of it, so audits that wait outlive a change of secret."""
        return f"axonflow {hashlib.sha256(f'{self.endpoint} {self.client_id}'.encode()).hexdigest()[:16]}"

    @functools.cached_property
    def mistake(self) -> str | None:
        """What is wrong with the endpoint, if anything is."""
        try:
            url = httpx.URL(self.endpoint)
            is_sound = url.scheme in ("http", "https") and bool(url.host) and 0 <= (url.port or 0) < 2**16
        except (httpx.InvalidURL, ValueError):
            is_sound = False
        if is_sound and not re.search(r"[\s?#]", self.endpoint):
            return None
        return f"the endpoint {self.endpoint!r} is malformed. Write it as https://host or http://host:port"


@dataclass(frozen=True, kw_only=True)
class Settings:
    fail_open: bool
    call_timeout_seconds: float
    default_user_token: str = field(repr=False)
    enable_hitl_polling: bool
    approval_poll_interval_seconds: float
    approval_max_wait_seconds: float
    breaker_failure_threshold: int
    breaker_recovery_seconds: float
    request_type: str
    tool_connector_type: str
    tenant_id: str | None
    extra_context: dict[str, Any]
    argument_redactor: Callable[[dict[str, Any]], dict[str, Any]] | None
    pep_audience: str
    on_requires_redaction: str

    def __post_init__(self) -> None:
        for name in ("fail_open", "enable_hitl_polling"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        for name in _DURATIONS:
            self._require(name, checked_seconds(getattr(self, name), f"AxonFlow: {name}"), "a number of seconds")
        for name in ("request_type", "tool_connector_type", *(() if self.tenant_id is None else ("tenant_id",))):
            checked_name(getattr(self, name), f"AxonFlow: {name}")
        threshold, redactor, audience = self.breaker_failure_threshold, self.argument_redactor, self.pep_audience
        self._require("breaker_failure_threshold", type(threshold) is int and threshold > 0, "a whole number above 0")
        self._require("argument_redactor", redactor is None or callable(redactor), "a function of a tool's arguments")
        self._require("on_requires_redaction", self.on_requires_redaction in ("deny", "flag"), '"deny" or "flag"')
        self._require("pep_audience", not audience or _AUDIENCE.fullmatch(audience), "1 to 128 of A-Z a-z 0-9 ._:/-")
        self._require("extra_context", _is_json_object(self.extra_context), "a dict of JSON values")

    def _require(self, name: str, is_met: object, expected: str) -> None:
        if not is_met:
            raise KitaruUsageError(f"AxonFlow: {name} must be {expected}; got {getattr(self, name)!r}.")


def _is_json_object(value: object) -> bool:
    try:
        return json.dumps(value, allow_nan=False).startswith("{")
    except (TypeError, ValueError):
        return False
