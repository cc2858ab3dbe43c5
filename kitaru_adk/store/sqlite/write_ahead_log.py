"""SQLite's log file, which the store syncs itself. SQLite holds no lock on it, so it is safe to open and close."""

import os
import weakref

from kitaru_adk.disk import sync_file


class WriteAheadLog:
    def __init__(self, store: str, failure: OSError | None = None) -> None:
        self._path = f"{store}-wal"
        self._descriptor: int | None = None
        self.failure = failure
        """The kernel reports a lost write only once, so after one failure no later sync can vouch for the log."""

    def flush(self) -> None:
        if self.failure is not None:
            raise self.failure
        if self._descriptor is None:
            try:
                self._descriptor = descriptor = os.open(self._path, os.O_RDWR)
            except FileNotFoundError:  # it was checkpointed and synced
                return
            weakref.finalize(self, os.close, descriptor)
        try:
            sync_file(self._descriptor)
        except OSError as error:
            self.failure = error
            raise
