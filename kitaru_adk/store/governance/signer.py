"""What only a signer keeps: which OS user each run belongs to, and its latest replies."""

from kitaru_adk.store.database import Transaction


def claim_run(db: Transaction, run_id: str, user: str) -> str:
    """The run's owner, who is the first to claim it."""
    db.execute("INSERT INTO run_owners VALUES (?, ?) ON CONFLICT (run_id) DO NOTHING", (run_id, user))
    return str(db.execute("SELECT owner FROM run_owners WHERE run_id = ?", (run_id,)).fetchone()[0])


def reply_to(db: Transaction, request: str) -> str | None:
    db.hold(f"request {request}")  # a client that gave up on its first copy sends a second
    row = db.execute("SELECT reply FROM replies WHERE request = ?", (request,)).fetchone()
    return None if row is None else str(row[0])


def keep_reply(db: Transaction, request: str, reply: str, now: float, *, forget_before: float) -> None:
    db.execute("DELETE FROM replies WHERE sent_at < ?", (forget_before,))
    db.execute("INSERT INTO replies VALUES (?, ?, ?)", (request, reply, now))
