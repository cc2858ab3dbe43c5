"""`kitaru-adk signer`."""

import asyncio
import logging
import os

import click

from kitaru_adk.cli.display import layout
from kitaru_adk.cli.options import Group, pass_output
from kitaru_adk.cli.output import Output
from kitaru_adk.governance import os_users
from kitaru_adk.store import open_store


@click.group("signer", cls=Group)
def command() -> None:
    """Keep the keys, the policy and the approvals out of an agent's reach."""


def _uids(context: click.Context, option: click.Parameter, names: tuple[str, ...]) -> frozenset[int]:
    return frozenset(map(os_users.uid_of, names)) or frozenset([os.geteuid()])


@command.command()
@click.option("--socket", "socket_path", metavar="PATH", required=True, help="The Unix socket to listen at.")
@click.option("--policy", "policy_file", metavar="FILE", help="The rules, read once at the start. By default none.")
@click.option("--vault", is_flag=True, help="Also keep each record's content, encrypted.")
@click.option(
    "--agent",
    "agents",
    metavar="USER",
    multiple=True,
    callback=_uids,
    help="An OS user, by name or id, whose agents may use it. Repeatable. By default its own user.",
)
@click.option(
    "--approver",
    "approvers",
    metavar="USER",
    multiple=True,
    callback=_uids,
    help="An OS user who may approve what other users ask. Repeatable. By default its own user.",
)
@pass_output
def serve(
    output: Output,
    socket_path: str,
    policy_file: str | None,
    vault: bool,
    agents: frozenset[int],
    approvers: frozenset[int],
) -> None:
    """Judge and record agents' calls, until SIGTERM or Ctrl-C."""
    # Here, so that `kitaru-adk --help` does not load them.
    from kitaru_adk.governance.policy import Policy
    from kitaru_adk.governance.signer import messages, server
    from kitaru_adk.governance.signer.service import Service

    path = messages.socket_path(socket_path)
    policy = Policy.empty() if policy_file is None else Policy.load(policy_file)

    def announce() -> None:
        for uid in sorted(agents):
            if uid in (0, os.geteuid()):
                output.note(
                    f"Warning: agents of {os_users.name_of(uid)} can read the signer's key. Name another --agent."
                )
            if approvers == {uid}:
                output.note(f"Warning: no one can approve what {os_users.name_of(uid)} asks. Name another --approver.")
        facts = {"socket": path, "store": service.store.database.location}
        roles = {"agents": sorted(map(os_users.name_of, agents)), "approvers": sorted(map(os_users.name_of, approvers))}
        rows = [*facts.items(), ("policy", policy.digest), *((role, ", ".join(names)) for role, names in roles.items())]
        output.item(
            lambda: {**facts, "policy_digest": policy.digest, **roles, "vault": vault},
            lambda: [
                "The signer is listening.",
                *layout.indented(layout.facts([*rows, ("vault", "on" if vault else "off")])),
            ],
        )

    # Its own handler, since the command line's holds some warnings back until the end, and drops tracebacks.
    server.logger.addHandler(logging.StreamHandler())
    server.logger.propagate = False
    with server.listening(path) as listener:
        service = Service(open_store(), policy, os_users.Roles(agents, approvers), vault=vault)
        asyncio.run(server.serve(listener, service, announce))
