"""Moved to `kitaru_adk.store.cleanup.sweep`."""

from kitaru_adk.store.cleanup.sweep import *  # noqa: F403
