"""The command to type next."""

import os
import re
import shlex
from pathlib import Path
from typing import Final

from kitaru_adk import settings
from kitaru_adk.store import Store, is_at

_DECEPTIVE: Final = re.compile(
    r"(?P<fair>"
    r"(?<=[^\x00-\u058f\u200c\u200d])[\u200c\u200d](?=[^\x00-\u058f\u200c\u200d])"  # joins emoji, or a script's letters
    r"|\U0001f3f4[\U000e0061-\U000e007a]{5}\U000e007f"  # the flag of a region
    r"|(?<=[\u3400-\u9fff])[\U000e0100-\U000e01ef]"  # a variant of a kanji
    r")"
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]"  # controls, and what cannot be encoded
    r"|[\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]"  # changes of direction
    r"|[\xad\u034f\u115f\u1160\u180e\u200b-\u200d\u2060-\u206f\u3164\ufeff\uffa0\ufff9-\ufffb]"  # invisible
    r"|[\U0001d173-\U0001d17a\U000e0000-\U000e0fff]|[\ufe00-\ufe0f]{2,}"  # invisible, and able to carry hidden text
)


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


def list_children(store: Store, exec_id: str) -> str:
    return shlex.join(["kitaru-adk", "executions", "list", f"--parent={exec_id}", *store_options(store)])


def replay_of_import(store: Store, exec_id: str) -> str:
    return command(store, "replay", exec_id, "--code", "FILE")


def printable(text: str) -> str:
    """Text from an execution, with what could steer a terminal or deceive a reader spelled out as an escape."""
    return _DECEPTIVE.sub(lambda found: found["fair"] or ascii(found[0])[1:-1], text.replace("\r\n", "\n"))
