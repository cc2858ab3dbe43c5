"""Hiding known secrets in the lines that this library logs."""

import logging
import traceback
from typing import Final

from kitaru_adk import hints, values
from kitaru_adk.runtime.failures.description import describe_error

LOGGERS: Final = ("kitaru_adk", "kitaru_adk.worker", "kitaru_adk.governance.signer.server")
"""Every logger of the library: a logger's filter does not see the records of those below it."""


def hide_secrets_in_logs() -> None:
    """Put the filter on the library's loggers, where it comes before any handler."""
    for name in LOGGERS:
        logging.getLogger(name).addFilter(_hide_secrets)


def tidy_unhandled_logs() -> None:
    """For a command: what Python prints of other loggers' lines, when nobody has set logging up, is its output too."""
    if logging.lastResort is not None:
        logging.lastResort.addFilter(_without_adks_traceback)
        logging.lastResort.addFilter(_hide_secrets)


def _without_adks_traceback(record: logging.LogRecord) -> bool:
    """ADK logs hundreds of lines for one failed tool, whose traceback the execution holds anyway."""
    if record.name.startswith("google_adk") and record.exc_info and (error := record.exc_info[1]) is not None:
        describe_error(error)  # the credentials that it carries become known
        summary = values.hide_secrets(f"{record.getMessage()} ({type(error).__name__}: {error})")
        record.msg = hints.printable(summary)
        record.args = ()
        record.exc_info = record.exc_text = None
    return True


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
