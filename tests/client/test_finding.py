"""Listing by time, user and session, and reading what was said."""

from datetime import UTC, datetime, timedelta

import pytest

from kitaru_adk import KitaruUsageError
from kitaru_adk.client import conversations
from kitaru_adk.runtime import find_execution
from kitaru_adk.store import open_store, search
from kitaru_adk.store.migration import DATA_STEPS
from tests.dashboard import flows


def ids(executions):
    return [execution.exec_id for execution in executions]


@pytest.mark.both_stores
def test_since_until_user_and_session_narrow_a_list_that_still_pages(client):
    odd = "a\0" * 3000
    for exec_id, user in (("a", "ana"), ("b", odd), ("c", "ana")):
        flows.chatting.with_options(exec_id=exec_id).run("Hi", "Hello", user=user)
    listed, middle = client.executions.list, client.executions.get("b").started_at - timedelta(microseconds=5)
    assert ids(listed(since=middle)) == ["c", "b"]
    assert ids(listed(until=middle.isoformat(), since="1h")) == ["a"]
    assert ids(listed(since=timedelta(hours=1), after="c", limit=1)) == ["b"]
    assert ids(listed(user_id="ana", after="c")) == ["a"]
    assert ids(listed(user_id=odd, session_id="chat")) == ["b"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"since": "7"}, "no unit"),
        ({"until": "2026-13-01"}, "not a date"),
        ({"since": datetime.now(UTC), "until": "1d"}, "Swap"),
    ],
)
def test_a_period_that_makes_no_sense_is_refused(client, given, cause):
    with pytest.raises(KitaruUsageError, match=cause):
        client.executions.list(**given)


def test_the_migration_makes_turns_findable_that_named_no_session(client):
    flows.chatting.with_options(exec_id="old").run("Hi", "Hello", user="ana")
    database = open_store().database
    database.write(lambda db: db.execute("UPDATE checkpoints SET app_name = NULL, user_id = NULL, session_id = NULL"))
    assert search.name_sessions in DATA_STEPS[2]
    database.write(search.name_sessions)
    assert ids(client.executions.list(user_id="ana", session_id="chat")) == ["old"]


def test_a_turn_gives_its_replies_and_its_tool_calls_with_their_results():
    flows.consulting.with_options(exec_id="a").run()
    store = open_store()
    outer, inner = conversations.turns(store, find_execution(store, "a"))
    assert (outer.replies, inner.replies) == (["Sorry."], ["It is broken."])
    assert [(call.name, call.result) for call in outer.tool_calls] == [("ask_expert", {"result": "It is broken."})]
