"""A session's turns as a chat: what was said, each tool call with its result, and who answered what."""

import collections
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final, Literal

from kitaru_adk.client.conversations import Message, Part, Turn
from kitaru_adk.dashboard import questions
from kitaru_adk.dashboard.questions import Question
from kitaru_adk.runtime import Calls, Checkpoint, Usage
from kitaru_adk.store import Store, search
from kitaru_adk.store.records import CheckpointRecord, ExecutionRecord, WaitRecord, WaitStatus

_TURNS_ON_A_PAGE: Final = 20
_MOST_LINES: Final = 200


@dataclass(frozen=True, kw_only=True)
class Line:
    """One thing in a chat: a part of a message, or a question to a person."""

    kind: Literal["part", "call", "question", "finish"]
    at: float
    message: Message | None = None
    part: Part | None = None
    result: Part | None = None
    """The last answer that a call got, be it in a later turn."""
    question: Question | None = None


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """One turn of a chat."""

    execution: ExecutionRecord
    checkpoint: Checkpoint
    spent: Usage
    reused: Usage
    lines: list[Line]
    left_out: int
    """How many earlier lines the turn has."""
    finish_reason: str | None


@dataclass(frozen=True)
class Chat:
    exchanges: list[Exchange]
    """Oldest first."""
    sessions: list[tuple[str | None, ...]]
    """The app, the user and the id of each session that the turns are in."""
    spent: Usage
    reused: Usage
    earlier: int | None
    """What to pass as `before` for the page before this one."""


def of_session(store: Store, app: str, user: str, session: str, before: int | None) -> Chat:
    """Replays are left out: what they said was not said to this user."""
    found = search.turns_of_session(store.database, app, user, session, before=before, limit=_TURNS_ON_A_PAGE + 1)
    return _Reader(store).chat(found)


def of_execution(store: Store, execution: ExecutionRecord, before: int | None) -> Chat:
    turns = (record for record in reversed(store.executions.checkpoints(execution.number)) if record.kind == "turn")
    return _Reader(store).chat([(r.position, execution, r) for r in turns if before is None or r.position < before])


class _Reader:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._calls: dict[int, Calls] = {}
        self._waits = functools.cache(store.executions.waits)

    def chat(self, newest_first: list[tuple[int, ExecutionRecord, CheckpointRecord]]) -> Chat:
        shown = newest_first[:_TURNS_ON_A_PAGE]
        turns = [Turn(self._store, execution, record) for _, execution, record in reversed(shown)]
        results = _results(turns)
        exchanges = [self._exchange(turn, results) for turn in turns]
        outer = [exchange for exchange, turn in zip(exchanges, turns, strict=True) if not self._is_inside(turn, turns)]
        named = (turn.record for turn in turns if turn.record.session_id is not None)
        return Chat(
            exchanges=exchanges,
            sessions=list(dict.fromkeys((record.app_name, record.user_id, record.session_id) for record in named)),
            spent=Usage.total(exchange.spent for exchange in outer),
            reused=Usage.total(exchange.reused for exchange in outer),
            earlier=shown[-1][0] if len(newest_first) > len(shown) else None,
        )

    def _calls_of(self, execution: ExecutionRecord) -> Calls:
        if execution.number not in self._calls:
            self._calls[execution.number] = Calls(self._store, execution)
        return self._calls[execution.number]

    def _is_inside(self, turn: Turn, others: list[Turn]) -> bool:
        """Whether one of the others has run it, and so counts its tokens."""
        slot = turn.record.parent
        parents = {record.slot: record.parent for record in self._calls_of(turn.execution).records} if slot else {}
        shown = {other.record.slot for other in others if other.execution.number == turn.execution.number}
        while slot is not None and slot not in shown:
            slot = parents.get(slot)
        return slot is not None

    def _exchange(self, turn: Turn, results: dict[int, Part]) -> Exchange:
        lines = list(self._said(turn, results))
        for wait in self._waits_after(turn)[-_MOST_LINES:]:
            asked = Line(
                kind="question", at=wait.opened_at, question=questions.of_wait(self._store, turn.execution, wait)
            )
            lines.insert(sum(line.at <= asked.at for line in lines), asked)
        calls = self._calls_of(turn.execution)
        return Exchange(
            execution=turn.execution,
            checkpoint=calls.view(turn.record),
            spent=calls.meter.of(turn.record, reused=False) or Usage(),
            reused=calls.meter.of(turn.record, reused=True) or Usage(),
            lines=lines[-_MOST_LINES:],
            left_out=max(len(lines) - _MOST_LINES, 0),
            finish_reason=next((said.finish_reason for said in reversed(turn.messages) if said.finish_reason), None),
        )

    def _said(self, turn: Turn, results: dict[int, Part]) -> Iterator[Line]:
        """A result is shown with its call. A handoff is shown as its question, where the flow asked one."""
        shows_handoffs = not any(not wait.timer for wait in self._waits(turn.execution.number))
        for message in turn.messages:
            at = message.at or turn.record.started_at
            for part in message.parts:
                if part.is_handoff and not shows_handoffs:
                    continue
                if part.kind == "call":
                    yield Line(kind="call", at=at, message=message, part=part, result=results.get(id(part)))
                elif id(part) not in results:
                    yield Line(kind="part", at=at, message=message, part=part)
            if message.finish_reason not in (None, "STOP"):
                yield Line(kind="finish", at=at, message=message)

    def _waits_after(self, turn: Turn) -> list[WaitRecord]:
        """The questions that its execution asked between the start of this turn and that of the next."""
        start, records = turn.record.started_at, self._calls_of(turn.execution).records
        end = min((r.started_at for r in records if r.kind == "turn" and r.started_at > start), default=math.inf)
        waits = self._waits(turn.execution.number)
        return [w for w in waits if start <= w.opened_at < end and not w.timer and w.status != WaitStatus.WITHDRAWN]


def _results(turns: list[Turn]) -> dict[int, Part]:
    """By the identity of a call's part, its last result. The results that found their call are keys too."""
    calls: dict[Any, collections.deque[Part]] = collections.defaultdict(collections.deque)
    results: dict[int, Part] = {}
    for part in (part for turn in turns for message in turn.messages for part in message.parts):
        alike = calls[part.name, part.call_id]
        if part.kind == "call":
            if alike and id(alike[0]) in results:  # some models use an id again
                alike.clear()
            alike.append(part)
        elif part.kind == "result" and alike:
            results[id(alike.popleft() if len(alike) > 1 else alike[0])] = results[id(part)] = part
    return results
