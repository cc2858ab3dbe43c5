"""Statements that share a round trip, and those that the server keeps prepared."""

import pytest

from kitaru_adk import KitaruBackendError
from kitaru_adk.store import open_store
from kitaru_adk.store.postgres import pipeline
from tests.support.postgres import query

pytestmark = pytest.mark.parametrize("store", ["postgres"], indirect=True)

TAG = "INSERT INTO tags VALUES (?, ?)"


@pytest.mark.parametrize("size", [1, 2000], ids=["in one packet", "in several"])
def test_a_write_that_fails_on_its_way_with_the_commit_takes_the_others_with_it(store, size):
    def tag_all(numbers):
        database.write(lambda db: [db.send(TAG, ("t" * size, number)) for number in numbers])

    database = open_store().database
    for _ in range(3):  # so that it also fails as it is being prepared, and afterwards
        with pytest.raises(KitaruBackendError, match="duplicate key"):
            tag_all([1, 1, 2, 3])
    tag_all([4, 5, 6])
    assert query(store, "SELECT execution FROM tags ORDER BY 1") == [(4,), (5,), (6,)]


def test_statements_that_are_each_used_a_few_times_do_not_pile_up_in_the_server(monkeypatch):
    def count_up(db):
        sums = [db.execute(f"SELECT {number} + ?", (1,)).fetchone()[0] for number in range(100) for _ in range(4)]
        return sums, db.execute("SELECT count(*) FROM pg_prepared_statements").fetchone()[0]

    monkeypatch.setattr(pipeline, "_MOST_REMEMBERED", 10)
    sums, prepared = open_store().database.write(count_up)
    assert sums == [number + 1 for number in range(100) for _ in range(4)]
    assert prepared <= 10


def test_a_value_that_cannot_be_sent_leaves_the_connection_usable():
    database = open_store().database
    with pytest.raises(KitaruBackendError, match="surrogate"):
        database.write(lambda db: [db.send(TAG, (tag, 1)) for tag in ("whole", "\ud800")])
    assert database.read(lambda db: db.execute("SELECT tag FROM tags").fetchall()) == []
