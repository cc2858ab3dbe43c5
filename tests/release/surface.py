"""All that programs may rely on, a line for each fact. `python -m tests.release.surface` prints today's."""

import ast
import enum
import importlib
import inspect
import typing

import click
from pydantic import BaseModel

import kitaru_adk
from kitaru_adk import cli
from kitaru_adk.client.comparison import Change, Comparison, Match, Parting, Row, Spending, Tally
from kitaru_adk.client.executions import Executions
from kitaru_adk.client.retention import Deletion
from kitaru_adk.dashboard import actions, pages
from kitaru_adk.serving import turns

MODULES = [
    "kitaru_adk",
    "kitaru_adk.testing",
    "kitaru_adk.governance",
    "kitaru_adk.governance.evidence",
    "kitaru_adk.serving",
    "kitaru_adk.backtests",
]
RETURNED = [Executions, Deletion, Comparison, Parting, Row, Match, Change, Spending, Tally]
"""Programs get these from calls, and import none of them."""
MADE_BY_US = {
    "Case",
    "ChangeGroup",
    "Estimate",
    "Line",
    "Note",
    "Report",
    "Run",
    "Totals",
    "Flow",
    "FlowHandle",
    "Execution",
    "Checkpoint",
    "PendingWait",
    "CrashReport",
    "Opening",
    "Verification",
}
"""Their constructors are not for programs to call."""
INTERNAL = {"KitaruADKModel.wrapping", "Governance.gate", "Change.excerpts"}
"""Without an underscore only because another of our modules uses them."""


def lines():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield from _describe(f"{module.__name__}.{name}", getattr(module, name))
    for kind in RETURNED:
        yield from _members(kind.__name__, kind)
    yield from _commands("kitaru-adk", cli._root)
    for route in (*pages.router.routes, *actions.router.routes):
        query = " ".join(parameter.name for parameter in route.dependant.query_params)
        yield f"dashboard {' '.join(route.methods)} {route.path} {query}".strip()
    for route in turns.router.routes:
        yield f"serving {' '.join(route.methods)} {route.path}"


def _describe(name, thing):
    if typing.get_origin(thing) is typing.Literal:
        yield f"{name} = {' | '.join(typing.get_args(thing))}"
    elif not inspect.isclass(thing):
        yield _function(name, thing)
    else:
        yield f"class {name}: {', '.join(base.__name__ for base in thing.__mro__[1:] if _is_public(base))}".strip(": ")
        if "__init__" in vars(thing) and name.rpartition(".")[2] not in MADE_BY_US:
            yield _function(name, thing.__init__)
        yield from _members(name, thing)


def _is_public(base):
    if base.__module__.startswith("kitaru_adk"):
        return base.__name__ in kitaru_adk.__all__ or base.__name__ == "Decider"
    return base.__name__ in ("BaseLlm", "BaseTool", "BasePlugin", "BaseModel", "str") or issubclass(base, Exception)


def _members(name, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in kind)
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("kitaru_adk")]
    fields = [field for base in ours for field in (*inspect.get_annotations(base), *_assigned(base))]
    members = {key: member for base in ours for key, member in vars(base).items() if key not in fields}
    for field in dict.fromkeys(fields):
        if not _is_internal(kind, field):
            yield f"{name}.{field}{_default(kind, field)}"
    for key, member in members.items():
        is_inherited = any(hasattr(base, key) for base in kind.__mro__ if base not in ours)
        if not (_is_internal(kind, key) or is_inherited or isinstance(member, enum.Enum)):
            yield _function(f"{name}.{key}", member) if inspect.isfunction(member) else f"{name}.{key}"


def _is_internal(kind, name):
    return name.startswith("_") or f"{kind.__name__}.{name}" in INTERNAL


def _assigned(kind):
    """The attributes that its methods set."""
    attributes = (node for node in ast.walk(ast.parse(inspect.getsource(kind))) if isinstance(node, ast.Attribute))
    return [node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"]


def _default(kind, field):
    info = kind.model_fields.get(field) if issubclass(kind, BaseModel) else None
    return "" if info is None or info.is_required() else f" = {info.get_default(call_default_factory=True)!r}"


def _function(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return f"{'async ' if inspect.iscoroutinefunction(function) else ''}{name}{bare}"


def _commands(path, command):
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in sorted(command.list_commands(context)):
            yield from _commands(f"{path} {name}", command.get_command(context, name))
    else:
        yield " ".join([path, *map(_parameter, command.params)])


def _parameter(parameter):
    if isinstance(parameter, click.Option):
        text = "|".join(parameter.opts + parameter.secondary_opts) + ("" if parameter.is_flag else "=")
    else:
        text = parameter.name.upper()
    text += "|".join(getattr(parameter.type, "choices", ())) + "..." * (parameter.multiple or parameter.nargs < 0)
    return text if parameter.required else f"[{text}]"


if __name__ == "__main__":
    print(*lines(), sep="\n")
