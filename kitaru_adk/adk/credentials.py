"""Checking, before a live run, that the environment names a way to reach Gemini."""

import os

from kitaru_adk.errors import KitaruUsageError


def require_google_credentials() -> None:
    """Raise `KitaruUsageError`, naming what is missing, unless an API key or Vertex AI is set up. Contacts nothing."""

    def setting(name: str) -> str:
        return os.environ.get(name, "").strip()

    if setting("GOOGLE_GENAI_USE_VERTEXAI").lower() in ("1", "true"):
        if missing := [name for name in ("GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION") if not setting(name)]:
            raise KitaruUsageError(f"GOOGLE_GENAI_USE_VERTEXAI is set, so {' and '.join(missing)} must be set too.")
    elif not (setting("GEMINI_API_KEY") or setting("GOOGLE_API_KEY")):
        raise KitaruUsageError(
            "No Google credentials are set. Set GEMINI_API_KEY or GOOGLE_API_KEY; or, for Vertex AI, "
            "GOOGLE_GENAI_USE_VERTEXAI=true with GOOGLE_CLOUD_PROJECT and GOOGLE_CLOUD_LOCATION."
        )
