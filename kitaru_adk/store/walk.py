"""Moved to `kitaru_adk.store.cleanup.walk`."""

import sys

from kitaru_adk.store.cleanup import walk
from kitaru_adk.store.cleanup.walk import *  # noqa: F403

sys.modules[__name__] = walk
