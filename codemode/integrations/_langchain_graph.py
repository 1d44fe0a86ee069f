"""What a cell reads from the running graph, and writes to its state and its checkpoint.

This reads private keys of LangGraph's config, so the extra is capped at one minor version.
"""

import asyncio
import copy
import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from langchain_core.messages import ToolMessage, convert_to_messages
from langgraph.channels import BinaryOperatorAggregate, EphemeralValue, LastValue, UntrackedValue
from langgraph.errors import InvalidUpdateError
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command, Send

from codemode.integrations._loops import run_on

Caller: TypeAlias = asyncio.AbstractEventLoop | None
"""The loop of the agent's run, or `None` if the run is a blocking one."""
Write: TypeAlias = tuple[str, Any]
Channels: TypeAlias = Mapping[str, Any]

GOTO, HANDOFF = "__goto__", "__handoff__"
"""The keys under which a `goto`, and a whole `Command` for the parent graph, travel as writes."""

_SCRATCHPAD, _READ, _SAVER = "__pregel_scratchpad", "__pregel_read", "__pregel_checkpointer"
_ONE_VALUE = LastValue, EphemeralValue, UntrackedValue


def channels_of(runtime: ToolRuntime[Any, Any]) -> Channels:
    match getattr(runtime.config.get("configurable", {}).get(_READ), "args", ()):
        case [_, dict(channels), *_] if channels:
            return channels
    raise _unreadable("the graph's channels")


def without_answers(config: Any) -> Any:
    """Keep a nested `interrupt()` from taking the answer to some other question."""
    settings = config.get("configurable", {})
    if _SCRATCHPAD not in settings:
        raise _unreadable("the graph's pending answers")
    blank = replace(settings[_SCRATCHPAD], resume=[], get_null_resume=lambda consume=False: None)
    return config | {"configurable": settings | {_SCRATCHPAD: blank}}


def _unreadable(what: str) -> RuntimeError:
    return RuntimeError(
        f"codemode cannot read {what}, so it cannot uphold the agent's approvals. Run exec inside "
        "a graph, with the version of langgraph that codemode's 'langchain' extra installs."
    )


class Progress:
    """Keeps a call's cell and its writes beside the checkpoint, for a graph that is resumed.

    They are saved as the writes of a task that the graph does not know, and so ignores. This is a
    stored format, whose version is in `_CHANNEL`.
    """

    _CHANNEL = "codemode/1"

    def __init__(self, runtime: ToolRuntime[Any, Any], arguments: Any, caller: Caller) -> None:
        info, self._caller, self._count = runtime.execution_info, caller, 0
        self._saver = info and runtime.config.get("configurable", {}).get(_SAVER)
        self._place = info and {
            "thread_id": info.thread_id,
            "checkpoint_ns": info.checkpoint_ns.rpartition("|")[0],
            "checkpoint_id": info.checkpoint_id,
        }
        call = json.dumps([runtime.tool_call_id, arguments], sort_keys=True, default=str)
        self._call = hashlib.sha256(call.encode()).hexdigest()[:24]

    @property
    def is_saved(self) -> bool:
        return bool(self._saver)

    async def read(self) -> tuple[str | None, list[Write]]:
        """Give the cell that an earlier attempt at this call began, and its writes to the state."""
        notes, config = [], self._saver and {"configurable": self._place}
        while config and (saved := await self._ask("get_tuple", config)):
            notes += [note for _, name, note in saved.pending_writes or () if name == self._CHANNEL]
            # Resuming by a checkpoint's id, or after `update_state`, goes on from a copy.
            config = saved.metadata.get("source") in ("fork", "update") and saved.parent_config
        ours = sorted((n for n in notes if n["call"] == self._call), key=lambda n: n["number"])
        self._count = ours[-1]["number"] if ours else 0
        cell_id = next((note["cell"] for note in ours if note["cell"]), None)
        return cell_id, [(key, value) for note in ours for key, value in note["writes"]]

    async def save(self, cell_id: str | None, writes: list[Write] | None = None) -> None:
        if self._saver:
            self._count += 1
            note = {"call": self._call, "number": self._count, "cell": cell_id}
            task = self._call + f"{self._count:08x}"  # Some savers take only a UUID.
            notes = [(self._CHANNEL, note | {"writes": writes or []})]
            await self._ask("put_writes", {"configurable": self._place}, notes, task)

    async def _ask(self, method: str, *arguments: Any) -> Any:
        if self._caller is None:
            return await asyncio.to_thread(getattr(self._saver, method), *arguments)
        return await run_on(self._caller, partial(getattr(self._saver, f"a{method}"), *arguments))


