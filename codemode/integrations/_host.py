"""What the frameworks share: the workers, the conversations, and the answer to one call."""

import json
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, Self, TypeAlias, TypedDict, Unpack

from codemode.catalog.catalog import Catalog
from codemode.catalog.shelves import Shelf
from codemode.cells.result import CellResult, TextBlock
from codemode.cells.supervisor import new_id
from codemode.formats.media import IMAGE_TYPES, MediaRules
from codemode.formats.neutral import Answer, ModelCall, Spec
from codemode.formats.offer import offer
from codemode.formats.turn import Turn
from codemode.limits import Limits
from codemode.runtime import Runtime
from codemode.session import Session
from codemode.tools.tool import Tool, ToolContext, ToolError

# A framework may be talking to any vendor, so these are the rules that all of them accept.
MEDIA = MediaRules(IMAGE_TYPES, max_bytes=5 << 20)

Invoke: TypeAlias = Callable[[str, Any, str], Awaitable[Any]]
"""Runs one of the framework's tools, given its name, its arguments and the call's id."""

_FULL = "Too many conversations are running cells, so nothing was run. Try again shortly."


class Options(TypedDict, total=False):
    limits: Limits
    exec_name: str
    wait_name: str
    max_conversations: int


@dataclass(frozen=True, slots=True)
class Nested:
    """A framework's tool as cells see it."""

    name: str
    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None = None
    is_exclusive: bool = False


class Halt(Exception):
    """Raised by an `Invoke` to end the agent's run with `error`, whatever the cell catches."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Identity:
    """A key for one object. It holds the object, so that no other can come to have its id."""

    def __init__(self, of: object) -> None:
        self._of = of

    def __hash__(self) -> int:
        return id(self._of)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other._of is self._of


def unapproved(name: str) -> ToolError:
    return ToolError(f"{name} needs approval, which a cell cannot ask for. Tell the user.")


def cannot_nest(name: str, reason: str) -> ValueError:
    return ValueError(
        f"Tool {name!r} cannot be called from a cell: {reason}. "
        "Give it to the agent directly, beside exec."
    )


@dataclass(slots=True)
class _Conversation:
    id: str = field(default_factory=lambda: new_id("session"))
    calls_in_flight: int = 0
    yielded: dict[str, Session] = field(default_factory=dict)
    """By cell id, the sessions whose cell has not been read to its end."""
    halt: Exception | None = None

    async def invoke(self, invoke: Invoke, name: str, arguments: Any, call_id: str) -> Any:
        if self.halt is None:
            try:
                return await invoke(name, arguments, call_id)
            except Halt as halt:
                self.halt = halt.error
        raise ToolError("The agent's run was stopped.")

    async def end_cells(self) -> None:
        while self.yielded:
            await self.yielded.popitem()[1].aclose()


class Host:
    def __init__(self, **options: Unpack[Options]) -> None:
        given: dict[str, Any] = dict(options)
        self._capacity = given.pop("max_conversations", 1000)
        if not isinstance(self._capacity, int) or self._capacity < 1:
            raise ValueError(f"max_conversations is 1 or more, not {self._capacity!r}.")
        self._runtime = Runtime(**given)
        self._conversations: OrderedDict[Hashable, _Conversation] = OrderedDict()  # Stalest first.
        self._catalog_of = lru_cache(32)(self._build_catalog)

    def catalog(self, tools: Iterable[Nested]) -> Catalog:
        """Cached by content, since a framework may list its tools anew at each step."""
        rows = [
            (t.name, t.description, t.input_schema, t.output_schema, t.is_exclusive) for t in tools
        ]
        return self._catalog_of(json.dumps(rows, default=str))

    def specs(self, catalog: Catalog) -> list[Spec]:
        return offer(catalog, (), freeform=False)

    async def answer(
        self, key: Hashable, catalog: Catalog, call: ModelCall, invoke: Invoke
    ) -> Answer:
        """Run `exec` or `wait` in the conversation that `key` names."""
        if key is None or key == "":  # Everyone without an id would share one conversation.
            raise ValueError(f"`conversation` must give the conversation's id, not {key!r}.")
        evicted = None
        if key not in self._conversations and len(self._conversations) >= self._capacity:
            evicted = self._evict()
            if evicted is None:
                return Answer(call, [TextBlock(_FULL)], is_error=True)
        conversation = self._conversations.setdefault(key, _Conversation())
        self._conversations.move_to_end(key)
        conversation.calls_in_flight += 1
        try:
            if evicted:
                await evicted.end_cells()
                await self._runtime.session(evicted.id).delete()
            return await self._answer(conversation, catalog, call, invoke)
        finally:
            conversation.calls_in_flight -= 1

    async def aclose(self) -> None:
        self._conversations.clear()
        await self._runtime.aclose()

    async def _answer(
        self, conversation: _Conversation, catalog: Catalog, call: ModelCall, invoke: Invoke
    ) -> Answer:
        await self._runtime._start()  # A closed runtime is the developer's fault: let it raise.
        # A session object for each call gives a cell the tools and context of the run that began
        # it. Stored values and live cells go by the id.
        deps = partial(conversation.invoke, invoke)
        session = self._runtime.session(conversation.id, deps=deps)
        session._catalog = catalog
        turn = Turn(session, catalog)
        result = await turn.run(call)
        assert isinstance(result, CellResult)
        if result.status == "running":
            conversation.yielded.setdefault(result.cell_id, session)
        elif result.cell_id in conversation.yielded and not await self._is_live(
            conversation, result.cell_id
        ):
            conversation.yielded.pop(result.cell_id, None)
        if (halt := conversation.halt) is not None:
            await conversation.end_cells()
            if conversation.calls_in_flight == 1:  # Other cells must still find it.
                conversation.halt = None
            raise halt
        answer = turn.answer(call, result)
        return replace(answer, content=MEDIA.apply(answer.content))

    async def _is_live(self, conversation: _Conversation, cell_id: str) -> bool:
        return cell_id in (await self._runtime._start()).cells(conversation.id)

    def _evict(self) -> _Conversation | None:
        """Forget the stalest conversation that is at rest, sparing unread cells if possible."""
        resting = [item for item in self._conversations.items() if not item[1].calls_in_flight]
        if not resting:
            return None
        key, conversation = min(resting, key=lambda item: bool(item[1].yielded))
        del self._conversations[key]
        return conversation

    def _build_catalog(self, rows: str) -> Catalog:
        tools = [
            Tool(
                name,
                description,
                input_schema,
                partial(_forward, name),
                output_schema=output_schema,
                concurrency="exclusive" if is_exclusive else "cell",
            )
            for name, description, input_schema, output_schema, is_exclusive in json.loads(rows)
        ]
        layout = self._runtime._catalog.layout
        return Catalog(Shelf.registered(tools, layout.reserved_names), [], layout)


async def _forward(name: str, arguments: Any, ctx: ToolContext) -> Any:
    return await ctx.deps(name, arguments, ctx.call_id)


class Closing:
    """For a class that owns a host."""

    _host: Host

    async def aclose(self) -> None:
        """End every cell, and stop the workers."""
        await self._host.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()
