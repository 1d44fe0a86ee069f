"""The agent's turn: ask the model, answer its calls, and save each step."""

import os
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from copy import deepcopy
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal, Self, Unpack

import anyio

from codemode import Event, Provider, Runtime, StorageError
from codemode._core.interface import Decisions, Refused, ResumeOptions
from codemode._core.tools import values
from codemode._core.util.tasks import log
from codemode.agent.calls import Calls
from codemode.agent.compaction import compacted
from codemode.agent.events import AgentEvent, Emit, Turn, TurnStatus, ignore
from codemode.agent.history import Checkpoints, History
from codemode.agent.model import (
    Discovery,
    Item,
    Model,
    ModelError,
    Response,
    Usage,
    is_call,
    is_load,
    said_in,
)
from codemode.agent.records import Compacted, Requested, Said, seconds_since
from codemode.agent.streams import Stream, in_own_task
from codemode.agent.toolbox import Toolbox
from codemode.formats import correlating_call_id

_REGROWTH = 1.25
"""After a compaction, even one that failed, the history must grow by this before the next."""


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
        max_tools = getattr(model, "max_tools", None) if mode == "direct" else None
        if max_tools and len(runtime.session().tools()) > max_tools:
            # A session with a provider has `tool_search`, which finds the tools that do not fit.
            providers = [*providers, Provider()]
        self.session = runtime.session(
            session_id,
            deps=deps,
            allow=allow,
            providers=providers,
            keep_variables=keep_variables,
            on_event=self._on_event,
        )
        self._model, self._instructions = model, instructions
        self._max_steps, self._compact_tokens = max_steps, compact_tokens
        self._checkpoints = Checkpoints(self.session)
        discovery = (discovery or model.discoveries[0]) if mode == "direct" else None
        self._toolbox = Toolbox(self.session, discovery, max_tools)
        self._calls: Calls | None = None  # During a turn.

    async def run(self, text: str) -> Turn:
        """Send a message, and go on until the model is done. It denies what awaits approval."""
        return await in_own_task(partial(self._start, text, ignore))

    async def resume(self, **decisions: Unpack[ResumeOptions]) -> Turn:
        """Go on with a turn that paused, failed, reached the step limit or lost its host.

        The decisions are those of `Session.resume`. Ids may come from `agent.session.plan`.
        """
        return await in_own_task(partial(self._resume, _checked(decisions), ignore))

    def stream(self, text: str | None = None, **decisions: Unpack[ResumeOptions]) -> Stream:
        """For `async with`: the events of `run(text)`, or of `resume`. Leaving cancels the turn."""
        decided = _checked(decisions)
        if text is None:
            return Stream(partial(self._resume, decided))
        if decided.ids or decided.grant:
            raise ValueError("Give a message, or decisions on approvals, but not both.")
        return Stream(partial(self._start, text))

    async def compact(self) -> None:
        """Compact now. If that raises `ModelError`, the history is as it was."""

        async def compact() -> None:
            async with self._checkpoints.claimed():
                self._toolbox.refresh()
                history = self._history
                split = history.tail if history.awaits_model else len(history.items)
                await self._compact(split, ignore)

        await in_own_task(compact)

    async def history(self) -> list[Item]:
        """The conversation as it has been saved."""
        await self._checkpoints.refresh()
        return deepcopy(self._history.items)

    async def aclose(self) -> None:
        """End the live cells. Writes that a turn left running get `linger_seconds`."""
        try:
            if not self._calls and (link := self.session._link) and link[0].is_ours:
                await link[1].state.finish_writes(link[1].cell_ids(), link[1].limits.linger_seconds)
        finally:
            await self.session.aclose()

    async def __aenter__(self) -> Self:
        await self.session.__aenter__()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    @property
    def _history(self) -> History:
        return self._checkpoints.history

    async def _on_event(self, event: Event) -> None:
        if self._calls:
            await self._calls.on_event(event)

    async def _start(self, text: str, emit: Emit) -> Turn:
        if not (isinstance(text, str) and text.strip()):
            raise ValueError("A message is text that is not blank. To go on, call resume().")
        async with self._claimed(emit) as calls:
            await calls.close_step()
            await self._checkpoints.save(Said(text=text))
            turn = await self._take_steps(calls, emit)
        return await _announce(turn, emit)

    async def _resume(self, decisions: Decisions, emit: Emit) -> Turn:
        async with self._claimed(emit) as calls:
            await calls.refuse_contrary(decisions)
            await calls.answer(decisions)
            turn = await self._take_steps(calls, emit)
        return await _announce(turn, emit)

    @asynccontextmanager
    async def _claimed(self, emit: Emit) -> AsyncIterator[Calls]:
        async with self._checkpoints.claimed():
            self._toolbox.refresh()
            self._calls = calls = Calls(self.session, self._checkpoints, self._toolbox, emit)
            try:
                yield calls
            except anyio.get_cancelled_exc_class():
                # If this fails, the next turn finds the calls open, as after a crash.
                with anyio.CancelScope(shield=True), suppress(RuntimeError):
                    await calls.abandon()
                raise
            finally:
                self._calls = None

    async def _take_steps(self, calls: Calls, emit: Emit) -> Turn:
        history, steps, usage = self._history, 0, Usage()
        while history.awaits_model and not history.open_calls and steps < self._max_steps:
            self._toolbox.refresh()
            usage += await self._compact_if_large(emit)
            usage += await self._ask(emit)
            steps += 1
            await calls.answer(Decisions())
        last = history.last_response
        status: TurnStatus = "cut_off" if last and last.stop == "cut_off" else "completed"
        if history.awaits_model:
            status = "paused" if history.open_calls else "step_limit"
        text = said_in(last.items) if last else ""
        value = values.decode(history.final.encode()) if history.final else None
        approvals = await calls.pending()
        return Turn(
            status=status, text=text, value=value, approvals=approvals, steps=steps, usage=usage
        )

    async def _ask(self, emit: Emit) -> Usage:
        history, began = self._history, datetime.now(UTC)
        latest = history.items[history.tail :]
        answers = correlating_call_id([item for item in latest if not is_load(item)])
        record = partial(
            Requested,
            at=began,
            number=history.request_count + 1,
            answers=answers,
            parent=history.issuers.get(answers or ""),
        )
        try:
            response = await self._model.respond(
                self._toolbox.request(self._instructions, history.items),
                lambda text: emit(AgentEvent(kind="text", text=text)),
            )
        except (Exception, anyio.get_cancelled_exc_class()) as error:
            cause = f"{error!s:.500}" if isinstance(error, Exception) else "cancelled"
            with suppress(StorageError):  # It must not hide the cause, or a cancellation.
                await self._checkpoints.save(record(seconds=seconds_since(began), error=cause))
            raise
        items, usage = self._items_of(response), response.usage
        await self._checkpoints.save(
            record(seconds=seconds_since(began), items=items, usage=usage, stop=response.stop)
        )
        await emit(AgentEvent(kind="usage", usage=usage))
        return usage

    def _items_of(self, response: Response) -> list[Item]:
        loaded = self._toolbox.loaded(self._history.items)
        new = [name for name in response.loaded_tools if name not in loaded]
        items, ids = self._toolbox.load(new, by="vendor"), set()
        for item in response.items:
            if is_call(item):
                # Some servers number calls afresh in each response. An id is an idempotency key.
                id = item.get("call_id")
                if not (id and isinstance(id, str)) or id in ids or id in self._history.issuers:
                    item = item | {"call_id": f"call_{os.urandom(12).hex()}"}
                ids.add(item["call_id"])
            items.append(item)
        last = items[-1] if items else {}
        if response.stop == "cut_off" and is_call(last) and last.get("status") != "completed":
            items[-1] = last | {"status": "incomplete"}
        return items

    async def _compact_if_large(self, emit: Emit) -> Usage:
        history, limit = self._history, self._compact_tokens
        if limit is None or history.tokens <= max(limit, _REGROWTH * history.compacted_tokens):
            return Usage()
        try:
            return await self._compact(history.tail, emit)
        except ModelError as error:
            log.warning("The history was not compacted, and goes on whole. %s", error)
            history.put_off_compaction()
            return Usage()

    async def _compact(self, split: int, emit: Emit) -> Usage:
        history, began = self._history, datetime.now(UTC)
        if all(item.get("role") == "user" or is_load(item) for item in history.items[:split]):
            return Usage()
        response = await compacted(self._model, self._instructions, self._toolbox, history, split)
        usage, seconds = response.usage, seconds_since(began)
        await self._checkpoints.save(
            Compacted(at=began, seconds=seconds, items=response.items, usage=usage)
        )
        await emit(AgentEvent(kind="compacted"))
        await emit(AgentEvent(kind="usage", usage=usage))
        return usage


async def _announce(turn: Turn, emit: Emit) -> Turn:
    """Call this after the claim is released, so that a listener can begin the next turn."""
    for approval in turn.approvals:
        await emit(AgentEvent(kind="approval", approval=approval))
    await emit(AgentEvent(kind="turn_complete", turn=turn))
    return turn


def _checked(decisions: ResumeOptions) -> Decisions:
    try:
        return Decisions(**decisions)
    except Refused as refused:
        raise ValueError(refused.error.message) from None
