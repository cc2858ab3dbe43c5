"""Named points at which the crash harness can stop a process. They do nothing unless it is watching."""

from collections.abc import Callable

observer: Callable[[str], None] | None = None


def reach(point: str) -> None:
    if observer is not None:
        observer(point)
