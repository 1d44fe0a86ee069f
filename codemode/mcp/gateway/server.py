"""The gateway in MCP's terms."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any, TypeAlias

from codemode._extras import needs_extra
from codemode.cells.result import Block, ImageBlock, TextBlock
from codemode.formats.media import AUDIO_TYPES, IMAGE_TYPES, MediaRules
from codemode.formats.neutral import Answer
from codemode.mcp.gateway.gateway import Gateway

with needs_extra("mcp"):
    from mcp import types
    from mcp.server import Server, ServerRequestContext

Context: TypeAlias = ServerRequestContext[Any, Any]

# The client may be talking to any vendor.
_MEDIA = MediaRules((*IMAGE_TYPES, *AUDIO_TYPES), max_bytes=5 << 20)
_MEDIA_BEFORE_AUDIO = MediaRules(IMAGE_TYPES, max_bytes=_MEDIA.max_bytes)


def mcp_server(gateway: Gateway, client_of: Callable[[Context], str | None]) -> Server[Any]:
    """`client_of` names a request's session, or gives `None` where the protocol has none."""

    async def list_tools(ctx: Context, _: object) -> types.ListToolsResult:
        tools = [
            types.Tool(name=spec.name, description=spec.description, input_schema=spec.parameters)
            for spec in gateway.specs(with_handle=client_of(ctx) is None)
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(ctx: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        answer = await gateway.answer(
            client_of(ctx), params.name, params.arguments or {}, ctx.session.report_progress
        )
        return _result(answer, ctx.protocol_version)

    return Server(
        "codemode", version=version("codemode"), on_list_tools=list_tools, on_call_tool=call_tool
    )


def _result(answer: Answer, protocol_version: str) -> types.CallToolResult:
    """Never with structured content: given that, some clients hide the rest from the model."""
    media = _MEDIA_BEFORE_AUDIO if protocol_version == "2024-11-05" else _MEDIA
    content = [_block(block) for block in media.apply(answer.content)]
    return types.CallToolResult(content=content, is_error=answer.is_error)


def _block(block: Block) -> types.ContentBlock:
    if isinstance(block, TextBlock):
        return types.TextContent(text=block.text)
    kind = types.ImageContent if isinstance(block, ImageBlock) else types.AudioContent
    return kind(data=block.data, mime_type=block.mime_type)
