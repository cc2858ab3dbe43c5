"""Taking pydantic models and dataclasses apart, and putting them together without running their code."""

import dataclasses
import functools
from typing import Any


@functools.lru_cache(maxsize=4096)
def is_model(cls: type) -> bool:
    # By attribute, so that reading a store does not import pydantic.
    return hasattr(cls, "__pydantic_fields__") and hasattr(cls, "model_construct")


def is_url(cls: type) -> bool:
    """One of pydantic's own URL types, which models often hold."""
    return cls.__module__ == "pydantic.networks" and hasattr(cls, "unicode_string")


@functools.lru_cache(maxsize=4096)
def model_layout(cls: Any) -> tuple[dict[str, None], frozenset[str], dict[str, Any]]:
    """Every field, in order; those whose default is not None; and those whose default is an empty dict or list."""
    fields = cls.__pydantic_fields__
    valued = frozenset(name for name, field in fields.items() if field.default is not None)
    empty = {name: field.default_factory for name, field in fields.items() if field.default_factory in (dict, list)}
    return dict.fromkeys(fields), valued, empty


def model_fields(model: Any) -> dict[str, Any]:
    """The fields without those that are None or empty by default, so that a new optional field changes no key."""
    cls: Any = type(model)
    names, valued, empty = model_layout(cls)
    fields: dict[str, Any] = {}
    for name, value in model.__dict__.items():
        if value is None:
            if name in valued:
                fields[name] = None
        elif name in names and (type(value) is not empty.get(name) or value):
            fields[name] = value
    return fields


def model_extras(model: Any, fields: dict[str, Any], *, for_key: bool) -> dict[str, Any]:
    extras = {}
    if model.__pydantic_extra__:
        extras["extra"] = model.__pydantic_extra__
    if private := getattr(model, "__pydantic_private__", None):
        extras["private"] = private
    if not for_key and (flipped := model.__pydantic_fields_set__.symmetric_difference(fields)):
        extras["flipped"] = sorted(flipped)  # stored but never set, or set but not stored
    return extras


def are_extras(extras: dict[str, Any]) -> bool:
    """Whether `model_extras` could have given these."""
    kinds = {"extra": dict, "private": dict, "flipped": list}
    is_shaped = all(type(part) is kinds.get(name) for name, part in extras.items())
    return is_shaped and all(type(name) is str for name in extras.get("flipped", ()))


def build_model(cls: Any, fields: dict[str, Any], extras: dict[str, Any]) -> Any:
    names, valued, empty = model_layout(cls)
    values = names | fields
    if len(values) > len(names):
        values = {name: values[name] for name in names}  # the class has lost a field since
    for name in valued.difference(fields):
        if name in empty:
            values[name] = empty[name]()
            continue
        field = cls.__pydantic_fields__[name]  # the class has gained it since
        if field.is_required():
            raise TypeError(f"it now requires the field {name!r}")
        values[name] = field.get_default(call_default_factory=True, validated_data=values)
    model = object.__new__(cls)
    put = object.__setattr__
    put(model, "__dict__", values)
    put(model, "__pydantic_fields_set__", set(fields).symmetric_difference(extras.get("flipped", ())))
    if cls.__pydantic_root_model__ and not extras.get("private"):
        return model  # it has no slots for the rest, which would land among its fields
    put(model, "__pydantic_extra__", extras.get("extra", {} if cls.model_config.get("extra") == "allow" else None))
    put(model, "__pydantic_private__", extras.get("private", {} if cls.__private_attributes__ else None))
    return model


def dataclass_fields(instance: Any) -> dict[str, Any]:
    """The fields, and whatever else `__post_init__` left on the instance."""
    cls = type(instance)
    fields = {f.name: getattr(instance, f.name) for f in dataclasses.fields(cls) if hasattr(instance, f.name)}
    others = getattr(instance, "__dict__", {})
    return fields | {
        name: value
        for name, value in others.items()
        if name[:2] != "__" and not isinstance(getattr(cls, name, None), functools.cached_property)
    }


def build_dataclass(cls: Any, fields: dict[str, Any]) -> Any:
    instance = object.__new__(cls)
    for field in dataclasses.fields(cls):
        if field.name in fields:
            continue
        if field.default_factory is not dataclasses.MISSING:
            fields[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            fields[field.name] = field.default
        elif field.init:
            raise TypeError(f"it now requires the field {field.name!r}")
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance
