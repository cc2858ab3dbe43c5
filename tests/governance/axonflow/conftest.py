import os
import socket

import pytest

from kitaru_adk.governance import AxonFlow
from tests.governance.axonflow.platform import Platform


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("AXONFLOW_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def platform():
    platform = Platform()
    yield platform
    platform.stop()


@pytest.fixture
def closed_port():
    """The URL of a port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def axonflow(platform):
    """Makes deciders for the stand-in, and stops their threads afterwards."""
    made = []

    def make(endpoint=platform.url, client_id="loan-desk", client_secret="example-secret", **settings):
        settings.setdefault("approval_poll_interval_seconds", 0.002)
        made.append(AxonFlow(endpoint, client_id, client_secret, **settings))
        return made[-1]

    yield make
    for decider in made:
        decider.close()
