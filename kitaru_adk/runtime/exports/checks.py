"""Whether the rows of a file could have come from a store, so that all that reads a store can read them."""

import json
import re
from typing import Any, Final

import orjson

from kitaru_adk import values
from kitaru_adk.errors import KitaruError
from kitaru_adk.runtime.exports import shapes
from kitaru_adk.runtime.exports.archive import Invalid
from kitaru_adk.runtime.exports.shapes import Matcher, Shape
from kitaru_adk.runtime.flow import MAX_ID_LENGTH
from kitaru_adk.store import reachable
from kitaru_adk.store.records import (
    CheckpointRecord,
    CheckpointStatus,
    ExecutionRecord,
    ExecutionStatus,
    WaitRecord,
    WaitStatus,
)
from kitaru_adk.store.transfer import Contents
from kitaru_adk.values.encoding import ENVELOPE_LIMITS, MAX_DEPTH

_MAX_VALUE_BYTES, _MAX_VALUE_DEPTH = ENVELOPE_LIMITS
_KINDS: Final = ("function", "turn", "model", "tool")
_NAMES_A_BLOB: Final = re.compile(rb'\["\$(?:ref|link)"')
_NO_SEALER: Final = values.Sealer(lambda create: b"")


def check(contents: Contents) -> None:
    stored = _Values(contents.blobs)
    _check_execution(contents.execution, stored)
    depths: dict[str | None, int] = {None: 0}
    for checkpoint in contents.checkpoints:
        _require(checkpoint.slot not in depths, "two checkpoints have one id")
        _require(checkpoint.parent in depths, "a checkpoint is nested in one that does not come before it")
        depths[checkpoint.slot] = depths[checkpoint.parent] + 1
        _require(depths[checkpoint.slot] <= MAX_DEPTH, f"its checkpoints nest over {MAX_DEPTH} levels deep")
        _check_checkpoint(checkpoint, stored)
    for entry in contents.entries:
        _require(entry.slot in depths, "an entry belongs to no checkpoint")
        stored.check("an entry", entry.data, shapes.EVENT_ENTRY if entry.event_id else {})
    for wait in contents.waits:
        _check_wait(wait, stored)
    _require(not stored.unused, "it holds a value that nothing uses")


def _check_execution(execution: ExecutionRecord, stored: "_Values") -> None:
    _require(execution.status in tuple(ExecutionStatus), "its execution has an unknown status")
    stored.check("its tags", execution.tags, [str], is_listed=True)
    stored.check("its inputs", execution.inputs, {})
    stored.check("its metadata", execution.metadata, {})
    stored.check("its failure", execution.failure, shapes.FAILURE)
    stored.check("its result", execution.result, object)
    ids = [execution.exec_id, *([] if execution.source_id is None else [execution.source_id])]
    names = [*ids, execution.flow, *stored.load(execution.tags)]
    _require(all(name.strip() and name.isprintable() for name in names), "an id, name or tag is blank or unprintable")
    _require(max(map(len, ids)) <= MAX_ID_LENGTH, f"an id is longer than the limit of {MAX_ID_LENGTH} characters")
    _check_outcome("its execution", execution)


def _check_checkpoint(checkpoint: CheckpointRecord, stored: "_Values") -> None:
    what = f"checkpoint {checkpoint.name[:60]!r}"
    is_known = checkpoint.kind in _KINDS and checkpoint.status in tuple(CheckpointStatus)
    _require(is_known, f"{what} has an unknown kind or status")
    stored.check(f"the usage of {what}", checkpoint.usage, shapes.USAGE, is_listed=True)
    stored.check(f"the metadata of {what}", checkpoint.metadata, {}, is_listed=True)
    stored.check(f"the failure of {what}", checkpoint.failure, shapes.FAILURE, is_listed=True)
    stored.check(f"the inputs of {what}", checkpoint.inputs, shapes.INPUTS)
    stored.check(f"the effects of {what}", checkpoint.effects, shapes.EFFECTS)
    stored.check(f"the result of {what}", checkpoint.result, shapes.RESULTS.get(checkpoint.kind, object))
    _check_outcome(what, checkpoint)


def _check_outcome(what: str, record: ExecutionRecord | CheckpointRecord) -> None:
    _require(record.status != "completed" or record.result is not None, f"{what} completed with no result")
    _require(record.status != "failed" or record.failure is not None, f"{what} failed with no error")


def _check_wait(wait: WaitRecord, stored: "_Values") -> None:
    what = f"wait {wait.name[:60]!r}"
    _require(wait.status in tuple(WaitStatus), f"{what} has an unknown status")
    stored.check(f"the question of {what}", wait.question, shapes.QUESTION, is_listed=True)
    is_answered = wait.status == WaitStatus.ANSWERED
    _require(wait.answer is not None or not is_answered, f"{what} was answered with nothing")
    stored.check(f"the answer to {what}", wait.answer, shapes.ANSWER if is_answered else {}, is_listed=True)
    try:
        schema = json.loads(stored.load(wait.question)["schema"])
    except (ValueError, RecursionError):
        schema = False
    _require(isinstance(schema, dict | None), f"the schema of {what} is malformed")


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Invalid(otherwise)


class _Values:
    """Each blob is looked at once. A few that name each other many times could otherwise unfold without end."""

    def __init__(self, blobs: dict[str, bytes]) -> None:
        self._blobs, self._matcher = blobs, Matcher(blobs)
        self.unused = set(blobs)
        self._extents: dict[str, tuple[int, int]] = {}
        """The size of each blob with those inside it put back, and how deep they go."""
        self._listed_bytes = 0
        for address, data in blobs.items():
            self._extents[address] = self._extent(f"the value {address[:12]}", data)

    def check(self, what: str, text: str | None, shape: Shape, *, is_listed: bool = False) -> None:
        """What `is_listed` is loaded for all rows at once, so it shares one limit."""
        if text is None:
            return
        size, _ = self._extent(what, text.encode())
        self._listed_bytes += size if is_listed else 0
        _require(self._listed_bytes <= _MAX_VALUE_BYTES, "its metadata, errors and waits are too large to load")
        _require(self._matcher.fits(orjson.loads(text), shape), f"{what} has the wrong shape")

    def load(self, text: str) -> Any:
        try:
            return values.decode(text, self._blobs.__getitem__, _NO_SEALER, values.View.JSON)
        except KitaruError:
            raise Invalid("a value is malformed") from None

    def _extent(self, what: str, data: bytes) -> tuple[int, int]:
        inside: list[str] = []

        def note(address: str) -> bytes:
            inside.append(address)
            return b"{}"

        try:
            plain = orjson.dumps(orjson.loads(data))  # spacing and escapes could hide a tag
            values.decode(plain, note, _NO_SEALER, values.View.JSON)
        except (ValueError, TypeError, OSError, KitaruError):
            raise Invalid(f"{what} is malformed") from None
        _require(b'["$sealed"' not in plain, f"{what} holds a sealed secret")
        named = reachable.references_in(data)
        _require(len(named) == len(_NAMES_A_BLOB.findall(plain)), f"{what} has a malformed reference")
        _require(all(address in self._extents for address in named), f"{what} names a value that is missing")
        self.unused.difference_update(named)
        size = len(data) + sum(self._extents[address][0] for address in inside)
        depth = 1 + max((self._extents[address][1] for address in inside), default=0)
        _require(size <= _MAX_VALUE_BYTES and depth <= _MAX_VALUE_DEPTH, f"{what} is past the limits of a value")
        return size, depth
