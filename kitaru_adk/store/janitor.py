"""Moved to `kitaru_adk.store.cleanup.janitor`."""

import sys

from kitaru_adk.store.cleanup import janitor
from kitaru_adk.store.cleanup.janitor import *  # noqa: F403

sys.modules[__name__] = janitor
