"""What the frameworks' `CodeMode` classes share."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Self, TypedDict, Unpack

from codemode.cells.result import CellResult
from codemode.dispatch.approval import Approver
from codemode.integrations._host import Host
from codemode.limits import Limits
from codemode.runtime import Isolation
from codemode.tools.call import Approval


class Options(TypedDict, total=False):
    approver: Approver | None
    limits: Limits
    isolation: Isolation
    trace_content: bool
    exec_name: str
    wait_name: str
    max_conversations: int


class Adapter:
    """What each `CodeMode` offers the application."""

    def __init__(self, **options: Unpack[Options]) -> None:
        # The rest of `Runtime`'s would not hold: no other process can find our paused cells, say.
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"CodeMode has no option {min(unknown)!r}.")
        self._host = Host(**options)

    async def pending(self, *, conversation: Hashable = ...) -> list[Approval]:
        """The approvals that paused cells await: in one conversation, or else in all."""
        return await self._host.pending(conversation)

    async def resume(
        self,
        cell_id: str,
        *,
        approve: Iterable[str] = (),
        deny: Mapping[str, str] | None = None,
        conversation: Hashable = ...,
    ) -> CellResult:
        """As `Session.resume`, but it never yields. Give the result to the agent's next run.

        With `conversation`, a cell of any other is refused.
        """
        return await self._host.resume(conversation, cell_id, approve, deny)

    async def aclose(self) -> None:
        """End every cell, and stop the workers."""
        await self._host.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


class Identity:
    """A key for one object. It holds the object, so that no other can come to have its id."""

    def __init__(self, of: object) -> None:
        self._of = of

    def __hash__(self) -> int:
        return id(self._of)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other._of is self._of