class CellState:
    """The graph's state as one cell's calls see it, with what the earlier ones have written.

    The graph takes writes only from a call that returns, so they wait in `outbox` for the next.
    """

    def __init__(
        self, state: Any, channels: Channels, outbox: list[Write], progress: Progress | None = None
    ) -> None:
        self.current = state
        self.versions = Counter[str]()
        self.is_kept = True
        """False once no reply or checkpoint is left to take a write."""
        self._channels, self._outbox, self.progress = channels, outbox, progress
        self._copies: dict[str, Any] = {}
        self._show(outbox)

    async def write(self, writes: list[Write], seen: Counter[str]) -> None:
        """`seen` is `versions` as it was when the writer was given the state."""
        for key, _ in writes:
            if isinstance(self._channels.get(key), _ONE_VALUE) and seen[key] != self.versions[key]:
                raise InvalidUpdateError(
                    f"Two calls of a cell wrote the state's {key!r} at once, so one would be lost. "
                    "Give that key a reducer, or set max_concurrency to 1."
                )
        self._show(writes)
        self._outbox += writes
        if writes and self.progress:
            await self.progress.save(None, writes)

    def _show(self, writes: list[Write]) -> None:
        for key, value in writes:
            if key == "messages" or key not in self._channels:
                continue
            if (channel := self._copies.get(key)) is None:
                channel = self._copies[key] = self._channels[key].copy()
                if isinstance(channel, BinaryOperatorAggregate) and channel.is_available():
                    channel.value = copy.copy(channel.value)  # A reducer may change it in place.
            channel.update([value])
            self.current = state = copy.copy(self.current)
            (state if isinstance(state, dict) else vars(state))[key] = channel.get()
            self.versions[key] += 1


def writes_of(command: Command[Any], call_id: str) -> tuple[list[Write], list[ToolMessage]]:
    """Split a tool's `Command` into its writes, and the messages that answer its call."""
    writes: list[Write] = [(GOTO, to) for to in _each(command.goto or [])]
    answers: list[ToolMessage] = []
    for key, value in command._update_as_tuples():
        if key != "messages":
            writes.append((key, value))
            continue
        for message in convert_to_messages(_each(value)):
            if isinstance(message, ToolMessage) and message.tool_call_id == call_id:
                answers.append(message)
            else:
                writes.append((key, [message]))
    return writes, answers


def handoff_of(writes: list[Write], answer: ToolMessage) -> Command[Any] | None:
    """Give the `Command` for the parent graph, if there is one. Several combine as in a step.

    `answer` replaces the message for the tool's own call, which no model made.
    """
    handoffs: dict[str, Command[Any]] = dict(value for key, value in writes if key == HANDOFF)

    def answered(state: Any) -> Any:
        if not (isinstance(state, dict) and "messages" in state):
            return state
        given = convert_to_messages(_each(state["messages"]))
        messages = [answer if getattr(m, "tool_call_id", None) in handoffs else m for m in given]
        return state | {"messages": messages}

    for command in handoffs.values():
        if command.update or not any(isinstance(to, Send) for to in _each(command.goto)):
            return replace(command, update=answered(command.update))
    sends = [Send(to.node, answered(to.arg)) for c in handoffs.values() for to in _each(c.goto)]
    return Command(graph=Command.PARENT, goto=sends) if sends else None


def command_of(writes: list[Write], channels: Channels) -> Command[Any]:
    """Give one step's worth of `writes`, in which a key with no reducer has only its last value."""
    goto = [to for key, to in writes if key == GOTO]
    messages = [each for key, value in writes if key == "messages" for each in value]
    last = {key: at for at, (key, _) in enumerate(writes)}
    update = [("messages", messages)] if messages else []
    update += (
        (key, value)
        for at, (key, value) in enumerate(writes)
        if key not in (GOTO, "messages")
        and (at == last[key] or not isinstance(channels.get(key), _ONE_VALUE))
    )
    has_repeats = len(dict(update)) < len(update)
    return Command(update=tuple(update) if has_repeats else dict(update), goto=goto)


def _each(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
