"""ADK's own server, with durable turns."""

from kitaru_adk.serving.application import get_fast_api_app

__all__ = ["get_fast_api_app"]
