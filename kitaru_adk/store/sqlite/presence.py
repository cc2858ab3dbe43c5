"""Telling at once whether another process on this machine has died.

Each process locks one byte of a shared, empty file, and is known by that byte's offset. The kernel drops the lock
when the process ends, however it ends.
"""

import fcntl
import os
import secrets
import threading
import weakref
from typing import Final

from kitaru_adk.store.sqlite import byte_locks

_PROCESS_IDS: Final = 2**22


class Presence:
    """This process's lock in the file, and its view of the others'."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._token = secrets.randbits(40) * _PROCESS_IDS + os.getpid()
        self._descriptor: int | None = None
        self._closing: weakref.finalize[[int], Presence] | None = None
        self._opening = threading.Lock()

    def announce(self) -> int:
        """This process's token, which is locked from now on."""
        self._file()
        return self._token

    def is_gone(self, token: int) -> bool:
        """Whether the process of this token is known to have ended."""
        if token == self._token:
            return False
        try:
            byte_locks.set_lock(self._file(), fcntl.F_RDLCK, token)
        except OSError:
            return False
        byte_locks.set_lock(self._file(), fcntl.F_UNLCK, token)
        return byte_locks.ARE_SAFE_FROM_COPYING or not _exists(token % _PROCESS_IDS)

    def leave_to_parent(self) -> None:
        """After a fork. The child's copy of the descriptor would keep the lock after its parent's death."""
        if self._closing is not None:
            self._closing()

    def _file(self) -> int:
        with self._opening:
            if self._descriptor is None:
                descriptor = os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600)
                self._closing = weakref.finalize(self, os.close, descriptor)
                byte_locks.set_lock(descriptor, fcntl.F_WRLCK, self._token)
                self._descriptor = descriptor
            return self._descriptor


def _exists(process_id: int) -> bool:
    try:
        os.getpgid(process_id)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
