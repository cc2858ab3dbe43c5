"""Which of a call's arguments come from the results of untrusted tools.

An argument is traced by its marks (emails, URLs, hosts, paths and long numbers) and, if it is short, by its words.
Each source is read once, however many arguments there are.
"""

import decimal
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final
from urllib.parse import unquote

_SHORTEST: Final = 3
_MOST_WORDS: Final = 12
_FEWEST_DIGITS: Final = 6
_MOST_DIGIT_GROUPS: Final = 9

# Each pattern can start only where a run of its characters starts, which keeps it linear.
_EMAIL: Final = re.compile(r"(?<![\w.+-])[\w.+-]++@[\w-]++(?:\.[\w-]++)++")
_ADDRESS: Final = re.compile(r"(?<![\w-])(?<![\w-]\.)(?:www\.)?([\w-]++(?:\.[\w-]++)++)(?::\d++)?(/[\w./~%+@-]*+)?")
_HOST_END: Final = re.compile(r"\.[^\W\d][\w-]+$|^\d+\.\d+\.\d+\.\d+$")
_PATH: Final = re.compile(r"(?<![\w./~-])[\w.~-]*+(?:/[\w.~-]++)++")
_DIGITS: Final = re.compile(r"\d++(?:[ ().-]{1,2}+\d++)*+")
_WORD: Final = re.compile(r"\w+")
_UNSPACED_SCRIPT: Final = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")


def untrusted_values(args: dict[str, Any], untrusted_results: list[Any], user_texts: list[str]) -> list[str]:
    """The leaves of `args`, as text, that hold something from the results which the user did not say."""
    leaves = {text: _normal(text) for text, is_key in _leaves(args) if not is_key}
    phrases = {text: phrase for text, normal in leaves.items() if (phrase := _phrase(normal))}
    leaves |= {text: _normal(text) for text, is_key in _leaves(args) if is_key}
    marks = {text: _marks(normal) for text, normal in leaves.items()}
    wanted = set[str]().union(*marks.values()), set(phrases.values())
    seen = _found_in(untrusted_results, *wanted)
    if not seen:
        return []
    said = _found_in(user_texts, *wanted)
    foreign = seen - said

    def is_untrusted(text: str) -> bool:
        if marks[text] and marks[text] <= said:  # the user's own address, in another spelling
            return False
        return phrases.get(text) in foreign or not foreign.isdisjoint(marks[text])

    return list(filter(is_untrusted, leaves))


def tester(untrusted: list[str]) -> Callable[[Any], bool]:
    """CEL's `untrusted`: whether any leaf of a value is among these."""
    known = {_normal(text).strip() for text in untrusted}
    # CEL holds an integer of more than 64 bits as a float.
    known |= {_number(float(text)) for text in known if re.fullmatch(r"-?\d{19,300}", text)}
    return lambda value: any(_normal(text).strip() in known for text, _ in _leaves(value))


def _leaves(value: Any) -> Iterator[tuple[str, bool]]:
    """Each string and number as text, and whether it is a key."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value, False
        elif isinstance(value, dict):
            yield from ((str(key), True) for key in value)
            waiting += reversed(value.values())
        elif isinstance(value, list | tuple):
            waiting += reversed(value)
        elif isinstance(value, int | float) and not isinstance(value, bool):
            yield _number(value), False


def _number(value: float) -> str:
    return repr(value) if isinstance(value, float) and not value.is_integer() else str(decimal.Decimal(int(value)))


def _normal(text: str) -> str:
    text = unquote(text)
    if not text.isascii():
        invisible = {ord(character): None for character in set(text) if unicodedata.category(character) == "Cf"}
        text = _UNSPACED_SCRIPT.sub(r" \g<0> ", unicodedata.normalize("NFKC", text.translate(invisible)))
    return text.casefold()


def _phrase(text: str) -> tuple[str, ...] | None:
    words = tuple(_WORD.findall(text))
    return words if 0 < len(words) <= _MOST_WORDS and len(text.strip()) >= _SHORTEST else None


def _marks(text: str) -> set[str]:
    """An email stands for itself alone, or one address at a common host would taint all the others."""
    numbers = ("".join(_WORD.findall(run)) for run in _DIGITS.findall(text))
    marks = {*_emails(text), *_places(_EMAIL.sub(" ", text))}
    return marks.union(number for number in (*numbers, *re.findall(r"\d+", text)) if len(number) >= _FEWEST_DIGITS)


def _emails(text: str) -> Iterator[str]:
    return (email.lstrip(".+-") for email in _EMAIL.findall(text))


def _places(text: str) -> Iterator[str]:
    """Hosts, URLs without their schemes and queries, and paths."""
    for host, path in _ADDRESS.findall(text):
        if _HOST_END.search(host):
            yield from (host, host + path.rstrip("./"))
    for path in _PATH.findall(_ADDRESS.sub(lambda found: " " if found[2] else found[0], text.replace("\\", "/"))):
        if path[0] in "/.~" or "." in path.rstrip(".") or path.count("/") > 1:  # not and/or
            yield re.sub("^/+", "/", path).rstrip(".")


def _found_in(sources: list[Any], marks: set[str], phrases: set[tuple[str, ...]]) -> set[Any]:
    """Those of the marks and phrases that the sources hold."""
    found: set[Any] = set()
    if not (marks or phrases):
        return found
    leaves = dict.fromkeys(_leaves(sources))
    values, keys = (_normal("\n".join(text for text, is_key in leaves if is_key == side)) for side in (False, True))
    text = f"{values}\n{keys}"
    if numbers := {mark for mark in marks if mark.isdecimal()}:
        found |= numbers.intersection(_spelled_numbers(text))
    if marks - numbers:
        chunks = " ".join(chunk for chunk in set(text.split()) if "." in chunk or "/" in chunk or "\\" in chunk)
        found |= marks.intersection([*_emails(chunks), *_places(chunks)])
    return found | phrases.intersection(_phrases_like(phrases, values))


def _spelled_numbers(text: str) -> Iterator[str]:
    """Any neighbouring groups of digits may be one number."""
    for run in set(_DIGITS.findall(text)):
        groups = _WORD.findall(run)
        for start in range(len(groups)):
            number = ""
            for group in groups[start : start + _MOST_DIGIT_GROUPS]:
                yield (number := number + group)


def _phrases_like(phrases: set[tuple[str, ...]], text: str) -> Iterable[tuple[str, ...]]:
    """The text's runs of words that start as one of the phrases does, and are as long."""
    lengths: dict[str, set[int]] = {}
    for phrase in phrases:
        lengths.setdefault(phrase[0], set()).add(len(phrase))
    words = _WORD.findall(text) if phrases else []
    return (tuple(words[at : at + n]) for at, word in enumerate(words) if word in lengths for n in lengths[word])
