"""Jobs that one process at a time may do, such as deleting from the store or sending a channel's messages."""

from kitaru_adk.store.database import Database, Transaction


def is_open_to(db: Transaction, database: Database, name: str, holder: str, *, patience: float) -> bool:
    """Whether nobody else has the duty, or one who has died or has not signed for `patience` seconds."""
    db.hold(f"duty {name}")
    row = db.execute("SELECT holder, owner, signed_at FROM duties WHERE name = ?", (name,)).fetchone()
    return row is None or row[0] == holder or database.now() - row[2] > patience or database.is_dead(row[1])


def is_held_by(db: Transaction, name: str, holder: str) -> bool:
    """Whether this holder still has the duty. If so, it keeps it until the commit."""
    db.hold(f"duty {name}")
    return db.execute("SELECT 1 FROM duties WHERE name = ? AND holder = ?", (name, holder)).fetchone() is not None


def sign(db: Transaction, database: Database, name: str, holder: str) -> None:
    """Take the duty for this process, or show that it is still at it. `holder` is a name that no other taker has."""
    db.execute(
        "INSERT INTO duties (name, holder, owner, signed_at) VALUES (?, ?, ?, ?) ON CONFLICT (name) DO UPDATE "
        "SET holder = excluded.holder, owner = excluded.owner, signed_at = excluded.signed_at",
        (name, holder, database.owner, database.now()),
    )


def resign(db: Transaction, name: str, holder: str) -> bool:
    """Give the duty up. False if another has taken it over."""
    db.hold(f"duty {name}")
    return bool(db.execute("DELETE FROM duties WHERE name = ? AND holder = ? RETURNING 1", (name, holder)).fetchall())
