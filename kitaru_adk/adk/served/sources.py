"""What a served execution records of its runner, so that another process can make the same one from an agent folder."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final
from urllib.parse import parse_qsl, urlencode

import click
from google.adk.runners import Runner

from kitaru_adk.adk import internals
from kitaru_adk.adk.patches import ServingPlugin

_OPTIONS: Final = (
    "session_service_uri",
    "artifact_service_uri",
    "memory_service_uri",
    "use_local_storage",
    "extra_plugins",
    "default_llm_model",
)
_PASSWORD: Final = re.compile(r"(?<=://)([^/:@]*):.*@")
_SECRET_NAME: Final = re.compile("pass|pwd|secret|token|key|credential|sig", re.IGNORECASE)
_RELATIVE_SQLITE: Final = re.compile(r"(sqlite[\w+]*:///)([^/:].*)")


def source_of(runner: Runner, server_options: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """None unless ADK has loaded its agent from a folder. The options default to those of the running `adk` command."""
    if (origin := internals.loaded_from(runner.agent)) is None:
        return None
    name, path = origin
    is_single_file = path.name != name.rpartition(".")[2]
    agents_dir = path if is_single_file else path.parents[name.count(".")]
    if server_options is None:
        command = click.get_current_context(silent=True)
        server_options = command.params if command else {}
    options = {option: _recorded(server_options.get(option)) for option in _OPTIONS}
    chosen = {option: value for option, value in options.items() if value not in (None, [])}
    return {"agents_dir": str(agents_dir.resolve()), "agent": name, "options": chosen, "parts": parts_of(runner)}


def parts_of(runner: Runner) -> list[str]:
    """The classes of a runner's services and plugins. A runner that lacks one of them cannot stand in for it."""
    plugins = [plugin for plugin in runner.plugin_manager.plugins if not isinstance(plugin, ServingPlugin)]
    parts = (runner.session_service, runner.artifact_service, runner.memory_service, *plugins)
    return [type(part).__name__ for part in parts if part is not None]


def _recorded(option: Any) -> Any:
    """A URI is kept without its secrets, which a database's driver also reads from the environment."""
    if isinstance(option, list | tuple):
        return list(option)
    if not (isinstance(option, str) and "://" in option):
        return option
    address, _, query = _PASSWORD.sub(r"\1@", option).partition("?")
    if relative := _RELATIVE_SQLITE.fullmatch(address):
        address = relative[1] + os.fspath(Path(relative[2]).resolve())
    kept = urlencode([(name, value) for name, value in parse_qsl(query) if not _SECRET_NAME.search(name)], safe="/")
    return f"{address}?{kept}" if kept else address
