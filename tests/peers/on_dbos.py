"""DBOS, as the README of dbos-google-adk sets it up. Launching it recovers what was pending."""

from dbos import DBOS, SetWorkflowID
from dbos_google_adk import DBOSPlugin
from google.adk.runners import Runner

from tests.peers.turns import APP, turn


def _launch(scenario):
    agent = scenario.agent(tool=DBOS.step())
    runner = Runner(app_name=APP, agent=agent, plugins=[DBOSPlugin()], session_service=scenario.sessions())

    @DBOS.workflow()
    async def order():
        return await turn(runner)

    DBOS(config={"name": APP, "system_database_url": "sqlite:///dbos.db", "enable_otlp": False})
    DBOS.launch()
    return order


async def start(scenario):
    order = _launch(scenario)
    with SetWorkflowID(scenario.name):
        return await order()


async def recover(scenario):
    _launch(scenario)
    return await (await DBOS.retrieve_workflow_async(scenario.name)).get_result()
