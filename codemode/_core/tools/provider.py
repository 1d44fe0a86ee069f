"""Tools that come and go."""

from collections.abc import Awaitable, Callable, Sequence

import anyio

from codemode._core.tools.function import ToolLike


class Provider:
    """Subclass it for tools that are discovered, or that change while cells run.

    It is started once, however many runtimes and sessions use it, and closed after the last.
    """

    # Class-level defaults, so that a subclass need not call `__init__`.
    _is_started = False
    __settled: anyio.Event | None = None
    __users = 0
    _lists_every_tool = False
    """If true, a described tool that `available_tools` leaves out has been withdrawn."""
    _goes_last = False
    """If true, any other provider's tool of the same name wins."""
    _may_be_mcp = True
    """If true, the description has the types of MCP's results."""
    _approval_rules: Sequence[object] = ()
    """Those that its tools will have, which count even while it cannot list them."""

    async def start(self) -> None:
        """Connect, and learn the tools."""

    def described_tools(self) -> Sequence[ToolLike]:
        """The tools that exec's description declares. They must not change after `start`."""
        return ()

    def available_tools(self) -> Sequence[ToolLike]:
        """What can be called now, beside the described tools. Every call asks, so keep it quick."""
        return self.described_tools()

    async def aclose(self) -> None:
        """Release what `start` acquired."""

    async def prewarm(self) -> None:
        """Start now, ahead of the runtime. After a start that failed, it tries again."""
        while self.__settled:
            await self.__settled.wait()
        if not self._is_started:
            await self.__change(self.start)
            self._is_started = True

    def _may_supply(self, name: str) -> bool:
        """Whether it may yet add a tool that a cell would call by this name."""
        return type(self) is not Provider

    def _why_missing(self, name: str) -> str | None:
        """For the model, if this provider would have the tool but for a fault."""
        return None

    async def _acquire(self) -> None:
        await self.prewarm()
        self.__users += 1

    async def _release(self) -> None:
        self.__users -= 1
        if not self.__users:
            self._is_started = False
            await self.__change(self.aclose)

    async def __change(self, step: Callable[[], Awaitable[None]]) -> None:
        """Whoever wants the provider while it starts or closes waits for that to end."""
        self.__settled = settled = anyio.Event()
        try:
            await step()
        finally:
            self.__settled = None
            settled.set()
