"""Creating a SQLite store, and bringing an older one up to the present format."""

import sqlite3
from typing import Final

from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.store import schema

APPLICATION_ID: Final = int.from_bytes(b"KADK")


class Connection(sqlite3.Connection):
    def hold(self, name: str) -> None:
        """SQLite has one writer at a time, who thus holds every name."""


def prepare(connection: Connection, location: str) -> None:
    version = _version(connection, location)
    connection.execute("PRAGMA journal_mode = WAL").fetchall()
    if version == schema.format_version():
        return
    statements = _creation_statements() if version == 0 else []
    connection.execute("BEGIN IMMEDIATE")
    version = _version(connection, location)  # another process may have been first
    if version == 0:
        for statement in statements:
            connection.execute(statement)
    else:
        for migrate in schema.MIGRATIONS[version - 1 :]:
            migrate(connection)
    connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    connection.execute(f"PRAGMA user_version = {schema.format_version()}")
    connection.execute("COMMIT")


def _version(connection: sqlite3.Connection, location: str) -> int:
    application, version, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != APPLICATION_ID and (tables or version):
        raise KitaruBackendError(
            f"The store {location} cannot be used: it is another program's database. Choose another path."
        )
    schema.refuse_if_newer(version, location)
    return int(version)


def _creation_statements() -> list[str]:
    import sqlite_utils  # only a new store pays for the import

    # sqlite-utils commits as it goes, so it builds the schema in memory and the store takes it in one transaction.
    draft = sqlite_utils.Database(memory=True)
    for table in schema.TABLES:
        key = table.primary_key
        draft.create_table(table.name, table.columns, pk=key if len(key) > 1 else key[0])
    statements = [table.schema for table in draft.tables]
    draft.close()
    return statements + schema.INDEXES
