"""A small MCP server, over stdio (run this file) or HTTP. With only the standard library it starts in milliseconds."""

import json
import os
import sys

DOUBLE = {
    "name": "double",
    "description": "Doubles a number.",
    "inputSchema": {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]},
}


def reply(request):
    method, parameters = request["method"], request.get("params", {})
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "doubler", "version": "1"}}
        answer = {"result": {"protocolVersion": parameters["protocolVersion"], **about}}
    elif method == "tools/list":
        answer = {"result": {"tools": [DOUBLE]}}
    elif method == "tools/call":
        append("ledger.txt", "double")
        answer = {"result": {"content": [{"type": "text", "text": str(2 * parameters["arguments"]["number"])}]}}
    else:
        answer = {"error": {"code": -32601, "message": f"No method {method}"}}
    return json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer})


def append(path, line):
    with open(path, "a") as file:
        file.write(f"{line}\n")


def serve_http():
    """Serve on loopback for as long as this process lives, and return the URL."""
    import http.server
    import threading

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            body = reply(request).encode() if "id" in request else b""
            self.send_response(200 if body else 202)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/mcp"


if __name__ == "__main__":
    append("servers.txt", os.getpid())
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            print(reply(request), flush=True)
