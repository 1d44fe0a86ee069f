"""One turn: ask the model, answer its calls, save each step, and compact a long history."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

import anyio

from codemode import Event, Session, StorageError
from codemode._core.tools import values
from codemode.agent.calls import Calls, Decisions
from codemode.agent.events import AgentEvent, Emit, Turn, TurnStatus, ignore
from codemode.agent.history import Checkpoints, History
from codemode.agent.model import (
    Discovery,
    Item,
    Model,
    ModelError,
    Request,
    Response,
    Usage,
    is_call,
    is_load,
    is_output,
    max_tools_of,
    message,
    said_in,
    text_of,
)
from codemode.agent.records import Compacted, Requested, Said, seconds_since
from codemode.agent.toolbox import Toolbox
from codemode.formats import correlating_call_id

_REGROWTH = 1.25
"""After a compaction, even one that failed, the history must grow by this before the next."""

log = logging.getLogger("codemode")

_SUMMARY_PROMPT = (
    "Call no tool now. Summarise this conversation for yourself, since you will go on from the "
    "summary alone. Keep what the user asked for, what has been done and must not be done again, "
    "what remains, and exact facts: names, ids, paths, and the keys of stored values."
)
_SUMMARY_HEADING = (
    "[A summary of the conversation so far, by the assistant. It is not from the user.]"
)


class Loop:
    def __init__(
        self,
        model: Model,
        session: Session,
        *,
        instructions: str,
        discovery: Discovery | None,
        max_steps: int,
        compact_tokens: int | None,
    ) -> None:
        self._model, self._session, self._instructions = model, session, instructions
        self._max_steps, self._compact_tokens = max_steps, compact_tokens
        self.checkpoints = Checkpoints(session)
        self._toolbox = Toolbox(session, discovery, max_tools_of(model))
        self._calls: Calls | None = None  # During a turn.

    @property
    def _history(self) -> History:
        return self.checkpoints.history

    async def on_event(self, event: Event) -> None:
        if self._calls:
            await self._calls.on_event(event)

    async def start(self, text: str, emit: Emit) -> Turn:
        if not (isinstance(text, str) and text.strip()):
            raise ValueError("A message is text that is not blank. To go on, call resume().")
        async with self._claimed(emit) as calls:
            await calls.close_step()
            await self.checkpoints.save(Said(text=text))
            turn = await self._take_steps(calls, emit)
        return await _announce(turn, emit)

    async def resume(self, decisions: Decisions, emit: Emit) -> Turn:
        async with self._claimed(emit) as calls:
            await calls.refuse_contrary(decisions)
            await calls.answer(decisions)
            turn = await self._take_steps(calls, emit)
        return await _announce(turn, emit)

    async def compact(self) -> None:
        async with self.checkpoints.claimed():
            self._toolbox.refresh()
            history = self._history
            await self._compact(
                history.tail if history.awaits_model else len(history.items), ignore
            )

    @asynccontextmanager
    async def _claimed(self, emit: Emit) -> AsyncIterator[Calls]:
        async with self.checkpoints.claimed():
            self._toolbox.refresh()
            self._calls = calls = Calls(self._session, self.checkpoints, self._toolbox, emit)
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
                await self.checkpoints.save(record(seconds=seconds_since(began), error=cause))
            raise
        items, usage = self._items_of(response), response.usage
        await self.checkpoints.save(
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
        response = await _compacted(self._model, self._instructions, self._toolbox, history, split)
        usage, seconds = response.usage, seconds_since(began)
        await self.checkpoints.save(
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


async def _compacted(
    model: Model, instructions: str, toolbox: Toolbox, history: History, split: int
) -> Response:
    """Shorten what comes before `split`, and merge all loads into one. Raises `ModelError`."""
    head, tail = history.items[:split], history.items[split:]
    response = await _shortened(model, toolbox.request(instructions, head))
    notes, task = [], f"[The user's last message was:]\n{history.task}"
    # OpenAI keeps the user's messages, so each compaction would add a copy.
    kept = {text_of(item) for item in response.items if item.get("role") == "user"}
    if history.last_response and history.awaits_model and kept.isdisjoint([task, history.task]):
        notes.append(task)
    if history.live_cells:
        notes.append(f"[Cells still running: {', '.join(sorted(history.live_cells))}]")
    items = [
        *_paired(response.items),
        *(message("user", note) for note in notes),
        *toolbox.load(toolbox.loaded(history.items), by="compaction"),
        *(item for item in tail if not is_load(item)),
    ]
    return replace(response, items=items)


async def _shortened(model: Model, request: Request) -> Response:
    try:
        if (response := await model.compact(request)) and response.items:
            return response
    except Exception as error:
        log.warning("The vendor did not compact, so the model is asked for a summary. %s", error)
    asking = replace(request, input=[*request.input, message("user", _SUMMARY_PROMPT)])
    try:
        response = await model.respond(asking, ignore)
    except Exception as error:
        raise ModelError(f"The model gave no summary. {error}") from error
    summary = said_in(response.items).strip()
    if not summary or response.stop != "done" or any(map(is_call, response.items)):
        raise ModelError("The model gave no whole summary.")
    return replace(response, items=[message("user", f"{_SUMMARY_HEADING}\n{summary}")])


def _paired(items: list[Item]) -> list[Item]:
    """A vendor may keep calls. One without its output would fail every later request."""
    calls = {item["call_id"] for item in items if is_call(item)}
    whole = calls & {item.get("call_id") for item in items if is_output(item)}
    lone = [i for i in items if (is_call(i) or is_output(i)) and i.get("call_id") not in whole]
    return [item for item in items if not is_load(item) and item not in lone]
