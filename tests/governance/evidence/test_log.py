import contextlib
import hmac

import pytest

from kitaru_adk import KitaruBackendError, KitaruStateError, KitaruUsageError, configure
from kitaru_adk.governance.evidence import Evidence, EvidenceError, verify
from tests.governance.evidence import second_verifier
from tests.governance.evidence.runs import BUNDLE, KEYS, Writer, exported, kinds
from tests.support.postgres import stored_bytes
from tests.support.processes import Child

pytestmark = pytest.mark.both_stores


def test_a_record_id_is_recorded_once_in_each_run():
    Writer(vault=True).add("x\ud800", n=1).add("x\ud800", n=2).add(n=3).add(n=3)
    Writer("other").add("x\ud800")
    assert [opening.content for opening in Evidence().reveal("run")] == [1, 3, 3]
    assert kinds("other") == ["decision"]


def test_a_run_is_closed_once_and_may_go_on():
    writer = Writer().close()
    with pytest.raises(KitaruStateError, match="no evidence"):
        kinds()
    writer.add().close().close().add().close()
    assert kinds() == ["decision", "close", "decision", "close"]


def test_a_transaction_that_is_rolled_back_leaves_no_gap():
    writer = Writer(vault=True)

    def fail(db):
        writer.log.append(db, "run", "decision", {}, {"n": 0}, "once")
        raise ZeroDivisionError

    with contextlib.suppress(ZeroDivisionError):
        writer.store.database.write(fail)
    writer.add("once", n=1).close()
    assert Evidence().last().records == 2
    assert [opening.content for opening in Evidence().reveal()] == [1]


@pytest.mark.costly
@pytest.mark.thorough(but=1)
def test_processes_that_append_at_once_make_one_chain():
    def append():
        writer = Writer(vault=True)
        for n in range(180):
            writer.add(n=n)

    for child in [Child(append) for _ in range(3)]:
        child.result()
    Writer().close()
    assert Evidence().last().records == 541


def test_a_run_goes_on_under_a_new_key_and_needs_both_pinned():
    writer = Writer(vault=True).add(n=1)
    Evidence().pin_key(KEYS)
    configure(encryption_key="another key")
    with pytest.raises(KitaruBackendError, match="another key"):
        Evidence().reveal()
    writer.add(n=2).close()
    with pytest.raises(EvidenceError, match=r"record 1 names the key .* not pinned"):
        Evidence().last()
    exported()
    assert len(verify(BUNDLE, trust=KEYS).key_ids) == 2
    assert [(found.status, found.content) for found in Evidence().reveal()] == [("other_key", None), ("revealed", 2)]


@pytest.mark.sqlite
def test_a_lost_key_is_not_replaced_by_pinning(store):
    Writer().add()
    store.with_name("store.db.key").unlink()
    with pytest.raises(KitaruBackendError, match="Put it back"):
        Evidence().pin_key(KEYS)


def test_odd_values_are_written_as_the_page_says():
    odd = [
        (2**53, ["$int", "0x20000000000000"]),
        (-(10**5000), ["$int", hex(-(10**5000))]),
        (float("nan"), ["$float", "nan"]),
        ("\ud800", ["$str", "7aCA"]),
        (b"\xff", ["$bytes", "/w=="]),
        ({"\ud800": 2, 1: None}, ["$dict", [1, None], [["$str", "7aCA"], 2]]),
        (["$int", "0x1"], ["$list", "$int", "0x1"]),
        ({"é\n": "\u2028\0"}, {"é\n": "\u2028\0"}),
    ]
    writer = Writer(vault=True)
    for value, _ in odd:
        writer.add(fields={"name": value}, result=value)
    writer.close()
    exported(content=True)
    records, contents = second_verifier.verify(BUNDLE, KEYS)
    assert contents == [record["name"] for record in records[: len(odd)]] == [written for _, written in odd]
    assert verify(BUNDLE, trust=KEYS).contents == len(odd)


@pytest.mark.costly
def test_large_and_deep_contents_and_long_fields_are_kept():
    deep = []
    for _ in range(220):
        deep = [deep]
    large, name = "x" * 20_000_000, "n" * 2**21
    Writer(vault=True).add(large=large, deep=deep).add(fields={"name": name, "status": "error"}).close()
    assert Evidence().last().integrity == "verified"
    assert [opening.content for opening in Evidence().reveal()] == [large, deep, name]
    assert {"name": ["$long"], "status": "error"}.items() <= Evidence().records()[1].items()


def test_what_no_record_can_hold_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(KitaruUsageError, match="contains itself"):
        Writer().add(result=loop)
    with pytest.raises(KitaruUsageError, match="no field may be named"):
        Writer().add(fields={"kind": "close"})


def test_without_the_vault_only_a_salt_can_open_a_commitment(store):
    arguments = {"to": "ann@example.com", "amount": 5}
    Writer().add(arguments=arguments).add(arguments=arguments).close()
    stored = [stored_bytes(store)]
    assert b"ann@example.com" not in b"".join([*stored, *exported().values()])
    first, second = Evidence().reveal()
    assert first.commitment != second.commitment
    assert (first.status, first.text) == ("not_kept", None)
    text = b'{"amount":5,"to":"ann@example.com"}'
    assert hmac.digest(bytes.fromhex(first.salt), text, "sha256").hex() == first.commitment
    with pytest.raises(KitaruStateError, match="vault was off"):
        exported(content=True)
