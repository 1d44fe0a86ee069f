"""The gateway in MCP's terms."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any, TypeAlias

from pydantic import ValidationError

from codemode._util.extras import needs_extra
from codemode.cells.result import Block, ImageBlock, TextBlock
from codemode.formats.media import AUDIO_TYPES, COMMON_MEDIA, IMAGE_TYPES
from codemode.formats.neutral import Answer
from codemode.mcp.gateway.gateway import Caller, Gateway
from codemode.mcp.gateway.questions import Question, Response, Verdict
from codemode.mcp.gateway.visit import Ask

with needs_extra("mcp"):
    from mcp import MCPError, types
    from mcp.server import Server, ServerRequestContext
    from mcp_types.version import MODERN_PROTOCOL_VERSIONS

Context: TypeAlias = ServerRequestContext[Any, Any]

_WITH_AUDIO = replace(COMMON_MEDIA, types=(*IMAGE_TYPES, *AUDIO_TYPES))

_NO_FIELDS = {"type": "object", "properties": {}}  # To accept the form is to approve.
_VERDICTS: dict[str, Verdict] = {
    "accept": True,
    "decline": "the user declined",
    "cancel": "the user dismissed the question",
}


def mcp_server(gateway: Gateway, client_of: Callable[[Context], str | None]) -> Server[Any]:
    """`client_of` names a request's session, or gives `None` where the protocol has none."""

    async def list_tools(ctx: Context, _: object) -> types.ListToolsResult:
        tools = [
            types.Tool(name=spec.name, description=spec.description, input_schema=spec.parameters)
            for spec in gateway.specs(with_handle=client_of(ctx) is None)
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(
        ctx: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        caller = Caller(
            session=client_of(ctx),
            report=ctx.session.report_progress,
            ask=_way_to_ask(ctx),
            response=_response(params),
        )
        answer = await gateway.answer(params.name, params.arguments or {}, caller)
        if isinstance(answer, Question):
            return _input_required(answer)
        return _result(answer, ctx.protocol_version)

    return Server(
        "codemode", version=version("codemode"), on_list_tools=list_tools, on_call_tool=call_tool
    )


def _way_to_ask(ctx: Context) -> Ask | None:
    capabilities = ctx.session.client_capabilities
    modes = capabilities.elicitation if capabilities else None
    if modes is None or (modes.form is None and modes.url is not None):  # No mode means forms.
        return _cannot_ask
    return None if ctx.protocol_version in MODERN_PROTOCOL_VERSIONS else partial(_elicit, ctx)


async def _cannot_ask(text: str) -> Verdict:
    return (
        "it needs the user's approval, and this MCP client cannot be asked for it, since it does "
        "not support form elicitation. Tell the user"
    )


async def _elicit(ctx: Context, text: str) -> Verdict:
    try:
        result = await ctx.session.elicit_form(text, _NO_FIELDS, related_request_id=ctx.request_id)
    except (MCPError, ValidationError) as error:
        return f"the MCP client failed to ask the user for approval ({str(error)[:200]})"
    return _VERDICTS[result.action]


def _input_required(question: Question) -> types.InputRequiredResult:
    form = partial(types.ElicitRequestFormParams, requested_schema=_NO_FIELDS)
    return types.InputRequiredResult(
        input_requests={
            id: types.ElicitRequest(params=form(message=text))
            for id, text in question.texts.items()
        },
        request_state=question.token,
    )


def _response(params: types.CallToolRequestParams) -> Response | None:
    """These fields are beside the arguments, where the client writes and the model cannot."""
    if params.request_state is None:
        return None
    verdicts = {
        id: _VERDICTS[result.action]
        for id, result in (params.input_responses or {}).items()
        if isinstance(result, types.ElicitResult)
    }
    return Response(params.request_state, verdicts)


def _result(answer: Answer, protocol_version: str) -> types.CallToolResult:
    """Never with structured content: given that, some clients hide the rest from the model."""
    media = COMMON_MEDIA if protocol_version == "2024-11-05" else _WITH_AUDIO
    content = [_block(block) for block in media.apply(answer.content)]
    return types.CallToolResult(content=content, is_error=answer.is_error)


def _block(block: Block) -> types.ContentBlock:
    if isinstance(block, TextBlock):
        return types.TextContent(text=block.text)
    kind = types.ImageContent if isinstance(block, ImageBlock) else types.AudioContent
    return kind(data=block.data, mime_type=block.mime_type)
