import gc

import pytest

import kitaru_adk
from tests.support.ledger import Ledger
from tests.support.postgres import Postgres


def pytest_collection_modifyitems(items):
    # A fork costs in proportion to the memory of its parent, and importing LiteLLM doubles that.
    items.sort(key=lambda item: "litellm" in item.name)


@pytest.fixture(scope="module", autouse=True)
def imports_are_frozen():
    """Each full collection would otherwise walk all of ADK, and copy every page that is shared with a fork."""
    gc.collect()
    gc.freeze()


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_stores") and not metafunc.definition.get_closest_marker("sqlite"):
        metafunc.parametrize("store", ["sqlite", "postgres"], indirect=True)


@pytest.fixture(scope="session")
def postgres():
    server = Postgres()
    yield server
    server.remove()


@pytest.fixture(autouse=True)
def store(request, tmp_path, monkeypatch):
    """Each test has a folder and a store of its own, which the processes that it starts inherit."""
    is_postgres = getattr(request, "param", "sqlite") == "postgres"
    path = request.getfixturevalue("postgres").url() if is_postgres else tmp_path / "store.db"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KITARU_ADK_STORE", str(path))
    monkeypatch.delenv("KITARU_ADK_KEY", raising=False)
    monkeypatch.delenv("KITARU_ADK_TEMPORAL", raising=False)
    if is_postgres:
        monkeypatch.setenv("KITARU_ADK_KEY", "the key of the tests")
    yield path
    kitaru_adk.configure(store=None, temporal=None, encryption_key=None, secret_state_keys=None, lease_seconds=None)


@pytest.fixture
def client(store):
    return kitaru_adk.KitaruClient()


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger.txt")
