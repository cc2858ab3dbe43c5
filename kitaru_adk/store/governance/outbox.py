"""Messages that wait to be sent elsewhere, in order.

Whoever is sending a channel's oldest message has the channel's duty: see `duties`.
"""

from typing import NamedTuple

from kitaru_adk.store.database import Transaction


class Message(NamedTuple):
    number: int
    due_at: float
    tries: int
    text: str


def add(db: Transaction, channel: str, text: str, now: float) -> None:
    db.execute("INSERT INTO outbox (channel, due_at, tries, message) VALUES (?, ?, 0, ?)", (channel, now, text))


def oldest(db: Transaction, channel: str) -> Message | None:
    row = db.execute(
        "SELECT number, due_at, tries, message FROM outbox "
        "WHERE number = (SELECT min(number) FROM outbox WHERE channel = ?)",
        (channel,),
    ).fetchone()
    return None if row is None else Message(*row)


def remove(db: Transaction, number: int) -> None:
    db.execute("DELETE FROM outbox WHERE number = ?", (number,))


def postpone(db: Transaction, number: int, due_at: float) -> None:
    db.execute("UPDATE outbox SET due_at = ?, tries = tries + 1 WHERE number = ?", (due_at, number))


def move(db: Transaction, number: int, channel: str) -> None:
    db.execute("UPDATE outbox SET channel = ? WHERE number = ?", (channel, number))


def move_all(db: Transaction, source: str, channel: str) -> None:
    db.execute("UPDATE outbox SET channel = ? WHERE channel = ?", (channel, source))
