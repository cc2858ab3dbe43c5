"""Messages that wait to be sent elsewhere, in order, and tickets: what is to be remembered of a request made elsewhere.

Whoever is sending a channel's oldest message holds the channel's claim, which is a ticket too.
"""

from typing import Final, NamedTuple

from kitaru_adk.store.database import Transaction

_TICKET_SECONDS: Final = 30 * 86400.0


class Message(NamedTuple):
    number: int
    due_at: float
    tries: int
    text: str


class Ticket(NamedTuple):
    text: str
    opened_at: float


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


def ticket(db: Transaction, name: str) -> Ticket | None:
    db.hold(f"ticket {name}")
    row = db.execute("SELECT ticket, opened_at FROM tickets WHERE name = ?", (name,)).fetchone()
    return None if row is None else Ticket(*row)


def put_ticket(db: Transaction, name: str, ticket: Ticket) -> None:
    db.execute(
        "INSERT INTO tickets (name, ticket, opened_at) VALUES (?, ?, ?) "
        "ON CONFLICT (name) DO UPDATE SET ticket = excluded.ticket, opened_at = excluded.opened_at",
        (name, *ticket),
    )


def take_ticket(db: Transaction, name: str, text: str) -> bool:
    """Drop it. True for one taker only."""
    db.hold(f"ticket {name}")
    query = "DELETE FROM tickets WHERE name = ? AND ticket = ? RETURNING name"
    return bool(db.execute(query, (name, text)).fetchall())


def drop_abandoned_tickets(db: Transaction, now: float) -> None:
    db.execute("DELETE FROM tickets WHERE opened_at < ?", (now - _TICKET_SECONDS,))
