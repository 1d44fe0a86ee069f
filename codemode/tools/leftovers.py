"""What a call starts that goes on after it, such as a process. It ends with its session."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol, TypeAlias

import anyio

from codemode._tasks import log

_ENDS_NOW = "what the calls left running has been stopped, since this session ends with its cell."


class Leftover(Protocol):
    def reminder(self) -> str | None:
        """How the model gets back to it, while there is something to get back to."""

    def kill(self) -> None:
        """Begin to end it, with no `await`."""

    async def aclose(self) -> None:
        """End it and wait for that, for a bounded time. It may be called twice."""


class _Origin(NamedTuple):
    keepers: "set[Keeper]"
    cell_id: str | None


Leftovers: TypeAlias = dict[str, dict[Leftover, _Origin]]
"""Those of a whole runtime, by session id."""


class Keeper:
    """One `Session` object's view of the leftovers."""

    def __init__(
        self, leftovers: Leftovers, session_id: str, *, for_one_cell: bool = False
    ) -> None:
        self._all, self._session_id = leftovers, session_id
        self._is_for_one_cell = for_one_cell

    @property
    def session(self) -> Hashable:
        """Equal for the objects of one runtime that have one id, and for no others."""
        return id(self._all), self._session_id

    def keep(self, leftover: Leftover, cell_id: str | None) -> None:
        """What several objects keep lasts until the last of them closes."""
        held = self._all.setdefault(self._session_id, {})
        held.setdefault(leftover, _Origin(set(), cell_id)).keepers.add(self)

    def release(self, leftover: Leftover) -> None:
        """Forget one that has ended by itself."""
        held = self._all.get(self._session_id, {})
        held.pop(leftover, None)
        if not held:
            self._all.pop(self._session_id, None)

    def reminders(self, cell_id: str) -> list[str]:
        held = self._all.get(self._session_id, {})
        of_cell = [leftover for leftover, origin in held.items() if origin.cell_id == cell_id]
        texts = [text for leftover in of_cell if (text := leftover.reminder())]
        return [_ENDS_NOW] if texts and self._is_for_one_cell else texts

    async def aclose(self, *, whole_session: bool = False) -> None:
        """End those that were kept through this object, or through any with its id."""
        held = self._all.get(self._session_id, {})
        for origin in held.values():
            origin.keepers.discard(self)
        ending = [each for each, origin in held.items() if whole_session or not origin.keepers]
        for leftover in ending:
            leftover.kill()
        for leftover in ending:
            try:
                with anyio.CancelScope(shield=True):
                    await leftover.aclose()
            except Exception:
                log.exception("What a call left running could not be ended")
            self.release(leftover)  # Only now, so that a runtime that closes meanwhile waits too.
