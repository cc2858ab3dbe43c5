"""The books of the rate limits: who has started, who is running, and who waits, in order of arrival.

A start is a row of `tallies`. A call that waits, or that runs under `concurrent`, has a row in `places`. Waiters may
start side by side, but none takes what one ahead of it needs. No operation reads more than the front of one queue, so
its cost does not grow with a backlog.
"""

import collections
from dataclasses import dataclass, field
from typing import Final, NamedTuple, Protocol

from kitaru_adk.store import executions
from kitaru_adk.store.attempts import admit
from kitaru_adk.store.database import Database, Transaction, marks
from kitaru_adk.store.governance import approvals
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus, Lease

GRACE_SECONDS: Final = 5.0
"""How long a place is kept free for a waiter whose turn has come. If it comes later, it is first in line again."""
RECHECK_SECONDS: Final = 10.0
"""How soon a parked waiter at the front looks whether the owner of a running call has died."""
_FRONT: Final = 64
_SWEEP: Final = 2000
_ONE_ROW: Final = "execution = ? AND slot = ?"


class Limit(Protocol):
    """What the store needs of a `RateLimit`."""

    @property
    def name(self) -> str: ...
    @property
    def calls(self) -> int | None: ...
    @property
    def tokens(self) -> int | None: ...
    @property
    def per(self) -> float: ...
    @property
    def concurrent(self) -> int | None: ...


@dataclass(kw_only=True)
class Applicant:
    """One try at a call that wants to start."""

    limit: Limit
    lease: Lease
    slot: str
    key: str
    """Names its tally."""
    tokens: int
    """The least that it is expected to use."""
    allowance: float
    """It starts within this many seconds of being let in, and counts as starting at their end until it says when."""
    is_retry: bool
    """It has waited its turn once, and so goes first."""
    has_place: bool = False
    """It, or a call around it, is already running, so only the window can hold it back."""


@dataclass(frozen=True)
class Standing:
    """Where an applicant stands after one look at the books."""

    may_start: bool
    number: int = 0
    """Its place in the order of arrival."""
    seconds: float = 0.0
    """Until the window has room for it."""
    rounds: int = 0
    """How many times the running calls must end before it can run too."""
    called_up: list[int] = field(default_factory=list)
    """The parked executions whose turn will come sooner than they were told. Pass each to `wake`."""


class _Waiter(NamedTuple):
    execution: int
    slot: str
    epoch: int
    number: int
    tokens: float
    due_at: float | None
    """When its execution is to wake, if it parks."""
    called_at: float | None
    """Since when it could have started."""


def apply(database: Database, applicant: Applicant) -> Standing:
    """Count the applicant's start if its turn has come. Otherwise keep its place in the queue, or give it one."""

    def apply(db: Transaction) -> Standing:
        admit(db, applicant.lease)
        return _Books(database, db, applicant.limit).apply(applicant)

    return database.write(apply, routine=True)


def settle(database: Database, applicant: Applicant, started_at: float | None, tokens: int | None) -> list[int]:
    """Give a place up, and correct its tally: a call that never started counts for nothing. Returns the `called_up`."""
    lease = applicant.lease

    def settle(db: Transaction) -> list[int]:
        books = _Books(database, db, applicant.limit)
        db.execute(f"DELETE FROM places WHERE {_ONE_ROW} AND epoch = ?", (lease.number, applicant.slot, lease.epoch))
        if started_at is None:
            approvals.untally(db, applicant.key)
        elif books.has_window:
            books.tally(applicant.key, started_at, tokens or 0)
        if not (front := books.front()):
            return []
        books.read_window(but_for="")
        return books.call_up(front, books.forecast(front))

    return database.write(settle, routine=True)


def awaited_by(database: Database, number: int) -> list[str]:
    """The names of the limits under which an execution's calls wait for their turn."""
    query = "SELECT DISTINCT name FROM places WHERE execution = ? AND state <> 'running' ORDER BY name"
    return [name for (name,) in database.read(lambda db: db.execute(query, (number,)).fetchall())]


def wake(database: Database, number: int) -> ExecutionRecord | None:
    """Bring a parked execution's wake time forward to its turn. One that is yet to park reads it in `waits.leave`."""

    def wake(db: Transaction) -> ExecutionRecord | None:
        executions.hold(db, number)
        (due_at,) = db.execute(
            "SELECT min(due_at) FROM places WHERE execution = ? AND state = 'queued'", (number,)
        ).fetchone()
        query = "UPDATE executions SET wake_at = ? WHERE number = ? AND status = ? AND wake_at > ? RETURNING number"
        if due_at is None or not db.execute(query, (due_at, number, ExecutionStatus.WAITING, due_at)).fetchall():
            return None
        return executions.select(db, "WHERE number = ?", number)[0]

    return database.write(wake, routine=True)


