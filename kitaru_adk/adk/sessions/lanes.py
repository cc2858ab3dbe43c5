"""Lanes: the places in an agent tree that make their events one after another."""

import re
from typing import Any, NamedTuple

from google.adk.events.event import Event


class Lane(NamedTuple):
    branch: str = ""
    node_path: str = ""

    @classmethod
    def of_event(cls, event: Event) -> "Lane":
        return cls(event.branch or "", event.node_info.path)

    @classmethod
    def of_context(cls, context: Any) -> "Lane":
        """Of an invocation's, a callback's or a tool's context."""
        return cls(getattr(context, "branch", None) or "", getattr(context, "node_path", None) or "")

    def __str__(self) -> str:
        return f"{self.branch}|{self.node_path}"

    def is_in_line_with(self, other: "Lane") -> bool:
        """Whether one encloses the other, so that they do not run side by side."""
        return self == other or all(map(_one_encloses_the_other, self, other))


def _one_encloses_the_other(first: str, second: str) -> bool:
    steps = (re.findall(r"[^./]+", path) for path in (first, second))
    return all(mine == theirs for mine, theirs in zip(*steps, strict=False))
