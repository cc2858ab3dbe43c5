"""CEL expressions, compiled once and evaluated against a call."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, Final

from kitaru_adk import extras
from kitaru_adk.governance import provenance
from kitaru_adk.governance.decisions import GatedCall
from kitaru_adk.governance.policy import comparisons

MAX_CHARACTERS: Final = 16_000
MAX_OPERATORS: Final = 300

TEXT_VARIABLES: Final = ("tool", "model", "agent", "user", "app", "session", "prompt")
VARIABLES: Final = ("args", *TEXT_VARIABLES, "provider_tools", "confirmation")

_OTHER_NUMBER: Final = re.compile(
    r"overload for '(?:_[<>=!]=?_|@in|_\?_:_)' applied to '\((?:bool, )?(?:(?:list\()?(?:u?int|double)\)?(?:, )?){2}\)'"
)
"""The type checker's objection to comparing an integer with a float, which CEL evaluates well."""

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
        self._converted: dict[str, Any] = {}

    @functools.cached_property
    def functions(self) -> list[Any]:
        """Those whose answer depends on the call."""
        cel = _library()
        return [
            cel.Function("untrusted", [cel.Type.LIST], False, provenance.tester(self.call.untrusted), cel.Type.BOOL)
        ]

    def values(self, variables: set[str]) -> dict[str, Any]:
        call = self.call
        given = {"tool": "", "model": "", call.kind: call.name, "user": call.user_id, "session": call.session_id}
        given_args = {"args": call.args if call.args_with_defaults is None else call.args_with_defaults}
        for name in variables - self._converted.keys():
            self._converted[name] = _for_cel((vars(call) | given | given_args)[name])
        return {name: self._converted[name] for name in variables}


def _for_cel(value: Any) -> Any:
    """A JSON value in the form in which the library takes it whole."""
    if isinstance(value, dict):
        if any("\0" in key for key in value):
            raise EvaluationError("a key holds a null character")
        return {key: _for_cel(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_for_cel, value))
    if isinstance(value, str) and "\0" in value:  # the library would cut a plain string there
        from google.protobuf.wrappers_pb2 import StringValue

        return StringValue(value=value)
    if isinstance(value, float) and math.isnan(value):  # every comparison with it would be false
        raise EvaluationError("a value is NaN")
    return float(value) if isinstance(value, int) and not -(2**63) <= value < 2**63 else value


class Expression:
    """A rule's `when` or `sum`. Making one raises `InvalidExpression` if it does not parse."""

    def __init__(self, source: str) -> None:
        if len(source) > MAX_CHARACTERS:
            raise InvalidExpression(f"is longer than {MAX_CHARACTERS:,} characters. Split it among several rules")
        spaced = list(_tokens(source))
        self.tokens = [token for _, token in spaced]
        operators = sum(token == "in" or not (token[-1].isalnum() or token[-1] in "_,'\")]}") for token in self.tokens)
        if operators > MAX_OPERATORS:
            raise InvalidExpression(f"has more than {MAX_OPERATORS} operators. Use `x in [...]`, or several rules")
        self._environment = environment = _environment(_library(), is_for_checking=False)
        try:
            environment.compile(source, disable_check=True)
            self._program = environment.compile(comparisons.rewritten(spaced, relations=True), disable_check=True)
        except RuntimeError as error:
            raise InvalidExpression(_syntax_error(source, error)) from None
        self._to_check = comparisons.rewritten(spaced, relations=False)
        self.source = source
        self.meaning = "".join(
            token if "." in (before, token) else f" {token}"
            for before, token in itertools.pairwise([".", *self.tokens])
        )
        """The source without its comments, and spaced in one way."""
        self.names = {token for before, token in itertools.pairwise(["", *self.tokens]) if before != "."}
        """Its tokens other than fields and methods."""
        self.variables = self.names.intersection(VARIABLES)

    def check(self) -> tuple[str, list[str]]:
        """The type of its result, such as "BOOL", or "DYN" if that depends on the call; and its type errors."""
        try:
            return _environment(_library(), is_for_checking=True).compile(self._to_check).return_type().name(), []
        except RuntimeError as error:
            return "DYN", [problem for problem in _problems(error) if not _OTHER_NUMBER.search(problem)]

    def value(self, facts: Facts) -> Any:
        """What it gives for a call, or `EvaluationError`."""
        try:
            activation = self._environment.Activation(facts.values(self.variables), facts.functions)
            result = self._program.eval(activation)
            if result.type() != _library().Type.ERROR:
                return result.plain_value()
            message = result.value()
        except EvaluationError:
            raise
        except Exception as error:
            message = str(error)
        raise EvaluationError(self._cause(message))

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

    def _cause(self, message: str) -> str:
        """The library's own messages quote the values."""
        if missing := re.search(r'Key not found in map : "?(.*?)"?$', message):
            is_ours = any(missing[1] == token.strip("'\"") for token in self.tokens)
            return f"the call has no {missing[1]!r}" if is_ours else "a key is missing"
        causes = {
            comparisons.UNLIKE: comparisons.UNLIKE,
            "No matching overloads": "a value has the wrong type for it",
            "Iteration budget": "its macros take more than 10,000 steps",
        }
        return next((cause for sign, cause in causes.items() if sign in message), "a value is not valid for it")


