"""The gateway as an MCP server, and that server over standard input and output."""

import os
import secrets
import select
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import anyio
from pydantic import ValidationError

from codemode import Block, ImageBlock, TextBlock
from codemode._core.formats.media import MediaRules
from codemode._core.formats.neutral import Answer
from codemode._core.util.extras import needs_extra
from codemode._core.util.parsing import exact_number, parse_json
from codemode._core.util.tasks import log
from codemode.mcp.gateway.clients import STDIO
from codemode.mcp.gateway.gateway import Caller, Gateway
from codemode.mcp.gateway.handler import Ask, Forwarded, cannot_ask
from codemode.mcp.gateway.questions import Consent, Part, Verdict
from codemode.mcp.gateway.resources import Context, Resources, is_stateless, media_of
from codemode.mcp.gateway.rules import Question, Response
from codemode.mcp.link import MAX_MESSAGE_BYTES
from codemode.mcp.relay import Unanswered
from codemode.mcp.remote import with_exact_numbers
from codemode.mcp.replies import as_data

with needs_extra("mcp"):
    from mcp import MCPError, types
    from mcp.server import InitializationOptions, NotificationOptions, Server
    from mcp.server.stdio import stdio_server

_APPROVE, _SKIP, _GRANT = "approve", "skip", "grant"
_DENIALS = {
    "decline": "the user declined",
    "cancel": "the user dismissed the question",
}


class _Server(Server[Any]):
    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        """Declare that changes are announced. The SDK's HTTP app has no argument for that."""
        changes = NotificationOptions(prompts_changed=True, resources_changed=True)
        return super().create_initialization_options(changes)


