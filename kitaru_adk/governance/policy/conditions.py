"""CEL expressions, compiled once and evaluated against a call."""

import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any, Final

from kitaru_adk import extras
from kitaru_adk.governance import provenance
from kitaru_adk.governance.decisions import GatedCall

MAX_CHARACTERS: Final = 16_000
MAX_OPERATORS: Final = 300
"""The library recurses once for each, and running out of its stack would end the process."""

TEXT_VARIABLES: Final = ("tool", "model", "agent", "user", "app", "session", "prompt")
VARIABLES: Final = ("args", *TEXT_VARIABLES, "provider_tools", "confirmation")
EXTENSIONS: Final = (
    *("lowerAscii", "upperAscii", "trim", "split", "join", "replace", "substring", "indexOf"),
    *("min", "max", "sum"),
)
"""The functions of `cel.stdlib` that rules may use."""

_TOKEN: Final = re.compile(
    r"""//[^\n]*
    | [bB]?[rR](?:\"{3}.*?\"{3}|'{3}.*?'{3}|"[^"\r\n]*"|'[^'\r\n]*')
    | [bB]?(?:\"{3}(?:\\.|[^\\])*?\"{3}|'{3}(?:\\.|[^\\])*?'{3}|"(?:\\.|[^"\\\r\n])*"|'(?:\\.|[^'\\\r\n])*')
    | \d+\.\d\w* | \w+ | [=!<>]= | && | \|\| | \S""",
    re.VERBOSE | re.DOTALL,
)


class InvalidExpression(Exception):
    """Its message goes on from the name of the key that holds the expression."""


class EvaluationError(Exception):
    """Its message reaches the model and the log, so it holds no value from the call."""


class Facts:
    """One call as CEL sees it. A variable is converted when the first rule needs it."""

    def __init__(self, call: GatedCall) -> None:
        self.call = call
        self._added: set[str] = set()

    @functools.cached_property
    def _context(self) -> Any:
        cel = _library()
        functions = {name: cel.stdlib.STDLIB_FUNCTIONS[name] for name in EXTENSIONS}
        # Not a method: the context would hold its owner, in a cycle that the collector cannot see.
        return cel.Context(functions=functions | {"untrusted": provenance.tester(self.call.untrusted)})

    def context(self, variables: set[str]) -> Any:
        call = self.call
        given = {"tool": "", "model": "", call.kind: call.name, "user": call.user_id, "session": call.session_id}
        for name in variables - self._added:
            self._context.add_variable(name, given[name] if name in given else getattr(call, name))
            self._added.add(name)
        return self._context


class Expression:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_CHARACTERS:
            raise InvalidExpression(f"is longer than {MAX_CHARACTERS:,} characters. Split it among several rules")
        self.tokens = list(_tokens(source))
        operators = sum(token == "in" or not (token[-1].isalnum() or token[-1] in "_,'\")]}") for token in self.tokens)
        if operators > MAX_OPERATORS:
            raise InvalidExpression(f"has more than {MAX_OPERATORS} operators. Use `x in [...]`, or several rules")
        cel = _library()
        try:
            self.program = cel.compile(source)
        except ValueError as error:
            raise InvalidExpression(_syntax_error(source, error)) from None
        self.source = source
        self.meaning = "".join(
            token if "." in (before, token) else f" {token}"
            for before, token in itertools.pairwise([".", *self.tokens])
        )
        """The source without its comments, and spaced in one way."""
        self.variables = set(self.program.variables()).intersection(VARIABLES)

    def value(self, facts: Facts) -> Any:
        try:
            return self.program.execute(facts.context(self.variables))
        except Exception as error:
            raise EvaluationError(self._cause(error)) from None

    def holds(self, facts: Facts) -> bool:
        value = self.value(facts)
        if not isinstance(value, bool):
            raise EvaluationError("its condition is neither true nor false")
        return value

    def amount(self, facts: Facts) -> float:
        value = self.value(facts)
        if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value) or value < 0:
            raise EvaluationError("the amount that it adds up must be a number, zero or more")
        return float(value)

    def _cause(self, error: Exception) -> str:
        """The library's own messages quote the values."""
        if isinstance(error, KeyError):
            key = str(error.args[0])
            is_ours = any(key == token.strip("'\"") for token in self.tokens)
            return f"the call has no {key!r}" if is_ours else "a key is missing"
        if isinstance(error, TypeError):
            return "a value has the wrong type for it"
        return f"it failed with {type(error).__name__}"


def _tokens(source: str) -> Iterator[str]:
    for found in _TOKEN.finditer(source):
        if found[0] in ("'", '"'):  # at once, or each later quote would be searched to the end too
            raise InvalidExpression("is not valid CEL (a quote is not closed on its line). Close it")
        if not found[0].startswith("//"):
            yield found[0]


def _syntax_error(source: str, error: ValueError) -> str:
    if "Recursion limit" in str(error):
        return "is nested deeper than the limit of about 95 brackets. Split it among several rules"
    found = re.search(r"ERROR: <input>:\S+ (?:Syntax error: )?(.*?)(?: expecting .*)?$", str(error), re.MULTILINE)
    problem = f"is not valid CEL ({found[1][:100] if found else 'it cannot be parsed'})"
    if "\\" in source:
        return f'{problem}. Write a pattern with backslashes as a raw string: r"\\d+"'
    return f"{problem}. Write it like: args.amount > 100 && !(user in ['ann', 'bo'])"


def _library() -> Any:
    with extras.needed("governance", "A policy's condition"):
        import cel
    return cel
