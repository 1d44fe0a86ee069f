"""The cells of every session that wait for the host: paused ones, and interrupted ones.

The journals are the only source, so the lists also have what another replica has just saved.
"""

import json
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any

from codemode._core.catalog.catalog import Catalog
from codemode._core.journal import entries
from codemode._core.journal.state import JournalState, call_in
from codemode._core.storage.base import Listed, StorageError
from codemode._core.storage.claims import Claims
from codemode._core.storage.pages import PAGE_SIZE, Page, check_limit, cursor_at, place_of
from codemode._core.storage.sql import Storage
from codemode._core.tools.call import Approval, ToolCall
from codemode._core.util.tasks import log

# Enough to tell what is undecided. The calls' results, which are most of a journal, stay unread.
_KINDS = entries.Begun, entries.Asked, entries.Resumed, entries.Voided
_PREFIXES = [f'["{kind.__name__}"' for kind in _KINDS]
_START = 0.0, ""


@dataclass(frozen=True, slots=True, kw_only=True)
class InterruptedCell:
    """A cell whose host died, or let go of it. `resume` in its session carries it on."""

    session_id: str
    cell_id: str
    unknown_calls: list[ToolCall] = field(default_factory=list, hash=False, compare=False)
    """The calls that were cut off, and cannot safely run again. `resume` can `settle` or `retry`
    each. Otherwise the cell is told that its outcome is unknown."""

    def to_dict(self) -> dict[str, Any]:
        """The JSON form. Bytes are written as base64."""
        calls = [call.to_dict() for call in self.unknown_calls]
        return {"session_id": self.session_id, "cell_id": self.cell_id, "unknown_calls": calls}


@dataclass(frozen=True, slots=True)
class Inbox:
    _storage: Storage
    _claims: Claims

    async def pending(
        self, after: str | None, limit: int, session_prefix: str, tool: str | None
    ) -> Page[Approval]:
        check_limit(limit)
        if not (isinstance(session_prefix, str) and isinstance(tool, str | None)):
            raise TypeError("session_prefix and tool are each one string.")
        only = {
            "session_prefix": session_prefix,
            "holding": "" if tool is None else f",{json.dumps(tool)},",
        }
        last = (*_START, 0) if after is None else place_of(after, float, str, int)
        page = Page[Approval]()
        async with aclosing(self._scan(["paused"], last[:2], limit, _PREFIXES, **only)) as cells:
            async for cell in cells:
                for number, approval in _undecided(cell):
                    if (place := (cell.created, cell.name, number)) <= last or tool not in (
                        None,
                        approval.tool,
                    ):
                        continue
                    if len(page) == limit:
                        return Page(page, cursor_at(*last))
                    page.append(approval)
                    last = place
        return page

    async def interrupted(
        self, after: str | None, limit: int, catalog: Catalog
    ) -> Page[InterruptedCell]:
        check_limit(limit)
        last = _START if after is None else place_of(after, float, str)
        page = Page[InterruptedCell]()
        async with aclosing(self._scan(["interrupted", "running"], last, limit, [])) as cells:
            async for cell in cells:
                if (place := (cell.created, cell.name)) > last and await self._is_left(cell):
                    if len(page) == limit:
                        return Page(page, cursor_at(*last))
                    page.append(await self._described(cell, catalog))
                    last = place
        return page

    async def _described(self, cell: Listed, catalog: Catalog) -> InterruptedCell:
        calls = []
        with suppress(StorageError):  # One bad journal must not hide the others. Its resume tells.
            if log := await self._storage.read(cell.session_id, cell.name):
                journal = await entries.parse_all(log.entries, f"cell {cell.name}")
                past = JournalState(cell.name, journal, cell.session_id)
                calls = [call_in(past, number) for number in past.cut_off.values()]
        unsafe = [c for c in calls if not ((tool := catalog.find(c.name)) and tool.idempotent)]
        return InterruptedCell(session_id=cell.session_id, cell_id=cell.name, unknown_calls=unsafe)

    async def _is_left(self, cell: Listed) -> bool:
        if cell.log.state == "interrupted" or cell.log.writer != "us":
            return cell.log.state == "interrupted" or cell.log.writer == "gone"
        # A cell of our own may have ended since it was listed.
        key = cell.session_id, cell.name
        again = None if self._claims.holds(key) else await self._storage.read(*key)
        return again is not None and again.state == "running" and not self._claims.holds(key)

    async def _scan(
        self,
        states: Sequence[str],
        start: tuple[float, str],
        limit: int,
        prefixes: Sequence[str],
        **only: str,
    ) -> AsyncGenerator[Listed, None]:
        count = min(limit, PAGE_SIZE) + 2  # The last of the page before, and the first of the next.
        while True:
            cells = await self._storage.scan(states, start, count, prefixes, **only)
            for cell in cells:
                if cell.session_id:
                    yield cell
            if len(cells) < count:
                return
            start, count = (cells[-1].created, cells[-1].name + "\0"), PAGE_SIZE


def _undecided(cell: Listed) -> list[tuple[int, Approval]]:
    try:
        journal = entries.parse(cell.log.entries, f"cell {cell.name}")
        past = JournalState(cell.name, journal, cell.session_id)
    except StorageError as error:  # One bad journal must not hide everyone's approvals.
        log.error("A paused cell of session %r is left out: %s", cell.session_id, error)
        return []
    now = time.time()
    return [(a.call, past.approval(a)) for a in sorted(past.undecided) if a.expires_at > now]
