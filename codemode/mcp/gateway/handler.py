"""Handles one request for a cell: runs it, reports progress, and asks at each pause."""

from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar

import anyio

from codemode import CellResult, Limits, Plan, Runtime, Session, TextBlock, ToolCall
from codemode._core.catalog.catalog import Catalog
from codemode._core.formats.neutral import Answer, ModelCall
from codemode._core.formats.turn import CallRouter
from codemode._core.hosting import Conversation
from codemode._core.interface import MAX_NOTIFICATIONS, Output, render
from codemode._core.limits import BYTES_PER_TOKEN
from codemode._core.util.tasks import Tasks
from codemode.mcp.gateway.names import joined
from codemode.mcp.gateway.questions import (
    TOO_LONG,
    Part,
    Verdict,
    decisions_on,
    is_granted,
    parts_of,
    parts_of_plan,
)
from codemode.mcp.gateway.relay import CellRelay, ServerQuestion
from codemode.mcp.gateway.rules import Question, Rules, new_token
from codemode.mcp.relay import current_relay

Asked = TypeVar("Asked", Question, "Forwarded")
Ask: TypeAlias = Callable[[Part], Awaitable[Verdict]]

_MAX_QUESTIONS = 100
MAX_ROUNDS = 8  # The official clients give up on a call after 10.
_MAX_ASKED_AT_ONCE = 32


class UnreadCell:
    """The model never sees a pause, so the output before one goes into the next result it sees."""

    def __init__(self, max_tokens: int, owner: Hashable) -> None:
        self.relay = CellRelay(owner)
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


class Work:
    """A handler's run. It is apart from its request, which may have to end to ask a question."""

    def __init__(self, relay: CellRelay) -> None:
        self.relay = relay
        self._tasks = Tasks()
        self._outcome: Answer | Question | Exception | None = None

    def start(self, handle: Callable[[], Awaitable[Answer | Question]]) -> None:
        async def run() -> None:
            current_relay.set(self.relay)  # The cell's tasks inherit it.
            try:
                self._outcome = await handle()
            except Exception as error:
                self._outcome = error
            finally:
                self._outcome = self._outcome or RuntimeError("The call was cancelled.")
                self.relay.wake()

        self._tasks.spawn(run)

    def outcome(self) -> Answer | Question | None:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    async def aclose(self) -> None:
        await self._tasks.aclose()


@dataclass(frozen=True, slots=True, eq=False)
class Forwarded:
    """A server's question, sent in place of a result while its cell waits."""

    question: ServerQuestion
    work: Work
    round: int
    token: str


class ClientConversation(Conversation[UnreadCell]):
    def __init__(
        self,
        runtime: Runtime,
        key: str,
        session_id: str | None,
        *,
        has_handle: bool,
        is_past_known: bool,
    ) -> None:
        super().__init__(runtime, key, session_id)
        self.has_handle = has_handle
        """Whether `key` is a handle that the model sends, because the protocol has no session."""
        self.is_past_known = is_past_known
        """If not, its model may have read anything, so a tool whose rule is `after` asks."""
        self.questions: dict[str, Question | Forwarded] = {}
        """By token, oldest first. Answered ones stay, for a client that repeats its response."""

    def shown_id(self, cell_id: str) -> str:
        return joined(cell_id, str(self.key)) if self.has_handle else cell_id

    def add_question(self, question: Asked) -> Asked:
        if len(self.questions) >= _MAX_QUESTIONS:
            del self.questions[min(self.questions.values(), key=_is_open).token]
        self.questions[question.token] = question
        return question


def _is_open(asked: Question | Forwarded) -> bool:
    return not (asked.outcome if isinstance(asked, Question) else asked.question.answered.is_set())


