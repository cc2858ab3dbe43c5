import pytest

import kitaru_adk
from kitaru_adk import ADKHandoffRequest, ADKRunRequest, KitaruADKRunner, KitaruContextError, KitaruUsageError
from tests.adk.handoffs.desk import IDS, agent, desk, outputs, runner_of

BUILDERS = {
    "tool_confirmation": (kitaru_adk.build_tool_confirmation_request, True),
    "credential_request": (kitaru_adk.build_credential_request, "key"),
    "human_input": (kitaru_adk.build_human_input_request, "Oslo"),
}


def handoff(kind, request_id="request"):
    return ADKHandoffRequest(kind=kind, function_call_id="call", request_function_call_id=request_id)


def test_a_confirmation_is_answered_outside_a_flow():
    runner = KitaruADKRunner(runner_of(agent()))
    asked = runner.run_sync(ADKRunRequest(**IDS, message="Hello"))
    [request] = asked.handoffs
    assert (asked.status, request.tool_name, request.tool_args) == ("requires_action", "refund", {"amount": 5})
    assert request.function_call_id != request.request_function_call_id
    with pytest.raises(KitaruContextError, match="wait_for_tool_confirmation"):
        kitaru_adk.wait_for_tool_confirmation(asked, **IDS)
    done = runner.run_sync(kitaru_adk.build_tool_confirmation_request(request, True, **IDS))
    assert (done.status, outputs(done)) == ("completed", [{"refunded": 5}])


@pytest.mark.parametrize(
    ("options", "response"), [({}, {"confirmed": False}), ({"payload": None}, {"confirmed": False, "payload": None})]
)
def test_a_message_is_addressed_to_adks_request(options, response):
    [part] = kitaru_adk.build_tool_confirmation_message(handoff("tool_confirmation"), False, **options).parts
    answer = part.function_response
    assert (answer.id, answer.name, answer.response) == ("request", "adk_request_confirmation", response)


@pytest.mark.parametrize("kind", BUILDERS)
def test_a_builder_refuses_a_handoff_that_it_cannot_answer(kind):
    build, value = BUILDERS[kind]
    with pytest.raises(KitaruUsageError, match="no request_function_call_id"):
        build(handoff(kind, None), value, **IDS)
    for other in [handoff(other) for other in BUILDERS if other != kind] + [None]:
        with pytest.raises(KitaruUsageError, match=f"answers a {kind}"):
            build(other, value, **IDS)


@pytest.mark.parametrize("confirmed", ["no", 1, None])
def test_only_a_bool_confirms(confirmed):
    with pytest.raises(KitaruUsageError, match="True or False"):
        kitaru_adk.build_tool_confirmation_message(handoff("tool_confirmation"), confirmed)


@pytest.mark.parametrize("credential", [" ", {"apiKey": "hush"}, {"authType": "hush"}, 7])
def test_a_malformed_credential_is_refused_without_being_quoted(credential):
    with pytest.raises(KitaruUsageError, match="The credential is") as refusal:
        kitaru_adk.build_credential_request(handoff("credential_request"), credential, **IDS)
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize("index", [1, -1, True])
def test_a_handoff_index_must_name_a_handoff(index):
    with pytest.raises(kitaru_adk.KitaruExecutionError, match="handoff_index"):
        desk(agent, handoff_index=index).run()
