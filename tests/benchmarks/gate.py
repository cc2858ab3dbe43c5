"""One turn of tool calls on a plain runner: bare, behind the embedded gate, and behind Tracekit and its signer."""

from pathlib import Path

import yaml
from tracekit.integrations.google_adk import Tracekit
from tracekit.sdk.client import Client

from kitaru_adk.governance import Governance
from tests.benchmarks.agents import bare_turn, make_runner, new_id
from tests.benchmarks.figures import Figure, medians, ms
from tests.support.tracekit import running_signer

CALLS, ROUNDS = 10, 31

# Every call is checked against each rule, and none matches. Tracekit's rules are patterns, with no comparisons.
OUR_POLICY = {
    "rules": [
        {"id": "negative", "tool": "fetch", "when": "args.number < 0", "action": "deny"},
        {"id": "large", "tool": "fetch", "when": "args.size >= 1000", "action": "ask"},
        {"id": "late", "tool": "fetch", "when": "args.number >= 100", "action": "flag"},
    ]
}
THEIR_POLICY = {
    "deny": [{"id": "NEGATIVE", "tool": "fetch", "field": "number", "pattern": "^-"}],
    "ask": [{"id": "LARGE", "tool": "fetch", "field": "size", "pattern": "^[0-9]{4}"}],
    "flag": [{"id": "LATE", "tool": "fetch", "field": "number", "pattern": "^[0-9]{3}"}],
}
PII = {"pii": {"arguments": "flag", "results": "mask"}}


def governance(name, policy):
    Path(name).write_text(yaml.safe_dump(policy))
    return Governance(policy=name)


async def measure():
    unthrottled = {"events_per_s": 100_000, "burst": 100_000}  # at its default rate it would refuse calls
    with running_signer(THEIR_POLICY, limits=unthrottled) as signer, Client(signer.socket).run(agent="bench") as run:
        plugins = {
            "bare": [],
            "rules": [governance("rules.yaml", OUR_POLICY)],
            "rules and PII": [governance("pii.yaml", OUR_POLICY | PII)],
            "Tracekit": [Tracekit(run)],
        }
        runners = {name: make_runner(CALLS, plugins=its_own) for name, its_own in plugins.items()}
        contenders = {name: lambda runner=runner: bare_turn(runner, new_id()) for name, runner in runners.items()}
        times = await medians(contenders, ROUNDS)
    added = {name: (seconds - times["bare"]) / CALLS for name, seconds in times.items()}
    for name in ("rules", "rules and PII"):
        yield Figure(
            f"Gate with {name}: time added, against what Tracekit adds",
            added[name] / added["Tracekit"],
            f"a call: bare {ms(times['bare'] / CALLS)}; gate +{ms(added[name])}, Tracekit +{ms(added['Tracekit'])}",
            is_share=True,
        )
