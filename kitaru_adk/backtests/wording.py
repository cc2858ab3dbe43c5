"""The sentences and cells that a report's text and its page share."""

import json

from kitaru_adk.backtests.cases import Case
from kitaru_adk.backtests.intervals import Estimate
from kitaru_adk.backtests.runs import ToolCall
from kitaru_adk.runtime import Note, dollars


def gist(case: Case) -> str:
    """What is different in a case, in a few words."""
    if case.stopped_at is not None:
        return f"would call {case.stopped_at}"
    if case.reason is not None:
        return case.reason
    forms = {
        "added": "now calls {}",
        "unconfirmed": "calls {} without confirmation",
        "removed": "fewer calls of {}",
        "arguments": "other arguments for {}",
        "checkpoint": "other arguments for {}",
        "order": "calls in another order",
        "reply": "another reply",
        "result": "another result",
    }
    return ", ".join(forms[change.kind].format(change.name) for change in case.changes)


def opening(case: Case) -> str:
    """The user's first words."""
    said = (line.value for turn in case.before.turns for line in turn if line.author == "user" and line.kind == "text")
    return str(next(said, ""))


def note_in_words(note: Note) -> str:
    """A sentence on how a call was answered."""
    call, keys = ToolCall(note.name, note.arguments), ", ".join(map(json.dumps, note.state_keys))
    state = f", which started from other state: {keys}" if keys else ""
    return {
        "state": f"{call} took its recorded result{state}.",
        "arguments": f"{call} took the result of {ToolCall(note.name, note.recorded_arguments)}{state}.",
        "stub": f"{call} took the result of a stub.",
        "live": f"{call} really ran.",
        "unopened": f"{note.name} was reused whole, so the models inside it were not tried. Name it in live= for that.",
    }[note.kind]


def noise_in_words(beyond: Estimate | None) -> str:
    """What the control shows."""
    if beyond is None:
        return "There is no control: no recorded request could be sent again."
    assert beyond.low is not None and beyond.high is not None
    points = f"{beyond.value * 100:+.0f} points, {beyond.low * 100:+.0f} to {beyond.high * 100:+.0f}"
    if beyond.low > 0 or beyond.high < 0:
        than = "more" if beyond.low > 0 else "less"
        return f"Today's code leaves the recorded tool calls {than} often than the old agent does ({points})."
    return f"Today's code leaves the recorded tool calls about as often as the old agent: it may be noise ({points})."


def cost(cost_usd: float | None) -> str:
    """Never zero for a model whose price is unknown."""
    return "no price" if cost_usd is None else dollars(cost_usd)


def seconds(duration: float) -> str:
    """Such as "340 ms" or "2.1 s"."""
    return f"{duration * 1000:.0f} ms" if duration < 0.9995 else f"{duration:.1f} s"
