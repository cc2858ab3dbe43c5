"""Telling at once whether an owner on this machine has died, where the store is no file that it could lock.

A process is known by its id and a hash of where that id means something. Every doubt counts as alive, and is left to
the lease: another machine or container, a system without /proc, an id that has been given out again.
"""

import functools
import hashlib
import os
import secrets
import socket
from pathlib import Path
from typing import Final

_IDS: Final = 2**22


@functools.cache
def _place() -> int:
    try:
        boot, namespace = Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")
    except OSError:
        return secrets.randbits(40)
    return int.from_bytes(hashlib.sha256(f"{socket.gethostname()} {boot} {namespace}".encode()).digest()[:5])


def own_token() -> int:
    return _place() * _IDS + os.getpid()


def is_here(token: int) -> bool:
    """Whether that process is, or was, on this machine and in this container."""
    return token // _IDS == _place()


def is_gone(token: int) -> bool:
    """Whether that process is known to have ended."""
    if not is_here(token):
        return False
    pid = token % _IDS
    try:
        os.kill(pid, 0)
        # A killed process keeps its id until its parent has asked how it ended.
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError as error:
        return isinstance(error, ProcessLookupError)
