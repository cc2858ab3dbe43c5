"""This library, with its defaults. After a kill, the same line runs again."""

from google.adk.runners import Runner

from kitaru_adk import ADKRunRequest, KitaruADKRunner, flow
from tests.peers.turns import APP, MESSAGE, SESSION, summary


async def start(scenario):
    runner = Runner(app_name=APP, agent=scenario.agent(), session_service=scenario.sessions())

    @flow
    async def order():
        await KitaruADKRunner(runner).run(ADKRunRequest(message=MESSAGE, **SESSION))
        return await summary(runner.session_service)

    return (await order.with_options(exec_id=scenario.name, store="store.db").run_async()).get()


recover = start
