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
# A test may replace what it says: a method's name, or a tool's, maps to the whole response.
# "before" and a method's name maps to a notification.
SCRIPT = json.loads(Path("script.json").read_text()) if Path("script.json").exists() else {}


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
        case "env":
            return {"result": {"content": [], "structuredContent": dict(os.environ)}}
        case "refuse":
            return {"error": {"code": -32602, "message": "no such row", "data": {"row": 7}}}
    return None


def answer(method, params):
    if scripted := SCRIPT.get(params["name"] if method == "tools/call" else method):
        return scripted
    match method:
        case "server/discover" if "exits" in sys.argv:
            sys.exit("the first message must be initialize")
        case "server/discover" if "ignores" in sys.argv:
            return None
        case "server/discover" if "hangs" in sys.argv:
            sys.stdin.read()
        case "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "rough", "version": "1"}}
            return {"result": {"protocolVersion": "2025-06-18", **about}}
        case "tools/list" if "pages" in SCRIPT:  # By cursor.
            return SCRIPT["pages"][json.dumps((params or {}).get("cursor"))]
        case "tools/list":
            more = {"nextCursor": str(time.monotonic())} if "endless" in sys.argv else {}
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
        if notice := SCRIPT.get(f"before {request['method']}"):
            print(json.dumps({"jsonrpc": "2.0", **notice}))
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
