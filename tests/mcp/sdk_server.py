"""A server on the official SDK, over stdio or, given a listening socket's descriptor, HTTP.

Over HTTP, the header `x-legacy` makes it speak only the handshake protocol.
"""

import json
import socket
import sys

import anyio
import mcp_types as types
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.subscriptions import ToolsListChanged

names = ["echo", "big", "grow", "hang", "hanging", "session", "whoami"]
hanging = set()
bus = InMemorySubscriptionBus()


async def list_tools(ctx, params):
    start = int((params and params.cursor) or 0)
    page = [types.Tool(name=name, input_schema={"type": "object"}) for name in names[start:][:2]]
    following = str(start + 2) if start + 2 < len(names) else None
    return types.ListToolsResult(tools=page, next_cursor=following)


async def call_tool(ctx, params):
    args = params.arguments or {}
    match params.name:
        case "big":
            await ctx.session.report_progress(1, 2, "half")  # Makes an HTTP reply a stream.
            args = ["x" * args["size"]]
        case "grow":
            names.append(args["name"])
            await ctx.session.send_tool_list_changed()
            await bus.publish(ToolsListChanged())
        case "hang":
            hanging.add(args["id"])
            try:
                await ctx.session.report_progress(0)
                await anyio.sleep_forever()
            finally:
                hanging.remove(args["id"])
        case "hanging":
            args = sorted(hanging)
        case "session":
            args = [ctx.request.headers.get("mcp-session-id")]
        case "whoami":
            args = [ctx.request.headers.get("x-user"), ctx.protocol_version]
    return types.CallToolResult(content=[types.TextContent(text=json.dumps(args))])


server = Server(
    "test",
    on_list_tools=list_tools,
    on_call_tool=call_tool,
    on_subscriptions_listen=ListenHandler(bus),
)


async def serve_stdio():
    options = server.create_initialization_options(NotificationOptions(tools_changed=True))
    async with stdio_server() as streams:
        await server.run(*streams, options)


def serve_http(descriptor):
    import uvicorn
    from mcp.server.sse import SseServerTransport
    from starlette.responses import Response

    app = server.streamable_http_app()
    sessions, forgotten, refusals = set(), set(), []

    sse = SseServerTransport("/messages")

    async def events(scope, receive, send):
        async with sse.connect_sse(scope, receive, send) as streams:
            await server.run(*streams, server.create_initialization_options())

    async def front(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        session = headers.get(b"mcp-session-id")
        sessions.update([session] if session else [])
        answer = app
        if scope.get("path") == "/forget":
            forgotten.update(sessions)
            answer = Response()
        elif scope.get("path") == "/sse":
            answer = events if scope["method"] == "GET" else Response(status_code=405)
        elif scope.get("path") == "/messages":
            answer = sse.handle_post_message
        elif scope.get("path") == "/private":
            answer = Response(status_code=401)
        elif scope.get("path") == "/refuse_once":
            refusals.append(Response("No session_id in the arguments", 400))
            answer = Response()
        elif refusals and scope["method"] == "POST":
            answer = refusals.pop()
        elif session in forgotten:
            answer = Response(status_code=int(headers.get(b"x-status", 404)))
        elif b"x-legacy" in headers and headers.get(b"mcp-method") == b"server/discover":
            answer = Response(status_code=400)
        await answer(scope, receive, send)

    config = uvicorn.Config(front, log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    serve_http(int(sys.argv[1])) if sys.argv[1:] else anyio.run(serve_stdio)
