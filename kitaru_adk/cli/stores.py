"""The store, for a command that must not create one."""

from kitaru_adk import settings
from kitaru_adk.cli.output import Output
from kitaru_adk.errors import KitaruStateError
from kitaru_adk.store import Store, open_store, store_exists


def _no_store() -> str:
    return (
        f"There is no store at {settings.store_location()}. The first flow to run creates it; "
        "if yours is elsewhere, name it with --store or $KITARU_ADK_STORE."
    )


def existing_store() -> Store:
    """Looking for a store in the wrong folder must not leave an empty one there."""
    if not store_exists():
        raise KitaruStateError(_no_store())
    return open_store()


def report_no_store(output: Output) -> None:
    output.note(_no_store())
    output.items(list, list)
