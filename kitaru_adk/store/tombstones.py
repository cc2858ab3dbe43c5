"""Moved to `kitaru_adk.store.cleanup.tombstones`."""

import sys

from kitaru_adk.store.cleanup import tombstones
from kitaru_adk.store.cleanup.tombstones import *  # noqa: F403

sys.modules[__name__] = tombstones
