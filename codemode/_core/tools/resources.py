"""What a call starts that goes on after it, such as a process. It ends with its session."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol, TypeAlias

import anyio

from codemode._core.util.tasks import log

_ENDS_NOW = "what the calls left running has been stopped, since this session ends with its cell."


class BackgroundResource(Protocol):
    def reminder(self) -> str | None:
        """How the model gets back to it, while there is something to get back to."""

    def kill(self) -> None:
        """Begin to end it, with no `await`."""

    async def aclose(self) -> None:
        """End it and wait for that, for a bounded time. It may be called twice."""


class _Origin(NamedTuple):
    scopes: "set[ResourceScope]"
    cell_id: str | None


BackgroundResources: TypeAlias = dict[str, dict[BackgroundResource, _Origin]]
"""Those of a whole runtime, by session id."""


class ResourceScope:
    """One `Session` object's view of the background."""

    def __init__(
        self, background: BackgroundResources, session_id: str, *, for_one_cell: bool = False
    ) -> None:
        self._all, self._session_id = background, session_id
        self._is_for_one_cell = for_one_cell
        self._notes: dict[str, dict[str, None]] = {}  # By cell.

    @property
    def session(self) -> Hashable:
        """Equal for the objects of one runtime that have one id, and for no others."""
        return id(self._all), self._session_id

    def keep(self, resource: BackgroundResource, cell_id: str | None) -> None:
        """What several objects keep lasts until the last of them closes."""
        held = self._all.setdefault(self._session_id, {})
        held.setdefault(resource, _Origin(set(), cell_id)).scopes.add(self)

    def release(self, resource: BackgroundResource) -> None:
        """Forget one that has ended by itself."""
        held = self._all.get(self._session_id, {})
        held.pop(resource, None)
        if not held:
            self._all.pop(self._session_id, None)

    def note(self, cell_id: str, text: str) -> None:
        """Have the model read this once after the cell, whatever the cell prints."""
        self._notes.setdefault(cell_id, {})[text] = None

    def reminders(self, cell_id: str) -> list[str]:
        held = self._all.get(self._session_id, {})
        of_cell = [resource for resource, origin in held.items() if origin.cell_id == cell_id]
        texts = [text for resource in of_cell if (text := resource.reminder())]
        notes = list(self._notes.pop(cell_id, ()))
        return notes + ([_ENDS_NOW] if texts and self._is_for_one_cell else texts)

    async def aclose(self, *, whole_session: bool = False) -> None:
        """End those that were kept through this object, or through any with its id."""
        held = self._all.get(self._session_id, {})
        for origin in held.values():
            origin.scopes.discard(self)
        ending = [each for each, origin in held.items() if whole_session or not origin.scopes]
        for resource in ending:
            resource.kill()
        for resource in ending:
            try:
                with anyio.CancelScope(shield=True):
                    await resource.aclose()
            except Exception:
                log.exception("What a call left running could not be ended")
            self.release(resource)  # Only now, so that a runtime that closes meanwhile waits too.
