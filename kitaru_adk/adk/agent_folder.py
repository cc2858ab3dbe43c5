"""The flow behind `kitaru-adk run`: one message to an agent folder, loaded as `adk run` loads it."""

import contextlib
import json
import logging
import os
import sys
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from google.adk.apps.app import App
from google.adk.auth.credential_service.in_memory_credential_service import InMemoryCredentialService
from google.adk.cli.service_registry import load_services_module
from google.adk.cli.utils import service_factory
from google.adk.cli.utils.agent_loader import AgentLoader
from google.adk.runners import Runner

from kitaru_adk.adk.handoffs import waits
from kitaru_adk.adk.results import ADKRunRequest, ADKRunResult, text_of
from kitaru_adk.adk.runner import KitaruADKRunner
from kitaru_adk.errors import KitaruStateError, KitaruUsageError
from kitaru_adk.runtime import checkpoint, flow, log, on_new_loop, tidy_unhandled_logs

logger = logging.getLogger("kitaru_adk")

_WAITS: Final = {
    "tool_confirmation": waits.wait_for_tool_confirmation,
    "credential_request": waits.wait_for_credential,
    "human_input": waits.wait_for_human_input,
}
_OWN_VARIABLES: Final = "KITARU_ADK_"


# Stores hold the names of this flow, its arguments and its checkpoint: keep them.
@flow
async def agent_folder(folder: str, message: str, user_id: str, session_id: str | None) -> str:
    start = starting_point()
    chat = session_id or start["new_session_id"]
    with _working_in(start["directory"]):
        adk_runner = _runner(Path(folder))
        try:
            runner = KitaruADKRunner(adk_runner)
            request = ADKRunRequest(user_id=user_id, session_id=chat, message=message)
            while True:
                result = await runner.run(request)
                log(session_id=result.session_id)
                if not result.handoffs:
                    return _final_text(result)
                request = _WAITS[result.handoffs[-1].kind](result, user_id=user_id, session_id=chat)
        finally:
            await adk_runner.close()  # also when the flow parks: a waiting execution holds no MCP server


@checkpoint
def starting_point() -> dict[str, str]:
    """Not arguments of the flow, because the same command must find the same execution from anywhere."""
    return {"directory": os.getcwd(), "new_session_id": str(uuid.uuid4())}


def check(folder: Path) -> None:
    """Raise `KitaruUsageError` unless the folder loads."""

    async def load() -> None:  # on an event loop, as in the flow and under `adk run`
        _app(folder)

    on_new_loop(load())


def _working_in(directory: str) -> contextlib.AbstractContextManager[None]:
    """So that the agent's relative paths mean the same wherever the execution is continued."""
    if os.path.isdir(directory):
        return contextlib.chdir(directory)
    logger.warning("The execution started in %s, which is gone. Relative paths now start here.", directory)
    return contextlib.nullcontext()


def _runner(folder: Path) -> Runner:
    app, parent = _app(folder), folder.parent
    places = {app.name: folder.name}
    return Runner(
        app=app,
        session_service=service_factory.create_session_service_from_options(base_dir=parent, app_name_to_dir=places),
        artifact_service=service_factory.create_artifact_service_from_options(base_dir=parent, app_name_to_dir=places),
        memory_service=service_factory.create_memory_service_from_options(base_dir=parent),
        credential_service=InMemoryCredentialService(),
    )


def _app(folder: Path) -> App:
    if not folder.is_dir():
        raise KitaruUsageError(
            f"There is no agent folder at {folder}. Name the folder that holds agent.py or root_agent.yaml."
        )
    _imports.switch_to(folder)
    try:
        with loading():
            load_services_module(str(folder))
            loaded = AgentLoader(str(folder.parent)).load_agent(folder.name)
        return loaded if isinstance(loaded, App) else App(name=folder.name, root_agent=loaded)
    except (Exception, SystemExit) as error:
        raise KitaruUsageError(
            f"The agent folder {folder} cannot be loaded: {type(error).__name__}: {error}"
        ) from error


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """A command loads an agent folder in here."""
    _quieten_adk()
    with own_variables_kept():
        yield


@contextlib.contextmanager
def own_variables_kept() -> Iterator[None]:
    """An agent that is loaded in here cannot set this library's environment variables."""
    before = dict(os.environ)
    try:
        yield
    finally:
        _keep_own_variables(before)


def _quieten_adk() -> None:
    """Logging that the agent sets up itself still gets everything."""
    warnings.filterwarnings("ignore", message=r"\[EXPERIMENTAL\]")  # about services that the user did not choose
    tidy_unhandled_logs()


def _keep_own_variables(before: dict[str, str]) -> None:
    """A store or a key chosen in `.env` would be unknown to the commands that answer and continue the execution."""
    for name in [name for name in os.environ.keys() - before.keys() if name.startswith(_OWN_VARIABLES)]:
        del os.environ[name]
        if name not in _imports.ignored:
            _imports.ignored.add(name)
            logger.warning("%s is ignored in an agent's .env. Set it in the environment of every command.", name)


class _Imports:
    """`executions recover` loads one folder after another, and none may get an earlier one's modules or `.env`."""

    def __init__(self) -> None:
        self.ignored: set[str] = set()
        self._folder: Path | None = None

    def switch_to(self, folder: Path) -> None:
        if folder == self._folder:
            return
        if self._folder is not None:
            self._forget(self._folder)
        self._folder, self._environ, self._path, self._modules = folder, dict(os.environ), sys.path[:], set(sys.modules)

    def _forget(self, folder: Path) -> None:
        for name in sys.modules.keys() - self._modules:
            if _is_from(name, folder):
                del sys.modules[name]
        sys.path[:] = self._path
        os.environ.clear()
        os.environ.update(self._environ)


_imports: Final = _Imports()


def _is_from(module: str, folder: Path) -> bool:
    """Whether it was found through the two entries that ADK puts on the path. A virtual environment there is not."""
    top = module.partition(".")[0]
    file = getattr(sys.modules[module], "__file__", None)
    if file is None:  # the agent's folder itself, if it has no __init__.py
        return top == folder.name
    places = (entry / name for entry in (folder, folder.parent) for name in (top, f"{top}.py"))
    return any(map(Path(file).is_relative_to, places))


def _final_text(result: ADKRunResult) -> str:
    """The last thing that the agent said, or that a workflow's node returned."""
    for event in reversed(result.events):
        parts = event.get("content", {}).get("parts", ())
        if text := text_of([part for part in parts if "text" in part]):
            return text
        if (output := event.get("output")) is not None:
            return output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
        if "errorCode" in event:
            cause = f"{event['errorCode']} {event.get('errorMessage', '')}".rstrip(". ")
            raise KitaruStateError(
                f"Agent {event['author']!r} gave no answer: {cause}. "
                "To ask its model again, replay the execution with --at and that call's id."
            )
    return ""
