"""A signer's socket: taking the path, serving each connection, and leaving cleanly."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import stat
from collections.abc import Callable, Iterator
from typing import Any, Final

from kitaru_adk.errors import KitaruError, KitaruStateError, KitaruUsageError
from kitaru_adk.governance import os_users
from kitaru_adk.governance.signer import messages
from kitaru_adk.governance.signer.service import Service

logger = logging.getLogger(__name__)

_CLIENT_SECONDS: Final = 60.0
"""How long a client may take to send its request, or to read the reply."""
_LEAVING_SECONDS: Final = 2.0


@contextlib.contextmanager
def listening(path: str) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            os.makedirs(os.path.dirname(path), mode=0o755, exist_ok=True)
            _clear_if_stale(path)
            listener.bind(path)
            listener.listen(socket.SOMAXCONN)
            os.chmod(path, 0o666)  # anyone may connect, and the kernel says who did
            ours = os.lstat(path)
        except OSError as error:
            raise KitaruStateError(
                f"The signer cannot listen at {path} ({error.strerror}). Choose a folder that this user may write to."
            ) from None
        try:
            yield listener
        finally:
            with contextlib.suppress(OSError):
                now = os.lstat(path)  # a successor may have taken the path, and even the inode's number
                if (now.st_ino, now.st_ctime_ns) == (ours.st_ino, ours.st_ctime_ns):
                    os.unlink(path)


def _clear_if_stale(path: str) -> None:
    if not os.path.lexists(path):
        return None
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise KitaruUsageError(f"{path} exists and is not a socket. It was left as it is; choose another path.")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(path)
        except ConnectionRefusedError:
            return os.unlink(path)
        except BlockingIOError:  # alive, with a full queue
            pass
    raise KitaruStateError(f"Another process is listening at {path}. Stop it, or choose another path.")


async def serve(listener: socket.socket, service: Service, on_ready: Callable[[], None]) -> None:
    """Until SIGTERM or SIGINT. Requests that are under way are finished first."""
    stop, conversations = asyncio.Event(), set[asyncio.Task[None]]()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        conversations.add(task := asyncio.create_task(_converse(service, reader, writer)))
        task.add_done_callback(conversations.discard)

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    server = await asyncio.start_unix_server(
        accept, sock=listener, limit=messages.MAX_REQUEST_BYTES, backlog=socket.SOMAXCONN
    )
    on_ready()
    await stop.wait()
    server.close()
    if conversations:
        await asyncio.wait(conversations, timeout=_LEAVING_SECONDS)
    service.store.database.flush()


async def _converse(service: Service, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):  # the client has left, or stalls
            writer.write(await _reply(service, os_users.peer_uid(writer.get_extra_info("socket")), reader))
            writer.close()
            await asyncio.wait_for(writer.wait_closed(), _CLIENT_SECONDS)
    finally:
        writer.transport.abort()


async def _reply(service: Service, uid: int, reader: asyncio.StreamReader) -> bytes:
    try:
        service.admit(uid)  # before reading, so that a stranger can hold neither memory nor a connection
        async with asyncio.timeout(_CLIENT_SECONDS):
            line = await reader.readuntil(b"\n")
    except asyncio.LimitOverrunError:
        return _refusal(uid, messages.TOO_LARGE)
    except KitaruError as error:
        return _refusal(uid, error)
    try:
        return messages.encode({"result": await service.handle(uid, line)})
    except KitaruError as error:
        return _refusal(uid, error)
    except RecursionError:
        return _refusal(uid, "The message is nested too deep. Flatten the call's arguments or its result.")
    except Exception as error:  # silence would pass for an outage, on which an open gate lets the call run
        logger.exception("A request failed with %r.", error)
        return _refusal(uid, f"It failed with {type(error).__name__}. Its log has the cause.")


def _refusal(uid: int, reason: Any) -> bytes:
    logger.warning("Refused %s: %r", os_users.name_of(uid), str(reason))
    return messages.encode({"refusal": str(reason)})
