"""Whether the rows of a file could have come from a store, so that all that reads a store can read them."""

import json
import re
from typing import Any, Final

import orjson

from kitaru_adk import values
from kitaru_adk.client.exports import shapes
from kitaru_adk.client.exports.archive import VALUE_FIELDS, Invalid
from kitaru_adk.client.exports.shapes import Matcher, Shape
from kitaru_adk.errors import KitaruError
from kitaru_adk.runtime import MAX_ID_LENGTH
from kitaru_adk.store import reachable
from kitaru_adk.store.records import (
    CheckpointRecord,
    CheckpointStatus,
    ExecutionRecord,
    ExecutionStatus,
    MessageRecord,
    MessageStatus,
    WaitRecord,
    WaitStatus,
    searchable,
)
from kitaru_adk.store.transfer import Contents
from kitaru_adk.values import limits
from kitaru_adk.values.limits import ENVELOPE, MAX_BYTES, MAX_DEPTH, Extent

_RESULT: Final = Extent(MAX_BYTES, MAX_DEPTH + 1)  # what stands in for a credential may be a level deeper than it
_TOO_LARGE: Final = f"is past the limits of a value, {MAX_BYTES // 2**20} MiB and {MAX_DEPTH} levels"
_KINDS: Final = ("function", "turn", "model", "tool", "flow")
_NAMES_A_BLOB: Final = re.compile(rb'\["\$(?:ref|link)"')
_HOLDS_A_BLOB: Final = re.compile(rb'\["\$ref","([0-9a-f]{64})"\]')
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
    for message in contents.messages:
        _check_message(message, stored)
    for record in (contents.execution, *contents.checkpoints, *contents.entries, *contents.waits):
        for name in VALUE_FIELDS[type(record)]:
            if (text := getattr(record, name)) not in stored.checked:  # a field that has no shape of its own
                stored.check(f"the {name} of a row", text, object)
    _require(not stored.unused, "it holds a value that nothing uses")


def _check_execution(execution: ExecutionRecord, stored: "_Values") -> None:
    _require(execution.status in tuple(ExecutionStatus), "its execution has an unknown status")
    stored.check("its tags", execution.tags, [str], is_listed=True)
    stored.check("its inputs", execution.inputs, {})
    stored.check("its metadata", execution.metadata, {})
    stored.check("its failure", execution.failure, shapes.FAILURE)
    stored.check("its result", execution.result, object, limit=_RESULT)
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
    shape, limit = shapes.RESULTS.get(checkpoint.kind, object), ENVELOPE if checkpoint.kind == "turn" else _RESULT
    stored.check(f"the result of {what}", checkpoint.result, shape, limit=limit)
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


def _check_message(message: MessageRecord, stored: "_Values") -> None:
    what = f"message {message.name[:60]!r}"
    _require(message.status in tuple(MessageStatus), f"{what} has an unknown status")
    _require(message.key is None or message.key == searchable(message.key), f"{what} has an unfit key")
    stored.check(f"the value of {what}", message.value, shapes.ANSWER)
    stored.check(f"the rejection of {what}", message.rejection, str, is_listed=True)


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Invalid(otherwise)


class _Values:
    """Each blob is looked at once. A few that name each other many times could otherwise unfold without end."""

    def __init__(self, blobs: dict[str, bytes]) -> None:
        self._blobs = blobs
        self.unused = set(blobs)
        self.checked: set[str] = set()
        self._extents: dict[str, Extent] = {}
        self._lengths: dict[str, int] = {}
        """Of each blob's text with those inside it put back, which spacing could make far more than its size."""
        self._listed_bytes = 0
        for address, data in blobs.items():
            what = f"the value {address[:12]}"
            tree = _parsed(what, data, ENVELOPE)
            _require(type(tree) is not list or tree[:1] != ["$ref"], f"{what} is only a reference to another")
            self._extents[address], self._lengths[address] = self._measure(what, data, tree, ENVELOPE)
        self._matcher = Matcher(blobs)

    def check(
        self, what: str, text: str | None, shape: Shape, *, limit: Extent = ENVELOPE, is_listed: bool = False
    ) -> None:
        """What `is_listed` is loaded for all rows at once, so it shares one limit."""
        if text is None:
            return
        tree = _parsed(what, data := text.encode(), limit)
        extent, length = self._measure(what, data, tree, limit)
        self._listed_bytes += max(extent.size, length) if is_listed else 0
        _require(self._listed_bytes <= ENVELOPE.size, "its metadata, errors and waits are too large to load")
        _require(self._matcher.fits(tree, shape), f"{what} has the wrong shape")
        self.checked.add(text)

    def load(self, text: str) -> Any:
        try:
            return values.decode(text, self._blobs.__getitem__, _NO_SEALER, values.View.JSON)
        except KitaruError:
            raise Invalid("a value is malformed") from None

    def _measure(self, what: str, data: bytes, tree: Any, limit: Extent) -> tuple[Extent, int]:
        try:
            plain = orjson.dumps(tree)  # spacing and escapes could hide a tag
        except orjson.JSONEncodeError:
            raise Invalid(f"{what} is nested over {MAX_DEPTH} levels deep") from None
        _require(b'["$sealed"' not in plain, f"{what} holds a sealed secret")
        named = reachable.references_in(data)
        is_plain = named == reachable.references_in(plain) and len(named) == len(_NAMES_A_BLOB.findall(plain))
        _require(is_plain, f"{what} has a malformed reference")
        _require(all(address in self._extents for address in named), f"{what} names a value that is missing")
        self.unused.difference_update(named)
        extent = limits.extent(tree, self._extents)
        length = len(data) + sum(self._lengths[address.decode()] for address in _HOLDS_A_BLOB.findall(data))
        _require(extent.is_within(limit) and length <= ENVELOPE.size, f"{what} {_TOO_LARGE}")
        return extent, length


def _parsed(what: str, data: bytes, limit: Extent) -> Any:
    """A value that decodes, but for the blobs that it names."""
    _require(not limits.opens_more_than(data, limit.size // limits.BRACKET_BYTES), f"{what} {_TOO_LARGE}")
    try:
        values.decode(data, lambda address: b"{}", _NO_SEALER, values.View.JSON)
    except KitaruError:
        raise Invalid(f"{what} is malformed") from None
    return orjson.loads(data)
