"""A tool call that runs again, by its `retries` or after a kill, adds nothing to what its first try did."""

import pytest
from google.adk.artifacts import FileArtifactService
from google.genai import types
from tenacity import Retrying, stop_after_attempt

from kitaru_adk import ADKCallCheckpointPolicy, idempotency_key
from kitaru_adk.testing import ScriptedModel, call
from tests.adk.turn.shop import Shop
from tests.support.processes import KILLED, die, in_child


@pytest.mark.parametrize("is_persistent", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "versions"),
    [("a", "a", "a"), ("ab", "ab", "ab"), ("a", "aa", "aa"), ("a", "b", "ab"), ("ab", "a", "aba"), ("-a", "-a", "a")],
)
def test_a_tools_retry_saves_only_what_its_first_try_has_not(ledger, is_persistent, first, second, versions):
    async def write(tool_context):
        for letter in first if ledger.note("write") == 1 else second:
            if letter == "-":
                await tool_context.get_invocation_context().artifact_service.delete_artifact(
                    **place, filename="bill.pdf"
                )
                continue
            part = types.Part.from_bytes(data=b"\xff" + letter.encode(), mime_type="application/pdf")
            await tool_context.save_artifact("bill.pdf", part)
            assert (await tool_context.load_artifact("bill.pdf")).inline_data.data == part.inline_data.data
        if ledger.counts["write"] == 1:
            raise ConnectionError

    place = {"app_name": "shop", "user_id": "u", "session_id": "s"}
    policy = ADKCallCheckpointPolicy(tool_checkpoint_config={"retries": Retrying(stop=stop_after_attempt(2))})
    shop = Shop(
        ledger, artifacts=FileArtifactService("files") if is_persistent else None, call_checkpoint_policy=policy
    )
    shop.agent.tools, shop.agent.model = [write], ScriptedModel([call("write"), "Done."])
    shop.run("go")
    assert b"".join(shop.bills()).decode() == versions
    assert shop.session().events[2].actions.artifact_delta == {"bill.pdf": len(versions) - 1}


@pytest.mark.parametrize("way_on", ["resume", "replay"])
def test_a_call_in_doubt_keeps_its_idempotency_key_through_replays_that_take_over(ledger, client, way_on):
    def pay():
        if ledger.note(f"key {idempotency_key()}") < 3:
            die()

    shop = Shop(ledger, "sqlite", hooks={"pay now": pay})
    assert in_child(shop.run, "add tea, pay now") == KILLED
    shop.agent.instruction = "Be brief."
    assert in_child(shop.visit.with_options(exec_id="second").replay, "x") == KILLED
    assert getattr(client.executions, way_on)("second").status == "completed"
    assert client.executions.get("x").taken_over_by == "second"
    assert [count for name, count in ledger.counts.items() if name.startswith("key")] == [3]
    assert ledger.counts["add tea"] == 1
