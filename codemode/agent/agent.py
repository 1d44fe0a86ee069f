"""The agent as its host sees it."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, Literal, Self

from codemode import Provider, Runtime
from codemode.agent.events import Turn, ignore
from codemode.agent.items import Item
from codemode.agent.loop import Loop
from codemode.agent.model import Discovery, Model
from codemode.agent.tasks import Stream, in_own_task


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
        if not isinstance(instructions, str):
            raise TypeError(f"instructions is a string, not {instructions!r:.100}.")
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
        return await in_own_task(partial(self._loop.start, text, ignore))

    async def resume(
        self, *, approve: Iterable[str] = (), deny: Mapping[str, str] | None = None
    ) -> Turn:
        """Go on with a turn that paused, failed, reached the step limit or lost its host."""
        return await in_own_task(partial(self._loop.resume, approve, deny or {}, ignore))

    def stream(
        self,
        text: str | None = None,
        *,
        approve: Iterable[str] = (),
        deny: Mapping[str, str] | None = None,
    ) -> Stream:
        """For `async with`: the events of `run(text)`, or of `resume`. Leaving cancels the turn."""
        if text is None:
            return Stream(partial(self._loop.resume, approve, deny or {}))
        if approve or deny:
            raise ValueError("Give a message, or decisions on approvals, but not both.")
        return Stream(partial(self._loop.start, text))

    async def compact(self) -> None:
        """Compact now. If that raises `ModelError`, the history is as it was."""
        await in_own_task(self._loop.compact)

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
