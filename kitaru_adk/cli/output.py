"""How every command reports its result or its error, as text or as one JSON document."""

import contextlib
import io
import json
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Any, Final, TextIO, TypeAlias

import click
from rich.segment import Segment, Segments
from rich.text import Text, TextType

from kitaru_adk import hints
from kitaru_adk.cli.display.layout import joined, one_line
from kitaru_adk.errors import KitaruError, KitaruExecutionError, KitaruUsageError
from kitaru_adk.runtime import tidy_unhandled_logs

EXIT_FAILURE: Final = 1
EXIT_USAGE: Final = 2
EXIT_INTERRUPTED: Final = 130


Drawing: TypeAlias = Callable[[], TextType | Iterable[TextType]]
"""Makes the line or lines of the text format. It is not called for `-o json`."""


class Output:
    """Writes one command's result, notes and warnings, and keeps its exit code."""

    def __init__(self, *, as_json: bool) -> None:
        self.as_json = as_json
        self.command: str | None = None
        self.named_store: str | None = None
        """What `--store` said, before or after the command's name."""
        self.exit_code = 0
        self._stdout: TextIO = sys.stdout
        self._warnings = _Warnings()

    def item(self, shape: Callable[[], Any], drawing: Drawing, error: KitaruError | None = None) -> None:
        """Report one thing. With `error` the command fails, and the drawing should show why."""
        self._report(lambda: {"item": shape()}, drawing, error)

    def items(self, shapes: Callable[[], list[Any]], drawing: Drawing, error: KitaruError | None = None) -> None:
        self._report(lambda: {"items": (listed := shapes()), "count": len(listed)}, drawing, error)

    def note(self, message: str) -> None:
        """Tell the person something, apart from the result."""
        _say(message)

    def fail(self, error: BaseException) -> None:
        self.exit_code = _exit_code(error)
        if self.as_json:
            self._write_json({"error": _error_shape(error)})
        elif isinstance(error, click.UsageError):
            error.show()
        else:
            _say(f"Error: {error}")

    @contextlib.contextmanager
    def users_code(self) -> Iterator[None]:
        """Surrounds whatever imports or runs a flow."""
        tidy_unhandled_logs()
        if self.as_json and self._stdout is sys.stdout:
            # By descriptor and for good, since the flow's subprocesses, threads and exit handlers may print too.
            self._stdout = os.fdopen(os.dup(sys.stdout.fileno()), "w")
            os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        try:
            yield
        except SystemExit as stop:
            raise KitaruExecutionError(
                f"The flow called sys.exit({stop.code!r}), so its execution is unfinished. "
                "Have it return or raise instead, then resume it."
            ) from None

    @contextlib.contextmanager
    def showing_warnings(self) -> Iterator[None]:
        logger = logging.getLogger("kitaru_adk")
        logger.addHandler(self._warnings)
        logger.propagate = False  # a flow's script may set up logging of its own, which would repeat them
        try:
            yield
        finally:
            for message in self._warnings.held:
                _say(message)

    def _report(self, fields: Callable[[], dict[str, Any]], drawing: Drawing, error: KitaruError | None) -> None:
        if error is not None:
            self.exit_code = EXIT_FAILURE
        if self.as_json:
            self._write_json(fields() | ({"error": _error_shape(error)} if error else {}))
        else:
            drawn = drawing()
            lines = [drawn] if isinstance(drawn, str | Text) else list(drawn)
            self._draw(lines)
            self._warnings.drop_if_said({str(line).strip() for line in lines})

    def _write_json(self, fields: dict[str, Any]) -> None:
        # ASCII only, so that no control character reaches a terminal.
        text = json.dumps({"command": self.command, **fields}, indent=2, default=datetime.isoformat)
        print(text, file=self._stdout, flush=True)

    def _draw(self, lines: list[TextType]) -> None:
        from rich.console import Console

        if isinstance(self._stdout, io.TextIOWrapper):
            self._stdout.reconfigure(errors="backslashreplace")
        console = Console(file=self._stdout)
        # Segments are not wrapped. Control characters are spelled out here too, whoever made the Text.
        segments = []
        for line in lines:
            parts = joined(line).render(console) if console.color_system else [Segment(str(line))]
            segments += [Segment(one_line(part.text), part.style) for part in parts]
            segments.append(Segment.line())
        console.print(Segments(segments), crop=False)


class _Warnings(logging.Handler):
    """The library's warnings. Those that give a command to type wait for the end, where the reader will look."""

    _COMMAND: Final = "kitaru-adk "

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.held: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if self._COMMAND in message:
            self.held.append(message)
        else:
            _say(f"Warning: {message}")

    def drop_if_said(self, said: set[str]) -> None:
        commands = tuple(text for text in said if text.startswith(self._COMMAND))
        self.held = [message for message in self.held if not message.endswith(commands)]


def _say(message: str) -> None:
    print(hints.printable(message), file=sys.stderr, flush=True)


def _error_shape(error: BaseException) -> dict[str, str]:
    if isinstance(error, click.UsageError):
        return {"type": KitaruUsageError.__name__, "message": error.format_message()}
    return {"type": type(error).__name__, "message": str(error)}


def _exit_code(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return EXIT_INTERRUPTED
    return EXIT_USAGE if isinstance(error, click.UsageError | KitaruUsageError) else EXIT_FAILURE
