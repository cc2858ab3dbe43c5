"""With a policy that matches nothing, a run equals the run with no gate."""

import collections
import dataclasses
import datetime
import decimal
import enum
import itertools
from collections.abc import Iterable

import pydantic
import pytest
from google.genai import types
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from kitaru_adk import ADKRunRequest, KitaruADKRunner, flow
from tests.adk.shapes.conversations import WHO, make_runner
from tests.governance.gate.desk import governed, last_words, say
from tests.governance.gate.test_leaks import SOURCES, function

NOTHING_MATCHES = {"pii": {"arguments": "mask", "results": "mask", "kinds": ["private_key"]}}
IDS = itertools.count()


class Size(enum.Enum):
    SMALL = "s"


@dataclasses.dataclass
class Box:
    content: object


class Page(pydantic.BaseModel):
    rows: Iterable[int]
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
    "iterator": iter,
    "map": lambda items: map(lambda item: item, items),  # noqa: C417
    "dataclass": lambda items: Box(iter(items)),
    "model": lambda items: Page(rows=range(len(items))),
}
RECIPES = st.recursive(
    st.sampled_from(LEAVES), lambda inner: st.tuples(st.sampled_from(sorted(CONTAINERS)), st.lists(inner, max_size=3))
)
"""A lazy value can be read only once, so each run makes its own from a recipe."""


def made(recipe):
    return CONTAINERS[recipe[0]](list(map(made, recipe[1]))) if isinstance(recipe, tuple) else recipe


def outcome(root):
    """What each event of one turn holds for the model and the user, or the turn's error."""

    @flow(name="turn")
    def turn():
        result = KitaruADKRunner(make_runner(root)).run_sync(ADKRunRequest(message="go", **WHO))
        parts = [part for event in result.events for part in event.get("content", {}).get("parts", ())]
        seen.extend(part.get("text") or part.get("functionResponse", {}).get("response") for part in parts)
        seen.extend(sorted(repr(event.get("output")) for event in result.events))

    seen = []
    status = turn.with_options(exec_id=f"run-{next(IDS)}").run().status
    return status, repr(seen)


@pytest.mark.parametrize("name", SOURCES)
@settings(max_examples=3, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(recipe=RECIPES)
def test_every_shape_gives_every_kind_of_result_as_it_does_with_no_gate(name, recipe):
    def build():
        return SOURCES[name](lambda: {"value": made(recipe)})

    assert outcome(governed(build(), settings=NOTHING_MATCHES)) == outcome(build())


@settings(max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(recipe=RECIPES)
@example(recipe=("dict", [("map", [0, 1.5])]))
@example(recipe=("dataclass", ["text"]))
@example(recipe=("model", [0, 0]))
def test_a_functions_result_of_any_kind_is_as_it_is_with_no_gate(recipe):
    def build():
        return function(lambda: made(recipe))

    ungated = outcome(build())
    assert ungated[0] == "completed"
    assert outcome(governed(build(), settings=NOTHING_MATCHES)) == ungated


async def test_a_mask_leaves_the_values_beside_it_as_they_are():
    day = datetime.date(2026, 1, 31)
    app = governed(function(lambda: ["536-22-1847", day, b"\xff"]), settings={"pii": {"results": "mask"}})
    assert last_words(await say(app)) == repr({"result": ["[SSN]", day, b"\xff"]})
