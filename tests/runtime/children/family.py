"""Flows that start flows. Each real call leaves a line in the ledger."""

from pathlib import Path

from kitaru_adk import KitaruClient, checkpoint, flow, gather, wait
from tests.support.ledger import Ledger


@checkpoint
def charge(n):
    Ledger().note(f"charge {n}")
    if Path(f"broken-{n}").exists():
        raise ConnectionError(f"the bank refused {n}")
    return n * 10


@flow
def pay(n):
    return charge(n)


@flow
def pay_if_approved(n):
    return charge(n) if wait(name="approve") else None


@flow
def pay_all(numbers):
    Ledger().note("parent")
    return gather(*[pay.submit(n) for n in numbers])


@flow
def pay_one_by_one(numbers):
    return [pay.run(n).get() for n in numbers]


def break_bank(*numbers):
    for path in Path().glob("broken-*"):
        path.unlink()
    for n in numbers:
        Path(f"broken-{n}").touch()


def children_of(exec_id):
    return KitaruClient().executions.get(exec_id).children


def work_off():
    """Do what workers would, until nothing is left to do."""
    while KitaruClient().executions.recover():
        pass
