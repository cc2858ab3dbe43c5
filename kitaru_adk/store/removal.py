"""Moved to `kitaru_adk.store.cleanup.removal`."""

import sys

from kitaru_adk.store.cleanup import removal
from kitaru_adk.store.cleanup.removal import *  # noqa: F403

sys.modules[__name__] = removal
