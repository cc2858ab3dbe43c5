"""The apps of one ADK server. Each runner that it makes is given the `Durable` plugin."""

import contextlib
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.adk.cli.api_server import ApiServer
from google.adk.runners import Runner

from kitaru_adk.adk import agent_folder, patches
from kitaru_adk.adk.served import ending
from kitaru_adk.adk.served.plugin import Durable, ServedRunner, served_runner
from kitaru_adk.runtime import CRASH_LIMIT, Host


class Apps:
    """Stands between a server and its runners. `options` are those from which the server's services were made."""

    def __init__(self, server: ApiServer, options: Mapping[str, Any]) -> None:
        self.server = server
        self.host = Host("server", crash_limit=CRASH_LIMIT)
        self.loaded: dict[str, ServedRunner] = {}
        self._options = options
        self._adks_runner = server.get_runner_async
        server.get_runner_async = self._runner  # type: ignore[method-assign]
        # Or one app's .env could move every app to another store.
        loader: Any = server.agent_loader
        loader.load_agent = agent_folder.own_variables_kept()(loader.load_agent)
        patches.install_serving()
        ending.watch_deletions(server.session_service, None)  # a session may be deleted before its app is loaded

    async def served(self, app_name: str) -> ServedRunner:
        """What serves this app's turns now. An app that does not load raises ADK's `HTTPException`."""
        served = served_runner(await self._adks_runner(app_name))
        if self.loaded.get(app_name) is not served:  # it is new, or --reload_agents has made it again
            served.host = self.host
            served.describe_server(self._options)
            self.loaded[app_name] = served
        return served

    def unloaded(self) -> list[str]:
        """The apps that nothing has needed yet."""
        return [name for name in self.server.agent_loader.list_agents() if name not in self.loaded]

    def may_have_own_store(self, app_name: str) -> bool:
        """Told without loading the app, which would run its code and put its .env into the shared environment."""
        for name in self.server.extra_plugins:
            with contextlib.suppress(Exception):  # ADK reports it when it makes a runner
                if isinstance(pkgutil.resolve_name(name), Durable):
                    return True
        if self._options.get("agent_loader") is not None:
            return True
        folder = Path(self.server.agents_dir, *app_name.split("."))
        return any(b"Durable" in file.read_bytes() for file in folder.glob("*.py") if file.is_file())

    async def _runner(self, app_name: str) -> Runner:
        return (await self.served(app_name)).runner
