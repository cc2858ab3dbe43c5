"""Writes that read first. PostgreSQL runs them side by side, so each must hold what it read."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kitaru_adk import KitaruBackendError
from kitaru_adk.store import open_store
from kitaru_adk.store.governance import approvals, evidence, signer, tickets
from kitaru_adk.store.governance.tickets import Ticket
from kitaru_adk.store.records import ApprovalRecord

pytestmark = pytest.mark.both_stores


def approve(db, name):
    texts = dict.fromkeys(["approval_id", "run_id", "arguments", "terms", "request"], name)
    approvals.put(db, ApprovalRecord(execution=None, call_key="k", opened_at=0, expires_at=1, **texts))


@pytest.mark.parametrize(
    ("read", "write"),
    [
        (lambda db: tickets.get(db, "k"), lambda db, name: tickets.put(db, "k", Ticket(name, 0))),
        (lambda db: signer.reply_to(db, "k"), lambda db, name: signer.keep_reply(db, "k", name, 1, forget_before=0)),
        (lambda db: approvals.of_call(db, "k"), approve),
        (lambda db: approvals.tallied(db, "k", 0, but_for="")[0], lambda db, n: approvals.tally(db, "k", n, 1, 1, 9)),
        (
            lambda db: evidence.head(db, "k"),
            lambda db, _: evidence.add(db, "k", "x", evidence.Head(1, False, b""), None),
        ),
    ],
    ids=["ticket", "reply", "approval", "tally", "evidence"],
)
@pytest.mark.both_stores(every_case=True)
def test_only_one_of_several_writers_finds_the_place_empty(read, write):
    def take(name):
        def operation(db):
            if read(db):
                return False
            time.sleep(0.05)
            write(db, name)
            return True

        return database.write(operation)

    database = open_store().database
    with ThreadPoolExecutor(3) as threads:
        assert sum(threads.map(take, "abc")) == 1


def test_a_name_may_hold_a_nul_and_half_a_surrogate_pair_is_refused():
    database, names = open_store().database, ["a\0b", "a", "\x01610062", "\x01", "é%s?"]
    for name in names:
        database.write(lambda db, name=name: tickets.get(db, name) or tickets.put(db, name, Ticket(name, 0)))
    with pytest.raises(KitaruBackendError, match="surrogate"):
        database.write(lambda db: tickets.get(db, "a\udcff"))
    assert database.read(lambda db: [tickets.get(db, name).text for name in names]) == names
