"""A stdio server that starts at once and misbehaves on request, as no SDK's would."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ANY = {"type": "object"}
COUNT = {
    "type": "object",
    "properties": {"count": {"$ref": "#/$defs/Count"}},
    "$defs": {"Count": {"type": "integer"}},
}
TOOLS = [
    {"name": "reply", "inputSchema": ANY, "annotations": {"readOnlyHint": True}},
    {"name": "count", "inputSchema": ANY, "outputSchema": COUNT},
    *({"name": name, "inputSchema": ANY} for name in ("die", "hang", "leak", "pids", "refuse")),
]


def call(name, args):
    match name:
        case "reply":
            for stream, (text, times) in args.pop("flood", {}).items():
                print(text * times, end="", file=getattr(sys, stream), flush=True)
            if times := args.pop("repeat", 0):
                args["content"] *= times
            return {"result": args}
        case "die":
            with Path("deaths").open("a") as deaths:
                deaths.write("x")
            print("early\n" * 20_000, "out of luck", os.getenv("API_TOKEN"), file=sys.stderr)
            sys.exit(3)
        case "leak":
            text = json.dumps({"token": os.environ["API_TOKEN"]})
            return {"result": {"content": [{"type": "text", "text": text}], **args}}
        case "pids":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The child inherits this.
            pids = [os.getpid(), subprocess.Popen(["sleep", "60"]).pid]
            return {"result": {"content": [], "structuredContent": {"pids": pids}}}
        case "refuse":
            return {"error": {"code": -32602, "message": "no such row", "data": {"row": 7}}}
    return None


def answer(method, params):
    match method:
        case "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "rough", "version": "1"}}
            return {"result": {"protocolVersion": "2025-06-18", **about}}
        case "tools/list":
            more = {"nextCursor": "again"} if "endless" in sys.argv else {}
            return {"result": {"tools": [] if more else TOOLS, **more}}
        case "tools/call":
            return call(params["name"], params["arguments"])
    return {"error": {"code": -32601, "message": "Method not found"}}


if Path("broken").exists():
    sys.exit("the database is locked")
if "meet" in sys.argv:  # Answers only when a second server is starting too.
    Path(f"{os.getpid()}.here").touch()
    while len(list(Path().glob("*.here"))) < 2:
        time.sleep(0.01)
for line in sys.stdin:
    request = json.loads(line)
    if "noisy" in sys.argv:
        os.write(1, b'Listening \xff\n{"level": "info"}\n\n42\nworking... ')
    if "id" in request and (reply := answer(request["method"], request.get("params"))):
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
