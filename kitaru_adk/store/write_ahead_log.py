"""Moved to `kitaru_adk.store.sqlite.write_ahead_log`."""

import sys

from kitaru_adk.store.sqlite import write_ahead_log
from kitaru_adk.store.sqlite.write_ahead_log import *  # noqa: F403

sys.modules[__name__] = write_ahead_log
