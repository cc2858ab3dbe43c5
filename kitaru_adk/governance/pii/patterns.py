"""The detectors. Each takes a text and the key that it stands under, and gives the spans that it finds.

A pattern is either of bounded length or can start only where a run of its characters starts, so all take linear time.
"""

import ipaddress
import re
from collections.abc import Iterator
from typing import Final, TypeAlias

from kitaru_adk.governance.pii import checksums

Spans: TypeAlias = Iterator[tuple[int, int]]

_NEARBY: Final = 30

_CARD_START: Final = re.compile(r"[2-68](?<!\d\d)(?=\d{3}[ .-]?\d{4})")
_CARD_SHAPES: Final = [
    re.compile(shape.replace(" ", "[ .-]") + r"(?![\dA-Za-z])")
    for shape in (
        r"(?<!\d\.)\d{13,19}",
        r"\d{4} \d{4} \d{4} \d{4} \d{3}",
        r"\d{4} \d{4} \d{4} \d{1,4}",
        r"\d{4} \d{6} \d{4,5}",
    )
]
_SSN: Final = re.compile(r"(?<!\d)(?<!\d[.-])(?!000|666|9)\d{3}([ -]?)(?!00)\d\d\1(?!0000)\d{4}(?![.-]?\d)")
_SSN_WORD: Final = re.compile(r"(?:(?<![a-z])ssn|(?-i:Ssn|SSN))|social.?security", re.IGNORECASE)
_IBAN_START: Final = re.compile(r"(?<![A-Za-z\d])([A-Za-z]{2})\d\d")
_IBAN_RESTS: Final = {
    country: rf"(?:[ -]?[A-Za-z0-9]){{{length - 4}}}(?![A-Za-z0-9])"
    for country, length in checksums.IBAN_LENGTHS.items()
}
_EMAIL: Final = re.compile(
    r"(?<![\w.%+-])[\w.%+-]++@(?:[\w-]{1,63}+\.){1,10}(xn--[\w-]{1,59}|[A-Za-z]{2,24}|[^\W\d_]{2,24})"
)
_IMAGE_TYPES: Final = ("png", "jpg", "jpeg", "gif", "svg", "webp")
_IPV4: Final = re.compile(r"(?<!\w)(?<!\d\.)(?:\d{1,3}\.){3}\d{1,3}(?!\w|\.\d)", re.ASCII)
_IPV6: Final = re.compile(
    r"(?<!\w)[\dA-Fa-f]{3,4}(?::[\dA-Fa-f]{0,4}){1,6}:(?:(?:\d{1,3}\.){3}\d{1,3}|[\dA-Fa-f]{0,4})(?!\w)", re.ASCII
)
_PRIVATE_KEY: Final = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----.*?(?:-----END [A-Z0-9 ]{0,50}-----|\Z)", re.DOTALL
)
_API_KEY: Final = re.compile(
    r"""(?<![\w-])(?:
        (?:AKIA|ASIA)[A-Z0-9]{16}(?!\w)                             # AWS
      | AIza[\w-]{35,} | ya29\.[\w.-]{20,} | GOCSPX-[\w-]{20,}      # Google
      | sk-(?=[\w-]{0,60}[A-Z\d])[\w-]{20,}                         # OpenAI, Anthropic
      | [sr]k_(?:live|test)_\w{16,}                                 # Stripe
      | gh[pousr]_\w{30,} | github_pat_\w{30,} | glpat-[\w-]{20,}   # GitHub, GitLab
      | xox[abeprs]-[\w-]{10,}                                      # Slack
      | (?:hf|npm)_[A-Za-z\d]{30,}                                  # Hugging Face, npm
      | eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]*                        # a JSON Web Token
    )""",
    re.VERBOSE | re.ASCII,
)
_SECRET: Final = re.compile(r"(?<![\w+/.~-])[\w+/.~-]{16,}+={0,2}", re.ASCII)
_SECRET_WORD: Final = re.compile(
    r"""(?:api.?key|secret(?:.?access)?(?:.?key)?|(?:access|auth|api|refresh).?token|bearer)[\\"' :=]{0,8}$""",
    re.IGNORECASE,
)


def is_labelled(word: re.Pattern[str], text: str, start: int, key: str) -> bool:
    """Whether the key, or the text just before, says what a value is that could be anything."""
    return bool(word.search(key) or word.search(text, max(0, start - _NEARBY), start))


def cards(text: str, key: str) -> Spans:
    for start in _CARD_START.finditer(text):
        for shape in _CARD_SHAPES:
            if (found := shape.match(text, start.start())) and checksums.is_card(re.sub(r"\D", "", found[0])):
                yield found.span()
                break


def ssns(text: str, key: str) -> Spans:
    for found in _SSN.finditer(text):
        if found[1] or is_labelled(_SSN_WORD, text, found.start(), key):
            yield found.span()


def ibans(text: str, key: str) -> Spans:
    for start in _IBAN_START.finditer(text):
        pattern = _IBAN_RESTS.get(start[1].upper())
        rest = re.compile(pattern).match(text, start.end()) if pattern else None
        if rest and checksums.is_iban(start[0] + re.sub("[ -]", "", rest[0])):
            yield start.start(), rest.end()


def emails(text: str, key: str) -> Spans:
    for found in _EMAIL.finditer(text) if "@" in text else ():
        if found[1].lower() not in _IMAGE_TYPES:  # logo@2x.png
            yield found.span()


def ip_addresses(text: str, key: str) -> Spans:
    for pattern in (_IPV4, _IPV6):
        for found in pattern.finditer(text):
            # A colon after an address may be the sentence's.
            address = found[0] if found[0].endswith("::") else found[0].removesuffix(":")
            try:
                ipaddress.ip_address(address)
            except ValueError:
                continue
            if re.search(r"\d", address):  # not add::face
                yield found.start(), found.start() + len(address)


def private_keys(text: str, key: str) -> Spans:
    return (found.span() for found in _PRIVATE_KEY.finditer(text))


def api_keys(text: str, key: str) -> Spans:
    yield from (found.span() for found in _API_KEY.finditer(text))
    for found in _SECRET.finditer(text):
        if re.search(r"\d", found[0]) and is_labelled(_SECRET_WORD, text, found.start(), key):
            yield found.span()
