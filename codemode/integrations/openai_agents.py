"""`exec` for the OpenAI Agents SDK."""

import asyncio
import copy
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from contextlib import AsyncExitStack
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any, Unpack
from weakref import WeakValueDictionary

from codemode import Block, ImageBlock, Middleware, TextBlock, Tool, ToolError
from codemode import ToolContext as OurContext
from codemode._core.catalog.catalog import Catalog
from codemode._core.formats.neutral import function_call, get, only_text
from codemode._core.formats.offer import offer
from codemode._core.util.extras import needs_extra
from codemode.integrations._adapter import Adapter, Options, Resume, T
from codemode.integrations._conversations import Identity, Unnamed, has_earlier_turns, named_in
from codemode.integrations._nesting import Run, calling, refuse_if_stopped

with needs_extra("openai-agents"):
    import agents
    from agents.tool_context import ToolContext

    from codemode.integrations._openai_calls import NestedTool
    from codemode.integrations._openai_final import behavior_of, ending

__all__ = ["CodeMode"]


class CodeMode(Adapter):
    """Turns function tools into `exec` and `wait`: give `.tools` to the agent.

    Args:
        conversation: Gives the conversation's id from the run's context wrapper. Without it,
            a run goes on with the conversation that its history or `conversation_id` belongs to.
        hooks: `RunHooks` that see each call of a cell, beside the runner's. `resume` has no runner.
        **options: Those of `Runtime`, such as `storage` and `approver`; a session's `on_event`,
            `events` and `keep_variables`; and `max_conversations`, the most to remember (1,000).
    """

    _tripwires = (
        agents.ToolInputGuardrailTripwireTriggered,
        agents.ToolOutputGuardrailTripwireTriggered,
    )

    def __init__(
        self,
        tools: Iterable[agents.Tool | Tool],
        *,
        conversation: Callable[[ToolContext[Any]], Hashable] | None = None,
        hooks: agents.RunHooks[Any] | None = None,
        middleware: Iterable[Middleware] = (),
        **options: Unpack[Options],
    ) -> None:
        super().__init__(tools := list(tools), middleware, **options)
        theirs = [t for t in tools if not isinstance(t, Tool) and getattr(t, "is_enabled", True)]
        direct = [tool for tool in theirs if _is_for_model_alone(tool)]
        nested = [NestedTool(tool) for tool in theirs if not _is_for_model_alone(tool)]
        self._nested = {each.tool.qualified_name: each for each in nested}
        self._catalog_for = lru_cache(32)(self._build_catalog)
        self._catalog = self._catalog_for(())
        self._conversation = conversation
        self._slots = WeakValueDictionary[Identity, asyncio.Semaphore]()
        self._hooks = hooks
        self.tools: list[agents.Tool] = [
            agents.FunctionTool(
                spec.name,
                spec.description,
                spec.parameters,
                partial(self._on_invoke, spec.name),
                strict_json_schema=False,
            )
            for spec in offer(self._catalog, (), freeform=False)
        ]
        self.tools += direct

    def _build_catalog(self, stop_at: tuple[str, ...]) -> Catalog:
        return self._catalog_with(
            each.for_cells(final=name in stop_at or each.tool.name in stop_at)
            for name, each in self._nested.items()
        )

    def _describe_again(self) -> None:
        assert isinstance(self.tools[0], agents.FunctionTool)
        self.tools[0].description = self._catalog.description.text

    async def _on_invoke(self, name: str, ctx: ToolContext[Any], arguments: str) -> Any:
        call = function_call(None, ctx.tool_call_id, name, arguments)
        key, run = (self._conversation or self._conversation_of)(ctx), self._run(ctx)
        if isinstance(key, Unnamed):
            run.hides_past = partial(_hides_past, ctx, self._catalog.layout.reserved_names)
            run.history_name = getattr(_runner_of(ctx).get("session"), "session_id", None)
        answer = await self._answer(key, call, run)
        if run.final and isinstance(ctx.agent, agents.Agent):
            return ending(ctx.agent, answer.content, run.final)
        text = only_text(answer.content)
        return list(map(_for_model, answer.content)) if text is None else text

    def _conversation_of(self, ctx: ToolContext[Any]) -> Hashable:
        def choose() -> Hashable:
            runner, names = _runner_of(ctx), self._catalog.layout.reserved_names
            if on_server := runner.get("conversation_id"):
                return str(on_server)
            # A run that goes on from a `RunState` has earlier items that are not in its input.
            earlier = runner.get("pre_step_items") or runner.get("original_pre_step_items") or ()
            items = [*ctx.turn_input, *(item.raw_item for item in earlier)]
            outputs = [get(item, "output") for item in _outputs_of(names, items)]
            return named_in(outputs) or Unnamed()

        # The SDK has no id for a run, but each run has one `Usage`.
        return self._ids.for_run(ctx.usage, choose)

    async def _within_run(
        self, agent: Any, context: Any, key: Hashable, resume: Resume[T], *, run_config: Any = None
    ) -> T:
        config = agents.RunConfig() if run_config is None else run_config
        name = self._catalog.layout.exec_name
        ctx = ToolContext(
            context, agents.Usage(), name, "resume", "{}", agent=agent, run_config=config
        )
        return await resume(self._run(ctx))

    def _run(self, ctx: ToolContext[Any]) -> Run:
        behavior = behavior_of(ctx.agent)
        catalog = self._catalog_for(tuple(get(behavior, "stop_at_tool_names") or ()))
        runners = getattr(calling("_FunctionToolBatchExecutor"), "hooks", None)
        hooks = [runners, None if self._hooks is runners else self._hooks]
        invoke = partial(self._invoke, ctx, self._slots_for(ctx), hooks)
        return Run(catalog, invoke, ctx, may_yield=not callable(behavior))

    def _slots_for(self, ctx: ToolContext[Any]) -> list[asyncio.Semaphore]:
        """What each call of a new cell must hold, to keep to the run's limit on concurrency."""
        config, agent = ctx.run_config or agents.RunConfig(), ctx.agent
        limit = config.tool_execution and config.tool_execution.max_function_tool_concurrency
        settings = getattr(agent, "model_settings", agents.ModelSettings())
        if settings.resolve(config.model_settings).parallel_tool_calls is False:
            limit = 1
        if not limit:
            return []
        shared = self._slots.setdefault(Identity(ctx.usage), asyncio.Semaphore(limit))
        # Direct tools may hold the run's other slots, so then a cell has only that of its `exec`.
        has_others = agent and (agent.mcp_servers or any(t not in self.tools for t in agent.tools))
        return [asyncio.Semaphore(1), shared] if has_others else [shared]

    async def _invoke(
        self,
        run: ToolContext[Any],
        slots: list[asyncio.Semaphore],
        hooks: list[Any],
        name: str,
        input: Any,
        our: OurContext,
        is_approved: bool,
    ) -> Any:
        async with AsyncExitStack() as held:
            for slot in slots:
                await held.enter_async_context(slot)
            refuse_if_stopped()
            try:
                return await self._nested[name].call(run, input, our.call_id, is_approved, *hooks)
            except (ToolError, agents.AgentsException):
                raise
            except Exception as error:
                raise agents.UserError(f"Error running tool {name}: {error}") from error


