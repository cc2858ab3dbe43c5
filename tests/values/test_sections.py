import hashlib

import pytest

from kitaru_adk import values
from kitaru_adk.values import Sectioned, View

SEALER = values.Sealer(lambda create: b"key")


def state_of(keys, size):
    return {f"doc{i}": hashlib.shake_128(str(i).encode()).hexdigest(size // 2) for i in range(keys)}


STATES = {
    "empty": {},
    "small": {"n": 1},
    "many": state_of(3000, 20) | {"$ref": ("é", {1: 2}), "": None},
    "large": state_of(300, 1000) | {"larger": "x" * 5000},
    "odd keys": state_of(20, 1000) | {1: 2},
}


@pytest.mark.parametrize("name", STATES)
def test_a_sectioned_mapping_is_a_plain_dict_to_readers_and_keys(name):
    state = STATES[name]
    packed, plain = values.pack(Sectioned(state), SEALER), values.pack(state, SEALER)
    loaded = values.decode(packed.text, packed.blobs.__getitem__, SEALER)
    assert type(loaded) is dict
    assert list(loaded.items()) == list(state.items())
    assert values.members(packed.text, packed.blobs.__getitem__) == values.members(plain.text, plain.blobs.__getitem__)
    assert values.fingerprint([Sectioned(state)]) == values.fingerprint([state])


@pytest.mark.parametrize("change", [{"doc500": "changed"}, {"new": 1}])
def test_a_changed_key_adds_little(change):
    state = state_of(1000, 1000)
    before, after = (values.pack(Sectioned(each), SEALER).blobs for each in (state, state | change))
    assert sum(len(after[address]) for address in after.keys() - before) < 30_000


def test_a_credential_is_sealed_whichever_section_tells_of_it():
    state = {"auth_type": "apiKey", **state_of(50, 1000), "api_key": "sectioned-credential"}
    packed = values.pack(Sectioned(state), SEALER)
    assert not any(b"sectioned-credential" in data for data in packed.blobs.values())
    assert values.decode(packed.text, packed.blobs.__getitem__, SEALER) == state
    assert values.decode(packed.text, packed.blobs.__getitem__, SEALER, View.JSON)["api_key"] == "<secret>"
