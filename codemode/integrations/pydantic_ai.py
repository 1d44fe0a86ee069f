"""`exec` for Pydantic AI."""

import base64
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias, Unpack

from pydantic import ValidationError
from pydantic_core import SchemaValidator, core_schema

from codemode._util.extras import needs_extra
from codemode.catalog.catalog import Catalog
from codemode.cells.result import Block, TextBlock
from codemode.formats.neutral import ModelCall, only_text
from codemode.integrations._adapter import Adapter, Options
from codemode.integrations._host import Host
from codemode.integrations._nesting import Nested, specs_of
from codemode.integrations._run import Halt, NeedsApproval, Run
from codemode.tools.tool import ToolError

with needs_extra("pydantic-ai"):
    from pydantic_ai import BinaryContent, RunContext, Tool, ToolReturn, exceptions
    from pydantic_ai.messages import ToolCallPart
    from pydantic_ai.tool_manager import ToolManager
    from pydantic_ai.tools import ToolDefinition, ToolDenied
    from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset

__all__ = ["CodeMode"]

_Tools: TypeAlias = dict[str, ToolsetTool[Any]]

_UNCHECKED = SchemaValidator(core_schema.any_schema())  # `CallRouter` words the faults itself.


class CodeMode(Adapter):
    """Turns a toolset, or a list of tools, into `exec` and `wait`: give `.toolset` to the agent.

    Tools that run elsewhere, or are loaded on demand, stay direct tools of the agent.

    Args:
        conversation: Gives the conversation's id. The default is the run's `conversation_id`.
    """

    def __init__(
        self,
        tools: AbstractToolset[Any] | Iterable[Tool[Any] | Callable[..., Any]],
        *,
        conversation: Callable[[RunContext[Any]], Hashable] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.toolset: AbstractToolset[Any] = _Toolset(
            tools if isinstance(tools, AbstractToolset) else FunctionToolset(list(tools)),
            self._host,
            conversation or (lambda ctx: ctx.conversation_id or ctx.run_id),
        )


@dataclass(kw_only=True)
class _CellTool(ToolsetTool[Any]):
    """`exec` or `wait`, with the tools that the wrapped toolset had at this step."""

    nested: _Tools
    catalog: Catalog


@dataclass
class _Toolset(WrapperToolset[Any]):
    host: Host
    conversation: Callable[[RunContext[Any]], Hashable]

    async def get_tools(self, ctx: RunContext[Any]) -> _Tools:
        tools = await self.wrapped.get_tools(ctx)
        direct = {name: tool for name, tool in tools.items() if _stays_direct(tool.tool_def)}
        definitions = [tool.tool_def for name, tool in tools.items() if name not in direct]
        if ctx.root_capability:  # The agent's own filter would otherwise see only `exec`.
            definitions = await ctx.root_capability.prepare_tools(ctx, definitions)
        nested = {d.name: replace(tools[d.name], tool_def=d) for d in definitions}
        direct |= {name: tools[name] for name in nested if _stays_direct(nested[name].tool_def)}
        nested = {name: tool for name, tool in nested.items() if name not in direct}
        catalog = self.host.catalogs.of(_describe(tool.tool_def) for tool in nested.values())
        ours: _Tools = {
            spec.name: _CellTool(
                toolset=self,
                tool_def=ToolDefinition(
                    name=spec.name,
                    description=spec.description,
                    parameters_json_schema=spec.parameters,
                ),
                max_retries=3,
                args_validator=_UNCHECKED,
                nested=nested,
                catalog=catalog,
            )
            for spec in specs_of(catalog)
        }
        if clash := sorted(ours.keys() & direct.keys()):
            raise ValueError(f"A tool is named {clash[0]!r}. Set exec_name or wait_name.")
        return ours | direct

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if not isinstance(tool, _CellTool):
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        # Through a manager, because calling the toolset would skip validation, hooks and approval.
        capability = ctx.tool_manager.root_capability if ctx.tool_manager else ctx.root_capability
        manager = ToolManager(
            toolset=self.wrapped, root_capability=capability, ctx=ctx, tools=tool.nested
        )
        call = ModelCall(id=ctx.tool_call_id, name=name, input=tool_args)
        run = Run(tool.catalog, partial(_invoke, manager), ctx)
        answer = await self.host.answer(self.conversation(ctx), call, run)
        text = only_text(answer.content)
        if text is None:  # A failure can carry no images, so its text says it.
            return list(map(_for_model, answer.content))
        if answer.is_error:
            raise exceptions.ToolFailed(text)
        return text


def _stays_direct(definition: ToolDefinition) -> bool:
    return definition.kind not in ("function", "unapproved") or definition.defer_loading


async def _invoke(
    manager: ToolManager[Any], name: str, input: Any, call_id: str, is_approved: bool
) -> Any:
    try:
        call = ToolCallPart(name, input, call_id)
        output = await manager.handle_call(call, approved=is_approved, wrap_validation_errors=False)
    except exceptions.ApprovalRequired as error:
        raise NeedsApproval(name) from error
    except exceptions.CallDeferred as error:
        raise ToolError(f"{name} deferred its result, which a cell cannot wait for.") from error
    except (exceptions.ModelRetry, exceptions.ToolFailed, ValidationError) as error:
        raise ToolError(str(error)) from error
    except exceptions.UsageLimitExceeded as error:
        raise Halt(error) from error
    if isinstance(output, ToolDenied):
        raise ToolError(output.message)
    if isinstance(output, ToolReturn):
        extra = [output.content] if isinstance(output.content, str) else output.content
        output = [output.return_value, *extra] if extra else output.return_value
    return _for_cell(output)


def _describe(tool: ToolDefinition) -> Nested:
    schemas = tool.parameters_json_schema, tool.return_schema or None
    return Nested(tool.name, tool.description or "", *schemas, is_exclusive=tool.sequential)


def _for_cell(output: Any) -> Any:
    if isinstance(output, BinaryContent) and output.is_image:
        return {"image_url": output.data_uri}
    return list(map(_for_cell, output)) if isinstance(output, list) else output


def _for_model(block: Block) -> str | BinaryContent:
    if isinstance(block, TextBlock):
        return block.text
    return BinaryContent(base64.b64decode(block.data), media_type=block.mime_type)
