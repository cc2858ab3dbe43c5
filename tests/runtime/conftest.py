"""A test that takes `mode` runs twice: with a sync flow and checkpoints, and with async ones.

It writes them once, as coroutines. In the sync mode nothing in them suspends, so each is made a plain function.
"""

import asyncio
import functools
import time

import pytest

import kitaru_adk
from kitaru_adk.runtime.sync_async import complete


class Mode:
    def __init__(self, is_async):
        self.is_async = is_async

    def flow(self, function=None, **options):
        if function is None:
            return functools.partial(self.flow, **options)
        return kitaru_adk.flow(**options)(function if self.is_async else _plain(function))

    def checkpoint(self, function=None, **options):
        if function is None:
            return functools.partial(self.checkpoint, **options)
        if self.is_async:
            return kitaru_adk.checkpoint(**options)(function)
        recorded = kitaru_adk.checkpoint(**options)(_plain(function))

        async def awaitable(*args, **kwargs):
            return recorded(*args, **kwargs)

        return awaitable

    async def pause(self, seconds):
        await asyncio.sleep(seconds) if self.is_async else time.sleep(seconds)


def _plain(function):
    @functools.wraps(function)
    def plain(*args, **kwargs):
        return complete(function(*args, **kwargs))

    return plain


@pytest.fixture(params=["sync", "async"])
def mode(request):
    return Mode(request.param == "async")


@pytest.fixture
def impatient(monkeypatch):
    """A resume soon gives up on code that does not do what it did before."""
    monkeypatch.setattr("kitaru_adk.runtime.ordering.PATIENCE_SECONDS", 0.1)


@pytest.fixture
def executions(client):
    return client.executions
