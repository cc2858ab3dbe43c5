"""`kitaru-adk evidence`."""

import dataclasses
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Final

import click
from rich.text import TextType

from kitaru_adk.cli.display import layout
from kitaru_adk.cli.display.layout import joined, styled
from kitaru_adk.cli.options import Group, pass_output
from kitaru_adk.cli.output import Output
from kitaru_adk.governance import evidence
from kitaru_adk.governance.evidence import Evidence, Opening, Verification

_INTEGRITY: Final = {
    "verified": "every record is as it was signed, none is missing, and the run is closed",
    "verified-open": "every record is as it was signed, but the run has not ended",
}
_ASSURANCE: Final = {
    "same-process": "the agent's own process held the key, and could have signed anything",
    "signer": "a separate process held the key, the policy and the approvals",
}
_UNREVEALED: Final = {
    "not_kept": "The vault was off, so there is only the salt.",
    "erased": "Erased.",
    "other_key": "Recorded under another key.",
}

_latest_run: Final = click.argument("run_id", metavar="[ID]", required=False)
_allow_open: Final = click.option("--allow-open", is_flag=True, help="Accept a run that has not ended.")


@click.group("evidence", cls=Group)
def command() -> None:
    """Export and verify the signed record of governed runs.

    An ID is an execution's or, outside a flow, an invocation's. Left out, it is the latest run's.
    With a signer, run these as its OS user, with its --store.
    """


@command.command()
@click.option("--to", metavar="FILE", required=True, help="The keys file. Keys that it already holds are kept.")
@pass_output
def keys(output: Output, to: str) -> None:
    """Pin the store's public key, for verifiers."""
    key_ids = Evidence().pin_key(to)
    output.item(lambda: {"path": to, "key_ids": key_ids}, lambda: f"{to} pins {', '.join(key_ids)}.")


@command.command()
@_latest_run
@click.option("--to", metavar="FILE", required=True, help="The bundle, a zip.")
@click.option("--content", is_flag=True, help="Add what the vault holds. This is logged as a reveal.")
@pass_output
def export(output: Output, run_id: str | None, to: str, content: bool) -> None:
    """Write a run's bundle."""
    exported = Evidence().export(run_id, to=to, content=content)
    message = f"Exported run {exported} to {to}, {'with' if content else 'without'} content."
    output.item(lambda: {"run_id": exported, "path": to, "content": content}, lambda: message)


@command.command()
@click.argument("file")
@click.option("--trust", metavar="KEYS", required=True, help="The file that `evidence keys` wrote.")
@_allow_open
@pass_output
def verify(output: Output, file: str, trust: str, allow_open: bool) -> None:
    """Check a bundle against pinned keys. It opens no store."""
    _report(output, evidence.verify(file, trust=trust, allow_open=allow_open))


@command.command()
@click.option("--to", metavar="FILE", help="Keep the bundle here.")
@click.option("--trust", metavar="KEYS", help="Pinned keys. By default the store's present key.")
@_allow_open
@pass_output
def last(output: Output, to: str | None, trust: str | None, allow_open: bool) -> None:
    """Export the latest run and verify it."""
    _report(output, Evidence().last(to=to, trust=trust, allow_open=allow_open))


@command.command()
@_latest_run
@click.option("--seq", type=click.IntRange(1), metavar="N", help="Only this record's.")
@pass_output
def reveal(output: Output, run_id: str | None, seq: int | None) -> None:
    """Show a run's contents with their salts. This is logged."""
    openings = Evidence().reveal(run_id, seq=seq)

    def shape(opening: Opening) -> dict[str, Any]:
        return dataclasses.asdict(opening) | {"content": opening.content}

    def draw() -> Iterator[TextType]:
        if not openings:
            yield "There is no commitment to open."
        for opening in openings:
            salt = f"  salt {opening.salt}" if opening.salt else ""
            yield joined(styled(f"{opening.seq} {opening.kind} {opening.name}", "bold"), styled(salt, "dim"))
            yield from layout.indented(layout.paragraph(opening.text or _UNREVEALED[opening.status]))

    output.items(lambda: list(map(shape, openings)), draw)


@command.command()
@click.argument("run_id", metavar="ID")
@pass_output
def erase(output: Output, run_id: str) -> None:
    """Destroy a run's vault key and contents for good. This is logged."""
    erased = Evidence().erase(run_id)
    done = f"Erased the contents of {erased} of its records." if erased else "The vault holds nothing of it."
    kept = "Its records stay, as do a flow's checkpoints, approval requests, ADK's session and earlier exports."
    output.item(lambda: {"run_id": run_id, "erased": erased}, lambda: [f"Run {run_id}: {done}", styled(kept, "dim")])


def _report(output: Output, passed: Verification) -> None:
    exported_at = datetime.fromtimestamp(passed.exported_at, UTC)
    facts = [
        ("Run", passed.run_id),
        ("Integrity", f"{passed.integrity}: {_INTEGRITY[passed.integrity]}"),
        ("Assurance", f"{passed.assurance}: {_ASSURANCE[passed.assurance]}"),
        ("Records", f"{passed.records} ({', '.join(f'{count} {kind}' for kind, count in passed.kinds.items())})"),
        ("Contents", f"{passed.contents}, each matching its commitment" if passed.contents else None),
        ("Head", passed.head),
        ("Keys", ", ".join(passed.key_ids)),
        ("Exported", layout.local_time(exported_at)),
    ]
    output.item(lambda: dataclasses.asdict(passed) | {"exported_at": exported_at}, lambda: layout.facts(facts))
