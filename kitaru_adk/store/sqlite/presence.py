"""Telling at once whether another process on this machine has died.

Each process locks one byte of a shared, empty file, and is known by that byte's offset. The kernel drops the lock
when the process ends, however it ends.
"""

import fcntl
import os
import secrets
import threading
import weakref


class Presence:
    def __init__(self, path: str) -> None:
        self._path = path
        self._token = secrets.randbits(62)
        self._descriptor: int | None = None
        self._opening = threading.Lock()

    def announce(self) -> int:
        """This process's token, which is locked from now on."""
        self._file()
        return self._token

    def is_gone(self, token: int) -> bool:
        if token == self._token:
            return False
        try:
            fcntl.lockf(self._file(), fcntl.LOCK_SH | fcntl.LOCK_NB, 1, token)
        except OSError:
            return False
        fcntl.lockf(self._file(), fcntl.LOCK_UN, 1, token)
        return True

    def _file(self) -> int:
        # One descriptor only: closing any would drop this process's lock.
        with self._opening:
            if self._descriptor is None:
                descriptor = os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600)
                weakref.finalize(self, os.close, descriptor)
                fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, self._token)
                self._descriptor = descriptor
            return self._descriptor
