"""The shortcut for plain values is held against the encoder that defines the format."""

import functools
from unittest import mock

import pydantic
import pytest
from google.adk.events.event import Event
from google.adk.events.event_actions import EventActions
from google.adk.models.llm_response import LlmResponse
from google.genai import types
from hypothesis import given, settings
from hypothesis import strategies as st

from kitaru_adk import values
from kitaru_adk.values.plain import PlainEncoder, plain_copy
from tests.values.samples import SEALER, Colour, Order, anatomy, read
from tests.values.strategies import anything, seeded


class Cart(pydantic.BaseModel):
    lines: list = pydantic.Field(default_factory=list)
    owner: object = "nobody"

    @functools.cached_property
    def count(self):
        return len(self.lines)


class Till(pydantic.BaseModel):
    _drawer: object = None


def till_with(cash):
    till = Till()
    till._drawer = cash
    return till


def counted(cart):
    assert cart.count == len(cart.lines)
    return cart


def event(response):
    part = types.Part(function_response=types.FunctionResponse(name="fetch", response={"got": response}))
    actions = EventActions(state_delta={"last": response})
    return Event(author="a", content=types.Content(parts=[part]), actions=actions, long_running_tool_ids=set())


texts = st.text(max_size=4) | st.builds(str.__mul__, st.sampled_from("xé$"), st.integers(0, 1100))
leaves = st.one_of(
    *(st.none(), st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False, allow_infinity=False)),
    *(texts, texts.map(str.encode), st.sampled_from([*Colour, types.FinishReason.STOP])),
)
plain = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.dictionaries(texts, inner, max_size=4),
        st.builds(Order, item=inner, note=st.none()),
        st.builds(Cart, lines=st.lists(inner, max_size=2)).map(counted),
        st.builds(Cart, owner=inner),
        st.builds(pydantic.RootModel, inner),
        st.builds(event, inner),
        st.builds(till_with, inner),
    ),
    max_leaves=8,
)


def forms(value):
    packed, frozen = values.pack(value, SEALER), values.freeze(value, SEALER, "It")
    return packed, frozen, values.fingerprint(value)


def assert_as_the_encoder_does(value):
    with mock.patch.object(PlainEncoder, "document", return_value=None):
        exact = forms(value)
    assert forms(value) == exact


@pytest.mark.costly
@settings(seeded, max_examples=200)
@given(plain)
def test_a_plain_value_takes_the_shortcut_to_the_same_text_blobs_key_and_copy(value):
    assert_as_the_encoder_does(value)
    packed = values.pack(value, SEALER)
    assert packed.is_plain
    assert anatomy(plain_copy(value)) == anatomy(read(packed))


@pytest.mark.costly
@settings(seeded, max_examples=100)
@given(anything, plain)
def test_any_other_value_is_stored_and_keyed_as_without_the_shortcut(other, value):
    assert_as_the_encoder_does(other)
    frozen = values.freeze(value, SEALER, "It")
    marked = {"packed": frozen, "link": values.Link("0" * 64), "digest": values.Digest("1" * 64)}
    for holder in (values.Sectioned(marked), [frozen, "x"], ["x", frozen]):
        assert_as_the_encoder_does(holder)
        assert not values.pack(holder, SEALER).is_plain


@pytest.mark.costly
def test_the_shortcut_cuts_a_blob_at_the_very_same_size():
    frozen = values.freeze("é", SEALER, "It")
    others = [
        None,
        1,
        1.5,
        1e-9,
        "é",
        b"b",
        Colour.RED,
        [],
        {},
        set(),
        ["$a"],
        frozen,
        Order(item=1, note=None),
        Cart(),
        Till(),
    ]
    for length in range(880, 1030):
        assert_as_the_encoder_does("x" * length)
        assert_as_the_encoder_does(
            [[{"text": "x" * length, "other": other}, ["x" * length, other]] for other in others]
        )


def test_a_models_response_takes_the_shortcut():
    usage = {"prompt_token_count": 1, "prompt_tokens_details": [{"modality": "TEXT", "token_count": 1}]}
    response = LlmResponse(content=types.ModelContent("Hello."), usage_metadata=usage, finish_reason="STOP")
    assert values.pack([response], SEALER).is_plain


@pytest.mark.parametrize(
    "value",
    [
        {"temp:token": "abc"},
        {"auth_type": "apiKey", "api_key": "abc"},
        {"name": "adk_request_credential", "response": {"a": "abc"}},
        Event(author="a", error_message="abc"),
        Event(author="a", actions=EventActions(state_delta={"temp:token": "abc"})),
    ],
)
def test_what_may_hold_a_secret_never_takes_the_shortcut(value):
    assert not values.pack([value], SEALER).is_plain


def test_a_plain_copy_is_untouched_by_changes_to_its_original():
    original = event({"rows": [[1]]})
    copy, before = plain_copy(original), anatomy(original)
    original.actions.state_delta["last"]["rows"][0].append(2)
    original.actions.artifact_delta["file"] = 1
    original.long_running_tool_ids.add("id")
    original.content.parts[0].text = "more"
    assert anatomy(copy) == before
