"""Finds the conversation that a request belongs to, in memory or in storage, or begins it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from codemode import Runtime, StorageError
from codemode._core.catalog.catalog import Catalog
from codemode._core.hosting import Conversations, Refusal
from codemode._core.interface import Host
from codemode.mcp.gateway.handler import ClientConversation, Forwarded, UnreadCell
from codemode.mcp.gateway.names import Names, parted
from codemode.mcp.gateway.rules import Question, Response

STDIO = "stdio"
"""The session of the one client on a pipe."""

_MAX_REMEMBERED = 100_000
_LEFT_OVER = (
    "Note: these cells were unfinished when the gateway last stopped: {}. "
    "`wait` carries one on, or terminates it."
)
_OUTPUT_LOST = (
    "Note: the gateway restarted, so what this cell printed before that is not shown. "
    "Once it has ended, recall().output has all of it."
)
_EXPIRED = (
    "This conversation was idle, and its stored values, variables and cells are gone, so nothing "
    "was run. Send the call again to begin a new one."
)
_UNKNOWN_HANDLE = (
    "That conversation is unknown or has expired, so nothing was run. "
    "Leave `conversation` out to begin a new one, with no stored values."
)
_UNKNOWN_CELL = (
    "Unknown cell ID: no such cell was found. It may have been read to its end, or have "
    'expired. Send {"cell_id": "..."}, with the ID of a running cell.'
)
_UNKNOWN_QUESTION = (
    "The question that this answers is unknown or has expired, so the answer ran nothing. "
    "Calls that the cell made before it asked may have taken effect."
)


@dataclass(slots=True)
class Visit:
    """One request's use of a conversation."""

    conversation: ClientConversation
    notes: list[str] = field(default_factory=list)
    """For the model."""
    is_spent: bool = False
    """Whether it began a conversation and left nothing in it. This is known once it is over."""


class Clients:
    def __init__(self, runtime: Runtime, names: Names, capacity: int, catalog: Catalog) -> None:
        self._runtime, self._names, self._catalog = runtime, names, catalog
        self.are_stored = Host(runtime).state(STDIO).is_durable
        # A newcomer never ends another client's cell or process.
        self.conversations = Conversations[ClientConversation](capacity, evict_busy=False)
        self._holding: dict[str, bool] = {}
        """The protocol's sessions that have held something, which must not vanish unnoticed.

        It is false for one that has nothing to lose but what it has read, which `after` goes by.
        """
        self._remembers_all = True

    @asynccontextmanager
    async def visit(
        self, session: str | None, handle: object, cell_id: str | None, response: Response | None
    ) -> AsyncIterator[Visit]:
        """Hold a request's conversation, or raise `Refusal`. `cell_id` is that of a `wait`."""
        is_first = session is None and cell_id is None and handle in (None, "")
        if response:  # Only the client that was asked has the token, so that identifies it.
            cell_id, handle = parted(response.cell_id[:200])
        if is_first and not response:  # A client can never choose its handle.
            visit = Visit(self._begin(handle := self._names.new_handle(), handle, has_handle=True))
        elif session == STDIO:
            visit = await self._on_pipe(tells=cell_id is None)
        elif session is not None:
            if response and not self.conversations.get(session):
                raise Refusal(_UNKNOWN_QUESTION)
            visit = Visit(self.conversations.get(session) or self._begin_session(session))
        elif found := await self._by_handle(handle or await self._handle_of(cell_id or "")):
            visit = Visit(found)
        else:
            unknown = _UNKNOWN_HANDLE if cell_id is None else _UNKNOWN_CELL
            raise Refusal(_UNKNOWN_QUESTION if response else unknown)
        conversation = visit.conversation
        try:
            async with self.conversations.using(conversation):
                # An HTTP session ends with the process.
                if cell_id and self.are_stored and session in (None, STDIO):
                    await self._restore(visit, cell_id[:200], response)
                if response and response.token not in conversation.questions:
                    raise Refusal(_UNKNOWN_QUESTION)
                yield visit
                await self._note_holding(conversation, session)
        finally:
            # Most cells leave nothing behind, and should not crowd out those that do.
            visit.is_spent = is_first and not visit.notes and await conversation.is_empty()
            if visit.is_spent and not conversation.questions:
                self.conversations.end(conversation.key)

    def end_session(self, session: str) -> None:
        self._holding.pop(session, None)
        self.conversations.end(session)

    async def aclose(self) -> None:
        for conversation in self.conversations:
            for asked in list(conversation.questions.values()):
                if isinstance(asked, Forwarded):
                    await asked.work.aclose()
        await self.conversations.aclose()

    async def _on_pipe(self, *, tells: bool) -> Visit:
        """Give the one conversation. With `tells`, a first visit notes the cells left over."""
        session_id, notes = await self._names.session_of_pipe() if self.are_stored else None, []
        if tells and session_id and not self.conversations.get(STDIO):
            session = self._runtime.session(session_id)
            paused = [str(each.cell_id) for each in await session.pending()]
            if cells := list(dict.fromkeys([*await session.interrupted(), *paused]))[:10]:
                notes.append(_LEFT_OVER.format(", ".join(cells)))
        return Visit(self.conversations.get(STDIO) or self._begin(STDIO, session_id), notes)

    async def _by_handle(self, handle: object) -> ClientConversation | None:
        if not isinstance(handle, str):
            return None
        is_open = self.conversations.get(handle)
        if not is_open and self.are_stored and await self._names.is_stored(handle):
            return self.conversations.get(handle) or self._begin(handle, handle, has_handle=True)
        return found if (found := self.conversations.get(handle)) and found.has_handle else None

    async def _handle_of(self, cell_id: str) -> object:
        """Find a cell's conversation. Its id is unguessable too, so it serves as a handle."""
        for conversation in self.conversations:
            if cell_id in conversation.unfinished:
                return conversation.key
        return await self._names.handle_of(cell_id) if cell_id and self.are_stored else None

    async def _restore(self, visit: Visit, cell_id: str, response: Response | None) -> None:
        """Bring back a cell that an earlier process left, and its open question."""
        conversation = visit.conversation
        if await conversation.state.has_cell(cell_id):
            unread = UnreadCell(self._runtime.limits.max_output_tokens, conversation.key)
            conversation.unfinished.setdefault(cell_id, unread)
            if response and response.token not in conversation.questions:
                asked = Question(cell_id=cell_id, parts=None, round=1, token=response.token)
                conversation.add_question(asked)
                visit.notes.append(_OUTPUT_LOST)

    def _begin(
        self, key: str, session_id: str | None, *, has_handle: bool = False
    ) -> ClientConversation:
        # A model can leave its handle out, and an HTTP session can outlive its conversation.
        is_known = not has_handle and self._remembers_all and key not in self._holding
        return self.conversations.add(
            ClientConversation(
                self._runtime, key, session_id, has_handle=has_handle, is_past_known=is_known
            )
        )

    def _begin_session(self, session: str) -> ClientConversation:
        if self._holding.get(session):
            self._holding[session] = False
            raise Refusal(_EXPIRED)
        conversation = self._begin(session, None)
        if self._catalog.approval_rules():
            self._holding[session] = False
        return conversation

    async def _note_holding(self, conversation: ClientConversation, session: str | None) -> None:
        if session is None or session == STDIO or self._holding.get(session):
            return
        with suppress(StorageError):  # The call's result must still reach its caller.
            if not await conversation.is_empty():
                self._holding[session] = True
        if len(self._holding) > _MAX_REMEMBERED:
            del self._holding[next(iter(self._holding))]
            self._remembers_all = False
