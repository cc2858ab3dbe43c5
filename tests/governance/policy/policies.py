"""Policies from text, and calls for them to judge."""

import collections
from pathlib import Path

from kitaru_adk.governance import GatedCall
from kitaru_adk.governance.decisions import combined
from kitaru_adk.governance.policy import Policy

EXAMPLE = """\
rules:
  - id: big-refund
    tool: refund               # a name or glob
    when: args.amount > 100
    action: ask
    reason: Refunds over 100 need a person
    expires_in: 86400
untrusted: [fetch_page]
pii: {arguments: flag, results: mask}
"""


def saved(content):
    path = Path("policy.yaml")
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def load(content):
    return Policy.load(saved(content))


def rule(*lines, on="tool: refund", action="deny"):
    """A policy of one rule, whose `lines` start at line 5."""
    return "\n    ".join(["rules:\n  - id: r", on, f"action: {action}", *lines]) + "\n"


def tool(name="refund", /, **args):
    return GatedCall(kind="tool", name=name, args=args)


def decisions(policy, call):
    return policy.judge(call, lambda bucket, window: (0, 0.0)).decisions


def verdicts(policy, *calls):
    """Of calls made one after another, where each that is let through is counted."""
    amounts, found = collections.defaultdict(list), []
    for call in calls:
        judgement = policy.judge(call, lambda bucket, window: (len(amounts[bucket]), sum(amounts[bucket])))
        found.append(combined(judgement.decisions).verdict)
        for tally in judgement.tallies if found[-1] in ("allow", "flag") else ():
            amounts[tally.bucket].append(tally.amount)
    return " ".join(found)
