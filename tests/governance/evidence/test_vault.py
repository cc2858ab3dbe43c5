import pytest

from kitaru_adk import configure
from kitaru_adk.governance.evidence import Evidence, EvidenceError
from kitaru_adk.store.governance import evidence
from kitaru_adk.store.sqlite import database as sqlite
from tests.governance.evidence.runs import BUNDLE, Writer, exported, kinds
from tests.support.postgres import stored_bytes
from tests.support.processes import in_child

pytestmark = pytest.mark.both_stores


def on_disk(store):
    """Read by another process, since closing a descriptor of the file would drop this one's locks."""
    return in_child(lambda: stored_bytes(store))


def test_content_is_encrypted_and_exported_only_when_asked_for(store):
    Writer(vault=True).add(result={"salary": "confidential"}).close()
    assert b"confidential" not in on_disk(store) + b"".join(exported().values())
    assert kinds() == ["decision", "close"]
    assert b"confidential" in exported(content=True)["contents.jsonl"]
    assert kinds() == ["decision", "close", "reveal"]
    assert BUNDLE.stat().st_mode & 0o077 == 0


def test_secrets_reach_neither_the_vault_nor_an_export():
    configure(secret_state_keys=["pin"])
    credential = {"authType": "apiKey", "apiKey": "hunter2"}
    result = {"deep": [credential], "state": {"pin": "hunter2", 1: 2}, "axonflow_user_token": "hunter2", "shown": 1}
    Writer(vault=True).add(fields={"name": credential}, result=result).close()
    [opening] = Evidence().reveal()
    assert (opening.content["axonflow_user_token"], opening.content["shown"]) == (["$secret"], 1)
    assert b"hunter2" not in opening.text.encode() + b"".join(exported(content=True).values())


def test_reveal_and_erase_are_logged_and_leave_a_run_closed_or_open():
    closed = Writer(vault=True).add(n=1).add(n=2).close()
    Writer("open", vault=True).add(n=3)
    assert [opening.content for opening in Evidence().reveal("run", seq=2)] == [2]
    assert (Evidence().erase("run"), Evidence().erase("run")) == (2, 0)
    closed.close()
    assert kinds() == ["decision", "decision", "close", "reveal", "erase"]
    assert [(opening.status, opening.salt) for opening in Evidence().reveal("run")] == [("erased", None)] * 2
    assert [opening.content for opening in Evidence().reveal("open")] == [3]
    latest = Evidence().last(allow_open=True)
    assert (latest.run_id, latest.integrity) == ("open", "verified-open")
    closed.add(n=4).close()
    assert [opening.content for opening in Evidence().reveal("run")] == [None, None, 4]


@pytest.mark.sqlite
def test_erasing_leaves_no_key_in_the_stores_files(store, monkeypatch):
    class AsMostBuilds(sqlite.Connection):  # some overwrite by default, which would hide a store that does not ask
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.execute("PRAGMA secure_delete = OFF").fetchall()

    monkeypatch.setattr(sqlite, "Connection", AsMostBuilds)
    writers = [Writer(f"run-{n}", vault=True).add(result="x" * 200 * n) for n in range(40)]
    database = writers[0].store.database
    database.purge()  # so that the file has them too
    erased = [writer.add(n=1).close().run_id for writer in writers[::4]]
    kept = [database.read(lambda db, run_id=run_id: evidence.kept(db, run_id, 1)) for run_id in erased]
    traces = [data[-32:] for pair in kept for data in pair]
    before = on_disk(store)
    assert all(trace in before for trace in traces)
    for run_id in erased:
        Evidence().erase(run_id)
    after = on_disk(store)
    assert not any(trace in after for trace in traces)
    assert Evidence().last().integrity == "verified"


def test_a_vault_is_erased_with_the_transaction_that_it_is_part_of():
    database = Writer(vault=True).add(n=1).close().store.database
    with pytest.raises(ZeroDivisionError):
        database.write(lambda db: evidence.erase_vault(db, "run") / 0)
    assert Evidence().reveal()[0].content == 1
    assert database.write(lambda db: evidence.erase_vault(db, "run")) == 1
    assert Evidence().reveal()[0].status == "erased"


def test_content_that_was_swapped_in_the_store_is_not_revealed():
    database = Writer(vault=True).add(n=1).add(n=2).close().store.database
    swap = "UPDATE vault_contents SET sealed = (SELECT sealed FROM vault_contents WHERE seq = 2) WHERE seq = 1"
    database.write(lambda db: db.execute(swap))
    with pytest.raises(EvidenceError, match="does not hold what record 1"):
        Evidence().reveal()
