"""This process's line to Temporal. It has an event loop of its own, which no flow's code can block."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.runtime import Runtime, TelemetryConfig

from kitaru_adk.errors import KitaruBackendError

T = TypeVar("T")

FAILURES = (RuntimeError, ValueError, OSError)
"""What the SDK raises for bad settings and for a server that it cannot reach, beside its own `TemporalError`."""


class _Line:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.runtime = Runtime(telemetry=TelemetryConfig())  # the SDK's default one would not survive a fork
        self.clients: dict[str, Client] = {}
        threading.Thread(target=self.loop.run_forever, name="kitaru-adk-temporal", daemon=True).start()


_lines: dict[int, _Line] = {}
"""By process id. A fork leaves its parent's alone."""
_opening = threading.Lock()
os.register_at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release)


def _line() -> _Line:
    with _opening:
        if os.getpid() not in _lines:
            _lines[os.getpid()] = _Line()
        return _lines[os.getpid()]


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _line().loop)


async def client(address: str) -> Client:
    """Namespace, TLS and API key are the SDK's own settings, from its variables and its file."""
    line = _line()
    if address not in line.clients:
        options = ClientConfig.load_client_connect_config()
        options["target_host"] = address
        line.clients.setdefault(address, await Client.connect(**options, runtime=line.runtime))
    return line.clients[address]


def unusable(address: str, error: BaseException) -> KitaruBackendError:
    cause = "it did not answer in time" if isinstance(error, TimeoutError) else " ".join(str(error).split())
    return KitaruBackendError(
        f"Temporal at {address!r} cannot be used: {cause.rstrip('.')}. Check that it is running at that HOST:PORT, "
        "and $TEMPORAL_NAMESPACE, $TEMPORAL_API_KEY and the $TEMPORAL_TLS settings."
    )
