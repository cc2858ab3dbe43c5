"""`kitaru-adk policy`."""

from collections.abc import Iterator

import click
from rich.text import TextType

from kitaru_adk.cli.display.layout import counted, joined, styled
from kitaru_adk.cli.options import Group, pass_output
from kitaru_adk.cli.output import Output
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

    def draw() -> Iterator[TextType]:
        yield styled(f"{file} is valid, with {counted(len(policy.rules), 'rule')}.", "green")
        for rule in policy.rules:
            yield joined(styled(f"  {rule.id}", "bold"), f": {_summary(rule)}")
        if policy.untrusted:
            yield f"Untrusted: {', '.join(policy.untrusted)}"
        if actions := [f"{action} {place}" for place in pii.ACTIONS if (action := getattr(policy.pii, place))]:
            yield f"PII: {', '.join(actions)} ({', '.join(policy.pii.kinds)})"
        yield styled(f"Digest: {policy.digest}", "dim")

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
