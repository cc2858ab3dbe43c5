"""One turn on an ADK runner, and what it leaves in the session."""

from google.genai import types

APP = "shop"
SESSION = {"user_id": "u", "session_id": "s"}
MESSAGE = types.Content(role="user", parts=[types.Part(text="Buy it.")])
AGAIN = types.Content(role="user", parts=[types.Part(text="Did it go through?")])


async def session_of(sessions):
    return await sessions.get_session(app_name=APP, **SESSION) or await sessions.create_session(app_name=APP, **SESSION)


async def summary(sessions):
    """State and messages. Ids, times and events without content are each product's own business."""
    session = await session_of(sessions)
    parts = [part for event in session.events if event.content for part in event.content.parts]
    return {"state": dict(session.state), "messages": [_in_words(part) for part in parts]}


async def turn(runner, **how):
    await session_of(runner.session_service)
    async for _ in runner.run_async(**SESSION, **(how or {"new_message": MESSAGE})):
        pass
    return await summary(runner.session_service)


def _in_words(part):
    if part.function_call:
        return f"call {part.function_call.name}"
    return f"{part.function_response.name}: {part.function_response.response}" if part.function_response else part.text
