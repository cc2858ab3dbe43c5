"""An execution and its descendants as one file, out of a store and into another."""

import dataclasses
from pathlib import Path

from kitaru_adk import values
from kitaru_adk.client import files
from kitaru_adk.client.exports import archive, checks
from kitaru_adk.client.exports.archive import Export, Invalid
from kitaru_adk.client.exports.redaction import without_secrets
from kitaru_adk.errors import KitaruExecutionError, KitaruStateError, KitaruUsageError
from kitaru_adk.runtime import describe_error
from kitaru_adk.store import Store, children, transfer
from kitaru_adk.store.records import ExecutionStatus, WaitStatus
from kitaru_adk.store.transfer import Contents


def write(store: Store, exec_id: str, path: Path) -> None:
    if files.has_data(path) and not archive.is_export(path):
        raise KitaruUsageError(f"{path} exists and is not an export, so it was left as it is. Choose another path.")
    try:
        data = archive.compressed(archive.lines(_family_of(store, exec_id)))
    except Invalid as problem:
        raise KitaruUsageError(f"Execution {exec_id} cannot be exported: {problem}. Copy the store instead.") from None
    with files.replacing(path, mode=0o600) as file:
        file.write(data)


def read(path: Path) -> Export:
    """A file's contents, checked in full."""
    try:
        export = archive.read(path)
        for contents in export.family:
            checks.check(contents)
    except Invalid as problem:
        raise KitaruUsageError(f"{path} cannot be imported: {problem}. Nothing was written.") from None
    return export


def add(store: Store, export: Export) -> bool:
    """False if the store already holds the very same."""
    family = [_inert(store, contents, export.digest) for contents in export.family]
    tagged = [(each, store.peek(values.Packed(each.execution.tags, each.blobs))) for each in family]
    while (contents := transfer.add(store.database, tagged)) is not None:
        exec_id = contents.execution.exec_id
        if (existing := store.executions.get(exec_id)) is None:  # it has just been deleted
            continue
        if contents is family[0] and (existing.imported == export.digest or _is_held(store, export)):
            return False
        is_same_run = existing.started_at == contents.execution.started_at
        raise KitaruStateError(
            f"The store {store.database.location} already has "
            f"{f'execution {exec_id}, at another stage' if is_same_run else f'another execution called {exec_id}'}. "
            "Nothing was written. Import the file into another store, or delete that execution first."
        )
    return True


def _family_of(store: Store, exec_id: str) -> list[Contents]:
    family = [_contents_of(store, exec_id)]  # first, so that each child that its rows name is found
    size = 0
    for child in store.database.read(lambda db: children.descendants(db, exec_id)):
        family.append(_contents_of(store, child.exec_id))
        size += sum(map(len, family[-1].blobs.values()))
        archive.refuse_past_limits(unpacked=size)
    return family


def _contents_of(store: Store, exec_id: str) -> Contents:
    if (contents := transfer.read(store.database, exec_id)) is None:
        raise KitaruStateError(f"Execution {exec_id} was deleted while it was being exported.")
    slots = {checkpoint.slot for checkpoint in contents.checkpoints}
    contents.entries = [entry for entry in contents.entries if entry.slot in slots]  # a crash may leave others
    return without_secrets(contents, store.blob)


def _is_held(store: Store, export: Export) -> bool:
    try:
        held = _family_of(store, export.contents.execution.exec_id)
        return list(map(_comparable, held)) == list(map(_comparable, export.family))
    except Invalid:
        return False


def _comparable(contents: Contents) -> list[bytes]:
    """Without the names of each turn's session, which a store fills in where an export of format 1 has none."""
    unnamed = [dataclasses.replace(row, app_name=None, user_id=None, session_id=None) for row in contents.checkpoints]
    return archive.lines([dataclasses.replace(contents, checkpoints=unnamed)])


def _inert(store: Store, contents: Contents, digest: str) -> Contents:
    """An unfinished execution arrives cancelled, so that no worker, inbox or timer takes it for work to do."""
    execution = dataclasses.replace(contents.execution, imported=digest)
    if not ExecutionStatus(execution.status).is_finished:
        error = KitaruExecutionError(f"It was {execution.status} when it was exported, and an import does not go on.")
        execution.failure = values.pack(describe_error(error), store.sealer).text
        execution.status, execution.ended_at = ExecutionStatus.CANCELLED, store.database.now()
    waits = [
        dataclasses.replace(wait, status=WaitStatus.WITHDRAWN) if wait.status == WaitStatus.PENDING else wait
        for wait in contents.waits
    ]
    return dataclasses.replace(contents, execution=execution, waits=waits)
