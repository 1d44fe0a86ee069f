"""A loopback server that keeps its requests, and short ways to write a document and call it."""

import json
import threading
from contextlib import asynccontextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from codemode import Runtime
from codemode.openapi import OpenAPIProvider

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
BINARY = TEXT | {"format": "binary"}
HANG_UP = object()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        request = SimpleNamespace(
            method=self.command, path=self.path, headers=self.headers, body=body
        )
        self.server.requests.append(request)
        replies = self.server.replies
        if (scripted := replies.pop(0) if replies else reply({})) is HANG_UP:
            self.close_connection = True
            return
        status, headers, data = scripted
        self.send_response(status)
        for name, value in {"content-length": len(data), **headers}.items():
            self.send_header(name, value)
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = answer

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    """Gives its `replies` in turn, and then `{}`."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.requests, self.replies = f"http://127.0.0.1:{self.server_port}", [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


def reply(body=b"", status=200, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    if isinstance(body, bytes):
        return status, headers, body
    return status, {"content-type": "application/json", **headers}, json.dumps(body).encode()


def record(**properties):
    return {"type": "object", "properties": properties}


def array(items):
    return {"type": "array", "items": items}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def parameter(name, location="query", schema=TEXT, **more):
    return {"name": name, "in": location, "schema": schema, **more}


def content(schema, media_type="application/json", **more):
    return {"content": {media_type: {"schema": schema, **more}}}


def document(paths, **more):
    return {"openapi": "3.0.3", "info": {"title": "T", "version": "1"}, "paths": paths, **more}


def one(route="get /x", *parameters, root=None, **operation):
    """A document whose one operation is named `op`."""
    method, path = route.split()
    operation = {"operationId": "op", "parameters": list(parameters), **operation}
    return document({path: {method: operation}}, **root or {})


@asynccontextmanager
async def session_for(spec, server, deps=None, **options):
    provider = OpenAPIProvider(spec, base_url=server.url, **options)
    async with Runtime(providers=[provider]) as runtime, runtime.session(deps=deps) as session:
        yield session


async def sent(server, spec, arguments, **options):
    async with session_for(spec, server, **options) as session:
        call = await session.call("op", arguments)
    assert call.success, call.output
    return server.requests[-1]


async def refusal(server, spec, arguments, **options):
    server.requests.clear()
    async with session_for(spec, server, **options) as session:
        call = await session.call("op", arguments)
    assert (call.status, server.requests) == ("failed", [])
    return call.output


async def started(spec, **options):
    """The provider, with its tools by name as `tools`."""
    provider = OpenAPIProvider(spec, **{"base_url": "http://127.0.0.1:9"} | options)
    await provider.start()
    await provider.aclose()
    provider.tools = {tool.name: tool for tool in provider.described_tools()}
    return provider
