"""Finds the agent's middleware that bears on a call, and shows it the calls of a cell."""

import asyncio
import copy
import inspect
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, TypeAlias

from langchain.agents import middleware as built_in
from langchain.agents.middleware import (
    AgentMiddleware,
    AgentState,
    HumanInTheLoopMiddleware,
    ToolCallLimitMiddleware,
    ToolCallRequest,
)
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.graph import add_messages
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.runtime import get_runtime

from codemode import ToolError
from codemode._core.formats.neutral import as_list, get
from codemode.integrations._langchain_graph import Caller, CellState
from codemode.integrations._loops import run_on

Rule: TypeAlias = AgentMiddleware[Any, Any]

_WRAPPING, _SCREENING = ("wrap_tool_call", "awrap_tool_call"), ("after_model", "aafter_model")
_GUARDS = HumanInTheLoopMiddleware.__name__, ToolCallLimitMiddleware.__name__
_COUNTS = ToolCallLimitMiddleware.state_schema.__annotations__.keys() - AgentState.__annotations__


class RunLimits:
    """What the cells of one agent run may use of the run's limits."""

    def __init__(self) -> None:
        self.slots: asyncio.Semaphore | None = None
        self._counts: dict[str, dict[str, int]] = {key: {} for key in _COUNTS}

    def update(self, runtime: ToolRuntime[Any, Any]) -> None:
        """Take in the run's config, and the calls that the agent has counted itself."""
        if limit := runtime.config.get("max_concurrency"):
            self.slots = self.slots or asyncio.Semaphore(limit)
        for key, counts in self._counts.items():
            for name, count in (get(runtime.state, key) or {}).items():
                counts[name] = max(count, counts.get(name, 0))

    def changes(self, runtime: ToolRuntime[Any, Any]) -> list[tuple[str, Any]]:
        """The counts that the agent's state lacks."""
        counts = self._counts.items()
        return [(key, dict(new)) for key, new in counts if new != (get(runtime.state, key) or {})]

    def count(self, limit: Any, request: ToolCallRequest) -> None:
        """Show a `ToolCallLimitMiddleware` the call, as if the model had made it."""
        if limit.exit_behavior == "end":  # A cell can end the run only with an error.
            limit = copy.copy(limit)
            limit.exit_behavior = "error"
        state = {"messages": [AIMessage("", tool_calls=[request.tool_call])], **self._counts}
        update = limit.after_model(state, request.runtime) or {}
        self._counts |= {key: update[key] for key in _COUNTS if key in update}
        if refusals := update.get("messages"):
            raise ToolError(refusals[0].text)


