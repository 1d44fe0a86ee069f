"""The agent as its host sees it."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from copy import deepcopy
from typing import Any, Literal, Self

import anyio

from codemode import Provider, Runtime
from codemode.agent.events import AgentEvent, Turn, ignore
from codemode.agent.items import Item
from codemode.agent.loop import Loop
from codemode.agent.model import Discovery, Model

_BUFFERED_EVENTS = 1024


class Agent:
    """One conversation with a model. It takes one turn at a time.

    Args:
        mode: "code" offers `exec` and `wait`; "direct" offers the tools themselves.
        discovery: How deferred tools are loaded in "direct" mode. By default, the model's choice.
        session_id: The same id is the same conversation, after a restart too if there is storage.
        deps, allow, providers: As for `Runtime.session`.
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
        max_steps: int = 50,
        compact_tokens: int | None = 100_000,
    ) -> None:
        if not hasattr(model, "respond"):
            raise TypeError(f"model is a Model, such as ResponsesModel(name), not {model!r}.")
        if not isinstance(runtime, Runtime):
            raise TypeError("runtime is a codemode.Runtime. There is no blocking agent.")
        if mode not in ("code", "direct"):
            raise ValueError(f'mode is "code" or "direct", not {mode!r}.')
        if discovery not in (None, *model.discoveries):
            raise ValueError(f"This model's discovery is one of {model.discoveries}.")
        if max_steps < 1 or (compact_tokens is not None and compact_tokens < 1):
            raise ValueError("max_steps and compact_tokens are at least 1.")
        self.session = runtime.session(
            session_id,
            deps=deps,
            allow=allow,
            providers=providers,
            on_event=lambda event: self._loop.hear(event),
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
        return await self._loop.start(text, ignore)

    async def resume(
        self, *, approve: Iterable[str] = (), deny: Mapping[str, str] | None = None
    ) -> Turn:
        """Go on with a turn that paused, failed, reached the step limit or lost its host."""
        return await self._loop.resume(approve, deny or {}, ignore)

    @asynccontextmanager
    async def stream(
        self,
        text: str | None = None,
        *,
        approve: Iterable[str] = (),
        deny: Mapping[str, str] | None = None,
    ) -> AsyncIterator[AsyncIterator[AgentEvent]]:
        """The events of `run(text)`, or of `resume` with no text. Leaving cancels the turn."""
        if text is not None and (approve or deny):
            raise ValueError("Give a message, or decisions on approvals, but not both.")
        send, events = anyio.create_memory_object_stream[AgentEvent](_BUFFERED_EVENTS)
        errors: list[Exception] = []  # Kept, or the task group would wrap them.

        async def emit(event: AgentEvent) -> None:
            with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                await send.send(event)

        async def take_turn() -> None:
            with send:
                try:
                    if text is None:
                        await self._loop.resume(approve, deny or {}, emit)
                    else:
                        await self._loop.start(text, emit)
                except Exception as error:
                    errors.append(error)

        async with anyio.create_task_group() as group:
            group.start_soon(take_turn)
            with events:
                try:
                    yield events
                except Exception as error:
                    errors.append(error)
            group.cancel_scope.cancel()
        if errors:
            raise errors[0]

    async def compact(self) -> None:
        """Compact now. If that raises `ModelError`, the history is as it was."""
        await self._loop.compact()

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
