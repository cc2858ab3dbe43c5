"""DBOS, as the README of dbos-google-adk sets it up. Launching it recovers what was pending."""

from dbos import DBOS, SetWorkflowID
from dbos_google_adk import DBOSPlugin
from google.adk.apps import App
from google.adk.cli.fast_api import get_fast_api_app
from google.adk.runners import Runner

from tests.peers.servers import serve_app
from tests.peers.turns import AGAIN, APP, turn


def _launch(scenario):
    app = App(name=APP, root_agent=scenario.agent(tool=DBOS.step()), plugins=[DBOSPlugin()])
    runner = Runner(app=app, session_service=scenario.sessions())

    @DBOS.workflow()
    async def order(**how):
        return await turn(runner, **how)

    DBOS(config={"name": APP, "system_database_url": "sqlite:///dbos.db", "enable_otlp": False})
    DBOS.launch()
    return order, app


async def start(scenario):
    order, _ = _launch(scenario)
    with SetWorkflowID(scenario.name):
        return await order()


async def recover(scenario):
    _launch(scenario)
    return await (await DBOS.retrieve_workflow_async(scenario.name)).get_result()


async def send_again(scenario):
    order, _ = _launch(scenario)
    await order(new_message=AGAIN)
    return await (await DBOS.retrieve_workflow_async(scenario.name)).get_result()


async def serve(scenario):
    return await serve_app(_launch(scenario)[1], get_fast_api_app)


async def replay(scenario):
    _launch(scenario)
    return await (await DBOS.fork_workflow_async(scenario.name, 1)).get_result()