class Rules:
    """The middleware that `CodeMode` was given, and any other that wraps the calls of `node`."""

    def __init__(
        self,
        given: Sequence[Rule] = (),
        exec_only: Sequence[Rule] = (),
        node: ToolNode | None = None,
        caller: Caller = None,
    ) -> None:
        hook = node and ((caller and node._awrap_tool_call) or node._wrap_tool_call)
        found = [each for each in _chained(hook) if not _is_among(each, exec_only)]
        self.caller = None if hook and not inspect.iscoroutinefunction(hook) else caller
        self.node_options: Any = {"handle_tool_errors": node._handle_tool_errors} if node else {}
        self._known = {each.name for each in (*given, *exec_only)}
        self._all = [*(each for each in given if not _is_among(each, found)), *found]
        self._screens = [each for each in given[::-1] if _has_own(each, _SCREENING)]
        self._screening = asyncio.Lock()
        self.limits = [each for each in given if isinstance(each, ToolCallLimitMiddleware)]
        # We ask for approval ourselves, so the reviewer's own wrapper would ask a second time.
        self.wrappers = [
            each
            for each in self._all
            if _definer(each, _WRAPPING) not in (AgentMiddleware, HumanInTheLoopMiddleware)
        ]

    @property
    def needs_blocking(self) -> bool:
        """Whether some middleware has a rule in `wrap_tool_call` that its async twin lacks."""
        return any(_WRAPPING[1] not in vars(_definer(each, _WRAPPING)) for each in self.wrappers)

    @property
    def may_write(self) -> bool:
        """Whether a rule may keep a count of calls that outlasts the run."""
        return bool(self._screens) or any(each.thread_limit is not None for each in self.limits)

    @property
    def tool_names(self) -> list[str]:
        reviewed = [name for each in self._all for name in getattr(each, "interrupt_on", ())]
        return [*reviewed, *filter(None, (limit.tool_name for limit in self.limits))]

    def reviews(self, name: str) -> list[Any]:
        rules = (getattr(each, "interrupt_on", {}) for each in self._all)
        return [rule[name] for rule in rules if name in rule]

    def check_graph(self, channels: Collection[str]) -> None:
        """Refuse an agent with an `after_model` hook that cells would get past.

        A tool cannot reach these hooks, but can see the channels of their nodes.
        """
        for channel in channels:
            name = channel.removeprefix("branch:to:").removesuffix(".after_model")
            kind = name.partition("[")[0]
            is_harmless = kind in built_in.__all__ and kind not in _GUARDS
            if channel.endswith(".after_model") and name not in self._known and not is_harmless:
                raise ValueError(
                    f"This agent's {name} sees the model's calls, and cells would get past it. "
                    "Pass the agent's middleware to CodeMode(tools, middleware=...) too. "
                    "If this one guards no call, pass it as exec_only=[...]."
                )

    async def screen(self, request: ToolCallRequest, state: CellState) -> ToolCallRequest:
        """Show the application's `after_model` hooks the call, as if the model had made it."""
        call = request.tool_call
        for each in self._screens:
            async with self._screening:  # A hook may count in the state.
                asked = AIMessage("", tool_calls=[copy.deepcopy(call)], id=call["id"])
                shown = state.current | {"messages": [*state.current["messages"], asked]}
                seen = state.versions.copy()
                update = dict(await self._after_model(each, shown) or {})
                changes, jump = as_list(update.pop("messages", [])), update.pop("jump_to", None)
                await state.write(list(update.items()), seen)
            last: Any = as_list(add_messages(shown["messages"], changes))[-1]
            kept = [c for c in getattr(last, "tool_calls", ()) if c["id"] == call["id"]]
            if not kept or kept[0]["name"] != call["name"] or jump not in (None, "tools"):
                reason = last.text if isinstance(last, ToolMessage) else ""
                raise ToolError(reason or f"The agent's {each.name} stopped this call.")
            call = kept[0]
        return request.override(tool_call=call)

    async def _after_model(self, rule: Rule, state: Any) -> Any:
        is_async = type(rule).aafter_model is not AgentMiddleware.aafter_model
        if self.caller and is_async:
            return await run_on(self.caller, partial(rule.aafter_model, state, get_runtime()))
        return await asyncio.to_thread(rule.after_model, state, get_runtime())


def _chained(hook: Any) -> list[Rule]:
    """The middleware in a `ToolNode`'s hook, outermost first. `create_agent` nests it in pairs."""
    if hook is None:
        return []
    if getattr(hook, "__qualname__", "").startswith("_chain_"):
        pair = inspect.getclosurevars(hook).nonlocals
        return [*_chained(pair["outer"]), *_chained(pair["inner"])]
    owner = getattr(inspect.unwrap(hook, stop=inspect.ismethod), "__self__", None)
    if isinstance(owner, AgentMiddleware):
        return [owner]
    return [built_in.wrap_tool_call(name="ToolNode")(hook)]


def _is_among(rule: Rule, others: Sequence[Rule]) -> bool:
    return any(type(rule) is type(other) and vars(rule) == vars(other) for other in others)


def _definer(rule: Rule, hooks: Sequence[str]) -> type:
    """The nearest class that defines either form of a hook."""
    return next(kind for kind in type(rule).__mro__ if not vars(kind).keys().isdisjoint(hooks))


def _has_own(rule: Rule, hooks: Sequence[str]) -> bool:
    kind = _definer(rule, hooks)
    return getattr(built_in, kind.__name__, None) is not kind
