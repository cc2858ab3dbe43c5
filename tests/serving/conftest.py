import asyncio
from pathlib import Path

import pytest
from google.adk.apps import App
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService

from kitaru_adk import Durable
from tests.serving import shop
from tests.serving.servers import Server


class Chat:
    """One session of a runner in this process."""

    def __init__(self, *plugins, agent=None, sessions=None, **options):
        app = App(name="shop", root_agent=agent or shop.agent(), plugins=list(plugins or [Durable(**options)]))
        self.runner = Runner(app=app, session_service=sessions or InMemorySessionService(), auto_create_session=True)
        self.ids = {"user_id": "ann", "session_id": "s1"}

    def stream(self, message, **options):
        message = shop.text(message) if isinstance(message, str) else message
        return self.runner.run_async(new_message=message, **self.ids, **options)

    async def send(self, message, **options):
        return [event async for event in self.stream(message, **options)]

    def begin(self, message, **options):
        return asyncio.create_task(self.send(message, **options))

    async def session(self):
        return await self.runner.session_service.get_session(app_name="shop", **self.ids)

    async def story(self):
        return shop.story((await self.session()).events)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


async def leave(reader):
    reader.cancel()
    await asyncio.wait([reader])


@pytest.fixture
def serve():
    """Starts servers of the folder `agents`, which has the shop unless the test has written another."""
    servers = []

    def start(*arguments):
        if not Path("agents").exists():
            shop.write_folder()
        servers.append(Server(*arguments))
        return servers[-1].start()

    yield start
    for server in servers:
        server.kill()
        print(server.log.read_text()[-6000:])
