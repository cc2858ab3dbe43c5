"""What a process sets up on first use. Set up once before the forks, it is spared in each of them."""

import asyncio
import contextlib
import functools
import importlib
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from pydantic import BaseModel

from kitaru_adk.store import open_store

_LIBRARY_FOLDERS: Final = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
)
_LOADED_LATE: Final = ("cryptography", "jsonschema")
"""Our own dependencies that wait until they are needed."""


@dataclass(frozen=True)
class Preload:
    """What a crash test's first process had to load, so that its parent can load it before the other forks."""

    modules: list[str]
    """Installed ones only: the user's own may do things on import that each process must do afresh."""
    models: list[tuple[str, str]]
    """The module and name of each pydantic model whose schema is built. google-genai puts that off until first use."""

    @classmethod
    def of_this_process(cls) -> "Preload":
        files = {name: getattr(module, "__file__", None) for name, module in sys.modules.copy().items()}
        modules = [name for name, file in files.items() if isinstance(file, str) and file.startswith(_LIBRARY_FOLDERS)]
        return cls(modules, [_name(model) for model in _models() if model.__pydantic_complete__])

    def apply(self) -> None:
        """A package that only the scenario imports is left to it: it may first have to set the environment."""
        for name in self.modules:
            package = name.partition(".")[0]
            if package in sys.modules or package in _LOADED_LATE:
                with contextlib.suppress(ImportError):  # some modules exist only once another has made them
                    importlib.import_module(name)
        built = set(self.models)
        for model in _models():
            if not model.__pydantic_complete__ and _name(model) in built:
                model.model_rebuild(raise_errors=False)
        _make_a_store()
        if "google.adk.runners" in sys.modules:
            _run_a_turn()


@functools.cache
def _make_a_store() -> None:
    with tempfile.TemporaryDirectory() as folder:
        open_store(Path(folder) / "store.db")


@functools.cache
def _run_a_turn() -> None:
    """A small turn on plain ADK fills the caches of ADK, pydantic and the interpreter, which no import does."""
    from google.adk.agents.llm_agent import LlmAgent
    from google.adk.runners import InMemoryRunner

    from kitaru_adk.testing.model import ScriptedModel, call

    async def echo(text: str) -> str:
        return text

    async def turn() -> None:
        agent = LlmAgent(name="preload", model=ScriptedModel([call("echo", text="hello"), "done"]), tools=[echo])
        await InMemoryRunner(agent).run_debug("hello", quiet=True)

    # The caller may be inside an event loop. The thread has ended before anything forks.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, turn()).result()


def _models(base: type[BaseModel] = BaseModel) -> Iterator[type[BaseModel]]:
    for model in base.__subclasses__():
        yield model
        yield from _models(model)


def _name(model: type[BaseModel]) -> tuple[str, str]:
    return model.__module__, model.__qualname__
