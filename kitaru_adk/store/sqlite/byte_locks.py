"""Locks on bytes of a file.

A process loses all its ordinary POSIX locks on a file when it closes any descriptor of it, as it does in copying the
file for a backup. Linux also has locks that belong to one descriptor, and so are safe from that.
"""

import fcntl
import os
import struct
import sys
from typing import Final

ARE_SAFE_FROM_COPYING: Final = sys.platform == "linux"


def request(kind: int, start: int, length: int) -> bytes:
    """Linux's `struct flock`, as `F_OFD_SETLK` takes it. `kind` is `F_RDLCK`, `F_WRLCK` or `F_UNLCK`."""
    return struct.pack("hhqqi0q", kind, os.SEEK_SET, start, length, 0)


def set_lock(descriptor: int, kind: int, start: int, length: int = 1) -> None:
    """Lock or unlock without waiting. `OSError` if another holds the bytes."""
    if sys.platform == "linux" and ARE_SAFE_FROM_COPYING:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request(kind, start, length))
    else:
        operation = {fcntl.F_RDLCK: fcntl.LOCK_SH, fcntl.F_WRLCK: fcntl.LOCK_EX}.get(kind)
        fcntl.lockf(descriptor, fcntl.LOCK_UN if operation is None else operation | fcntl.LOCK_NB, length, start)
