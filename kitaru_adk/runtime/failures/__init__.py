"""Recording an exception so that it can be raised again in another process, and keeping its secrets out of sight."""

from kitaru_adk.runtime.failures.attachments import is_storable
from kitaru_adk.runtime.failures.description import cause_chain, describe_error, message_of, rebuild_error
from kitaru_adk.runtime.failures.logs import hide_secrets_in_logs, tidy_unhandled_logs

__all__ = ["cause_chain", "describe_error", "is_storable", "message_of", "rebuild_error", "tidy_unhandled_logs"]

hide_secrets_in_logs()
