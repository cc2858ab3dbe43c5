"""Finding the code of a served turn in a process that is not its server: a command, or a worker."""

import contextlib
import functools
import json
import pkgutil
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from google.adk.agents.llm_agent import LlmAgent
from google.adk.apps.app import App
from google.adk.auth.credential_service.in_memory_credential_service import InMemoryCredentialService
from google.adk.cli.service_registry import load_services_module
from google.adk.cli.utils import service_factory
from google.adk.cli.utils.agent_loader import AgentLoader, is_single_agent_directory
from google.adk.plugins.base_plugin import BasePlugin
from google.adk.runners import Runner

from kitaru_adk.adk import agent_folder, internals, patches
from kitaru_adk.adk.served import flows
from kitaru_adk.adk.served.plugin import flows_in_process, served_runner
from kitaru_adk.adk.served.sources import parts_of
from kitaru_adk.errors import KitaruStateError
from kitaru_adk.runtime import ASYNC, Definition, Mode, Scope, on_new_loop

_named_folders: dict[str, Path] = {}
"""By flow, the folder of agents that was named on the command line. It goes before the one on record."""


def find_served_flow(flow: str, source: dict[str, Any] | None) -> Definition:
    """The flow for an execution that has recorded this source. Stores hold this function's name: keep it."""
    app_name = flow.removeprefix(flows.FLOW_PREFIX)
    if flow in flows_in_process:
        return flows_in_process[flow]
    if flow in _named_folders:
        source = _in_folder(_named_folders[flow], app_name, source)
    if source is None:
        raise KitaruStateError(
            f"App {app_name!r} was not served from an agent folder, so its code has to be named. Add --code with a "
            "module or file that has its Runner at the top level. In Python, make that Runner first."
        )

    async def load() -> flows.Serving:  # on an event loop, as under ADK's servers
        return _load(app_name, source)

    serving = on_new_loop(load())  # now, so that an execution whose code does not load is left as it is

    @contextlib.asynccontextmanager
    async def lend(scope: Scope) -> AsyncIterator[flows.Serving]:
        async with serving.runner.runner:  # closed also when the turn parks: a waiting execution holds no MCP server
            yield serving

    return flows.served_flow(app_name, lend, source)


def flows_of_folder(folder: Path) -> list[Definition]:
    """The flows of an agent folder, or of each in a folder of them. An execution gets the services that it recorded."""
    if is_single_agent_directory(folder):
        return [_flow_in(folder.parent, folder.name)]
    return [_flow_in(folder, child.name) for child in sorted(folder.iterdir()) if is_single_agent_directory(child)]


def flows_of_runners(values: list[Any]) -> list[Definition]:
    """The flows of the runners among these values that have the plugin."""
    runners = [value for value in values if issubclass(type(value), Runner) and patches.serving_plugin(value)]
    return [served_runner(runner).flow for runner in runners]


def _flow_in(agents_dir: Path, app_name: str) -> Definition:
    load = functools.cache(lambda source: _load(app_name, json.loads(source)))

    @contextlib.asynccontextmanager
    async def lend(scope: Scope) -> AsyncIterator[flows.Serving]:
        past = scope.source_history if scope.mode is Mode.BACKTEST else None
        is_trusted = past is not None and not past.execution.imported  # a file must not name code to import
        recorded = past if past is not None and is_trusted else scope.history
        source = (await scope.journal.load(ASYNC, recorded.execution.reference))["maker"][1]
        source = _in_folder(agents_dir, app_name, source)
        yield load(json.dumps(source if past is None else source | {"parts": []}))  # a backtest may try other plugins

    _named_folders[flows.FLOW_PREFIX + app_name] = agents_dir
    return flows.served_flow(app_name, lend, _in_folder(agents_dir, app_name, None))


def _in_folder(agents_dir: Path, app_name: str, source: dict[str, Any] | None) -> dict[str, Any]:
    return (source or {"agent": app_name, "options": {}, "parts": []}) | {"agents_dir": str(agents_dir)}


def _load(app_name: str, source: dict[str, Any]) -> flows.Serving:
    folder = Path(source["agents_dir"], *source["agent"].split("."))
    known = dict(flows_in_process)
    try:
        with agent_folder.loading():
            runner = _runner(app_name, Path(source["agents_dir"]), source["agent"], source["options"])
        serving = served_runner(runner).serving
    except (Exception, SystemExit) as error:
        raise KitaruStateError(
            f"App {app_name!r} cannot be loaded from {folder}: {type(error).__name__}: {error}. "
            "Mend that, or add --code with the folder where it is now."
        ) from error
    finally:
        flows_in_process.clear()  # this runner has one execution's services, which need not be the next one's
        flows_in_process.update(known)
    origin = internals.loaded_from(runner.agent)
    if origin is not None and not origin[1].resolve().is_relative_to(Path(source["agents_dir"]).resolve()):
        raise KitaruStateError(
            f"App {app_name!r} cannot be loaded from {folder}: this process has already imported the one in "
            f"{origin[1]}. Continue this execution with a command of its own."
        )
    if missing := [part for part in source["parts"] if part not in parts_of(runner)]:
        raise KitaruStateError(
            f"App {app_name!r} was served with a {missing[0]}, which its folder {folder} does not give it. "
            "Add --code with a module or file that has the same Runner at the top level."
        )
    return serving


def _runner(app_name: str, agents_dir: Path, agent: str, options: dict[str, Any]) -> Runner:
    """As ADK's servers make it."""
    for holder in (agents_dir, agents_dir / agent):
        load_services_module(str(holder))
    loader = internals.nested_agent_loader(agents_dir) if "." in agent else AgentLoader(str(agents_dir))
    loaded = loader.load_agent(agent)
    if model := options.get("default_llm_model"):
        LlmAgent.set_default_model(model)
    app = loaded if isinstance(loaded, App) else App(name=agent.rpartition(".")[2], root_agent=loaded)
    extras = {path: pkgutil.resolve_name(path) for path in options.get("extra_plugins", ())}
    plugins = [found if isinstance(found, BasePlugin) else found(name=path) for path, found in extras.items()]
    local: dict[str, Any] = {
        "base_dir": agents_dir,
        "app_name_to_dir": None if app_name == agent else {app_name: agent},
        "use_local_storage": options.get("use_local_storage", True),
    }
    return Runner(
        app=app.model_copy(update={"plugins": [*app.plugins, *plugins]}),
        app_name=app_name,
        session_service=service_factory.create_session_service_from_options(
            session_service_uri=options.get("session_service_uri"), **local
        ),
        artifact_service=service_factory.create_artifact_service_from_options(
            artifact_service_uri=options.get("artifact_service_uri"), **local
        ),
        memory_service=service_factory.create_memory_service_from_options(
            base_dir=agents_dir, memory_service_uri=options.get("memory_service_uri")
        ),
        credential_service=InMemoryCredentialService(),
    )
