"""The approvals that calls have requested from another service, so that after a crash they are not requested again."""

from typing import Final, NamedTuple

from kitaru_adk.store.database import Transaction

_TICKET_SECONDS: Final = 30 * 86400.0


class Ticket(NamedTuple):
    text: str
    opened_at: float


def get(db: Transaction, name: str) -> Ticket | None:
    db.hold(f"ticket {name}")
    row = db.execute("SELECT ticket, opened_at FROM tickets WHERE name = ?", (name,)).fetchone()
    return None if row is None else Ticket(*row)


def put(db: Transaction, name: str, ticket: Ticket) -> None:
    db.execute(
        "INSERT INTO tickets (name, ticket, opened_at) VALUES (?, ?, ?) "
        "ON CONFLICT (name) DO UPDATE SET ticket = excluded.ticket, opened_at = excluded.opened_at",
        (name, *ticket),
    )


def take(db: Transaction, name: str, text: str) -> bool:
    """Drop it. True for one taker only."""
    db.hold(f"ticket {name}")
    query = "DELETE FROM tickets WHERE name = ? AND ticket = ? RETURNING name"
    return bool(db.execute(query, (name, text)).fetchall())


def drop_abandoned(db: Transaction, now: float) -> None:
    db.execute("DELETE FROM tickets WHERE opened_at < ?", (now - _TICKET_SECONDS,))
