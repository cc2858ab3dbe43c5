"""Whatever a program can call or read has a docstring of its own, for an editor to show."""

import ast
import functools
import importlib
import inspect
import textwrap

from tests.release import surface


def public_objects():
    for module in map(importlib.import_module, surface.MODULES):
        yield from (getattr(module, name) for name in module.__all__)
    yield from surface.RETURNED


def functions_of(kind):
    """Its methods and properties, with those that it inherits from our own classes."""
    for name in dir(kind):
        member = inspect.getattr_static(kind, name, None)
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, functools.cached_property):
            member = member.func
        elif isinstance(member, classmethod | staticmethod):
            member = member.__func__
        is_internal = name.startswith("_") or f"{kind.__name__}.{name}" in surface.INTERNAL
        if inspect.isfunction(member) and member.__module__.startswith("kitaru_adk") and not is_internal:
            yield member


def has_docstring(thing):
    """A class is read from its source, since dataclasses and named tuples make up a `__doc__`."""
    if inspect.isclass(thing):
        return bool(ast.get_docstring(ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]))
    return bool(thing.__doc__)


def test_every_public_class_function_method_and_property_has_a_docstring():
    things = [thing for thing in public_objects() if inspect.isclass(thing) or inspect.isfunction(thing)]
    things += [function for kind in filter(inspect.isclass, things) for function in functions_of(kind)]
    assert len(things) > 100
    assert sorted({f"{thing.__module__}:{thing.__qualname__}" for thing in things if not has_docstring(thing)}) == []
