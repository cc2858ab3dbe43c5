"""Driving plain ADK."""

from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.genai import types


class Chat:
    def __init__(self, agent, service=None):
        self.service = service or InMemorySessionService()
        self.runner = Runner(app_name="shop", agent=agent, session_service=self.service, auto_create_session=True)

    async def say(self, message, **options):
        part = types.Part(text=message) if isinstance(message, str) else message
        content = types.Content(role="user", parts=[part])
        turn = self.runner.run_async(user_id="u", session_id="s", new_message=content, **options)
        return [event async for event in turn]

    async def confirm(self, events):
        [request] = [c for event in events for c in event.get_function_calls() if c.name == "adk_request_confirmation"]
        answer = types.FunctionResponse(id=request.id, name=request.name, response={"confirmed": True})
        return await self.say(types.Part(function_response=answer))

    async def session(self):
        return await self.service.get_session(app_name="shop", user_id="u", session_id="s")


def texts(events):
    return [part.text for event in events if event.content for part in event.content.parts if part.text]


def look_up(order: str) -> dict:
    return {"order": order, "total": 40}
