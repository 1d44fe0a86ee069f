"""What the runtime holds for a conversation, which its public API does not tell."""

from codemode.runtime import Runtime


class Holdings:
    """Nothing here starts the runtime, or waits for it."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.session_id = runtime.session().id

    @property
    def has_resources(self) -> bool:
        """Whether a call has left something running."""
        supervisor = self._runtime._supervisor
        return supervisor is not None and self.session_id in supervisor.background

    async def has_values(self) -> bool:
        return await self._runtime._shared.storage.has_values(self.session_id)

    async def unfinished_cells(self) -> set[str]:
        """Those that are running or paused, or whose end nobody has read."""
        if (supervisor := self._runtime._supervisor) is None:
            return set()
        paused = await self._runtime._shared.storage.names(self.session_id, "paused")
        return {*paused, *supervisor.cells(self.session_id)}

    async def release(self) -> None:
        if self._runtime._is_started:  # Until then, nothing has run.
            await self._runtime.session(self.session_id).delete()
