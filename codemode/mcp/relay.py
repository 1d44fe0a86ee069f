"""The way from a server back to whoever made the call. The gateway sets it for each cell."""

from collections.abc import Hashable
from contextvars import ContextVar
from typing import Any, Protocol


class Unanswered(Exception):
    """Why a server's question could not be put to the user."""


class Relay(Protocol):
    @property
    def owner(self) -> Hashable:
        """Equal for the cells of one user."""

    def progress(self, progress: float, total: float | None, message: str | None) -> None: ...

    async def elicit(self, params: dict[str, Any]) -> dict[str, Any]:
        """Give the protocol's result, or raise `Unanswered`."""


current_relay = ContextVar[Relay | None]("codemode_mcp_relay", default=None)
