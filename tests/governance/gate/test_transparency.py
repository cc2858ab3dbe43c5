"""With a policy that matches nothing, a run equals the run with no gate."""

import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import itertools
from collections.abc import Iterable

import pydantic
import pytest
from google.genai import types
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from kitaru_adk import ADKRunRequest, KitaruADKRunner, KitaruExecutionError, flow
from tests.adk.shapes.conversations import WHO, make_runner
from tests.governance.gate.desk import governed, last_words, say
from tests.governance.gate.test_leaks import SOURCES, function
from tests.values.strategies import seeded

NOTHING_MATCHES = {"pii": {"arguments": "mask", "results": "mask", "kinds": ["private_key"]}}
NO_SHRINKING = settings(seeded, phases=[Phase.explicit, Phase.generate])
IDS = itertools.count()


class Size(enum.Enum):
    SMALL = "s"


@dataclasses.dataclass
class Box:
    content: object


class Page(pydantic.BaseModel):
    rows: Iterable[object]
    note: str | None = None


LEAVES = [
    *(None, True, 0, 2**70, 1.5, float("nan"), "", "text", "日本語", b"\xff\x00", Size.SMALL, frozenset({1})),
    *(datetime.date(2026, 1, 31), decimal.Decimal("1.10"), types.Part(text="part"), {1: "one"}),
]
CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "deque": collections.deque,
    "dict": lambda items: {f"key {n}": item for n, item in enumerate(items)},
    "result": lambda items: {"result": items},
    "dataclass": Box,
    "model": lambda items: Page.model_construct(rows=items),
}
LAZY = {
    "iterator": iter,
    "generator": lambda items: (item for item in items),
    "map": functools.partial(map, lambda x: x),
}
RECIPES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.tuples(st.sampled_from(sorted(CONTAINERS | LAZY)), st.lists(inner, max_size=3)),
)
"""A lazy value can be read only once, so each run makes its own from a recipe."""


def made(recipe, *, is_lazy):
    """With no gate, whoever reads a lazy value first may use it up, so the run to compare with gets its items."""
    if not isinstance(recipe, tuple):
        return recipe
    kind, items = recipe[0], [made(item, is_lazy=is_lazy) for item in recipe[1]]
    return (LAZY[kind] if is_lazy else list)(items) if kind in LAZY else CONTAINERS[kind](items)


def outcome(root):
    """What each event of one turn holds for the model and the user, or the turn's error."""

    @flow(name="turn")
    def turn():
        result = KitaruADKRunner(make_runner(root)).run_sync(ADKRunRequest(message="go", **WHO))
        parts = [part for event in result.events for part in event.get("content", {}).get("parts", ())]
        seen.extend(part.get("text") or part.get("functionResponse", {}).get("response") for part in parts)
        seen.extend(sorted(repr(event.get("output")) for event in result.events))

    seen = []
    try:
        turn.with_options(exec_id=f"run-{next(IDS)}").run()
    except KitaruExecutionError as error:
        return "failed", type(error.__cause__)
    return "completed", repr(seen)


@pytest.mark.thorough(but=6)
@pytest.mark.parametrize("name", SOURCES)
@settings(NO_SHRINKING, max_examples=3)
@given(recipe=RECIPES)
def test_every_shape_gives_every_kind_of_result_as_it_does_with_no_gate(name, recipe):
    def build(is_lazy):
        return SOURCES[name](lambda: {"value": made(recipe, is_lazy=is_lazy)})

    is_printed = name in ("code_executor", "generator")
    assert outcome(governed(build(not is_printed), settings=NOTHING_MATCHES)) == outcome(build(False))


@pytest.mark.costly
@settings(NO_SHRINKING, max_examples=15)
@given(recipe=RECIPES)
@example(recipe=("dict", [("map", [0, 1.5])]))
@example(recipe=("dataclass", [("iterator", ["text"])]))
@example(recipe=("model", [("generator", [0])]))
def test_a_functions_result_of_any_kind_is_as_it_is_with_no_gate(recipe):
    def build(is_lazy):
        return function(lambda: made(recipe, is_lazy=is_lazy))

    ungated = outcome(build(False))
    assert ungated[0] == "completed"
    assert outcome(governed(build(True), settings=NOTHING_MATCHES)) == ungated


async def test_a_masked_object_stays_in_its_wrapper():
    app = governed(function(lambda: Box("536-22-1847")), settings={"pii": {"results": "mask"}})
    assert last_words(await say(app)) == "{'result': {'content': '[SSN]'}}"


async def test_a_mask_leaves_the_values_beside_it_as_they_are():
    day = datetime.date(2026, 1, 31)
    app = governed(function(lambda: ["536-22-1847", day, b"\xff"]), settings={"pii": {"results": "mask"}})
    assert last_words(await say(app)) == repr({"result": ["[SSN]", day, b"\xff"]})
