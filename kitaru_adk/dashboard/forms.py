"""From a wait's JSON Schema to a form, and from what was typed to an answer. The schema itself is checked elsewhere."""

import contextlib
import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Final, Literal, NoReturn, TypeAlias

from kitaru_adk.errors import KitaruWaitValidationError

Kind: TypeAlias = Literal["boolean", "choice", "integer", "number", "string", "json"]
Schema: TypeAlias = dict[str, Any]

_MOST_FIELDS: Final = 50
_MOST_REFERENCES: Final = 10


@dataclass(frozen=True, kw_only=True)
class Field:
    key: str | None
    """Its name in the answer, or None if it is the whole answer."""
    name: str
    """Its name in the form."""
    label: str
    kind: Kind
    help: str = ""
    choices: dict[str, str] = field(default_factory=dict)
    """Labels, by the JSON of their values."""
    initial: str = ""
    is_required: bool = True
    is_nullable: bool = False
    is_secret: bool = False

    @property
    def may_be_blank(self) -> bool:
        return self.is_nullable or not self.is_required

    def read(self, text: str) -> Any:
        if self.is_nullable and not text:
            return None
        if self.kind == "string":
            return text.replace("\r\n", "\n")  # as a browser sends every line break
        if self.kind in ("integer", "number"):
            return self._number(text)
        if self.kind == "json" and self.is_secret and not text.lstrip().startswith(("{", "[")):
            return text  # a key of digits is no number
        try:
            return json.loads(text, parse_constant=_refuse_constant)
        except ValueError as error:
            self._refuse(f"""is not JSON ({error}). Write it like true, 42, "some text" or {{"name": "value"}}""")
        except RecursionError:
            self._refuse("is nested too deep. The limit is 200 levels")

    def _number(self, text: str) -> int | float:
        with contextlib.suppress(ValueError):
            return int(text)
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        return number if math.isfinite(number) else self._refuse("must be a number")

    def _refuse(self, cause: str) -> NoReturn:
        raise KitaruWaitValidationError(f"{self.label} {cause}. Nothing was recorded.")


@dataclass(frozen=True)
class Form:
    fields: list[Field]
    secret_names: Collection[str] = ()

    @classmethod
    def of(cls, schema: Schema | None, *, is_secret: bool = False, secret_names: Collection[str] = ()) -> "Form":
        root = schema or {}
        whole = _field(root, root, key=None, name="value", label="Answer", is_secret=is_secret)
        shape = _resolved(root, root)
        properties = shape.get("properties") if shape.get("type") == "object" and not is_secret else None
        if not properties or len(properties) > _MOST_FIELDS:
            return cls([whole], secret_names)
        fields = [
            replace(
                _field(part, root, key=key, name=f"field{number}", label=_title(key), is_secret=key in secret_names),
                is_required=key in shape.get("required", ()),
            )
            for number, (key, part) in enumerate(properties.items())
        ]
        return cls(fields, secret_names)

    @property
    def is_yes_or_no(self) -> bool:
        first = self.fields[0]
        return first.key is None and first.kind == "boolean" and not (first.is_nullable or first.is_secret)

    def read(self, typed: Mapping[str, str]) -> Any:
        answer = {}
        for each in self.fields:
            text = typed.get(each.name, "")
            was_cleared = each.initial and (each.kind == "string" or each.is_nullable)
            if text or each.is_required or was_cleared:
                answer[each.key] = each.read(text)
        return answer.get(None, answer)

    def echo(self, typed: Mapping[str, str]) -> dict[str, str]:
        """What may be put back into the form after a refusal."""
        kept = {}
        for each in self.fields:
            text = typed.get(each.name, "")
            holds_secret = each.kind == "json" and any(name in text for name in self.secret_names)
            kept[each.name] = "" if each.is_secret or holds_secret else text
        return kept


def _field(schema: Any, root: Schema, *, key: str | None, name: str, label: str, is_secret: bool) -> Field:
    outer = _resolved(schema, root)
    options = [_resolved(option, root) for option in outer.get("anyOf") or [outer]]
    others = [option for option in options if option.get("type") != "null"]
    shape = others[0] if len(others) == 1 else {"type": "string"} if _is_decimal(others) else {}
    kind: Any = shape.get("type") if shape.get("type") in ("boolean", "integer", "number", "string") else "json"
    choices = {"true": "Yes", "false": "No"} if kind == "boolean" else {}
    if values := [shape["const"]] if "const" in shape else shape.get("enum"):
        kind, choices = "choice", {json.dumps(v): v if isinstance(v, str) else json.dumps(v) for v in values}
    default = None if is_secret else outer.get("default")
    return Field(
        key=key,
        name=name,
        label=str(schema.get("title", label)) if key and isinstance(schema, dict) else label,
        kind=kind,
        help=str(outer.get("description", "")),
        choices=choices,
        initial="" if default is None else str(default) if kind == "string" else json.dumps(default),
        is_nullable=len(others) < len(options),
        is_secret=is_secret,
    )


def _title(key: str) -> str:
    """As pydantic makes it, which gives none to a field whose type is a reference."""
    return key.replace("_", " ").title()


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


def _is_decimal(options: list[Schema]) -> bool:
    """pydantic takes a `Decimal` as a number or a string, and only the string is exact."""
    return [option.get("type") for option in options] == ["number", "string"]


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")
