"""On every transport, a long decimal keeps its digits, and bytes that are no text are refused."""

import json
import os
import queue
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest
from gateways import BEARER, gateway, http_gateway

from codemode import sync
from codemode.mcp import HttpServer, MCPProvider, SseServer, StdioServer

LONG = "12345678901234567.89"
SENT = f'{{"sum": {LONG}, "near": [0.10000000000000001, 1e3, -2.5], "tools": "\\" {LONG}"}}'
READ = {"sum": LONG, "near": [0.1, 1000, -2.5], "tools": f'" {LONG}'}
TEXT = f'"content": [{json.dumps({"type": "text", "text": SENT})}]'
NAMES = "text", "both", "bare", "failing", "latin", "word", "mark"
TOOLS = [{"name": name, "description": "Für alle"} for name in NAMES]
ERROR = f'"error": {{"code": -32601, "message": "No.", "data": {SENT}}}'
RESULTS = {
    "initialize": '{"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}',
    "tools/list": json.dumps({"tools": TOOLS}, ensure_ascii=False),
    "latin": '{"content": [{"type": "text", "text": "Müller"}]}',
    "word": '"Müller"',
    "mark": json.dumps({"content": [{"type": "text", "text": "\ufffd"}]}),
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
    said = f'"result": {{result}}' if result else {ERROR!r}
    head = json.dumps({{"jsonrpc": "2.0", "id": asked.get("id")}})[:-1]
    return head + ", " + said + "}}" if "id" in asked else ""

if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="latin-1")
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
            self.wfile.write(f"{event}\n\n".encode("latin-1"))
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
        body = f'id: {LONG}\r\n: a "\r\ndata: {body}\r\n\r\n' if is_stream else body
        self.wfile.write(body.encode("latin-1"))

    def log_message(self, *_):
        pass


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_result_arrives_as_it_was_sent_or_not_at_all():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        origin = f"http://127.0.0.1:{http.server_port}"
        servers = {name: HttpServer(url=f"{origin}/{name}") for name in ("json", "events", "lines")}
        servers["old"], http.events = SseServer(url=f"{origin}/sse"), queue.Queue()
        servers["pipe"] = StdioServer(command=sys.executable, args=["-S", "-c", SERVER])
        cell = "Promise.all(%s.map(name => tools[name]().catch(e => e.data ?? e.message)))"
        with sync.Runtime(providers=[MCPProvider(servers)]) as runtime:
            results = [runtime.run(cell % [f"{s}__{n}" for n in NAMES]).value for s in servers]
        http.events.put(None)
        http.shutdown()
    for *numbers, latin, word, mark in results:
        assert (numbers, mark) == ([READ] * 4, "\ufffd")
        assert all(
            "not UTF-8" in each and "may have taken effect" in each for each in (latin, word)
        )


TOOL = "from decimal import Decimal\ndef pay(amount: Decimal) -> str:\n    return f'paid {amount}'"
HELLO = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "", "version": ""},
}
MESSAGES = [
    json.dumps({"jsonrpc": "2.0", **message}).replace('"?"', LONG)
    for message in (
        {"id": 1, "method": "initialize", "params": HELLO},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": "pay", "arguments": {"amount": "?"}}},
    )
]


def test_the_gateway_takes_arguments_as_they_were_sent_or_not_at_all(tmp_path):
    (tmp_path / "bank.py").write_text(TOOL)
    flags = "--tools", str(tmp_path / "bank.py"), "--direct", "pay"
    with gateway(*flags) as process:
        print(*MESSAGES, sep="\n", file=process.stdin, flush=True)
        assert f"paid {LONG}" in process.stdout.readline() + process.stdout.readline()
        garbled = MESSAGES[2].replace('"pay"', '"exec"').replace(f'"amount": {LONG}', '"code": "ü"')
        os.write(process.stdin.fileno(), f"{garbled}\n".encode("latin-1"))
        assert {"id", "error"} <= json.loads(process.stdout.readline()).keys()
    headers = BEARER | {"accept": "application/json, text/event-stream"}
    headers["content-type"] = "application/json"
    with http_gateway(*flags) as url, httpx2.Client(headers=headers, trust_env=False) as http:
        for message in MESSAGES:
            response = http.post(url, content=message, timeout=60)
            http.headers["mcp-session-id"] = response.headers["mcp-session-id"]
    assert f"paid {LONG}" in response.text
