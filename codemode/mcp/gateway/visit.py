"""One request's time with a cell: run it, and take it through its pauses for approval."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TypeAlias

import anyio

from codemode.cells.result import CellResult
from codemode.formats.neutral import Answer, ModelCall
from codemode.formats.turn import CallRouter
from codemode.limits import Limits
from codemode.mcp.gateway.conversations import Conversation
from codemode.mcp.gateway.description import WAIT
from codemode.mcp.gateway.questions import TOO_LONG, Question, Verdict, wording
from codemode.mcp.gateway.rules import Rules
from codemode.mcp.gateway.unread import Unread
from codemode.report.render import bare
from codemode.runtime import Runtime
from codemode.session import Session
from codemode.tools.call import Approval

Ask: TypeAlias = Callable[[str], Awaitable[Verdict]]

_MAX_ROUNDS = 8  # The official clients give up on a call after 10.
_MAX_ASKED_AT_ONCE = 32


@dataclass(frozen=True, slots=True, kw_only=True)
class Visit:
    runtime: Runtime
    rules: Rules
    conversation: Conversation
    cell: Unread
    call: ModelCall
    ask: Ask | None
    """`None` where the protocol can ask only by ending the request."""
    deadline: float
    """When to yield. The client's clock runs while servers start and people think, too."""

    async def run(self) -> Answer | Question:
        result = await self._turn().run(self.call)
        assert isinstance(result, CellResult)
        try:
            return await self._see_through(result, rounds=0)
        except anyio.get_cancelled_exc_class():
            if self.call.name != WAIT:  # The model never learnt the cell's id.
                with anyio.CancelScope(shield=True):
                    await self._session().wait(result.cell_id, terminate=True)
            raise

    async def resume(self, asked: Question, verdicts: Mapping[str, Verdict]) -> Answer | Question:
        async with asked.answering:
            if asked.outcome is None and asked.texts.keys() <= verdicts.keys():
                result = await self._decide(asked.cell_id, asked.approvals, verdicts)
                asked.outcome = await self._see_through(result, rounds=asked.round)
                asked.approvals = []  # Their inputs may be large.
            return asked.outcome or asked

    async def _see_through(self, result: CellResult, *, rounds: int) -> Answer | Question:
        cell_id, is_overdue = result.cell_id, False
        while result.status == "paused":
            self.conversation.unread.setdefault(cell_id, self.cell)
            self.cell.hold(result)
            if is_overdue or (rounds >= _MAX_ROUNDS and self._yield_seconds is not None):
                result = bare("running", cell_id)  # `wait` will ask.
                break
            approvals = result.approvals if self.ask else result.approvals[:_MAX_ASKED_AT_ONCE]
            texts = {each.id: text for each in approvals if (text := wording(each))}
            verdicts: dict[str, Verdict] = {a.id: TOO_LONG for a in approvals if a.id not in texts}
            if not verdicts:
                if self.ask is None:
                    return self.conversation.put(
                        Question(
                            cell_id=cell_id, approvals=approvals, texts=texts, round=rounds + 1
                        )
                    )
                for each in approvals:
                    verdicts[each.id] = await _in_time(each, self.ask, texts[each.id])
            result = await self._decide(cell_id, approvals, verdicts)
            is_overdue = anyio.current_time() >= self.deadline
        if result.status == "running":
            self.conversation.unread.setdefault(cell_id, self.cell)
        if cell_id:  # Or the call was malformed, and has looked at no cell.
            result = self.cell.release_into(result)
        return self._turn().answer(self.call, result)

    async def _decide(
        self, cell_id: str, approvals: Sequence[Approval], verdicts: Mapping[str, Verdict]
    ) -> CellResult:
        session = self._session()
        # The expired ones are denied without being named.
        given = {a.id: verdicts[a.id] for a in approvals if a.id in verdicts and _seconds_left(a)}
        approve = [id for id, verdict in given.items() if verdict is True]
        deny = {id: verdict for id, verdict in given.items() if verdict is not True}
        result = await session.resume(cell_id, approve=approve, deny=deny)
        if result.error and any(each.id in approve for each in await session.pending()):
            # A server has dropped or changed the tool. The cell must still come to an end.
            deny |= dict.fromkeys(approve, result.error.message)
            result = await session.resume(cell_id, deny=deny)
        return result

    @property
    def _yield_seconds(self) -> float | None:
        seconds = self.runtime.limits.yield_seconds
        return seconds and max(min(seconds, self.deadline - anyio.current_time()), min(seconds, 1))

    def _session(self) -> Session:
        return self.runtime.session(
            self.conversation.holdings.session_id,
            allow=self.rules.permits,
            limits=Limits(yield_seconds=self._yield_seconds),
            on_event=self.cell.progress.hear,
        )

    def _turn(self) -> CallRouter:
        session = self._session()
        return CallRouter(session, session._catalog)


async def _in_time(approval: Approval, ask: Ask, text: str) -> Verdict:
    with anyio.move_on_after(_seconds_left(approval)):
        return await ask(text)
    return "the user did not answer in time"


def _seconds_left(approval: Approval) -> float:
    return max(0, (approval.expires_at - datetime.now(UTC)).total_seconds())
