"""The command to type next."""

import os
import shlex
from pathlib import Path

from kitaru_adk import settings
from kitaru_adk.store import Store, is_at


def store_options(store: Store) -> list[str]:
    location = store.database.location
    is_default = location == str(Path(settings.DEFAULT_STORE).resolve())
    if "://" in location:  # it is shown without its password, so the reader's own setting serves better
        is_default = is_at(store, os.environ.get("KITARU_ADK_STORE", ""))
    return [] if is_default else ["--store", location]


def command(store: Store, verb: str, exec_id: str, *options: str) -> str:
    words = [*options, *store_options(store)]
    words = [*words, "--", exec_id] if exec_id.startswith("-") else [exec_id, *words]
    return shlex.join(["kitaru-adk", "executions", verb, *words])


def replay_of_import(store: Store, exec_id: str) -> str:
    return command(store, "replay", exec_id, "--code", "FILE")


def printable(text: str) -> str:
    """Text from an execution with its control characters spelled out, so that a terminal shows them as text."""
    return "".join(letter if letter.isprintable() or letter in "\n\t" else repr(letter)[1:-1] for letter in text)
