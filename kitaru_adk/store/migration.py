"""Bringing a store, be it empty or of an older format, up to what `schema` describes.

Tables, columns and indexes follow from the descriptions. Only what becomes of existing rows is written out, in
`DATA_STEPS`. All of it happens in the one transaction that records the new version.
"""

from collections.abc import Callable, Collection
from typing import Final, Protocol

from kitaru_adk.store import schema
from kitaru_adk.store.database import Transaction
from kitaru_adk.store.schema import Table


class Catalog(Protocol):
    """A dialect's way to see and change which tables, columns and indexes there are."""

    def columns(self, table: Table) -> Collection[str]:
        """The names of the columns that the table has now: none if it does not exist."""

    def indexes(self) -> Collection[str]:
        """The names of the store's indexes."""

    def create_table(self, table: Table) -> None:
        """Create the table as it is described."""

    def add_column(self, table: Table, name: str) -> None:
        """Add one of the table's described columns. Existing rows get its default, or NULL."""


def migrate(db: Transaction, catalog: Catalog, version: int) -> None:
    """Bring up a store of this format, which is 0 if it is empty. The caller records the new one, and commits."""
    for table in schema.TABLES:
        if present := catalog.columns(table):
            for name in table.columns:
                if name not in present:
                    catalog.add_column(table, name)
        else:
            catalog.create_table(table)
    indexes = catalog.indexes()
    for statement in schema.INDEXES:
        if statement.partition(" INDEX ")[2].split()[0] not in indexes:
            db.execute(statement)
    for reached, steps in DATA_STEPS.items():
        if 0 < version < reached:
            for step in steps:
                step(db)


DATA_STEPS: Final[dict[int, list[Callable[[Transaction], None]]]] = {
    2: [],
}
"""By the format that they lead to. They run in order, once every described table, column and index exists."""
