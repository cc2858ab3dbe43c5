"""One HTTP exchange with the platform, and the two ways in which it fails."""

import contextlib
import functools
import json
import os
import ssl
from collections.abc import Iterator, Mapping
from typing import Any, Final

import httpx

from kitaru_adk.governance.axonflow.settings import ANONYMOUS, CLIENT_HEADER, Account, client_name

# A server that closes an idle connection as a request goes out would deny that call, so we let go of it first.
# With a cap on connections, a burst of calls would time out in our own pool and pass for an outage.
_LIMITS: Final = httpx.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=1.0)
_SILENCES: Final = (httpx.NetworkError, OSError)
_DETAIL_CHARACTERS: Final = 200


class NoAnswer(Exception):
    """The platform could not be reached. Only this follows `fail_open`."""


class BadAnswer(Exception):
    """Something answered, and not with what was asked for; or the request cannot be made as configured."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


def client_options() -> dict[str, Any]:
    return {"verify": _tls_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")), "limits": _LIMITS}


@functools.cache
def _tls_context(*trusted: str | None) -> ssl.SSLContext:
    """Loading the authorities takes tens of milliseconds. httpx reads the two variables that key this cache."""
    return httpx.create_ssl_context()


@contextlib.contextmanager
def setting_up() -> Iterator[None]:
    """A missing certificate file or a malformed proxy is a mistake, and must not pass for an outage."""
    try:
        yield
    except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
        cause = f"no request can be made ({type(error).__name__}). Check $SSL_CERT_FILE and the proxy variables"
        raise BadAnswer(cause) from None


def request(account: Account, path: str, body: Any = None, headers: Mapping[str, str] | None = None) -> httpx.Request:
    """A POST, or without a body a GET."""
    if account.mistake:
        raise BadAnswer(account.mistake)
    standard = {
        "Accept": "*/*",
        "Content-Type": "application/json",
        "User-Agent": client_name(),
        CLIENT_HEADER: client_name(),
        "Authorization": account.authorization,
        "X-Client-ID": account.client_id,
    }
    method, content = ("GET", None) if body is None else ("POST", _json(body))
    return httpx.Request(method, account.endpoint + path, content=content, headers={**standard, **(headers or {})})


def _json(body: Any) -> str:
    try:
        return json.dumps(body, allow_nan=False)
    except ValueError:  # JSON has no NaN or Infinity, so they go as text
        return json.dumps(json.loads(json.dumps(body), parse_constant=str))


@contextlib.contextmanager
def sorting_failures(timeout: float) -> Iterator[None]:
    """The failure table. Whatever is not known to be silence counts as an answer, and so denies."""
    try:
        yield
    except (TimeoutError, httpx.TimeoutException):
        raise NoAnswer(f"timed out after {timeout:g} s") from None
    except _SILENCES as error:
        raise NoAnswer(f"{type(error).__name__}: {str(error) or 'the connection was reset'}") from None
    except httpx.ProxyError:
        raise BadAnswer("a proxy refused the connection") from None
    except httpx.HTTPError as error:  # its text may quote what the other side sent
        raise BadAnswer(f"the reply was missing, cut off or not HTTP ({type(error).__name__})") from None


def fields_of(response: httpx.Response) -> dict[str, Any]:
    """None at all, unless the body is a JSON object."""
    try:
        fields = json.loads(response.content)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def bad_answer(response: httpx.Response, *secrets: str) -> BadAnswer:
    fields = fields_of(response)
    detail = next(filter(None, (text_of(fields, name) for name in ("block_reason", "error", "message"))), "")
    detail = quoted(detail, *secrets)[:_DETAIL_CHARACTERS] or ("unreadable body" if response.is_success else "")
    return BadAnswer(f"HTTP {response.status_code}{detail and ': '}{detail}", response.status_code)


def text_of(fields: Mapping[str, Any], name: str) -> str:
    value = fields.get(name)
    return value if isinstance(value, str) else ""


def quoted(text: str, *secrets: str) -> str:
    """The platform's words, fit for a log and for the model: an error may repeat the token that it rejects."""
    for secret in secrets:
        if secret and secret != ANONYMOUS:
            text = text.replace(secret, "<secret>")
    return "".join(letter if letter.isprintable() else " " for letter in text)
