"""`kitaru-adk schedules`."""

from collections.abc import Iterator
from dataclasses import asdict

import click
from rich.text import TextType

from kitaru_adk.cli.display import layout
from kitaru_adk.cli.display.layout import styled
from kitaru_adk.cli.options import Group, pass_output, store_to_list
from kitaru_adk.cli.output import Output
from kitaru_adk.client.schedules import ScheduledFlow, scheduled_flows


@click.group("schedules", cls=Group)
def command() -> None:
    """Look at the flows that workers start on a schedule."""


@command.command("list")
@pass_output
def list_(output: Output) -> None:
    """List the schedules, with their last and next runs."""
    if (store := store_to_list(output)) is None:
        return None
    found = scheduled_flows(store)
    none = f"There are no schedules in {store.database.location}. A worker declares those of its flows when it starts."
    return output.items(lambda: [asdict(each) for each in found], lambda: _listing(found) if found else none)


def _listing(found: list[ScheduledFlow]) -> Iterator[TextType]:
    skipped = "LAST SKIPPED" if any(each.last_skipped_at for each in found) else ""
    titles = ("FLOW", "SCHEDULE", "ZONE", "LAST RUN", "STATUS", skipped, "NEXT RUN")
    rows: list[list[TextType]] = [[styled(title, "dim") for title in titles]]
    for each in found:
        rows.append(
            [
                styled(each.flow_name, "bold"),
                each.cron,
                each.timezone,
                each.last_exec_id or styled("none yet", "dim"),
                each.last_status or ("deleted" if each.last_exec_id else ""),
                layout.local_time(each.last_skipped_at) if each.last_skipped_at else "",
                layout.time_and_distance(each.next_run_at) if each.next_run_at else styled("no worker", "yellow"),
            ]
        )
    return layout.table(rows)
