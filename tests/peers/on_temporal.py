"""Temporal, as the README of temporalio-google-adk sets it up. Any worker on the queue continues what was pending."""

import os
import uuid
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import Client
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from google.adk.runners import Runner
    from temporalio.google_adk import GoogleAdkPlugin, TemporalModel
    from temporalio.google_adk.workflow import activity_as_tool

    from tests.peers.scenarios import SCENARIOS
    from tests.peers.turns import APP, turn


def _as_tool(function):
    # The server learns of the kill when this time is up.
    return activity_as_tool(function, start_to_close_timeout=timedelta(seconds=10))


@workflow.defn
class Order:
    @workflow.run
    async def run(self, name: str) -> dict:
        scenario = SCENARIOS[name]
        agent = scenario.agent(model=TemporalModel, tool=_as_tool)
        return await turn(Runner(app_name=APP, agent=agent, session_service=scenario.sessions()))


async def _worker(scenario):
    activities = [activity.defn(tool) for tool in scenario.tools]
    scenario.agent(tool=_as_tool)  # a refusal inside the workflow would be retried for ever
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"], plugins=[GoogleAdkPlugin()])
    return Worker(client, task_queue=scenario.name, workflows=[Order], activities=activities)


async def start(scenario):
    if scenario.is_persistent:
        raise NotImplementedError("the runner is workflow code, which may do no I/O")
    async with await _worker(scenario) as worker:
        return await worker.client.execute_workflow(
            Order.run, scenario.name, id=scenario.name, task_queue=scenario.name
        )


async def recover(scenario):
    async with await _worker(scenario) as worker:
        return await worker.client.get_workflow_handle(scenario.name).result()


serve = start  # which refuses: ADK's server would have to be workflow code too


async def replay(scenario):
    async with await _worker(scenario) as worker:
        client = worker.client
        history = await client.get_workflow_handle(scenario.name).fetch_history()
        first = next(event for event in history.events if event.HasField("workflow_task_completed_event_attributes"))
        reset = ResetWorkflowExecutionRequest(
            namespace=client.namespace,
            workflow_execution=WorkflowExecution(workflow_id=scenario.name),
            workflow_task_finish_event_id=first.event_id,
            request_id=str(uuid.uuid4()),
        )
        await client.workflow_service.reset_workflow_execution(reset)
        return await client.get_workflow_handle(scenario.name).result()