async def cannot_ask(part: Part) -> Verdict:
    return (
        "it needs the user's approval, and this MCP client cannot be asked for it, since it does "
        "not support form elicitation. Tell the user"
    )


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
        if isinstance(result, ToolCall):
            if not (result.approval and result.approval.cell_id):
                return self._router().answer(self.call, result)
            result = render.bare("paused", result.approval.cell_id, [result.approval])
        if result.refusal == "interrupted":  # By the end of an earlier process.
            result = await self._session().resume(result.cell_id)
        try:
            return await self._ask_at_pauses(result, rounds=0)
        except anyio.get_cancelled_exc_class():
            # The model never learnt a new cell's id, so it could not wait for it.
            if self.call.name != self.catalog.layout.wait_name:
                with anyio.CancelScope(shield=True):
                    await self._session().wait(result.cell_id, terminate=True)
            raise

    async def resume(self, asked: Question, verdicts: Mapping[str, Verdict]) -> Answer | Question:
        async with asked.answering:
            if asked.parts is None:
                asked.parts = _sendable(await parts_of_plan(self._session(), asked.cell_id))
            if asked.outcome is None and all(part.key in verdicts for part in asked.parts):
                result = await self._decide(asked.cell_id, asked.parts, verdicts)
                asked.outcome = await self._ask_at_pauses(result, rounds=asked.round)
                asked.parts = []  # Their inputs may be large.
            return asked.outcome or asked

    async def _ask_at_pauses(self, result: CellResult, *, rounds: int) -> Answer | Question:
        cell_id, is_overdue = result.cell_id, False
        while result.status == "paused":
            self.conversation.track(result, self.cell)
            self.cell.hold(result)
            if is_overdue or (rounds >= MAX_ROUNDS and self._yield_seconds is not None):
                result = render.bare("running", cell_id)  # `wait` will ask.
                break
            if self.ask is cannot_ask:  # A plan's reads would be run for nothing.
                parts = parts_of(Plan(approvals=result.approvals))
            else:
                parts = await parts_of_plan(self._session(), cell_id)
            verdicts: dict[str, Verdict] = {p.key: TOO_LONG for p in parts if not p.wording()}
            if parts and not verdicts:
                if self.ask is None:
                    token = new_token(self.conversation.shown_id(cell_id))
                    return self.conversation.add_question(
                        Question(
                            cell_id=cell_id, parts=_sendable(parts), round=rounds + 1, token=token
                        )
                    )
                for part in parts:
                    if not is_granted(part, parts, verdicts):
                        verdicts[part.key] = await _in_time(self.ask, part)
            result = await self._decide(cell_id, parts, verdicts)
            is_overdue = anyio.current_time() >= self.deadline
        self.conversation.track(result, self.cell)
        if cell_id:  # A malformed call has no cell.
            result = self.cell.release_into(result)
        answer = self._router().answer(self.call, result)
        if result.status == "running" and isinstance(first := answer.content[0], TextBlock):
            text = first.text.replace(cell_id, self.conversation.shown_id(cell_id), 1)
            return replace(answer, content=[TextBlock(text), *answer.content[1:]])
        return answer

    async def _decide(
        self, cell_id: str, parts: Sequence[Part], verdicts: Mapping[str, Verdict]
    ) -> CellResult:
        session, made = self._session(), decisions_on(parts, verdicts)
        result = await session.resume(cell_id, **made)
        if result.error and any(each.id in made["approve"] for each in await session.pending()):
            # A server has dropped or changed the tool. The cell must still come to an end.
            deny = made["deny"] | dict.fromkeys(made["approve"], result.error.message)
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
            # The client never sees this description, so a search must give all that it would.
            limits=Limits(yield_seconds=self._yield_seconds, max_description_tokens=1),
            on_event=self.cell.relay.on_event,
            is_past_known=self.conversation.is_past_known,
        )

    def _router(self) -> CallRouter:
        return CallRouter(self._session(), self.catalog)


def _sendable(parts: list[Part]) -> list[Part]:
    """Those for one result. The rest stay undecided, so the cell pauses when it comes to them."""
    return [part for part in parts[:_MAX_ASKED_AT_ONCE] if part.wording()]


async def _in_time(ask: Ask, part: Part) -> Verdict:
    with anyio.move_on_after(part.seconds_left):
        return await ask(part)
    return "the user did not answer in time"
