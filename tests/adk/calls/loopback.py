"""An HTTP server on 127.0.0.1, in a thread."""

import contextlib
import http.server
import json
import threading


class Exchange(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    retry_after = None

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.answer(self)

    def send(self, body, status=200):
        self._send(status, "application/json", json.dumps(body).encode())

    def send_events(self, events, *, cut=False):
        """Server-sent events. If `cut`, the connection closes after the first."""
        lines = [f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode() for event in events]
        self._send(200, "text/event-stream", b"".join(lines), len(lines[0]) if cut else None)

    def _send(self, status, content_type, data, length=None):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Connection", "close")
        if self.retry_after is not None:
            self.send_header("Retry-After", str(self.retry_after))
        self.end_headers()
        self.wfile.write(data[:length])

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(answer):
    """Gives the server's URL. `answer(exchange)` handles each POST."""
    with http.server.HTTPServer(("127.0.0.1", 0), Exchange) as server:
        server.answer = answer
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