def _tokens(source: str) -> Iterator[tuple[str, str]]:
    """Each token, after the spaces and comments that come before it."""
    end = 0
    for found in _TOKEN.finditer(source):
        if found[0] in ("'", '"'):  # at once, or each later quote would be searched to the end too
            raise InvalidExpression("is not valid CEL (a quote is not closed on its line). Close it")
        if not found[0].startswith("//"):
            yield source[end : found.start()], found[0]
            end = found.end()


def _problems(error: RuntimeError) -> list[str]:
    return re.findall(r"ERROR: <input>:\S+ (?:Syntax error: )?(.*)", str(error)) or ["it cannot be parsed"]


def _syntax_error(source: str, error: RuntimeError) -> str:
    if "recursion limit" in str(error):
        return "is nested deeper than CEL's limit of 32 levels. Split it among several rules"
    problem = f"is not valid CEL ({_problems(error)[0][:100]})"
    if "unexpected character" in problem and re.search(r"[^\W\x00-\x7f]", source):
        return f"{problem}. A name outside quotes must be ASCII, so write such an argument like args['größe']"
    if "\\" in source:
        return f'{problem}. Write a pattern with backslashes as a raw string: r"\\d+"'
    return f"{problem}. Write it like: args.amount > 100 && !(user in ['ann', 'bo'])"


@functools.cache
def _environment(cel: Any, *, is_for_checking: bool) -> Any:
    """The variables and functions of a rule. The one that checks lacks those that only rewriting may call."""
    from cel_expr_python.ext.ext_strings import ExtStrings  # type: ignore[import-untyped]

    types = cel.Type
    variables = dict.fromkeys(TEXT_VARIABLES, types.STRING) | {
        "args": types.Map(types.STRING, types.DYN),
        "provider_tools": types.List(types.STRING),
        "confirmation": types.DYN,
    }

    def declared(name: str, result: Any, function: Any, *as_method: bool) -> Any:
        overloads = [
            cel.Overload(f"{name}_{form}", result, [types.LIST], form, function) for form in (False, *as_method)
        ]
        return cel.FunctionDecl(name, overloads)

    functions = [declared(fold.__name__, types.DYN, functools.partial(_folded, fold), True) for fold in (min, max, sum)]
    functions.append(cel.FunctionDecl("untrusted", [cel.Overload("untrusted", types.BOOL, [types.LIST])]))
    if not is_for_checking:
        functions.append(declared("equal_", types.BOOL, comparisons.equal))
        functions.append(declared("member_", types.BOOL, comparisons.member))
    return cel.NewEnv(variables=variables, functions=functions, extensions=[ExtStrings()])


def _folded(fold: Callable[..., Any], arguments: list[Any]) -> Any:
    """`min`, `max` or `sum`, of one list of numbers or of several numbers."""
    items = arguments[0] if len(arguments) == 1 and isinstance(arguments[0], list) else arguments
    if any(type(item) not in (int, float) for item in items):
        raise TypeError(comparisons.UNLIKE)
    return fold(items)


def _library() -> Any:
    with extras.needed("governance", "A policy's condition"):
        from cel_expr_python import cel  # type: ignore[import-untyped]
    return cel
