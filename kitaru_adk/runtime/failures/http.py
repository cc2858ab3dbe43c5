"""The requests, responses, headers and URLs that HTTP clients and providers' SDKs put on their errors.

Describing one reads nothing from the network. A request's headers and body are `Private`. Only the libraries that are
named here are ever imported to make one again.
"""

import datetime
import importlib
import json
from collections.abc import Callable
from typing import Any, Final, NoReturn

from kitaru_adk import values
from kitaru_adk.errors import KitaruStateError
from kitaru_adk.values.known_secrets import HIDDEN

_LARGEST_BODY: Final = 8 * 2**20
_HTTPX: Final = ("httpx", "httpx2")
_HEADERS: Final = {
    *((library, "Headers") for library in _HTTPX),
    ("requests", "CaseInsensitiveDict"),
    ("multidict", "CIMultiDictProxy"),
    ("multidict", "CIMultiDict"),
    ("http", "HTTPMessage"),
}
_URLS: Final = {(library, "URL") for library in (*_HTTPX, "yarl")}
_REQUESTS: Final = {*((library, "Request") for library in _HTTPX), ("requests", "PreparedRequest")}
_RESPONSES: Final = {(library, "Response") for library in (*_HTTPX, "requests")}


def describe(value: Any) -> tuple[str, str, Any] | None:
    """The library, the class and the fields of one of these objects, or None for any other."""
    for cls in type(value).__mro__:
        name = cls.__module__.partition(".")[0], cls.__name__
        if name in _HEADERS:
            return *name, _header_pairs(value)
        if name in _URLS:
            return *name, str(value)
        if name in _REQUESTS:
            return *name, _request_fields(value)
        if name in _RESPONSES:
            return *name, _response_fields(value)
    return None


def rebuild(library: str, kind: str, fields: Any) -> Any:
    """The object that `describe` was given."""
    if (library, kind) not in _HEADERS | _URLS | _REQUESTS | _RESPONSES:
        raise ImportError(library)
    module = importlib.import_module("http.client" if library == "http" else library)
    if (library, kind) in _HEADERS:
        return _headers(module, kind, fields)
    if (library, kind) in _URLS:
        return module.URL(fields)
    if (library, kind) in _REQUESTS:
        return _request(module, fields)
    return _httpx_response(module, fields) if library in _HTTPX else _requests_response(module, fields)


def body_of(value: Any) -> bytes | None:
    """What has been read of an aiohttp response, which cannot be made without a connection."""
    is_response = any(cls.__module__.startswith("aiohttp.") for cls in type(value).__mro__)
    return _body(getattr(value, "_body", None)) if is_response else None


def body_readers(body: bytes | None) -> dict[str, Callable[..., Any]]:
    """The methods with which an aiohttp response gives its body."""
    if body is None:
        return {}

    async def read() -> bytes:
        return body

    async def text(encoding: str | None = None, errors: str = "strict") -> str:
        return body.decode(encoding or "utf-8", errors)

    async def parsed(*, content_type: str | None = None) -> Any:
        return json.loads(body)

    return {"read": read, "text": text, "json": parsed}


def _header_pairs(headers: Any) -> list[list[str]]:
    if hasattr(headers, "multi_items"):  # httpx, whose other views change the names' case
        pairs = [[name.decode(headers.encoding), value.decode(headers.encoding)] for name, value in headers.raw]
    else:
        pairs = [[str(name), str(value)] for name, value in headers.items()]
    values.note_credentials([{name: value} for name, value in pairs])
    return pairs


def _body(content: Any) -> Any:
    return content if isinstance(content, bytes | str) and len(content) <= _LARGEST_BODY else None


def _request_fields(request: Any) -> dict[str, Any]:
    headers = _header_pairs(request.headers)
    body = _body(vars(request).get("_content", vars(request).get("body")))
    return {
        "method": request.method,
        "url": str(request.url),
        "header_names": [name for name, _ in headers],
        "sent": values.Private([headers, body]),
    }


def _response_fields(response: Any) -> dict[str, Any]:
    own = vars(response)
    request = own.get("_request") or own.get("request")
    elapsed = own.get("_elapsed", own.get("elapsed"))
    extensions = own.get("extensions", {})
    return {
        "status": response.status_code,
        "headers": _header_pairs(response.headers),
        "body": _body(own.get("_content")),
        "request": request and _request_fields(request),
        "elapsed": elapsed if isinstance(elapsed, datetime.timedelta) else None,
        "extensions": {name: extensions[name] for name in ("http_version", "reason_phrase") if name in extensions},
        "plain": {name: own[name] for name in ("url", "reason", "encoding") if isinstance(own.get(name), str)},
        "history": [_response_fields(earlier) for earlier in own.get("history", ())],
    }


def _headers(module: Any, kind: str, pairs: list[list[str]]) -> Any:
    items = [(name, value) for name, value in pairs]
    if kind == "HTTPMessage":
        message = module.HTTPMessage()
        for name, value in items:
            message[name] = value
        return message
    if kind == "CaseInsensitiveDict":
        return module.structures.CaseInsensitiveDict(items)
    if kind == "Headers":
        return module.Headers([(name.encode(), value.encode()) for name, value in items])
    return getattr(module, kind)(module.CIMultiDict(items))


def _request(module: Any, fields: dict[str, Any]) -> Any:
    is_withheld = isinstance(fields["sent"], values.Withheld)
    headers, body = ([[name, HIDDEN] for name in fields["header_names"]], None) if is_withheld else fields["sent"]
    if module.__name__ in _HTTPX:
        content = _Unread() if body is None else body
        request = module.Request(fields["method"], fields["url"], content=content)
        request.headers = _headers(module, "Headers", headers)
        return request
    request = module.PreparedRequest()
    request.method = fields["method"]
    request.url = fields["url"]
    request.headers = _headers(module, "CaseInsensitiveDict", headers)
    request.body = HIDDEN if is_withheld else body
    return request


def _httpx_response(httpx: Any, fields: dict[str, Any]) -> Any:
    response = httpx.Response(
        fields["status"],
        content=_Unread() if fields["body"] is None else fields["body"],
        request=fields["request"] and _request(httpx, fields["request"]),
        extensions=fields["extensions"],
        history=[_httpx_response(httpx, earlier) for earlier in fields["history"]],
    )
    response.headers = _headers(httpx, "Headers", fields["headers"])  # only now: the body is already decompressed
    if fields["elapsed"] is not None:
        response.elapsed = fields["elapsed"]
    return response


def _requests_response(requests: Any, fields: dict[str, Any]) -> Any:
    response = requests.Response()
    vars(response).update(fields["plain"])
    response.status_code = fields["status"]
    response.headers = _headers(requests, "CaseInsensitiveDict", fields["headers"])
    response.request = fields["request"] and _request(requests, fields["request"])
    response.elapsed = fields["elapsed"]
    response.history = [_requests_response(requests, earlier) for earlier in fields["history"]]
    if fields["body"] is None:
        response.raw = _Unread()
    else:
        vars(response).update(_content=fields["body"], _content_consumed=True)
    return response


class _Unread:
    """The stream of a body that was not recorded."""

    def read(self, *_: Any) -> NoReturn:
        raise KitaruStateError(
            "This error is raised again from its record, which lacks this body: it was streamed, is over 8 MiB, or "
            "could not be sealed. Read it inside the checkpoint or tool, before the error is raised."
        )

    __iter__ = read

    def close(self) -> None:
        pass
