"""`exec` for the Claude Agent SDK: the gateway, as an MCP server in the host's own process.

That client cuts a long description, so the gateway's short one names the tools, and a cell finds
their declarations by search.
"""

from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from math import inf
from typing import Any

from codemode import (
    Limits,
    Provider,
    Runtime,
    TextBlock,
    Tool,
    ToolCall,
    ToolContext,
    ToolError,
    ToolLike,
)
from codemode._core.formats.neutral import Answer
from codemode._core.interface import new_id
from codemode._core.limits import overlay
from codemode._core.tools.call import Next, Transparent
from codemode._core.util.extras import needs_extra

with needs_extra("claude-agent-sdk"):
    from claude_agent_sdk import HookMatcher, McpSdkServerConfig, SdkMcpTool, _build_input_schema
    from claude_agent_sdk.types import HookEvent
    from mcp.server import Server

    from codemode.mcp import MCPProvider
    from codemode.mcp.gateway.gateway import STDIO, Gateway
    from codemode.mcp.gateway.names import Names
    from codemode.mcp.gateway.passthrough import Passthrough
    from codemode.mcp.gateway.resources import Context
    from codemode.mcp.gateway.rules import GatedProvider, Rules, gated
    from codemode.mcp.gateway.server import mcp_server
    from codemode.mcp.results import error_message, unwrapped

__all__ = ["CodeMode"]

_FINAL = f"This answer is final, so end your turn. ({new_id('end')})"
"""The last block of such an answer. Its id keeps data that a tool returns from ending a turn."""


class CodeMode:
    """Turns tools into `exec`: give `.server` to `ClaudeAgentOptions(mcp_servers=...)`.

    Give `.hooks` to its `hooks` too, so that a `final` tool ends the turn.
    Each `query` or `ClaudeSDKClient` gets a runtime of its own, which closes with it.
    So cells do not yield, unless `limits` sets `yield_seconds`.

    Args:
        tools: Functions, our `Tool`s, and those made by the SDK's `@tool`.
        ask: Patterns of the tools that need approval, beside those that say so themselves.
        conversation: With `storage`, queries that have the same id share stored values and cells.
            Without it, a tool whose rule is `after` always asks.
        deps, keep_variables: As for `Runtime.session`.
        **options: Those of `Runtime`, but for `exec_name` and `wait_name`. The SDK passes no
            server's question on, so without an `approver`, a call that needs approval is denied.
    """

    def __init__(
        self,
        tools: Iterable[ToolLike | SdkMcpTool[Any]] = (),
        *,
        ask: Sequence[str] = (),
        conversation: str | None = None,
        deps: Any = None,
        keep_variables: bool = False,
        **options: Any,
    ) -> None:
        if isinstance(ask, str):
            raise TypeError(f"ask is a list of patterns, as in [{ask!r}].")
        if named := options.keys() & {"exec_name", "wait_name"}:
            raise TypeError(f"CodeMode has no {min(named)}: the SDK adds the server's name.")
        if conversation is not None and not (conversation and options.get("storage")):
            raise ValueError("conversation is an id that is not empty, and it needs storage.")
        self._rules = rules = Rules(ask=list(ask))
        self._tools = gated((_ours(t) if isinstance(t, SdkMcpTool) else t for t in tools), rules)
        self._providers = list(options.pop("providers", ()))
        self._conversation, self._deps, self._keep_variables = conversation, deps, keep_variables
        self._new_runtime = partial(
            Runtime,
            self._tools,
            # With any provider there is `tool_search`, on which the short description relies.
            providers=[GatedProvider(each, rules) for each in self._providers] or [Provider()],
            middleware=[Transparent(self._in_context), *options.pop("middleware", ())],
            # A cell that had yielded would be cut off, with its writes, when the turn ends.
            limits=overlay(Limits(yield_seconds=None), options.pop("limits", None)),
            **options,
        )
        self._new_runtime()  # A bad option raises here. Later, the SDK would only log it.
        instance = Server(
            "codemode",
            version=version("codemode"),
            lifespan=self._serving,
            on_list_tools=partial(_forward, "tools/list"),
            on_call_tool=partial(_forward, "tools/call"),
        )
        self.server = McpSdkServerConfig(type="sdk", name="codemode", instance=instance)
        self.hooks: dict[HookEvent, list[HookMatcher]] = {
            "PostToolUse": [HookMatcher(matcher="mcp__.*", hooks=[_end_if_final])]
        }

    async def _in_context(self, call: ToolCall, ctx: ToolContext, next: Next) -> Any:
        # A query may go on from an earlier one, whose reads only its conversation remembers.
        scope = ctx._scope._replace(is_past_known=self._conversation is not None)
        return await next(call, replace(ctx, deps=self._deps, _scope=scope))

    @asynccontextmanager
    async def _serving(self, _: object) -> AsyncIterator[Server[Any]]:
        runtime = self._new_runtime()
        clients = [each for each in self._providers if isinstance(each, MCPProvider)]
        gateway = _Gateway(
            runtime,
            servers=[name for client in clients for name in client.status()],
            tools=[tool.name for tool in self._tools],
            rules=self._rules,
            max_conversations=1,
            idle_seconds=inf,
            passthrough=Passthrough([], self._rules),
            names=Names(runtime, None, self._conversation or new_id("session")),
            keep_variables=self._keep_variables,
        )
        async with gateway.running():
            yield mcp_server(gateway, lambda _: STDIO)


class _Gateway(Gateway):
    async def answer(self, *request: Any) -> Any:
        answer = await super().answer(*request)
        if isinstance(answer, Answer) and answer.is_final:
            return replace(answer, content=[*answer.content, TextBlock(_FINAL)])
        return answer


async def _end_if_final(event: Any, *_: object) -> Any:
    match event["tool_response"]:
        case [*_, {"text": text}] if text == _FINAL:
            return {"continue_": False, "stopReason": "A final tool gave the answer."}
    return {}


async def _forward(method: str, ctx: Context, params: Any) -> Any:
    """Hand a request to the gateway of its own connection."""
    return await ctx.lifespan_context.get_request_handler(method).handler(ctx, params)


def _ours(theirs: SdkMcpTool[Any]) -> Tool:
    async def handle(arguments: Any, ctx: ToolContext) -> Any:
        result = {"content": [], **await theirs.handler(arguments)}
        if result.get("is_error"):
            raise ToolError(error_message(result))
        return await unwrapped(result)

    is_read_only = bool(theirs.annotations and theirs.annotations.read_only_hint)
    schema = _build_input_schema(theirs)
    return Tool(theirs.name, theirs.description, schema, handle, read_only=is_read_only)
