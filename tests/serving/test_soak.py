"""A small run of `nox -s soak-serving`."""

import pytest

from tests.serving.soak import soak


@pytest.mark.thorough
def test_chats_on_two_replicas_that_are_killed_end_as_undisturbed_ones(postgres, monkeypatch):
    monkeypatch.setenv("KITARU_ADK_KEY", "the key of the tests")
    figures = soak(postgres.url(), count=6, at_once=6, every=20, seed=1)
    assert figures["kills"] and figures["reconnects"]
