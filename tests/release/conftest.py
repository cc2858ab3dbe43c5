import gzip
from pathlib import Path

import pytest

from kitaru_adk import configure
from tests.release import shop
from tests.release.recorder import SCHEMA

FORMAT_1 = Path(__file__).with_name("format_1")
FORMAT_2 = Path(__file__).with_name("format_2")


@pytest.fixture
def recorded():
    """The folder of the format that `released` gives."""
    return FORMAT_1


@pytest.fixture
def released(recorded, store, monkeypatch):
    """Fills the test's store with what a release recorded, and gives the name of its database."""
    monkeypatch.setenv("KITARU_ADK_KEY", shop.KEY)
    configure(secret_state_keys=["token"], lease_seconds=1)
    if isinstance(store, Path):
        store.write_bytes(gzip.decompress((recorded / "sqlite.db.gz").read_bytes()))
        return "sqlite"
    import psycopg

    server, _, schema = store.partition("?schema=")
    with psycopg.connect(server) as connection:  # one transaction, so that no other test sees the first name
        connection.execute(gzip.decompress((recorded / "postgres.sql.gz").read_bytes()))
        connection.execute(f"ALTER SCHEMA {SCHEMA} RENAME TO {schema}")
    return "postgres"
