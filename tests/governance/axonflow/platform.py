"""A stand-in for the platform on a loopback socket, which can answer in any way or misbehave on the wire."""

import contextlib
import http.server
import json
import socket
import struct
import threading
from dataclasses import dataclass
from typing import Any

PRE_CHECK, LLM_AUDIT = "/api/policy/pre-check", "/api/audit/llm-call"
INPUT, OUTPUT, TOOL_AUDIT = "/api/v1/mcp/check-input", "/api/v1/mcp/check-output", "/api/v1/audit/tool-call"
QUEUE = "/api/v1/hitl/queue"
ROW = f"{QUEUE}/row-1"


def row(status, request_id="row-1"):
    return {"success": True, "data": {"request_id": request_id, "status": status}}


USUAL = {
    PRE_CHECK: {"context_id": "ctx-1", "approved": True, "policies": [], "expires_at": "2030-01-01T00:00:00Z"},
    LLM_AUDIT: {"success": True, "audit_id": "aud-1"},
    INPUT: {"allowed": True, "policies_evaluated": 1, "decision_id": "dec-1"},
    OUTPUT: {"allowed": True, "policies_evaluated": 1, "redaction_evaluated": True},
    TOOL_AUDIT: {"audit_id": "aud-2", "status": "recorded", "timestamp": "2030-01-01T00:00:00Z"},
    QUEUE: row("pending"),
    ROW: row("pending"),
}
HALF_AN_ANSWER = b'HTTP/1.1 200 OK\r\nContent-Length: 400\r\n\r\n{"allowed": true, "approved": true}'


def closing_after(data):
    return lambda handler: handler.wfile.write(data)


def reset_after(data):
    def reset(handler):
        handler.wfile.write(data)
        handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        handler.rfile.close()
        handler.connection.close()

    return reset


def hang(handler):
    handler.server.platform.released.wait(30)


def trickle(handler):
    handler.wfile.write(HALF_AN_ANSWER)
    while not handler.server.platform.released.wait(0.01):
        handler.wfile.write(b" ")


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: Any
    port: int


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = self.request_body = json.loads(data) if data else None
        request = Request(self.command, self.path, dict(self.headers), body, self.client_address[1])
        reply = self.server.platform.reply_to(request)
        if callable(reply):
            self.close_connection = True
            reply(self)
            return
        status, content = reply if isinstance(reply, tuple) else (200, reply)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.wfile.write(b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%s" % (status, len(content), content))

    do_GET = do_POST = do_CONNECT = answer

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def log_message(self, *arguments):
        pass


class Platform:
    def __init__(self):
        self.requests, self._replies, self._lock = [], {}, threading.Lock()
        self.released = threading.Event()
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self._server.platform, self._server.request_queue_size = self, 64
        self._server.socket.bind(("127.0.0.1", 0))  # `server_bind` would look the address up
        self._server.server_activate()
        self.url = f"http://127.0.0.1:{self._server.socket.getsockname()[1]}"
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()

    def on(self, path, *replies):
        """Each is a body, a status with a body, or a function that takes over the socket. The last one repeats."""
        self._replies[path] = list(replies)

    def reply_to(self, request):
        with self._lock:
            self.requests.append(request)
            replies = self._replies.get(request.path) or [USUAL.get(request.path, (404, {}))]
            return replies.pop(0) if len(replies) > 1 else replies[0]

    def bodies(self, path):
        return [request.body for request in self.requests if request.path == path]

    def stop(self):
        self.released.set()
        self._server.shutdown()
        self._server.server_close()
