"""The agent as its host sees it, and the task that each turn runs in."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from copy import deepcopy
from functools import partial
from typing import Any, Literal, NoReturn, Self, TypeVar

import anyio

from codemode import Provider, Runtime
from codemode.agent.calls import Decisions
from codemode.agent.events import AgentEvent, Emit, Turn, ignore
from codemode.agent.loop import Loop
from codemode.agent.model import Discovery, Item, Model, max_tools_of

T = TypeVar("T")

_BUFFERED_EVENTS = 1024


class Agent:
    """One conversation with a model. It takes one turn at a time.

    Args:
        model: A `ResponsesModel`, `AnthropicModel` or `ChatModel`, or a `Model` of your own.
        runtime: Has the tools, and the storage in which the conversation is kept.
        instructions: The system prompt. It is not stored.
        mode: "code" offers `exec` and `wait`; "direct" offers the tools themselves.
        discovery: How deferred tools are loaded in "direct" mode. By default, the model's choice.
        session_id: The same id is the same conversation, after a restart too if there is storage.
        deps, allow, providers, keep_variables: As for `Runtime.session`.
        max_steps: Requests in one `run` or `resume`.
        compact_tokens: The history is compacted once it is larger. `None`: never by itself.
    """

    def __init__(
        self,
        model: Model,
        runtime: Runtime,
        *,
        mode: Literal["code", "direct"] = "code",
        discovery: Discovery | None = None,
        instructions: str = "",
        session_id: str | None = None,
        deps: Any = None,
        allow: Iterable[str] | Callable[[str], bool] | None = None,
        providers: Iterable[Provider] = (),
        keep_variables: bool = False,
        max_steps: int = 50,
        compact_tokens: int | None = 100_000,
    ) -> None:
        if not hasattr(model, "respond"):
            raise TypeError(f"model is a Model, such as ResponsesModel(name), not {model!r}.")
        if not isinstance(runtime, Runtime):
            raise TypeError("runtime is a codemode.Runtime. There is no blocking agent.")
        if not isinstance(instructions, str):
            raise TypeError(f"instructions is a string, not {instructions!r:.100}.")
        if mode not in ("code", "direct"):
            raise ValueError(f'mode is "code" or "direct", not {mode!r}.')
        if discovery not in (None, *model.discoveries):
            raise ValueError(f"This model's discovery is one of {model.discoveries}.")
        if max_steps < 1 or (compact_tokens is not None and compact_tokens < 1):
            raise ValueError("max_steps and compact_tokens are at least 1.")
        max_tools = max_tools_of(model) if mode == "direct" else None
        if max_tools and len(runtime.session().tools()) > max_tools:
            # A session with a provider has `tool_search`, which finds the tools that do not fit.
            providers = [*providers, Provider()]
        self.session = runtime.session(
            session_id,
            deps=deps,
            allow=allow,
            providers=providers,
            keep_variables=keep_variables,
            on_event=lambda event: self._loop.on_event(event),
        )
        self._loop: Loop = Loop(
            model,
            self.session,
            instructions=instructions,
            discovery=(discovery or model.discoveries[0]) if mode == "direct" else None,
            max_steps=max_steps,
            compact_tokens=compact_tokens,
        )

    async def run(self, text: str) -> Turn:
        """Send a message, and go on until the model is done. It denies what awaits approval."""
        return await _in_own_task(partial(self._loop.start, text, ignore))

    async def resume(
        self,
        *,
        approve: Iterable[str] = (),
        deny: Mapping[str, str] | None = None,
        edit: Mapping[str, Any] | None = None,
        grant: Iterable[str] = (),
        settle: Mapping[str, Any] | None = None,
        retry: Iterable[str] = (),
        by: str | None = None,
    ) -> Turn:
        """Go on with a turn that paused, failed, reached the step limit or lost its host.

        The decisions are those of `Session.resume`. Ids may come from `agent.session.plan`.
        """
        decisions = _decisions(approve, deny, edit, grant, settle, retry, by)
        return await _in_own_task(partial(self._loop.resume, decisions, ignore))

    def stream(
        self,
        text: str | None = None,
        *,
        approve: Iterable[str] = (),
        deny: Mapping[str, str] | None = None,
        edit: Mapping[str, Any] | None = None,
        grant: Iterable[str] = (),
        settle: Mapping[str, Any] | None = None,
        retry: Iterable[str] = (),
        by: str | None = None,
    ) -> "Stream":
        """For `async with`: the events of `run(text)`, or of `resume`. Leaving cancels the turn."""
        if text is None:
            return Stream(
                partial(
                    self._loop.resume, _decisions(approve, deny, edit, grant, settle, retry, by)
                )
            )
        if approve or deny or edit or grant or settle or retry:
            raise ValueError("Give a message, or decisions on approvals, but not both.")
        return Stream(partial(self._loop.start, text))

    async def compact(self) -> None:
        """Compact now. If that raises `ModelError`, the history is as it was."""
        await _in_own_task(self._loop.compact)

    async def history(self) -> list[Item]:
        """The conversation as it has been saved."""
        await self._loop.checkpoints.refresh()
        return deepcopy(self._loop.checkpoints.history.items)

    async def aclose(self) -> None:
        """End the live cells. The checkpoints stay."""
        await self.session.aclose()

    async def __aenter__(self) -> Self:
        await self.session.__aenter__()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


async def _in_own_task(work: Callable[[], Awaitable[T]]) -> T:
    """Keep asyncio's `Task.cancel` from parting a call from its saved result.

    It passes through a shield. A task group turns it into the cancellation of a scope, and waits
    for the task even if cancelled again.
    """
    results: list[T] = []
    has_ended = anyio.Event()

    async def run() -> None:
        try:
            results.append(await work())
        finally:
            has_ended.set()

    async with _in_background(run):
        await has_ended.wait()
    return results[0]


class Stream:
    """The events of a turn, which runs for as long as the `async with` block does."""

    def __init__(self, take_turn: Callable[[Emit], Awaitable[object]]) -> None:
        self._block = _streaming(take_turn)

    async def __aenter__(self) -> AsyncIterator[AgentEvent]:
        return await self._block.__aenter__()

    async def __aexit__(self, *exception: Any) -> bool | None:
        return await self._block.__aexit__(*exception)

    def __aiter__(self) -> NoReturn:
        raise TypeError(
            "Write `async with agent.stream(...) as events:`, and `async for event in events:` "
            "inside it. The block makes sure that the turn ends if you stop reading."
        )


@asynccontextmanager
async def _streaming(
    take_turn: Callable[[Emit], Awaitable[object]],
) -> AsyncIterator[AsyncIterator[AgentEvent]]:
    send, events = anyio.create_memory_object_stream[AgentEvent](_BUFFERED_EVENTS)

    async def emit(event: AgentEvent) -> None:
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            await send.send(event)

    async def run() -> None:
        with send:
            await take_turn(emit)

    async with _in_background(run):
        with events:
            yield events


@asynccontextmanager
async def _in_background(work: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    """Run `work` until the block ends. Then raise its error or the block's, ungrouped."""
    errors: list[BaseException] = []

    async def run() -> None:
        try:
            await work()
        except BaseException as error:
            if not group.cancel_scope.cancel_called or isinstance(error, Exception):
                errors.append(error)

    async with anyio.create_task_group() as group:
        group.start_soon(run)
        try:
            yield
        except BaseException as error:
            # A cancellation is raised first. Other errors may be caused by a failure of `work`.
            errors.insert(len(errors) if isinstance(error, Exception) else 0, error)
        group.cancel_scope.cancel()
    if errors:
        raise errors[0]


def _decisions(
    approve: Iterable[str],
    deny: Mapping[str, str] | None,
    edit: Mapping[str, Any] | None,
    grant: Iterable[str],
    settle: Mapping[str, Any] | None,
    retry: Iterable[str],
    by: str | None,
) -> Decisions:
    if any(isinstance(each, str | bool) for each in (approve, grant, retry)) or not all(
        isinstance(each or {}, Mapping) for each in (deny, edit, settle)
    ):
        raise TypeError(
            "Write resume(approve=[id, ...], deny={id: reason}, edit={id: arguments}, "
            "grant=[name], settle={id: result}, retry=[id])."
        )
    return Decisions(
        approve=set(approve),
        deny=deny or {},
        edit=edit or {},
        grant=list(grant),
        settle=settle or {},
        retry=list(retry),
        by=by,
    )
