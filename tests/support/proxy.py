"""A loopback TCP proxy in front of the tests' PostgreSQL, which loses what it is told to lose."""

import contextlib
import socket
import threading

COMMIT = b"COMMIT\0"


class Proxy:
    def __init__(self, port):
        self._target, self._sockets = ("127.0.0.1", port), []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.on_commit = lambda: None
        """May return a fault. Each ends the client's connection; the server's stays open, as behind a dead router.

        "reply lost": the server commits. "never arrives": it does not. "late": it does, when `deliver` is called.
        """
        self.deliver = None
        self.sent = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def before(self, url):
        return url.replace(f":{self._target[1]}/", f":{self.port}/")

    def drop_connections(self):
        while self._sockets:
            _end(self._sockets.pop())

    def close(self):
        _end(self._listener)
        self.drop_connections()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(self._target)
                self._sockets += [client, server]
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._ask, args=(client, server), daemon=True).start()
                threading.Thread(target=self._answer, args=(client, server), daemon=True).start()

    def _ask(self, client, server):
        with contextlib.suppress(OSError):
            while data := client.recv(2**16):
                self.sent += len(data)
                if COMMIT in data and (fault := self.on_commit()):
                    self.deliver = lambda: server.sendall(data)
                    _end(client)
                    return self.deliver() if fault == "reply lost" else None
                server.sendall(data)
        return _end(server)

    def _answer(self, client, server):
        with contextlib.suppress(OSError):
            while data := server.recv(2**16):
                client.sendall(data)
        _end(client)


def _end(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
