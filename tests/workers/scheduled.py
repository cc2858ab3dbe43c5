"""Flows for workers to start by themselves."""

from kitaru_adk import Schedule, checkpoint, flow, wait
from tests.support.ledger import Ledger


@checkpoint
def note(what):
    Ledger().note(what)


@flow(schedule=Schedule("* * * * * *", overlap="allow", catch_up=True))
def each_second(tick):
    note(int(tick.timestamp()))


@flow
def listen():
    return wait(name="hook")
