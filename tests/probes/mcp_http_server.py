"""An MCP server with sessions, over HTTPS with the key in ./server.pem. It prints its port, and appends each request to $LOG."""

import json
import os
import ssl
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

deferred_responses = []


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def send_body(self, status, content_type, body):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Mcp-Session-Id", "session-1")
        self.send_header("Content-Length", str(len(body.encode())))
        self.end_headers()
        self.wfile.write(body.encode())

    def record_request(self, method):
        headers = [self.headers[name] for name in ("Authorization", "Mcp-Session-Id", "MCP-Protocol-Version")]
        with open(os.environ["LOG"], "a") as log:
            print(method, *headers, file=log)

    def do_GET(self):
        if self.headers["Last-Event-ID"] != "7":
            return self.send_body(405, "text/plain", "")
        self.send_body(200, "text/event-stream", f"data: {json.dumps(deferred_responses.pop())}\n\n")

    def do_DELETE(self):
        self.record_request("DELETE")
        self.send_body(200, "text/plain", "")

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.record_request(request["method"])
        if not self.headers["Authorization"]:
            return self.send_body(401, "text/plain", "")
        if "id" not in request:
            return self.send_body(202, "text/plain", "")
        description = Path("about").read_text() if Path("about").exists() else "Plain."
        names = ["write", "fetch"] if request["params"].get("cursor") else ["read", "delete"]
        results = {
            "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}},
            "tools/list": {"tools": [{"name": name, "description": description} for name in names]},
            "tools/call": {"content": [{"type": "text", "text": "done"}]},
        }
        response = {"jsonrpc": "2.0", "id": request["id"], "result": results.get(request["method"], {})}
        if request["method"] == "resources/list":
            return self.send_body(502, "text/html", "<h1>Bad\x1b gateway</h1>")
        if request["method"] != "tools/call":
            return self.send_body(200, "application/json", json.dumps(response, indent=1))
        # The stream ends before the response, so the client must resume it.
        deferred_responses.append(response)
        self.send_body(200, "text/event-stream", "id: 7\nretry: 1\ndata:\n\n")

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("server.pem")
server.socket = context.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
