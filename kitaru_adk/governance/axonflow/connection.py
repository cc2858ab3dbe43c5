"""The requests that calls wait for.

Connections belong to one event loop, and callers come from many: `run_sync` makes one for each turn. So every request
is made on the background loop, where connections are reused and the breaker needs no lock.
"""

import asyncio
import contextlib
import functools
import os
import weakref

import httpx

from kitaru_adk.background import in_background
from kitaru_adk.governance.axonflow import exchange
from kitaru_adk.governance.axonflow.breaker import Breaker
from kitaru_adk.governance.axonflow.settings import Settings


class Connection:
    """One process's connections to the platform."""

    def __init__(self, settings: Settings) -> None:
        self._timeout = settings.call_timeout_seconds
        self._breaker = Breaker(settings.breaker_failure_threshold, settings.breaker_recovery_seconds)

    async def send(self, request: httpx.Request, *, past_breaker: bool = False) -> httpx.Response:
        """The whole response, of any status."""
        return await asyncio.wrap_future(in_background(self._send(request, past_breaker)))

    async def _send(self, request: httpx.Request, past_breaker: bool) -> httpx.Response:
        client = self._client
        guard = contextlib.nullcontext() if past_breaker else self._breaker.guarding()
        with guard, exchange.sorting_failures(self._timeout):
            async with asyncio.timeout(self._timeout):  # httpx's own starts again at each byte
                return await client.send(request)

    @functools.cached_property
    def _client(self) -> httpx.AsyncClient:
        with exchange.setting_up():
            client = httpx.AsyncClient(timeout=None, **exchange.client_options())
        weakref.finalize(self, _close, client, asyncio.get_running_loop(), os.getpid()).atexit = False
        return client


def _close(client: httpx.AsyncClient, loop: asyncio.AbstractEventLoop, owner: int) -> None:
    if os.getpid() == owner:
        asyncio.run_coroutine_threadsafe(client.aclose(), loop)
    else:
        _inherited.append(client)


_inherited: list[httpx.AsyncClient] = []
