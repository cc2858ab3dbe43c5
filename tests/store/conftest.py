import pytest

from tests.support.proxy import Proxy


@pytest.fixture
def proxy(postgres, store, monkeypatch):
    """The test's PostgreSQL store is reached through it."""
    made = Proxy(postgres.port)
    monkeypatch.setenv("KITARU_ADK_STORE", made.before(store))
    yield made
    made.close()
