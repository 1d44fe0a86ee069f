"""Handles one request for a cell: runs it, reports progress, and asks at each pause."""

import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import TypeAlias

import anyio

from codemode.catalog.catalog import Catalog
from codemode.cells.events import Event
from codemode.cells.result import CellResult, TextBlock
from codemode.formats.neutral import Answer, ModelCall
from codemode.formats.turn import CallRouter
from codemode.hosting import Conversation
from codemode.limits import BYTES_PER_TOKEN, Limits
from codemode.mcp.gateway.rules import TOO_LONG, Question, Rules, Verdict, wording
from codemode.report import render
from codemode.report.output import Output
from codemode.report.transcript import MAX_NOTIFICATIONS
from codemode.runtime import Runtime
from codemode.session import Session
from codemode.tools.call import Approval

Ask: TypeAlias = Callable[[str], Awaitable[Verdict]]
ReportProgress: TypeAlias = Callable[[float, float | None, str], Awaitable[None]]

_HEARTBEAT_SECONDS = 2
_MIN_SECONDS_APART = 0.1
_MAX_PROGRESS_LENGTH = 500
_MAX_QUESTIONS = 100
_MAX_ROUNDS = 8  # The official clients give up on a call after 10.
_MAX_ASKED_AT_ONCE = 32


class Progress:
    """What a cell is doing. Events are only noted, so a slow client cannot hold the cell up."""

    def __init__(self) -> None:
        self._calls = 0
        self._notice: str | None = None
        self._noticed = anyio.Event()

    def on_event(self, event: Event) -> None:
        if event.kind == "call_ended":
            self._calls += 1
        elif event.kind == "notify" and event.text:
            self._notice = event.text[:_MAX_PROGRESS_LENGTH]
            self._noticed.set()

    async def send(self, report: ReportProgress) -> None:
        """Until cancelled: at each heartbeat, and sooner after a `notify`."""
        for count in itertools.count(1):
            with anyio.move_on_after(_HEARTBEAT_SECONDS):
                await self._noticed.wait()
            notice, self._notice, self._noticed = self._notice, None, anyio.Event()
            await report(count, None, notice or f"Running. Tool calls so far: {self._calls}.")
            await anyio.sleep(_MIN_SECONDS_APART)


