"""Runs `exec` and `wait` for a framework's conversations, on one runtime."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from codemode.cells.conversation import new_id
from codemode.cells.result import CellError, CellResult, TextBlock
from codemode.dispatch.approval import Approver
from codemode.formats.media import COMMON_MEDIA
from codemode.formats.neutral import Answer, ModelCall
from codemode.formats.turn import CallRouter
from codemode.integrations._nesting import Catalogs
from codemode.integrations._run import Halt, Invoke, Run, ask_in_context, gate_on_demand
from codemode.limits import Limits
from codemode.report.render import refusal
from codemode.runtime import Runtime
from codemode.session import Session
from codemode.tools.call import Approval
from codemode.tools.tool import ToolError

_FULL = "Too many conversations are running cells, so nothing was run. Try again shortly."


@dataclass(slots=True)
class _Conversation:
    id: str = field(default_factory=lambda: new_id("session"))
    calls_in_flight: int = 0
    unfinished: dict[str, Run] = field(default_factory=dict)
    """By id, the cells that are paused or have not been read to their end."""
    halt: Exception | None = None

    async def invoke(self, invoke: Invoke, *call: Any) -> Any:
        if self.halt is None:
            try:
                return await invoke(*call)
            except Halt as halt:
                self.halt = halt.error
        raise ToolError("The agent's run was stopped.")

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.calls_in_flight += 1
        try:
            yield
        finally:
            self.calls_in_flight -= 1


class Host:
    def __init__(
        self, *, max_conversations: int = 1000, approver: Approver | None = None, **options: Any
    ) -> None:
        if not isinstance(max_conversations, int) or max_conversations < 1:
            raise ValueError(f"max_conversations is 1 or more, not {max_conversations!r}.")
        if callable(approver):
            approver = partial(ask_in_context, approver)
        self._runtime = Runtime(approver=approver, middleware=[gate_on_demand], **options)
        self.catalogs = Catalogs(self._runtime._catalog.layout)
        self._capacity = max_conversations
        self._conversations: OrderedDict[Hashable, _Conversation] = OrderedDict()  # Stalest first.

    async def answer(self, key: Hashable, call: ModelCall, run: Run) -> Answer:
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
        with conversation.in_use():
            await self._runtime._start()  # A closed runtime is the developer's fault: let it raise.
            if evicted:
                await self._runtime.session(evicted.id).delete()
            run = replace(run, invoke=partial(conversation.invoke, run.invoke))
            turn = CallRouter(self._session(conversation, run), run.catalog)
            result = await turn.run(call)
            assert isinstance(result, CellResult)
            await self._take_note(conversation, result, run)
        answer = turn.answer(call, result)
        return replace(answer, content=COMMON_MEDIA.apply(answer.content))

    async def pending(self, key: Hashable) -> list[Approval]:
        return [
            approval
            for conversation in self._named(key)
            if conversation.unfinished
            for approval in await self._runtime.session(conversation.id).pending()
        ]

    async def resume(
        self, key: Hashable, cell_id: str, approve: Iterable[str], deny: Mapping[str, str] | None
    ) -> CellResult:
        storage = self._runtime._shared.storage
        for conversation in self._named(key):
            run = conversation.unfinished.get(cell_id)
            if run or await storage.read(conversation.id, cell_id):
                break
        else:
            message = f"There is no cell {cell_id!r:.100} to resume. Nothing was run."
            return refusal(cell_id, CellError("script", message))
        with conversation.in_use():
            # The host is not the model, and has no `wait`.
            session = self._session(conversation, run, Limits(yield_seconds=None))
            result = await session.resume(cell_id, approve=approve, deny=deny)
            if run:  # Or it had ended, and this is its result again.
                await self._take_note(conversation, result, run)
        return result

    async def aclose(self) -> None:
        self._conversations.clear()
        await self._runtime.aclose()

    def _named(self, key: Hashable) -> list[_Conversation]:
        if key is ...:
            return list(self._conversations.values())
        return [self._conversations[key]] if key in self._conversations else []

    def _session(
        self, conversation: _Conversation, run: Run | None, limits: Limits | None = None
    ) -> Session:
        # A session object for each call gives a cell the tools and context of the run that began
        # it. Stored values and live cells go by the id.
        session = self._runtime.session(conversation.id, deps=run, limits=limits)
        if run:
            session._catalog = run.catalog
        return session

    async def _take_note(self, conversation: _Conversation, result: CellResult, run: Run) -> None:
        """Keep what a later call needs, and raise what has stopped the agent's run."""
        if result.status in ("running", "paused"):
            conversation.unfinished.setdefault(result.cell_id, run)
        supervisor, halt = await self._runtime._start(), conversation.halt
        if halt is not None:
            live = supervisor.cells(conversation.id)
            await supervisor.discard([live[id] for id in conversation.unfinished if id in live])
            for cell_id in list(conversation.unfinished):  # Those that are paused.
                await self._runtime.session(conversation.id).wait(cell_id, terminate=True)
        paused = await self._runtime._shared.storage.names(conversation.id, "paused")
        unfinished = {*paused, *supervisor.cells(conversation.id)}
        for cell_id in conversation.unfinished.keys() - unfinished:
            del conversation.unfinished[cell_id]
        if halt is not None:
            if conversation.calls_in_flight == 1:  # Other cells must still find it.
                conversation.halt = None
            raise halt

    def _evict(self) -> _Conversation | None:
        """Forget the stalest conversation that is at rest, sparing unfinished cells if possible."""
        resting = [item for item in self._conversations.items() if not item[1].calls_in_flight]
        if not resting:
            return None
        key, conversation = min(resting, key=lambda item: bool(item[1].unfinished))
        del self._conversations[key]
        return conversation
