"""A model's response that is only an error code, such as `MALFORMED_FUNCTION_CALL`. ADK ends the turn on it quietly."""

from collections.abc import Iterable

from google.adk.events.event import Event
from google.adk.models.llm_response import LlmResponse


class ErrorResponse(Exception):
    """Fails the model's call, so that `retries` applies to it. ADK never sees it, and gets the response itself."""

    def __init__(self, response: LlmResponse) -> None:
        super().__init__(described(response))
        self.code = code_of(response)


def is_only_an_error(response: LlmResponse) -> bool:
    """Whether a response or an event has an error code, and nothing to say."""
    return bool(response.error_code) and not (response.content and response.content.parts)


def code_of(response: LlmResponse) -> str:
    """Its error code as plain text. Gemini's are members of an enum."""
    return str(getattr(response.error_code, "value", response.error_code))


def described(response: LlmResponse) -> str:
    """Its code and its message."""
    return code_of(response) + (f": {response.error_message}" if response.error_message else "")


def failure_of(events: Iterable[Event]) -> Event | None:
    """The event that ends a turn with an error in place of an answer, if there is one."""
    said = [event for event in events if event.error_code or event.content or event.output is not None]
    return said[-1] if said and is_only_an_error(said[-1]) else None
