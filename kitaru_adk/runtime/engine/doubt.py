"""Asking a person about a call that may already have taken effect."""

from typing import Any, Final

from kitaru_adk.runtime.engine.call import Call, Given
from kitaru_adk.runtime.engine.scope import Scope
from kitaru_adk.runtime.engine.waits import Question
from kitaru_adk.runtime.sync_async import IOMode
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus

_ANSWER_SCHEMA: Final[dict[str, Any]] = {
    "type": "object",
    "properties": {"action": {"enum": ["retry", "use"]}, "result": {}},
    "required": ["action"],
    "additionalProperties": False,
    "if": {"properties": {"action": {"const": "use"}}},
    "then": {"required": ["result"]},
    "else": {"not": {"required": ["result"]}},
}


async def ask(scope: Scope, call: Call, record: CheckpointRecord, io: IOMode) -> Given | None:
    """The result that they say to use, or None if they say to run it again. Parks until they answer."""
    past = "started and has no result" if record.attempts else "was started by the source of this replay"
    question = Question(
        name=call.name,
        text=f"The {call.label} {past}, so it may already have taken effect. "
        'Answer {"action": "retry"} to run it again, or {"action": "use", "result": ...} to supply its result.',
        json_schema=_ANSWER_SCHEMA,
        metadata={
            "checkpoint_id": record.slot,
            "idempotency_key": scope.history.idempotency_key(record),
            "arguments": call.arguments if call.keeps_inputs else {},
        },
        parse=lambda answer: (
            answer | ({"result": call.check_substitute(answer["result"])} if "result" in answer else {})
        ),
        about=f"doubt {record.slot} {record.attempts}",
    )
    record.status = CheckpointStatus.IN_DOUBT
    scope.journal.put(record)
    answer = await scope.ask_or_park(question, io)
    return Given(answer.value["result"], "result supplied by a person") if answer.value["action"] == "use" else None