def mcp_server(gateway: Gateway, client_of: Callable[[Context], str | None]) -> Server[Any]:
    """`client_of` names a request's session, or gives `None` where the protocol has none."""

    async def list_tools(ctx: Context, _: object) -> types.ListToolsResult:
        tools = [
            types.Tool(name=spec.name, description=spec.description, input_schema=spec.parameters)
            for spec in await gateway.specs(with_handle=client_of(ctx) is None)
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(
        ctx: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        caller = Caller(
            session=client_of(ctx),
            report=ctx.session.report_progress,
            ask=_way_to_ask(ctx),
            elicit=None if is_stateless(ctx) else partial(_forward, ctx),
            modes=_modes(ctx),
            response=_response(ctx, params),
        )
        arguments = params.arguments or {}
        if ctx.request and arguments:  # Over HTTP, the SDK has rounded their long decimals.
            sent = await parse_json(await ctx.request.body(), parse_float=exact_number)
            arguments = sent["params"]["arguments"]
        answer = await gateway.answer(params.name, arguments, caller)
        if isinstance(answer, Question):
            return _input_required(answer)
        if isinstance(answer, Forwarded):
            request = types.ElicitRequest.model_validate({"params": answer.question.params})
            return types.InputRequiredResult(
                input_requests={"question": request}, request_state=answer.token
            )
        return _result(answer, media_of(ctx))

    resources = Resources(gateway, client_of)
    gateway.passthrough.listen(resources.announce)
    return _Server(
        "codemode",
        version=version("codemode"),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        **(resources.handlers() if gateway.passthrough else {}),
    )


def _modes(ctx: Context) -> Collection[str]:
    capabilities = ctx.session.client_capabilities
    if capabilities is None or capabilities.elicitation is None:
        return ()
    return as_data(capabilities.elicitation).keys() & {"form", "url"} or {"form"}


def _way_to_ask(ctx: Context) -> Ask | None:
    if "form" not in _modes(ctx):
        return cannot_ask
    return None if is_stateless(ctx) else partial(_elicit, ctx)


async def _forward(ctx: Context, params: dict[str, Any]) -> dict[str, Any]:
    session, message = ctx.session, params["message"]
    try:
        if params.get("mode") == "url":
            id = params.get("elicitationId") or secrets.token_hex(16)
            return as_data(await session.elicit_url(message, params["url"], id, ctx.request_id))
        return as_data(
            await session.elicit_form(message, params["requestedSchema"], ctx.request_id)
        )
    except (MCPError, ValidationError) as error:
        raise Unanswered(f"The MCP client failed to ask the user: {str(error)[:200]}") from None


def _form(part: Part) -> dict[str, Any]:
    is_one = len(part.approvals) == 1
    title = "Run this call" if is_one else "Run these calls"
    fields = {_APPROVE: {"type": "boolean", "title": title}}
    if not is_one:
        fields[_SKIP] = {"type": "string", "title": "But leave out these numbers, such as 2, 5"}
    if part.tools:
        fields[_GRANT] = {"type": "boolean", "title": f"Also {part.offer}"}
    # Some clients accept a form by themselves if it has no fields, or none that is required.
    return {"type": "object", "properties": fields, "required": [_APPROVE]}


async def _elicit(ctx: Context, part: Part) -> Verdict:
    try:
        result = await ctx.session.elicit_form(str(part.wording()), _form(part), ctx.request_id)
    except (MCPError, ValidationError) as error:
        return f"the MCP client failed to ask the user for approval ({str(error)[:200]})"
    return _verdict(ctx, result)


def _verdict(ctx: Context, result: types.ElicitResult) -> Verdict:
    if result.action != "accept":
        return _DENIALS[result.action]
    fields = result.content or {}
    consent = Consent(fields.get(_GRANT) is True, str(fields.get(_SKIP) or ""))
    if (answer := fields.get(_APPROVE)) is not None:
        return consent if answer is True else f"the user did not set `{_APPROVE}` to true"
    # A client that shows only Accept and Decline sends no fields. Codex shows the field.
    client = ctx.session.client_params
    if client and "codex" in client.client_info.name.lower():
        return "the MCP client accepted the question without an answer from the user"
    return consent


def _input_required(question: Question) -> types.InputRequiredResult:
    def request(part: Part) -> types.ElicitRequest:
        text, form = str(part.wording()), _form(part)
        params = types.ElicitRequestFormParams(message=text, requested_schema=form)
        return types.ElicitRequest(params=params)

    return types.InputRequiredResult(
        input_requests={part.key: request(part) for part in question.parts or ()},
        request_state=question.token,
    )


def _response(ctx: Context, params: types.CallToolRequestParams) -> Response | None:
    """These fields are beside the arguments, where the client writes and the model cannot."""
    if params.request_state is None:
        return None
    given = (params.input_responses or {}).items()
    results = {id: result for id, result in given if isinstance(result, types.ElicitResult)}
    return Response(
        params.request_state,
        {id: _verdict(ctx, result) for id, result in results.items()},
        {id: as_data(result) for id, result in results.items()},
    )


def _result(answer: Answer, media: MediaRules) -> types.CallToolResult:
    """Never with structured content: given that, some clients hide the rest from the model."""
    content = [_block(block) for block in media.apply(answer.content)]
    return types.CallToolResult(content=content, is_error=answer.is_error)


def _block(block: Block) -> types.ContentBlock:
    if isinstance(block, TextBlock):
        return types.TextContent(text=block.text)
    kind = types.ImageContent if isinstance(block, ImageBlock) else types.AudioContent
    return kind(data=block.data, mime_type=block.mime_type)


def _decoded(request: bytes) -> str:
    """If it is not UTF-8, void its parameters, so that the SDK refuses it under its own id."""
    with suppress(UnicodeDecodeError):
        return request.decode("utf-8-sig")
    log.error("A request is not UTF-8, so it is refused.")
    return request.decode("utf-8-sig", "replace").replace('"params"', '"garbled"', 1)


class StdioStreams:
    """Takes over stdin and stdout. From now on, other code reads nothing and prints to stderr.

    The SDK's own reads and writes block in threads, where a signal could not end them.
    """

    def __init__(self) -> None:
        self._input, self._output = os.dup(0), os.dup(1)
        with Path(os.devnull).open("rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)

    async def __aiter__(self) -> AsyncIterator[str]:
        line = bytearray()
        while chunk := await self._read():
            *ends, rest = chunk.split(b"\n")
            for end in ends:
                if text := _decoded(await with_exact_numbers(line + end)).strip():
                    yield text
                line.clear()
            line += rest
            if len(line) > MAX_MESSAGE_BYTES:
                log.error(
                    "A request is over %d MiB, so the gateway stops.", MAX_MESSAGE_BYTES >> 20
                )
                return

    async def write(self, text: str) -> None:
        data = memoryview(text.encode())
        with suppress(ConnectionError):  # The client is gone, and the end of input follows.
            while data:
                with suppress(PermissionError):  # A plain file cannot be waited for.
                    await anyio.wait_writable(self._output)
                data = data[os.write(self._output, data[: select.PIPE_BUF]) :]

    async def flush(self) -> None:
        """Nothing is buffered."""

    async def _read(self) -> bytes:
        with suppress(PermissionError):
            await anyio.wait_readable(self._input)
        with suppress(ConnectionError):
            return os.read(self._input, 1 << 16)
        return b""


def stdio_transport(gateway: Gateway, streams: StdioStreams) -> Callable[[], Awaitable[None]]:
    """It serves until the end of input. On every protocol, the pipe is the session."""
    server = mcp_server(gateway, lambda _: STDIO)

    async def serve() -> None:
        async with stdio_server(cast(Any, streams), cast(Any, streams)) as (read, write):
            await server.run(read, write, server.create_initialization_options())

    return serve
