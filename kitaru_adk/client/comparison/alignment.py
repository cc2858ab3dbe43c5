"""Pairing the checkpoints of two executions, by what they hold and where they stand."""

import collections
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Final, TypeAlias

from kitaru_adk.runtime import History
from kitaru_adk.store.records import CheckpointRecord

Pair: TypeAlias = tuple[CheckpointRecord | None, CheckpointRecord | None]

_LIKENESSES: Final[list[Callable[[CheckpointRecord, str | None], Hashable]]] = [
    lambda call, after: (call.key, call.slot),
    lambda call, after: call.key,
    lambda call, after: (call.signature, call.branch),
    lambda call, after: (call.kind, call.name, after),
    lambda call, after: (call.kind, call.name),
]
"""What two calls must share to be a pair, from the surest down. `after` names the last pair before the call."""


def aligned(a: History, b: History) -> Iterator[tuple[int, Pair]]:
    """Each pair with its depth, and after it those nested in it."""

    def below(pair: Pair) -> list[Pair]:
        mine, theirs = pair
        return _siblings(a.children[mine.slot] if mine else [], b.children[theirs.slot] if theirs else [])

    waiting = [(0, pair) for pair in reversed(_siblings(a.children[None], b.children[None]))]
    while waiting:
        depth, pair = waiting.pop()
        yield depth, pair
        waiting += [(depth + 1, nested) for nested in reversed(below(pair))]


def _siblings(a: Sequence[CheckpointRecord], b: Sequence[CheckpointRecord]) -> list[Pair]:
    """In A's order. What only B has stands before the next call that both have."""
    partners = _partners(a, b) if a and b else {}
    leading: dict[str, list[CheckpointRecord]] = {}
    unpaired: list[CheckpointRecord] = []
    for call in b:
        unpaired.append(call)
        if call.slot in partners:
            leading[partners[call.slot]], unpaired = unpaired, []
    pairs: list[Pair] = []
    for call in a:
        run = leading.get(call.slot, [])
        pairs += [*((None, extra) for extra in run[:-1]), (call, run[-1] if run else None)]
    return [*pairs, *((None, extra) for extra in unpaired)]


def _partners(a: Sequence[CheckpointRecord], b: Sequence[CheckpointRecord]) -> dict[str, str]:
    """From slots of B to slots of A."""
    partners: dict[str, str] = {}
    for likeness in _LIKENESSES:
        free: dict[Hashable, collections.deque[str]] = collections.defaultdict(collections.deque)
        for call, after in _unpaired(a, {slot: slot for slot in partners.values()}):
            free[likeness(call, after)].append(call.slot)
        for call, after in list(_unpaired(b, partners)):
            if alike := free.get(likeness(call, after)):
                partners[call.slot] = alike.popleft()
    return partners


def _unpaired(
    calls: Sequence[CheckpointRecord], pairs: dict[str, str]
) -> Iterator[tuple[CheckpointRecord, str | None]]:
    after = None
    for call in calls:
        if call.slot in pairs:
            after = pairs[call.slot]
        else:
            yield call, after