def _is_for_model_alone(tool: agents.Tool) -> bool:
    return "programmatic" not in (getattr(tool, "allowed_callers", None) or ["programmatic"])


def _runner_of(ctx: ToolContext[Any]) -> dict[str, Any]:
    """Give the variables of the runner that waits for this call, in a task of its own.

    Nothing else tells a tool that the run's history is on the server, or has been trimmed.
    """
    variables: dict[str, Any] = {}
    for task in asyncio.all_tasks():
        waiting: Any = task.get_coro()
        while frame := getattr(waiting, "cr_frame", None):
            is_runner = frame.f_globals.get("__name__", "").startswith("agents.run")
            if is_runner and get(frame.f_locals.get("context_wrapper"), "usage") is ctx.usage:
                variables |= {k: v for k, v in frame.f_locals.items() if v is not None}
            waiting = waiting.cr_await
    return variables


def _hides_past(ctx: ToolContext[Any], names: Container[str]) -> bool:
    """Whether the run has earlier turns of which its input may lack some outputs."""
    runner, items = _runner_of(ctx), ctx.turn_input
    settings = getattr(ctx.run_config, "session_settings", None)
    settings = settings or getattr(runner.get("session"), "session_settings", None)
    if runner.get("previous_response_id") or len(items) > (get(settings, "limit") or len(items)):
        return True
    first = next(_outputs_of(names, items), None)
    opening = takewhile(lambda item: item is not first, items)
    # A compaction stands for what the user has said.
    roles = ("user" if get(i, "type") == "compaction" else get(i, "role") for i in opening)
    return has_earlier_turns(filter(None, roles))


def _outputs_of(names: Container[str], items: list[Any]) -> Iterator[Any]:
    called = {}  # Ids may repeat, so an output belongs to the last call that had its id.
    for item in items:
        if get(item, "type") == "function_call":
            called[get(item, "call_id")] = get(item, "name")
        elif called.get(get(item, "call_id")) in names:
            yield item


def _for_model(block: Block) -> agents.ToolOutputText | agents.ToolOutputImage:
    if isinstance(block, TextBlock):
        return agents.ToolOutputText(text=block.text)
    assert isinstance(block, ImageBlock)
    detail: Any = "high" if block.detail == "original" else block.detail
    return agents.ToolOutputImage(image_url=block.url, detail=detail)


def _standalone(given: agents.FunctionTool) -> list[Tool]:
    """A tool with no agent around it. `ctx.deps` is its context."""
    tool = copy.copy(given)
    tool._use_default_failure_error_function = False  # It would hide a crash from the test.
    nested, agent = NestedTool(tool), agents.Agent("test")

    def run_of(ctx: OurContext) -> ToolContext[Any]:
        return ToolContext(ctx.deps, agents.Usage(), tool.name, ctx.call_id, "{}", agent=agent)

    async def handle(arguments: Any, ctx: OurContext) -> Any:
        try:
            return await nested.call(run_of(ctx), arguments, ctx.call_id, True)
        except (agents.ModelBehaviorError, *CodeMode._tripwires) as error:
            raise ToolError(str(error), fatal=isinstance(error, CodeMode._tripwires)) from error

    def rule(arguments: Any, ctx: OurContext) -> Any:
        return nested.needs_approval(run_of(ctx), arguments, ctx.call_id)

    return [nested.for_cells().alone(handle, rule if tool.needs_approval else False)]
