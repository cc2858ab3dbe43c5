"""Moved to `kitaru_adk.store.cleanup.checkup`."""

import sys

from kitaru_adk.store.cleanup import checkup
from kitaru_adk.store.cleanup.checkup import *  # noqa: F403

sys.modules[__name__] = checkup
