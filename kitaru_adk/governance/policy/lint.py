"""The mistakes in an expression that parses, found before any call meets it."""

import fnmatch
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, Final

from kitaru_adk.governance.decisions import GatedCall
from kitaru_adk.governance.policy.conditions import (
    TEXT_VARIABLES,
    VARIABLES,
    EvaluationError,
    Expression,
    Facts,
)
from kitaru_adk.governance.policy.document import choices

_MACROS: Final = ("all", "exists", "exists_one", "map", "filter")
_FUNCTIONS: Final = (
    *("untrusted", "size", "contains", "startsWith", "endsWith", "matches", "min", "max", "sum"),
    *("lowerAscii", "upperAscii", "trim", "split", "join", "replace", "substring", "indexOf"),
    *("int", "uint", "double", "bool", "string", "bytes", "dyn", "type", "duration", "timestamp"),
    *("getFullYear", "getMonth", "getDate", "getDayOfMonth", "getDayOfWeek", "getDayOfYear"),
    *("getHours", "getMinutes", "getSeconds", "getMilliseconds"),
)
"""What to suggest for a function that the type checker does not know."""
_ONLY_FOR: Final = {
    "tool": ("args", "tool", "confirmation", "untrusted"),
    "model": ("model", "prompt", "provider_tools"),
}
_NO_AMOUNT: Final = "must give a number, more than zero"
_NO_CONDITION: Final = "must give true or false. If the whole of it is in two pairs of quotes, remove one"
_BLANK: Final = GatedCall(kind="tool", name="")


def problems(
    expression: Expression, globs: Mapping[str, tuple[str, ...]], *, is_amount: bool, has_untrusted: bool
) -> Iterator[str]:
    """`globs` are the rule's, under "tool" and "model". Each problem goes on from the name of the expression's key."""
    tokens = ["", *expression.tokens, "", "", ""]
    bound = {tokens[at + 2] for at, token in enumerate(tokens) if token in _MACROS and tokens[at + 1] == "("}
    used = expression.names - bound
    result_type, errors = expression.check()
    for name in re.findall(r"undeclared reference to '(\w+)", "\n".join(errors)):
        if name in _FUNCTIONS:
            yield f"calls {name} in a form that CEL lacks. Write x.{name}(...) for {name}(x, ...), or the reverse"
        elif (name, "(") in itertools.pairwise(tokens):
            yield f"uses the unknown function {name!r}. {choices(name, _FUNCTIONS)}"
        else:
            hint = f"An argument is args.{name}, and text needs quotes. {choices(name, VARIABLES)}"
            yield f"uses the unknown variable {name!r}. {hint}"
    for kind, names in _ONLY_FOR.items():
        for name in sorted(used.intersection(names)) if not globs[kind] else ():
            yield f"uses {name!r}, which only a {kind} call has, and the rule has no `{kind}`"
    if "untrusted" in used and not has_untrusted:
        yield "uses untrusted(), which is never true until the policy lists tools under `untrusted`"
    for at in range(1, len(tokens) - 3):
        if tokens[at] not in bound and (problem := _misuse(tokens[at - 1 : at + 4], globs)):
            yield problem
    for error in errors:
        yield f"has a type error: {error[:150]}. Convert a value with int(), double() or string()"
    if result_type not in (("DYN", "INT", "UINT", "DOUBLE") if is_amount else ("DYN", "BOOL")):
        yield _NO_AMOUNT if is_amount else _NO_CONDITION
    if not used & {"args", "confirmation"} and (problem := _wrong_result(expression, is_amount)):
        yield problem


def _misuse(tokens: list[str], globs: Mapping[str, tuple[str, ...]]) -> str | None:
    before, name, operator, operand, after = tokens
    is_text = operand.endswith(("'", '"'))
    is_other = operand[:1].isdigit() or operand in ("true", "false", "null")
    if name == "matches" and is_text and after == ")" and _constant(f"''.matches({operand})") is None:
        return f"has the pattern {operand}, which is not a valid regular expression. There is no look-around"
    if name.startswith("get") and is_text and after == ")" and _constant(f"timestamp(0).getHours({operand})") is None:
        return f"has the unknown time zone {operand}. Write '+01:00', or a name in tzdata like 'Europe/Paris'"
    if name in ("timestamp", "duration") and is_text and after == ")" and _constant(f"{name}({operand})") is None:
        example = "2026-01-31T09:00:00Z" if name == "timestamp" else "36h"
        return f"has the invalid {name} {operand}. Write one like '{example}'"
    if name == "untrusted" and is_text and after == ")":
        return f"gives untrusted() the text {operand}. Give it an argument, like untrusted(args.to)"
    if before == ".":
        return None
    if name in TEXT_VARIABLES and operator == "." and after != "(":
        return f"reads {name}.{operand}, but {name} is text and has no fields"
    if operator not in ("==", "!=") or before not in ("", "(", "&&", "||") or after not in ("", ")", "&&", "||"):
        return None
    if name in TEXT_VARIABLES and is_other:
        return f"compares {name}, which is text, with {operand}, which is not. Put the value in quotes"
    if name == "provider_tools" and is_text:
        return f"compares a list with text. Write: {operand} in provider_tools"
    if name in globs and is_text and (text := _constant(operand)) and isinstance(text, str):
        is_covered = "*" not in text and any(fnmatch.fnmatchcase(text, glob) for glob in globs[name])
        return (
            None if is_covered else f"compares {name} with {operand}, which is no name that the rule's `{name}` covers"
        )
    return None


def _wrong_result(expression: Expression, is_amount: bool) -> str | None:
    """The types of all that it reads are known, so one trial shows the type of its result."""
    try:
        value = expression.value(Facts(_BLANK))
    except EvaluationError as error:
        return None if expression.variables else f"cannot be evaluated: {error}"
    if is_amount:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        return None if is_number and (expression.variables or value > 0) else _NO_AMOUNT
    if not isinstance(value, bool):
        return _NO_CONDITION
    return None if value or expression.variables else "is never true. To switch a rule off, comment it out"


def _constant(source: str) -> Any:
    try:
        return Expression(source).value(Facts(_BLANK))
    except EvaluationError:
        return None
