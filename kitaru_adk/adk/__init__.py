"""The ADK adapter."""
