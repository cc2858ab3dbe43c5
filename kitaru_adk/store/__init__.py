"""Where executions are kept. All SQL is in this package, written once against `database.Database`."""

import collections
import os
import re
import threading
import weakref
from pathlib import Path
from typing import Any

from kitaru_adk import extras, settings, values
from kitaru_adk.errors import KitaruStateError, KitaruUsageError
from kitaru_adk.store import blobs, waits
from kitaru_adk.store.attempts import Attempts
from kitaru_adk.store.coordination.turn_queue import TurnQueue
from kitaru_adk.store.database import Database
from kitaru_adk.store.executions import Executions
from kitaru_adk.store.keys import Keys
from kitaru_adk.store.records import Value, WaitRecord
from kitaru_adk.store.sqlite.database import SqliteDatabase
from kitaru_adk.values import Link, Packed, View


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.executions = Executions(database)
        self.attempts = Attempts(database)
        self.turn_queue = TurnQueue(database)
        keys = Keys(database)
        self.sealer = values.Sealer(keys.stored, keys.note)

    def load(self, value: Value | None, view: View = View.EXACT) -> Any:
        return None if value is None else values.decode(value, self.blob, self.sealer, view)

    def peek(self, packed: Packed, view: View = View.EXACT) -> Any:
        """Decode a value whose blobs may not have been written yet."""
        return values.decode(packed.text, lambda name: packed.blobs.get(name) or self.blob(name), self.sealer, view)

    def load_chain(self, head: Link | None, view: View = View.EXACT) -> list[Any]:
        def follow(link: Link) -> Any:
            node = values.decode(self.blob(link.address), self.blob, self.sealer, view)
            if isinstance(node["previous"], str):  # as `View.JSON` shows a link
                node["previous"] = Link(node["previous"].removeprefix("sha256:"))
            return node

        return values.read_chain(head, follow)

    def blob(self, address: str) -> bytes:
        return blobs.read(self.database, address)

    def stands_for(self, other: "Store") -> bool:
        """Whether a flow that runs in this store, and names the other for a child, means this one."""
        return other is self

    def answer(self, number: int, wait: WaitRecord, value: Packed) -> WaitRecord:
        return waits.answer(self.database, number, wait.position, value)


_POSTGRES = ("postgresql://", "postgres://")

_stores: weakref.WeakValueDictionary[str, Store] = weakref.WeakValueDictionary()
_recent: collections.deque[Store] = collections.deque(maxlen=4)  # kept open between one flow and the next
_opening = threading.Lock()


def is_at(store: Store, url: str) -> bool:
    return _stores.get(url.strip()) is store


def _name(location: settings.StoreLocation | None) -> str:
    text = settings.store_location(location)
    if text.strip().startswith(_POSTGRES):
        return text.strip()
    if re.match(r"[\w+]+:/", text) or re.search("://|password=", text) or text == ":memory:" or "\0" in text:
        shown = repr(text) if text == ":memory:" else repr(re.split("[:=]", text)[0]) + "..."  # it may hold a password
        raise KitaruUsageError(f"The store {shown} is neither the path of a SQLite file nor a postgresql:// URL.")
    return os.path.realpath(os.path.expanduser(text))


def _connect(name: str, *, create: bool) -> Database:
    if not name.startswith(_POSTGRES):
        return SqliteDatabase(Path(name), create=create)
    with extras.needed("postgres", "A PostgreSQL store"):
        from kitaru_adk.store.postgres.address import Address
        from kitaru_adk.store.postgres.database import PostgresDatabase
    return PostgresDatabase(Address.parse(name), create=create)


def open_store(location: settings.StoreLocation | None = None) -> Store:
    """The store at this location, else the configured one. A process has one `Store` for each."""
    return _open(_name(location), create=True)


def open_existing_store(location: settings.StoreLocation | None = None) -> Store:
    """For looking, which must not leave an empty store in the wrong place: `KitaruStateError` if there is none."""
    return _open(_name(location), create=False)


def store_exists(location: settings.StoreLocation | None = None) -> bool:
    """One that is there but unusable raises the error that explains it."""
    try:
        open_existing_store(location)
    except KitaruStateError:
        return False
    return True


def _open(name: str, *, create: bool) -> Store:
    with _opening:
        store = _stores.get(name)
        if store is None or store.database.needs_reopening():
            store = _stores[name] = Store(_connect(name, create=create))
            _recent.append(store)
        return store


os.register_at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release)
