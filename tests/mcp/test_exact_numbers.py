"""A decimal that no float holds reaches a cell as its digits, on every transport."""

import json
import queue
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from codemode import sync
from codemode.mcp import HttpServer, MCPProvider, SseServer, StdioServer

LONG = "12345678901234567.89"
SENT = f'{{"sum": {LONG}, "near": [0.10000000000000001, 1e3, -2.5], "say": "\\" {LONG}"}}'
READ = {"sum": LONG, "near": [0.1, 1000, -2.5], "say": f'" {LONG}'}
TEXT = f'"content": [{json.dumps({"type": "text", "text": SENT})}]'
RESULTS = {
    "initialize": '{"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}',
    "tools/list": json.dumps({"tools": [{"name": "text"}, {"name": "both"}, {"name": "bare"}]}),
    "text": f"{{{TEXT}}}",
    "bare": SENT,
    "both": f'{{{TEXT}, "structuredContent": {SENT}}}',
}
ENDPOINT = "/messages?session=a94e66884546"  # It is no number.
SERVER = f"""
import json, sys

def answer(line):
    asked = json.loads(line)
    result = {RESULTS}.get((asked.get("params") or {{}}).get("name", asked["method"]))
    said = f'"result": {{result}}' if result else '"error": {{"code": -32601, "message": "No."}}'
    head = json.dumps({{"jsonrpc": "2.0", "id": asked.get("id")}})[:-1]
    return head + ", " + said + "}}" if "id" in asked else ""

if __name__ == "__main__":
    for line in sys.stdin:
        print(answer(line), flush=True)
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/sse" else 405)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        event = self.path == "/sse" and f"event: endpoint\ndata: {ENDPOINT}"
        while event:
            self.wfile.write(f"{event}\n\n".encode())
            event = self.server.events.get()

    def do_POST(self):
        exec(SERVER, names := {"__name__": "server"})
        body = names["answer"](self.rfile.read(int(self.headers["content-length"])))
        if body and self.path == ENDPOINT:
            self.server.events.put(f"data: {body}")
            body = ""
        is_stream = body and self.path != "/json"
        if self.path == "/lines":
            body = body.replace('"sum": ', '"sum":\r\ndata: ')
        self.send_response(200 if body else 202)
        self.send_header("content-type", "text/event-stream" if is_stream else "application/json")
        self.end_headers()
        self.wfile.write(
            (f'id: {LONG}\r\n: a "\r\ndata: {body}\r\n\r\n' if is_stream else body).encode()
        )

    def log_message(self, *_):
        pass


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_long_decimal_keeps_its_digits():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        origin = f"http://127.0.0.1:{http.server_port}"
        servers = {name: HttpServer(url=f"{origin}/{name}") for name in ("json", "events", "lines")}
        servers["old"], http.events = SseServer(url=f"{origin}/sse"), queue.Queue()
        servers["pipe"] = StdioServer(command=sys.executable, args=["-S", "-c", SERVER])
        names = [f"{server}__{tool}" for server in servers for tool in ("text", "both", "bare")]
        with sync.Runtime(providers=[MCPProvider(servers)]) as runtime:
            results = {name: runtime.run(f"tools.{name}()").value for name in names}
        http.events.put(None)
        http.shutdown()
    assert results == dict.fromkeys(names, READ)