class _Books:
    """One limit's rows, inside one transaction that holds them."""

    def __init__(self, database: Database, db: Transaction, limit: Limit) -> None:
        self._database = database
        self._db = db
        self._limit = limit
        self._but_for = ""
        self._bucket = f"rate limit {limit.name}"
        db.hold(f"bucket {self._bucket}")
        self._now = database.now()
        self._count = 0
        self._total = 0.0
        self._owners: dict[int, ExecutionRecord] = {}
        self.has_window = limit.calls is not None or limit.tokens is not None

    def read_window(self, *, but_for: str) -> None:
        self._but_for = but_for
        if self.has_window:
            since = self._now - self._limit.per
            self._count, self._total = approvals.tallied(self._db, self._bucket, since, but_for=but_for)

    def tally(self, key: str, started_at: float, tokens: float) -> None:
        expired = self._now - self._limit.per
        self._db.execute("DELETE FROM tallies WHERE bucket = ? AND counted_at <= ?", (self._bucket, expired))
        self._db.execute(
            "INSERT INTO tallies (call_key, bucket, counted_at, amount) VALUES (?, ?, ?, ?) "
            "ON CONFLICT (call_key, bucket) DO UPDATE SET counted_at = excluded.counted_at, amount = excluded.amount",
            (key, self._bucket, started_at, float(tokens)),
        )

    def apply(self, applicant: Applicant) -> Standing:
        self.read_window(but_for=applicant.key)
        lease = applicant.lease
        usual = self._total / self._count if self._count else 0.0
        tokens = max(float(applicant.tokens), usual)
        own = _Waiter(lease.number, applicant.slot, lease.epoch, self._number_of(applicant), tokens, None, None)
        if applicant.has_place:
            seconds = self._openings([own])[0] - self._now
            if seconds <= 0 and self.has_window:
                self.tally(applicant.key, self._now + applicant.allowance, tokens)
            return Standing(seconds <= 0, own.number, seconds)

        others = [waiter for waiter in self.front() if waiter[:2] != own[:2]]
        front = sorted([*others, own], key=lambda waiter: waiter.number)
        forecast = self.forecast(front)
        index = front.index(own)
        seconds, rounds = forecast.pop(index)
        if index >= _FRONT:
            unseen = own.number - others[-1].number - 1
            seconds += unseen * self._seconds_for(tokens)
            rounds += unseen // self._limit.concurrent if self._limit.concurrent else 0
        may_start = index < _FRONT and seconds <= 0 and not rounds
        if may_start and self.has_window:
            self.tally(applicant.key, self._now + applicant.allowance, tokens)
        if not may_start:
            self._put(own, "queued", self._now + max(seconds, rounds * RECHECK_SECONDS, 0.1))
        elif self._limit.concurrent is not None:
            self._put(own, "running", None)
        else:
            self._db.execute(f"DELETE FROM places WHERE {_ONE_ROW}", own[:2])
        return Standing(may_start, own.number, seconds, rounds, self.call_up(others, forecast))

    def front(self) -> list[_Waiter]:
        """The first waiters, once those that have ended, died or missed their turn are out of the way."""
        db, name = self._db, self._limit.name
        query = (
            f"SELECT {', '.join(_Waiter._fields)} FROM places WHERE name = ? AND state = 'queued' "
            f"ORDER BY number LIMIT {_FRONT}"
        )
        while True:
            front = [_Waiter(*row) for row in db.execute(query, (name,)).fetchall()]
            self._read_owners({waiter.execution for waiter in front})
            if ended := next((waiter for waiter in front if self._has_ended(waiter)), None):
                db.execute(
                    "DELETE FROM places WHERE name = ? AND state = 'queued' AND number BETWEEN ? AND ? AND NOT EXISTS "
                    "(SELECT 1 FROM executions WHERE executions.number = places.execution "
                    "AND status IN ('queued', 'running', 'waiting'))",
                    (name, ended.number, ended.number + _SWEEP),
                )
            elif absent := sorted({waiter.execution for waiter in front if self._is_absent(waiter)}):
                update = "UPDATE places SET state = 'absent' WHERE name = ? AND state = 'queued' AND execution = ?"
                for execution in absent:
                    db.execute(update, (name, execution))
            else:
                return front
            self._owners.clear()

    def forecast(self, front: list[_Waiter]) -> list[tuple[float, int]]:
        """For each waiter, the `seconds` and the `rounds` of its `Standing`."""
        concurrent = self._limit.concurrent
        openings = enumerate(self._openings(front), self._running() if concurrent else 0)
        return [(opening - self._now, ahead // concurrent if concurrent else 0) for ahead, opening in openings]

    def call_up(self, front: list[_Waiter], forecast: list[tuple[float, int]]) -> list[int]:
        """Note whose turn has come, and who is to wake sooner. Returns the executions that must be told."""
        called_up = set()
        for waiter, (seconds, rounds) in zip(front, forecast, strict=True):
            assert waiter.due_at is not None
            due_at = self._now + max(seconds, RECHECK_SECONDS if rounds else 0.0)
            is_sooner = rounds <= 1 and due_at < waiter.due_at - 0.1
            called_at = (waiter.called_at or self._now) if seconds <= 0 and not rounds else None
            if is_sooner or called_at != waiter.called_at:
                self._db.execute(
                    f"UPDATE places SET due_at = ?, called_at = ? WHERE {_ONE_ROW}",
                    (due_at if is_sooner else waiter.due_at, called_at, *waiter[:2]),
                )
            if is_sooner:
                called_up.add(waiter.execution)
        return sorted(called_up)

    def _openings(self, front: list[_Waiter]) -> list[float]:
        """When the window has room for each, if those ahead of it start as soon as they can."""
        limit, count, total = self._limit, self._count, self._total
        if not self._is_over(count + len(front), total + sum(waiter.tokens for waiter in front)):
            return [self._now] * len(front)
        needed = count if limit.calls is None or limit.tokens is not None else count + len(front) - limit.calls
        query = (
            "SELECT counted_at, amount FROM tallies WHERE bucket = ? AND counted_at > ? AND call_key != ? "
            "ORDER BY counted_at LIMIT ?"
        )
        oldest = self._db.execute(query, (self._bucket, self._now - limit.per, self._but_for, needed)).fetchall()
        starts = collections.deque(oldest)
        opening, openings = self._now, []
        for waiter in front:
            count += 1
            total += waiter.tokens
            while starts and self._is_over(count, total):  # with no start left, even one over `tokens` may go
                started_at, tokens = starts.popleft()
                opening = max(opening, started_at + limit.per)
                count -= 1
                total -= tokens
            starts.append((opening, waiter.tokens))
            openings.append(opening)
        return openings

    def _is_over(self, count: int, total: float) -> bool:
        calls, tokens = self._limit.calls, self._limit.tokens
        return (calls is not None and count > calls) or (tokens is not None and total > tokens)

    def _seconds_for(self, tokens: float) -> float:
        """The share of the window that one call takes up."""
        limit = self._limit
        return limit.per * max(1 / limit.calls if limit.calls else 0.0, tokens / limit.tokens if limit.tokens else 0.0)

    def _running(self) -> int:
        """How many calls are running. Those of dead owners lose their places here."""
        name = self._limit.name
        query = "SELECT execution, epoch, count(*) FROM places WHERE name = ? AND state = 'running' GROUP BY 1, 2"
        attempts = self._db.execute(query, (name,)).fetchall()
        self._read_owners({execution for execution, _, _ in attempts})
        running = 0
        for execution, epoch, count in attempts:
            owner = self._owners.get(execution)
            if owner is not None and owner.epoch == epoch and executions.has_live_owner(self._database, owner):
                running += count
            else:
                delete = "DELETE FROM places WHERE name = ? AND state = 'running' AND execution = ? AND epoch = ?"
                self._db.execute(delete, (name, execution, epoch))
        return running

    def _read_owners(self, numbers: set[int]) -> None:
        if unread := sorted(numbers - self._owners.keys()):
            found = executions.select(self._db, f"WHERE number IN ({marks(unread)})", *unread)
            self._owners.update((execution.number, execution) for execution in found)

    def _has_ended(self, waiter: _Waiter) -> bool:
        owner = self._owners.get(waiter.execution)
        return owner is None or ExecutionStatus(owner.status).is_finished

    def _is_absent(self, waiter: _Waiter) -> bool:
        owner = self._owners[waiter.execution]
        if owner.status == ExecutionStatus.RUNNING and not executions.has_live_owner(self._database, owner):
            return True
        if owner.wake_at is not None and self._now > owner.wake_at + GRACE_SECONDS:  # no one has continued it
            return True
        return waiter.called_at is not None and self._now > waiter.called_at + GRACE_SECONDS

    def _number_of(self, applicant: Applicant) -> int:
        new = "min(number) - 1" if applicant.is_retry else "max(number) + 1"
        query = (
            f"SELECT coalesce((SELECT number FROM places WHERE {_ONE_ROW} AND name = ?), "
            f"(SELECT {new} FROM places WHERE name = ?), 1)"
        )
        name = self._limit.name
        return int(self._db.execute(query, (applicant.lease.number, applicant.slot, name, name)).fetchone()[0])

    def _put(self, waiter: _Waiter, state: str, due_at: float | None) -> None:
        columns = ("name", "state", *_Waiter._fields)
        updates = ", ".join(f"{column} = excluded.{column}" for column in columns)
        self._db.execute(
            f"INSERT INTO places ({', '.join(columns)}) VALUES ({marks(columns)}) "
            f"ON CONFLICT (execution, slot) DO UPDATE SET {updates}",
            (self._limit.name, state, *waiter._replace(due_at=due_at)),
        )
