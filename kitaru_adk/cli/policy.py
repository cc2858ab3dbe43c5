"""`kitaru-adk policy`."""

from collections.abc import Iterator

import click

from kitaru_adk.cli.commands import Group, pass_output
from kitaru_adk.cli.layout import counted
from kitaru_adk.cli.output import Line, Output, Span
from kitaru_adk.governance import pii
from kitaru_adk.governance.policy import Policy
from kitaru_adk.governance.policy.rules import Rule


@click.group("policy", cls=Group)
def command() -> None:
    """Work with policy files."""


@command.command()
@click.argument("file")
@pass_output
def check(output: Output, file: str) -> None:
    """Report a policy's mistakes with their lines, or show what it says."""
    policy = Policy.load(file)

    def draw() -> Iterator[Line]:
        yield [Span(f"{file} is valid, with {counted(len(policy.rules), 'rule')}.", "green")]
        for rule in policy.rules:
            yield [Span(f"  {rule.id}", "bold"), Span(f": {_summary(rule)}")]
        if policy.untrusted:
            yield [Span(f"Untrusted: {', '.join(policy.untrusted)}")]
        if actions := [f"{action} {place}" for place in pii.ACTIONS if (action := getattr(policy.pii, place))]:
            yield [Span(f"PII: {', '.join(actions)} ({', '.join(policy.pii.kinds)})")]
        yield [Span(f"Digest: {policy.digest}", "dim")]

    output.item(lambda: {"path": file, "digest": policy.digest, **policy.meaning()}, draw)


def _summary(rule: Rule) -> str:
    calls = [f"{kind} {', '.join(globs)}" for kind, globs in (("tool", rule.tools), ("model", rule.models)) if globs]
    summary = f"{rule.action} {' and '.join(calls)}"
    if rule.when:
        summary += f" when {' '.join(rule.when.source.split())}"
    if limit := rule.limit:
        bounds = [f"{limit.count} calls"] if limit.count else []
        bounds += [f"{limit.max:.15g} of {limit.sum.source}"] if limit.sum else []
        whose = "" if limit.per == "all" else f" per {limit.per}"
        summary += f" past {' or '.join(bounds)}{whose} in {limit.window:.15g} s"
    return summary
