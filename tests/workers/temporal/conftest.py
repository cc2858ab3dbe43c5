from datetime import timedelta

import pytest

from kitaru_adk.workers.temporal import attempts, sweep, worker, workflow
from tests.support.processes import in_child, wait_until
from tests.support.temporal import Temporal
from tests.workers.fleet import Fleet


@pytest.fixture(scope="session")
def temporal():
    server = Temporal()
    yield server
    server.remove()


@pytest.fixture(autouse=True)
def store(store, postgres, monkeypatch):
    monkeypatch.setenv("KITARU_ADK_STORE", url := postgres.url())
    monkeypatch.setenv("KITARU_ADK_KEY", "the key of the tests")
    for name in ("NAMESPACE", "TASK_QUEUE", "API_KEY", "TLS", "PROFILE"):
        monkeypatch.delenv(f"TEMPORAL_{name}", raising=False)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", "temporal.toml")
    return url


@pytest.fixture
def fleet(temporal, store):
    with Fleet("--temporal", temporal.address) as fleet:
        yield fleet


@pytest.fixture
def tell(temporal, monkeypatch):
    """Run a function in an application that knows of Temporal. This process does not: it must stay fit to fork."""

    def tell(function):
        def run():
            monkeypatch.setenv("KITARU_ADK_TEMPORAL", temporal.address)
            function()

        in_child(run)

    return tell


@pytest.fixture
def reaches(client):
    def reaches(status, *exec_ids, timeout=40):
        for exec_id in exec_ids:
            wait_until(lambda exec_id=exec_id: client.executions.get(exec_id).status == status, timeout)

    return reaches


@pytest.fixture
def no_sweep(monkeypatch):
    """So that only a signal or a timer can move an execution."""
    monkeypatch.setattr(sweep.Sweep, "_overdue", lambda self: [])


@pytest.fixture
def short_silence(monkeypatch):
    monkeypatch.setattr(workflow, "SILENCE", timedelta(seconds=1))
    for module in (attempts, worker):
        monkeypatch.setattr(module, "HEARTBEAT_SECONDS", 0.2)


def submit(flow, tag, *args):
    return flow.with_options(exec_id=tag).submit(tag, *args)
