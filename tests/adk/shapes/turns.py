"""Running one agent's turns in a new process, for tests that choose where it dies."""

import asyncio
import collections

from kitaru_adk import ADKCallCheckpointPolicy, ADKRunRequest, KitaruADKRunner, KitaruClient, flow
from tests.adk.shapes.conversations import EXEC_ID, WHO, in_process, make_runner
from tests.adk.shapes.parts import effect
from tests.support.processes import die

Talk = collections.namedtuple("Talk", ["result", "session"])


def turns_flow(build, messages=("go",), run_kwargs=None, flow_retries=0, **options):
    @flow(name="turns", retries=flow_retries)
    async def turns():
        async with make_runner(build()) as runner:
            durable = KitaruADKRunner(runner, **options)
            for message in messages:
                result = await durable.run(ADKRunRequest(message=message, run_kwargs=run_kwargs or {}, **WHO))
            seen.append(Talk(result, await runner.session_service.get_session(app_name="shop", **WHO)))

    seen = []
    return turns.with_options(exec_id=EXEC_ID), seen


def talk(build, **options):
    """Start or continue the turns. A `Talk` about the last one, `KILLED`, or the status in which they stopped."""

    def run():
        turns, seen = turns_flow(build, **options)
        status = turns.run().status
        return seen[-1] if status == "completed" else status

    return in_process(run)


def for_tools(**config):
    return {"call_checkpoint_policy": ADKCallCheckpointPolicy(tool_checkpoint_config=config)}


def dies_once(name):
    if effect(name) == 1:
        die()


async def until_finished(*names):
    """Wait until the store holds the results of these calls."""
    while not {*names} <= {
        c.name for c in KitaruClient().executions.get(EXEC_ID).checkpoints if c.status == "completed"
    }:
        await asyncio.sleep(0.01)


def text_of(result):
    return result.final_output.parts[0].text


def statuses(result):
    return [(call.name, call.status) for call in result.calls]


def responses(session):
    return [response.response for event in session.events for response in event.get_function_responses()]
