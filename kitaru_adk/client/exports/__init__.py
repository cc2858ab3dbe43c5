"""One execution as one file, out of a store and into another."""

import dataclasses
from pathlib import Path

from kitaru_adk import values
from kitaru_adk.client import files
from kitaru_adk.client.exports import archive, checks
from kitaru_adk.client.exports.archive import Export, Invalid
from kitaru_adk.client.exports.redaction import without_secrets
from kitaru_adk.errors import KitaruExecutionError, KitaruStateError, KitaruUsageError
from kitaru_adk.runtime import describe_error
from kitaru_adk.store import Store, transfer
from kitaru_adk.store.records import ExecutionStatus, WaitStatus
from kitaru_adk.store.transfer import Contents


def write(store: Store, exec_id: str, path: Path) -> None:
    if files.has_data(path) and not archive.is_export(path):
        raise KitaruUsageError(f"{path} exists and is not an export, so it was left as it is. Choose another path.")
    try:
        data = archive.compressed(archive.lines(_contents_of(store, exec_id)))
    except Invalid as problem:
        raise KitaruUsageError(f"Execution {exec_id} cannot be exported: {problem}. Copy the store instead.") from None
    with files.replacing(path, mode=0o600) as file:
        file.write(data)


def read(path: Path) -> Export:
    """A file's contents, checked in full."""
    try:
        export = archive.read(path)
        checks.check(export.contents)
    except Invalid as problem:
        raise KitaruUsageError(f"{path} cannot be imported: {problem}. Nothing was written.") from None
    return export


def add(store: Store, export: Export) -> bool:
    """False if the store already holds the very same."""
    contents = _inert(store, export)
    exec_id = contents.execution.exec_id
    tags = store.peek(values.Packed(contents.execution.tags, contents.blobs))
    while not transfer.add(store.database, contents, tags):
        if (existing := store.executions.get(exec_id)) is None:  # it has just been deleted
            continue
        if existing.imported == export.digest or _is_held(store, export.contents):
            return False
        is_same_run = existing.started_at == contents.execution.started_at
        raise KitaruStateError(
            f"The store {store.database.location} already has "
            f"{f'execution {exec_id}, at another stage' if is_same_run else f'another execution called {exec_id}'}. "
            "Nothing was written. Import the file into another store, or delete that execution first."
        )
    return True


def _contents_of(store: Store, exec_id: str) -> Contents:
    if (contents := transfer.read(store.database, exec_id)) is None:
        raise KitaruStateError(f"Execution {exec_id} was deleted while it was being exported.")
    slots = {checkpoint.slot for checkpoint in contents.checkpoints}
    contents.entries = [entry for entry in contents.entries if entry.slot in slots]  # a crash may leave others
    return without_secrets(contents, store.blob)


def _is_held(store: Store, contents: Contents) -> bool:
    try:
        return _comparable(_contents_of(store, contents.execution.exec_id)) == _comparable(contents)
    except Invalid:
        return False


def _comparable(contents: Contents) -> list[bytes]:
    """Without the names of each turn's session, which a store fills in where an export of format 1 has none."""
    unnamed = [dataclasses.replace(row, app_name=None, user_id=None, session_id=None) for row in contents.checkpoints]
    return archive.lines(dataclasses.replace(contents, checkpoints=unnamed))


def _inert(store: Store, export: Export) -> Contents:
    """An unfinished execution arrives cancelled, so that no worker, inbox or timer takes it for work to do."""
    contents = export.contents
    execution = dataclasses.replace(contents.execution, imported=export.digest)
    if not ExecutionStatus(execution.status).is_finished:
        error = KitaruExecutionError(f"It was {execution.status} when it was exported, and an import does not go on.")
        execution.failure = values.pack(describe_error(error), store.sealer).text
        execution.status, execution.ended_at = ExecutionStatus.CANCELLED, store.database.now()
    waits = [
        dataclasses.replace(wait, status=WaitStatus.WITHDRAWN) if wait.status == WaitStatus.PENDING else wait
        for wait in contents.waits
    ]
    return dataclasses.replace(contents, execution=execution, waits=waits)
