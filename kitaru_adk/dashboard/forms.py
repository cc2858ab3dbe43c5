"""From a wait's JSON Schema to a form, and from what was typed to an answer. The schema itself is checked elsewhere."""

import contextlib
import itertools
import json
import math
import operator
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Final, Literal, NoReturn, TypeAlias
from uuid import UUID

import pydantic

from kitaru_adk.errors import KitaruWaitValidationError

Kind: TypeAlias = Literal["boolean", "choice", "integer", "number", "decimal", "string", "json", "any"]
Schema: TypeAlias = dict[str, Any]

_MOST_FIELDS: Final = 50
_MOST_LEVELS: Final = 4
_MOST_REFERENCES: Final = 10
_DECIMAL: Final = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_FORMATS: Final[dict[str, tuple[type, str]]] = {
    "date": (date, "a date such as 2026-03-31"),
    "date-time": (datetime, "a date and time such as 2026-03-31T14:30:00+01:00"),
    "time": (time, "a time such as 14:30:00"),
    "duration": (timedelta, "a duration such as PT90M or P3D"),
    "uuid": (UUID, "a UUID"),
}
_BOUNDS: Final = {
    "minimum": (operator.ge, "at least"),
    "exclusiveMinimum": (operator.gt, "more than"),
    "maximum": (operator.le, "at most"),
    "exclusiveMaximum": (operator.lt, "less than"),
}
_ABSENT: Final = object()
_HINTS: Final = {
    "decimal": "a number with a point, such as 12.50",
    "json": "JSON",
    "any": 'plain text, or JSON such as true, 42 or {"a": 1}',
}


class _MistypedError(Exception):
    """Its arguments each say what is wrong with one field."""


@dataclass(frozen=True, kw_only=True)
class Field:
    """One control of a form."""

    name: str
    """Its name in the form."""
    label: str
    within: tuple[str, ...] = ()
    """The labels of the models around it. The whole answer's is empty."""
    kind: Kind
    schema: Schema
    root: Schema
    """Where the schema's references lead."""
    help: str = ""
    format: str | None = None
    choices: dict[str, str] = field(default_factory=dict)
    """Labels, by the JSON of their values."""
    default: Any = None
    is_required: bool = True
    is_nullable: bool = False
    is_secret: bool = False

    @property
    def may_be_blank(self) -> bool:
        return self.is_nullable or not self.is_required

    @property
    def hint(self) -> str:
        """What to type, where the control does not show that."""
        return _FORMATS[self.format][1] if self.format else _HINTS.get(self.kind, "")

    @property
    def initial(self) -> str:
        return self.text_of(self.default)

    def text_of(self, value: Any) -> str:
        """What one would type to give this value."""
        if value is _ABSENT:
            return self.initial
        if value is None or self.is_secret:
            return ""
        return (
            str(value) if self.kind in ("string", "decimal") else json.dumps(value, ensure_ascii=self.kind == "choice")
        )

    def is_given(self, typed: Mapping[str, str]) -> bool:
        was_cleared = self.initial and (self.kind == "string" or self.is_nullable)
        return bool(typed.get(self.name) or self.is_required or was_cleared)

    def read(self, typed: Mapping[str, str]) -> Any:
        text = typed.get(self.name, "").replace("\r\n", "\n")  # as a browser sends every line break
        if self.is_nullable and not text:
            return None
        if self.within and self.is_required and not text:
            self._refuse("must be filled in")
        if self.kind == "string":
            return self._formatted(text.strip()) if self.format else text
        if self.kind in ("integer", "number"):
            return self._number(text)
        if self.kind == "decimal" and not text.startswith('"'):  # `float | str` has the same schema, and takes "text"
            return self._decimal(text.strip())
        if self.kind in ("json", "any") and self.is_secret and not text.lstrip().startswith(("{", "[")):
            return text  # a key of digits is no number
        try:
            return _exact(
                json.loads(text, parse_float=Decimal, parse_constant=_refuse_constant), self.schema, self.root
            )
        except ValueError as error:
            if self.kind == "any" and not re.match(r'\s*(\{|\[\s*["{[])', text):  # those are slips in JSON
                return text
            self._refuse(f"""is not JSON ({error}). Write it like true, 42, "some text" or {{"name": "value"}}""")
        except RecursionError:
            self._refuse("is nested too deep. The limit is 200 levels")

    def _formatted(self, text: str) -> str:
        try:
            pydantic.TypeAdapter(_FORMATS[self.format or ""][0]).validate_strings(text, strict=True)
        except pydantic.ValidationError:
            self._refuse(f"must be {self.hint}")
        return text

    def _decimal(self, text: str) -> str:
        """Its schema has bounds only for a number, and it is sent as a string."""
        if not _DECIMAL.fullmatch(text):
            self._refuse(f"must be {self.hint}")
        bounds = next(option for option in _options(self.schema, self.root) if option.get("type") == "number")
        for name, (holds, words) in _BOUNDS.items():
            if name in bounds and not holds(float(text), bounds[name]):
                self._refuse(f"must be {words} {bounds[name]:.15g}")
        return text

    def _number(self, text: str) -> int | float:
        with contextlib.suppress(ValueError):
            return int(text)
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        return number if math.isfinite(number) else self._refuse("must be a number")

    def _refuse(self, cause: str) -> NoReturn:
        place = ": ".join(filter(None, (*self.within, self.label)))
        raise _MistypedError(f"{place} {cause}.")


