"""This library, with its defaults. After a kill, the same line runs again."""

from google.adk.apps import App
from google.adk.runners import Runner

from kitaru_adk import ADKRunRequest, KitaruADKRunner, flow
from kitaru_adk.serving import get_fast_api_app
from tests.peers.servers import serve_app
from tests.peers.turns import AGAIN, APP, MESSAGE, SESSION, summary


def _flow(scenario):
    runner = Runner(app_name=APP, agent=scenario.agent(), session_service=scenario.sessions())

    @flow
    async def order(message):
        await KitaruADKRunner(runner).run(ADKRunRequest(message=message, **SESSION))
        return await summary(runner.session_service)

    return order


async def start(scenario):
    return (await _flow(scenario).with_options(exec_id=scenario.name).run_async(MESSAGE)).get()


recover = start


async def send_again(scenario):
    (await _flow(scenario).run_async(AGAIN)).get()
    return await recover(scenario)


async def serve(scenario):
    return await serve_app(App(name=APP, root_agent=scenario.agent()), get_fast_api_app)


async def replay(scenario):
    return _flow(scenario).replay(scenario.name).get()
