"""The values of the secrets that this process has met, so that they can be hidden where they have no telling name.

A *declared* secret stood under a name in `secret_state_keys`, or in a credential. It is sealed in any stored text
that quotes it. A *sensitive* value is only likely to be one: a token in `temp:` state, or in a request's headers. Both
are hidden in errors and in log lines.
"""

import dataclasses
import os
import re
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any, Final

import orjson

HIDDEN: Final = "<secret>"

_MOST_KEPT: Final = 1024
_LONGEST: Final = 16384
_SHORTEST: Final = 4
_SHORTEST_UNMISTAKABLE: Final = 8
"""A shorter one would be found by chance in data that has nothing to do with it."""
_DEEPEST: Final = 8

_CREDENTIAL_NAME: Final = re.compile(
    r"(?:(?:api|access|private|secret|subscription|adk)[-_]?key|token|secret|passw(?:or)?d|auth_?code|code_?verifier"
    r"|authorization|cookie)$",
    re.IGNORECASE,
)
_TOKEN: Final = re.compile(r"\S{12,}")
_SCHEME: Final = re.compile(r"^(?:bearer|basic|token) +", re.IGNORECASE)
_CREDENTIAL_IN_TEXT: Final = re.compile(
    r"""(
        [?&](?:key|api[-_]?key|(?:access_|refresh_|id_)?token|client_secret|password|sig|[\w-]{0,8}signature)=
        | \bBearer\ (?=[\w.~+/=-]{12})
        | authorization['"]?[:,]\ b?['"]?(?:Basic|Token)\ (?=[\w.~+/=-]{8})
        | ://[^\s:/@]{0,64}:(?=[^\s/@]{1,256}@)
    )[^\s&@'"<>*\\]+""",
    re.IGNORECASE | re.VERBOSE,
)


class _Known:
    """The most recently met values, each with the spellings in which a URL, a repr or JSON would quote it."""

    def __init__(self) -> None:
        self._spellings: dict[str, frozenset[str]] = {}
        self.needles: dict[str, list[bytes]] = {}
        """Those spellings as they stand in stored JSON."""

    def add(self, text: str) -> None:
        # No lock: each step is one operation on a dict, and a value that is in use is soon met again.
        if not _SHORTEST <= len(text) <= _LONGEST or text == HIDDEN:
            return
        if (spellings := self._spellings.pop(text, None)) is None:
            spellings = _spellings(text)
            self.needles[text] = [orjson.dumps(spelling)[1:-1] for spelling in spellings]
        self._spellings[text] = spellings
        if len(self._spellings) > _MOST_KEPT:
            oldest = next(iter(self._spellings.copy()))
            self._spellings.pop(oldest, None)
            self.needles.pop(oldest, None)

    def spellings(self) -> list[str]:
        return [spelling for spellings in self._spellings.copy().values() for spelling in spellings]


def _spellings(text: str) -> frozenset[str]:
    text = text.encode(errors="replace").decode()
    in_urls = urllib.parse.quote(text), urllib.parse.quote(text, safe=""), urllib.parse.quote_plus(text)
    return frozenset({text, *in_urls, repr(text)[1:-1], orjson.dumps(text).decode()[1:-1]})


_declared = _Known()
_sensitive = _Known()


def note_declared(value: Any, *, whole: bool = False) -> None:
    """Remember a secret. Of a structure, remember the credentials in it or, if it is secret as a `whole`, all text."""
    if type(value) is int:
        _sensitive.add(str(value) if abs(value) < 10**100 else "")
    for text in _texts(value, is_named=whole or isinstance(value, str | bytes), takes_all=whole):
        if len(text) >= _SHORTEST_UNMISTAKABLE:
            _declared.add(text)
        elif text == value:
            _sensitive.add(text)


def note_sensitive(text: str) -> None:
    """Hide this text in every error that is recorded from now on, and in every log line."""
    _sensitive.add(text)


def note_credentials(value: Any) -> None:
    """`note_sensitive` for what stands under a credential's name in a structure, such as headers."""
    for text in _texts(value, is_named=False, takes_all=False):
        if len(text) >= _SHORTEST_UNMISTAKABLE:
            _sensitive.add(text)


def note_tokens(value: Any) -> None:
    """`note_sensitive` for the credentials in a value, and for the value itself if it could be a token."""
    note_credentials(value)
    if isinstance(value, str) and _TOKEN.fullmatch(text := _SCHEME.sub("", value)):
        _sensitive.add(text)


def _texts(value: Any, *, is_named: bool, takes_all: bool, depth: int = 0) -> Iterator[str]:
    if isinstance(value, str | bytes):
        if is_named and len(value) <= _LONGEST:
            yield _SCHEME.sub("", value if isinstance(value, str) else value.decode(errors="replace")).strip()
        return
    if depth == _DEEPEST:
        return
    if hasattr(type(value), "__pydantic_fields__") or dataclasses.is_dataclass(type(value)):
        value = getattr(value, "__dict__", {})
    if isinstance(value, Mapping):
        for name, item in value.items():
            has_name = takes_all or (isinstance(name, str) and bool(_CREDENTIAL_NAME.search(name)))
            yield from _texts(item, is_named=has_name, takes_all=takes_all, depth=depth + 1)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item, is_named=is_named, takes_all=takes_all, depth=depth + 1)


def quotes_declared(*texts: bytes) -> bool:
    """Whether stored JSON holds a declared secret in the clear."""
    known = _declared.needles
    return bool(known) and any(
        needle in text for needles in known.copy().values() for needle in needles for text in texts
    )


def holds_declared(data: bytes) -> bool:
    """Whether data in which text stands unescaped, such as a pickle, holds a declared secret."""
    return any(spelling.encode() in data for spelling in _declared.spellings())


def hide_declared(text: str) -> str:
    """The text with `HIDDEN` in place of each declared secret."""
    return _without(text, _declared.spellings())


def hide_secrets(text: str) -> str:
    """An error's or a log line's text with `HIDDEN` in place of every secret that is known, or has a telling shape."""
    text = _without(text, _declared.spellings() + _sensitive.spellings())
    return _CREDENTIAL_IN_TEXT.sub(rf"\1{HIDDEN}", text)


def note_environment() -> None:
    """Remember the credentials in environment variables, where providers' clients find theirs."""
    note_credentials(dict(os.environ))


def _without(text: str, spellings: list[str]) -> str:
    found = sorted((spelling for spelling in spellings if spelling in text), key=len, reverse=True)
    return re.sub("|".join(map(re.escape, [HIDDEN, *found])), HIDDEN, text) if found else text
