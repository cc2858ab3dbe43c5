"""Creating a SQLite store, and bringing an older one up to the present format."""

import sqlite3
from collections.abc import Collection
from typing import Final

from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.store import migration, schema
from kitaru_adk.store.schema import Table

APPLICATION_ID: Final = int.from_bytes(b"KADK")


class Connection(sqlite3.Connection):
    send = sqlite3.Connection.execute

    def hold(self, name: str) -> None:
        """SQLite has one writer at a time, who thus holds every name."""


def prepare(connection: Connection, location: str) -> None:
    """Make the file a store of the present format, unless it is one."""
    version = _version(connection, location)
    connection.execute("PRAGMA journal_mode = WAL").fetchall()
    if version == schema.FORMAT:
        return
    catalog = _Catalog(connection)
    connection.execute("BEGIN IMMEDIATE")
    migration.migrate(connection, catalog, _version(connection, location))  # another process may have been first
    connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    connection.execute(f"PRAGMA user_version = {schema.FORMAT}")
    connection.execute("COMMIT")
    if version:  # the log is now as large as the blobs, and the first flow to run should not pay for folding it in
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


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


class _Catalog:
    """sqlite-utils makes the tables and columns, inside the connection's open transaction."""

    def __init__(self, connection: Connection) -> None:
        import sqlite_utils  # only a store that is new or old pays for the import

        self._utils = sqlite_utils.Database(connection, recursive_triggers=False, execute_plugins=False)

    def columns(self, table: Table) -> Collection[str]:
        return self._utils.table(table.name).columns_dict

    def indexes(self) -> Collection[str]:
        return [index.name for table in self._utils.tables for index in table.indexes]

    def create_table(self, table: Table) -> None:
        key = table.primary_key
        self._utils.create_table(
            table.name,
            table.columns,
            pk=key if len(key) > 1 else key[0],
            not_null=set(table.defaults),
            defaults=_defaults(table),
        )

    def add_column(self, table: Table, name: str) -> None:
        self._utils.table(table.name).add_column(name, table.columns[name], not_null_default=_defaults(table).get(name))


def _defaults(table: Table) -> dict[str, int | float | str]:
    return {name: int(value) if isinstance(value, bool) else value for name, value in table.defaults.items()}