@dataclass(frozen=True, kw_only=True)
class Group:
    """The fields of one model."""

    label: str
    members: "dict[str, Field | Group]"
    """By their keys in the answer."""
    is_required: bool = True
    is_nullable: bool = False

    @property
    def may_be_blank(self) -> bool:
        return self.is_nullable or not self.is_required

    def is_given(self, typed: Mapping[str, str]) -> bool:
        return self.is_required or self._is_touched(typed)

    def read(self, typed: Mapping[str, str]) -> dict[str, Any] | None:
        is_blank = not any(typed.get(each.name) for each, _ in _fields(self))
        if self.is_nullable and (is_blank or not self._is_touched(typed)):
            return None
        answer, slips = {}, list[str]()
        for key, member in self.members.items():
            try:
                if member.is_given(typed):
                    answer[key] = member.read(typed)
            except _MistypedError as error:
                slips += error.args
        if slips:
            raise _MistypedError(*slips)
        return answer

    def _is_touched(self, typed: Mapping[str, str]) -> bool:
        return any(typed.get(each.name, "") != each.initial for each, _ in _fields(self))


@dataclass(frozen=True)
class Form:
    """The controls for one answer."""

    whole: Field | Group
    secret_names: Collection[str] = ()

    @classmethod
    def of(cls, schema: Schema | None, *, is_secret: bool = False, secret_names: Collection[str] = ()) -> "Form":
        root = schema or {}
        for levels in (_MOST_LEVELS, 1):  # a model with too many fields gets one of JSON for each nested part
            form = cls(_Builder(root, secret_names).part(root, levels=levels, is_secret=is_secret), secret_names)
            if len(form.fields) <= _MOST_FIELDS:
                return form
        return cls(_Builder(root, secret_names).part(root, levels=0, is_secret=is_secret), secret_names)

    @property
    def fields(self) -> list[Field]:
        return [each for each, _ in _fields(self.whole)]

    @property
    def is_yes_or_no(self) -> bool:
        only = self.whole
        return isinstance(only, Field) and only.kind == "boolean" and not (only.is_nullable or only.is_secret)

    def read(self, typed: Mapping[str, str]) -> Any:
        """The answer. Its error names every field that cannot be read."""
        try:
            return self.whole.read(typed)
        except _MistypedError as error:
            raise KitaruWaitValidationError(" ".join((*error.args, "Nothing was recorded."))) from None

    def texts_of(self, answer: Any) -> dict[str, str]:
        """What one would type to give this answer."""
        return self.echo({each.name: each.text_of(value) for each, value in _fields(self.whole, answer)})

    def echo(self, typed: Mapping[str, str]) -> dict[str, str]:
        """What may be put back into the form after a refusal."""
        kept = {}
        for each in self.fields:
            text = typed.get(each.name, "")
            holds_secret = each.kind in ("json", "any") and any(name in text for name in self.secret_names)
            kept[each.name] = "" if each.is_secret or holds_secret else text
        return kept


def _fields(part: Field | Group, value: Any = None) -> Iterator[tuple[Field, Any]]:
    """Each field in it, with its share of a value."""
    if isinstance(part, Field):
        yield part, value
        return
    for key, member in part.members.items():
        yield from _fields(member, value.get(key, _ABSENT) if isinstance(value, dict) else value)


