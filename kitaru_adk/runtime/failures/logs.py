"""Hiding known secrets in the lines that this library logs."""

import logging
import traceback
from typing import Final

from kitaru_adk import values
from kitaru_adk.runtime.failures.description import describe_error

LOGGERS: Final = ("kitaru_adk", "kitaru_adk.worker", "kitaru_adk.governance.signer.server")
"""Every logger of the library: a logger's filter does not see the records of those below it."""


def hide_secrets_in_logs() -> None:
    """Put the filter on the library's loggers, where it comes before any handler."""
    for name in LOGGERS:
        logging.getLogger(name).addFilter(_hide_secrets)


def _hide_secrets(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    for quoted in (error, *(record.args or ())):
        if isinstance(quoted, BaseException):
            describe_error(quoted)  # the credentials that it carries become known
    if (shown := values.hide_secrets(message := record.getMessage())) != message:
        record.msg = shown
        record.args = ()
    if error is not None:
        trace = "".join(traceback.format_exception(error)).rstrip()
        if (shown := values.hide_secrets(trace)) != trace:
            record.exc_info = None
            record.exc_text = shown
    return True
