"""OS users: who is at the other end of a socket, and what each may do."""

import contextlib
import os
import pwd
import socket
import struct
import sys
from dataclasses import dataclass

from kitaru_adk.errors import KitaruUsageError


@dataclass(frozen=True)
class Roles:
    """By user id, since one id may have several names."""

    agents: frozenset[int]
    approvers: frozenset[int]


def peer_uid(connection: socket.socket) -> int:
    """The effective user of the process that connected, from the kernel."""
    if sys.platform == "linux":
        layout, level, option = struct.Struct("iII"), socket.SOL_SOCKET, socket.SO_PEERCRED  # ucred: pid, uid, gid
    else:
        layout, level, option = struct.Struct("IIh16I"), 0, 1  # SOL_LOCAL, LOCAL_PEERCRED; xucred: version, uid, groups
    return int(layout.unpack(connection.getsockopt(level, option, layout.size))[1])


def name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:  # as in many containers
        return str(uid)


def own_name() -> str:
    return name_of(os.geteuid())


def uid_of(user: str) -> int:
    if user.isascii() and user.isdigit() and len(user) <= 10:
        return int(user)
    with contextlib.suppress(KeyError, ValueError):
        return pwd.getpwnam(user).pw_uid
    raise KitaruUsageError(f"There is no OS user {user!r}. Give a user's name or numeric id, one for each option.")