class UnreadCell:
    """The model never sees a pause, so the output before one goes into the next result it sees."""

    def __init__(self, max_tokens: int) -> None:
        self.progress = Progress()
        self._max_tokens = max_tokens
        self._output = Output(max_tokens)
        self._notifications: deque[str] = deque(maxlen=MAX_NOTIFICATIONS)

    def hold(self, paused: CellResult) -> None:
        report, approvals = paused._report, render.list_approvals(paused.approvals)
        notes = [TextBlock(line) for line in report.trailer if line not in approvals]
        for block in *report.body, *notes:
            if isinstance(block, TextBlock):
                self._output.add_line(block.text)
            else:
                self._output.add_media(block)
        self._notifications += paused.notifications

    def release_into(self, result: CellResult) -> CellResult:
        room = self._max_tokens - len(result.output.encode()) // BYTES_PER_TOKEN
        held = self._output.blocks(max(room, self._max_tokens // 10))
        notifications = [*self._notifications, *result.notifications]
        self._output = Output(self._max_tokens)
        self._notifications.clear()
        if not held:
            return replace(result, notifications=notifications)
        seconds, body, trailer = result._report
        content = [*render.compose(result.status, result.cell_id, seconds, [], []), *held, *body]
        if trailer:
            content.append(TextBlock("\n".join(trailer)))
        return replace(result, content=content, notifications=notifications)


class ClientConversation(Conversation[UnreadCell]):
    def __init__(self, runtime: Runtime, key: str, *, has_handle: bool) -> None:
        super().__init__(runtime, key)
        self.has_handle = has_handle
        """Whether `key` is a handle that the model sends, because the protocol has no session."""
        self.questions: dict[str, Question] = {}
        """By token, oldest first. Answered ones stay, for a client that repeats its response."""

    def add_question(self, question: Question) -> Question:
        if len(self.questions) >= _MAX_QUESTIONS:
            del self.questions[min(self.questions.values(), key=lambda q: not q.outcome).token]
        self.questions[question.token] = question
        return question


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestHandler:
    catalog: Catalog
    limits: Limits
    rules: Rules
    conversation: ClientConversation
    cell: UnreadCell
    call: ModelCall
    ask: Ask | None
    """`None` where the protocol can ask only by ending the request."""
    deadline: float
    """When to yield. The client's clock runs while servers start and people think, too."""

    async def run(self) -> Answer | Question:
        result = await self._router().run(self.call)
        assert isinstance(result, CellResult)
        try:
            return await self._ask_at_pauses(result, rounds=0)
        except anyio.get_cancelled_exc_class():
            # The model never learnt a new cell's id, so it could not wait for it.
            if self.call.name == self.catalog.layout.exec_name:
                with anyio.CancelScope(shield=True):
                    await self._session().wait(result.cell_id, terminate=True)
            raise

    async def resume(self, asked: Question, verdicts: Mapping[str, Verdict]) -> Answer | Question:
        async with asked.answering:
            if asked.outcome is None and asked.texts.keys() <= verdicts.keys():
                result = await self._decide(asked.cell_id, asked.approvals, verdicts)
                asked.outcome = await self._ask_at_pauses(result, rounds=asked.round)
                asked.approvals = []  # Their inputs may be large.
            return asked.outcome or asked

    async def _ask_at_pauses(self, result: CellResult, *, rounds: int) -> Answer | Question:
        cell_id, is_overdue = result.cell_id, False
        while result.status == "paused":
            self.conversation.track(result, self.cell)
            self.cell.hold(result)
            if is_overdue or (rounds >= _MAX_ROUNDS and self._yield_seconds is not None):
                result = render.bare("running", cell_id)  # `wait` will ask.
                break
            approvals = result.approvals if self.ask else result.approvals[:_MAX_ASKED_AT_ONCE]
            texts = {each.id: text for each in approvals if (text := wording(each))}
            verdicts: dict[str, Verdict] = {a.id: TOO_LONG for a in approvals if a.id not in texts}
            if not verdicts:
                if self.ask is None:
                    return self.conversation.add_question(
                        Question(
                            cell_id=cell_id, approvals=approvals, texts=texts, round=rounds + 1
                        )
                    )
                for each in approvals:
                    verdicts[each.id] = await _in_time(each, self.ask, texts[each.id])
            result = await self._decide(cell_id, approvals, verdicts)
            is_overdue = anyio.current_time() >= self.deadline
        self.conversation.track(result, self.cell)
        if cell_id:  # A malformed call has no cell.
            result = self.cell.release_into(result)
        return self._router().answer(self.call, result)

    async def _decide(
        self, cell_id: str, approvals: Sequence[Approval], verdicts: Mapping[str, Verdict]
    ) -> CellResult:
        session = self._session()
        # `resume` denies expired approvals itself, and refuses a request that names one.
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
        """What is left until the deadline, but a second at least."""
        seconds = self.limits.yield_seconds
        return seconds and max(min(seconds, self.deadline - anyio.current_time()), min(seconds, 1))

    def _session(self) -> Session:
        return self.conversation.session(
            self.catalog,
            allow=self.rules.permits if self.rules.allow or self.rules.deny else None,
            limits=Limits(yield_seconds=self._yield_seconds),
            on_event=self.cell.progress.on_event,
        )

    def _router(self) -> CallRouter:
        return CallRouter(self._session(), self.catalog)


async def _in_time(approval: Approval, ask: Ask, text: str) -> Verdict:
    with anyio.move_on_after(_seconds_left(approval)):
        return await ask(text)
    return "the user did not answer in time"


def _seconds_left(approval: Approval) -> float:
    return max(0, (approval.expires_at - datetime.now(UTC)).total_seconds())
