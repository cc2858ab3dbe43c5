"""ADK's own resumability. It needs a stored session, and is told which invocation to resume."""

from google.adk.apps import App, ResumabilityConfig
from google.adk.runners import Runner

from tests.peers.scenarios import stored_sessions
from tests.peers.turns import APP, session_of, turn


def _runner(scenario):
    app = App(name=APP, root_agent=scenario.agent(), resumability_config=ResumabilityConfig(is_resumable=True))
    return Runner(app=app, session_service=stored_sessions())


async def start(scenario):
    return await turn(_runner(scenario))


async def recover(scenario):
    session = await session_of(stored_sessions())
    return await turn(_runner(scenario), invocation_id=session.events[-1].invocation_id)
