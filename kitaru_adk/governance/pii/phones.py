"""The detector of phone numbers. It finds the candidates itself, as the library's matcher gives up on long texts."""

import re
from typing import Any, Final

from kitaru_adk import extras
from kitaru_adk.governance.pii.patterns import Spans, is_labelled

_INTERNATIONAL: Final = re.compile(r"\+[1-9](?:[ ().-]{0,2}\d){6,16}")
_NORTH_AMERICAN: Final = re.compile(
    r"(?<![\dA-Za-z])(?<!\d[.-])(?:1[ .-])?(?:\([2-9]\d\d\) ?\d{3}[ .-]|[2-9]\d\d([ .-])\d{3}[ .-])\d{4}(?![.-]?\d)"
)
_ANY: Final = re.compile(r"(?<![\w.-])(?!\d{4}-\d\d-\d\d)\(?\d(?:[ ()./-]{0,2}\d){6,14}(?!\w)", re.ASCII)
_PHONE_WORD: Final = re.compile(
    r"(?:phone|mobile|(?<![a-z])(?:tel|fax))s?(?:.?(?:numbers?|no))?(?: is)?\W{0,8}$", re.IGNORECASE
)


def phones(text: str, key: str) -> Spans:
    for found in _INTERNATIONAL.finditer(text):
        # The last groups may belong to whatever follows the number.
        ends = [group.end() for group in re.finditer(r"\d+", found[0])]
        if end := next((end for end in reversed(ends) if end > 7 and _is_valid(found[0][:end])), None):
            yield found.start(), found.start() + end
        elif is_labelled(_PHONE_WORD, text, found.start(), key):
            yield found.span()
    for found in _NORTH_AMERICAN.finditer(text):
        if found[1] != " " or _is_valid(found[0]):  # with spaces alone it may be a row of figures
            yield found.span()
    for found in _ANY.finditer(text):
        if is_labelled(_PHONE_WORD, text, found.start(), key):
            yield found.span()


def _is_valid(number: str) -> bool:
    phonenumbers = library()
    try:
        return bool(phonenumbers.is_valid_number(phonenumbers.parse(number, "US")))
    except phonenumbers.NumberParseException:
        return False


def library() -> Any:
    with extras.needed("governance", "Finding phone numbers"):
        import phonenumbers
    return phonenumbers
