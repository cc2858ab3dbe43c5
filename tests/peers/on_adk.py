"""ADK's own resumability. It needs a stored session, and is told which invocation to resume."""

from google.adk.apps import App, ResumabilityConfig
from google.adk.cli.fast_api import get_fast_api_app
from google.adk.runners import Runner

from tests.peers.scenarios import stored_sessions
from tests.peers.servers import serve_app
from tests.peers.turns import AGAIN, APP, SESSION, session_of, turn


def _app(scenario):
    return App(name=APP, root_agent=scenario.agent(), resumability_config=ResumabilityConfig(is_resumable=True))


def _runner(scenario):
    return Runner(app=_app(scenario), session_service=stored_sessions())


async def _last_invocation():
    return (await session_of(stored_sessions())).events[-1].invocation_id


async def start(scenario):
    return await turn(_runner(scenario))


async def recover(scenario):
    return await turn(_runner(scenario), invocation_id=await _last_invocation())


async def send_again(scenario):
    first = await _last_invocation()
    await turn(_runner(scenario), new_message=AGAIN)
    return await turn(_runner(scenario), invocation_id=first)


async def serve(scenario):
    return await serve_app(_app(scenario), get_fast_api_app)


async def replay(scenario):
    await _runner(scenario).rewind_async(**SESSION, rewind_before_invocation_id=await _last_invocation())
    return await start(scenario)
