"""The control: sending the recorded requests again, to see how much the old agent differs from itself.

The old code may be gone, and it is not needed. As long as each new answer agrees with the recorded one, the next
recorded request is the very one that the old agent would have made.
"""

import json
from typing import Any

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types

from kitaru_adk import values
from kitaru_adk.adk.calls.other_model import model_named
from kitaru_adk.adk.serialization import json_form
from kitaru_adk.backtests.cases import Comparer, Outcome
from kitaru_adk.backtests.runs import Run, family, lines_of
from kitaru_adk.client import conversations
from kitaru_adk.store import Store
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus, ExecutionRecord


async def resend(
    store: Store, source: ExecutionRecord, models: dict[str, object], comparer: Comparer
) -> Outcome | None:
    """How the new answers compare. None if the source kept no request, as under `runner_call`."""
    calls = [call for member in family(store, source) for call in store.executions.checkpoints(member.number)]
    answered = [call for call in calls if call.kind == "model" and call.status == CheckpointStatus.COMPLETED]
    outcome = None
    for call in (call for call in answered if not call.is_denied):
        if (request := _request(store, call)) is None:
            return None
        model = models.get(request.model or "") or model_named(request.model or "")
        assert isinstance(model, BaseLlm)
        responses = [response async for response in model.generate_content_async(request)]
        found, _ = comparer.compare(_as_run(store.load(call.result)), _as_run(responses))
        if found is Outcome.NEW_CALLS:
            return found
        outcome = found if outcome in (None, Outcome.SAME) else outcome
    return outcome


def _request(store: Store, call: CheckpointRecord) -> LlmRequest | None:
    inputs: dict[str, Any] = store.load(call.inputs)
    if "contents" not in inputs:
        return None
    settings = inputs["generation settings"] | {"system_instruction": inputs["instruction"], "tools": inputs["tools"]}
    config = types.GenerateContentConfig.model_validate_json(json.dumps(json_form(settings)))
    config.response_schema = inputs["response schema"]
    contents = (json.dumps(json_form(content)) for content in store.load_chain(inputs["contents"]))
    return LlmRequest(
        model=inputs["model"],
        contents=list(map(types.Content.model_validate_json, contents)),
        config=config,
        previous_interaction_id=inputs.get("previous interaction"),
    )


def _as_run(responses: list[LlmResponse]) -> Run:
    whole = (conversations.of_response(values.as_json(each)) for each in responses if not each.partial)
    return Run(turns=[[line for message in whole for line in lines_of(message)]])