class _Builder:
    def __init__(self, root: Schema, secret_names: Collection[str]) -> None:
        self._root, self._secret_names = root, secret_names
        self._numbers = itertools.count()
        self._enclosing: list[Any] = []
        self._labels: list[str] = []

    def part(
        self,
        schema: Any,
        *,
        levels: int,
        is_secret: bool,
        label: str | None = None,
        is_required: bool = True,
        default: Any = None,
    ) -> Field | Group:
        """Only the whole answer has no `label`. `levels` is how deep models may still be opened."""
        outer = _resolved(schema, self._root)
        options = _options(outer, self._root)
        others = [option for option in options if option.get("type") != "null"]
        shape = others[0] if len(others) == 1 else {}
        default = outer.get("default") if default is None else default
        shared: dict[str, Any] = {"is_required": is_required, "is_nullable": len(others) < len(options)}
        properties = shape.get("properties") if shape.get("type") == "object" else None
        if (
            properties
            and len(properties) <= _MOST_FIELDS
            and levels
            and not is_secret
            and properties not in self._enclosing
        ):
            return Group(label=label or "", members=self._members(shape, label or "", levels - 1, default), **shared)
        kind, choices = _kind(shape, others)
        return Field(
            name="value" if label is None else f"field{next(self._numbers)}",
            label=label or "Answer",
            within=tuple(self._labels),
            kind=kind,
            schema=outer,
            root=self._root,
            help=str(outer.get("description", "")),
            format=shape.get("format") if kind == "string" and str(shape.get("format")) in _FORMATS else None,
            choices=choices,
            default=default,
            is_secret=is_secret,
            **shared,
        )

    def _members(self, model: Schema, label: str, levels: int, default: Any) -> dict[str, Field | Group]:
        self._enclosing.append(model["properties"])  # a model may hold itself
        self._labels.append(label)
        members = {
            key: self.part(
                schema,
                levels=levels,
                is_secret=key in self._secret_names,
                label=_title(key, schema),
                is_required=key in model.get("required", ()),
                default=default.get(key) if isinstance(default, dict) else None,
            )
            for key, schema in model["properties"].items()
        }
        self._enclosing.pop()
        self._labels.pop()
        return members


def _kind(shape: Schema, options: list[Schema]) -> tuple[Kind, dict[str, str]]:
    if values := [shape["const"]] if "const" in shape else shape.get("enum"):
        return "choice", {json.dumps(value): value if isinstance(value, str) else json.dumps(value) for value in values}
    if shape.get("type") == "boolean":
        return "boolean", {"true": "Yes", "false": "No"}
    if shape.get("type") in ("integer", "number", "string"):
        return shape["type"], {}
    if _is_decimal(options):
        return "decimal", {}
    return "any" if len(options) == 1 and shape.keys() <= {"title", "description", "default"} else "json", {}


def _title(key: str, schema: Any) -> str:
    """As pydantic makes it, which gives none to a field whose type is a reference."""
    return str((isinstance(schema, dict) and schema.get("title")) or "") or key.replace("_", " ").title()


def _resolved(schema: Any, root: Schema) -> Schema:
    """With pydantic's references followed. Any other is left, and so gets a field for JSON."""
    found = dict(schema) if isinstance(schema, dict) else {}
    for _ in range(_MOST_REFERENCES):
        target = root.get("$defs", {}).get(str(found.get("$ref")).removeprefix("#/$defs/"))
        if not isinstance(target, dict):
            break
        del found["$ref"]
        found = target | found
    return found


def _options(schema: Schema, root: Schema) -> list[Schema]:
    return [_resolved(option, root) for option in schema.get("anyOf") or schema.get("oneOf") or [schema]]


def _is_decimal(options: list[Schema]) -> bool:
    """pydantic takes a `Decimal` as a number or a string, and only the string is exact."""
    return [option.get("type") for option in options if option.get("type") != "null"] == ["number", "string"]


def _exact(value: Any, schema: Any, root: Schema) -> Any:
    """From JSON that was read with `Decimal`s: those that the schema wants stay as typed, and the rest are floats."""
    options = _options(_resolved(schema, root), root)
    if isinstance(value, Decimal):
        return str(value) if _is_decimal(options) else float(value)
    if isinstance(value, list):
        shape = next((option for option in options if option.get("type") == "array"), {})
        schemas = itertools.chain(shape.get("prefixItems", ()), itertools.repeat(shape.get("items")))
        return [_exact(item, own, root) for item, own in zip(value, schemas, strict=False)]
    if isinstance(value, dict):
        named = {key: own for option in reversed(options) for key, own in option.get("properties", {}).items()}
        rest = next((option["additionalProperties"] for option in options if "additionalProperties" in option), None)
        return {key: _exact(item, named.get(key, rest), root) for key, item in value.items()}
    return value


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")
