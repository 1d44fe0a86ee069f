"""The names by which a gateway finds its conversations in storage, and never another gateway's."""

import hashlib
import json
import re
import secrets

from codemode import Runtime
from codemode._core.interface import Host, Storage

_FIRST_SESSION = "gateway"
"""The first gateway on a storage keeps this one. Release 0.2.0 gave it to all of them."""
_OWNER_KEY = "\0gateway owner 1"
_CELL_STATES = ("ended", "paused", "running", "interrupted")


class Names:
    """`config` is JSON that is equal for gateways that may share their conversations."""

    def __init__(self, runtime: Runtime, config: object, session: str | None) -> None:
        self._runtime, self._session = runtime, session
        self._scope = hashlib.sha256(json.dumps(config).encode()).hexdigest()[:12]
        # The handles of release 0.2.0 have no scope.
        self._handle_form = re.compile(f"conv_[0-9a-f]{{32}}(?:{self._scope})?")

    @property
    def _storage(self) -> Storage:
        return Host(self._runtime).storage

    def new_handle(self) -> str:
        return f"conv_{secrets.token_hex(16)}{self._scope}"

    async def is_stored(self, handle: str) -> bool:
        return bool(self._handle_form.fullmatch(handle)) and await self._holds_any(handle)

    async def handle_of(self, cell_id: str) -> str:
        """Find a cell that waits, from an id that release 0.2.0 gave out with no handle in it."""
        for list_page in self._runtime.pending, self._runtime.interrupted:
            after = None
            while True:
                page = await list_page(after=after)
                if found := [each.session_id for each in page if each.cell_id == cell_id]:
                    return found[0]
                if not (after := page.next):
                    break
        return ""

    async def session_of_pipe(self) -> str:
        """Call it for each request, since that keeps the claim from expiring."""
        if self._session:
            return self._session
        own, mark = f"{_FIRST_SESSION}-{self._scope}", json.dumps(self._scope).encode()
        owner = await self._storage.load(_FIRST_SESSION, _OWNER_KEY)
        is_ours = owner == mark or (
            not owner and not await self._holds_any(own) and await self._claim(mark)
        )
        if not is_ours:
            self._session = own
        return self._session or _FIRST_SESSION

    async def _claim(self, mark: bytes) -> bool:
        await self._storage.store_all(
            _FIRST_SESSION, {_OWNER_KEY: mark}, max_bytes=1 << 62, only_if=(_OWNER_KEY, b"")
        )
        return await self._storage.load(_FIRST_SESSION, _OWNER_KEY) == mark

    async def _holds_any(self, session_id: str) -> bool:
        """Whether it has a stored value, or a cell to carry on or to recall."""
        for state in _CELL_STATES:
            if await self._storage.latest(session_id, state, 1):
                return True
        return await self._storage.has_values(session_id)


def joined(cell_id: str, handle: str) -> str:
    """A cell's id as a client with no session knows it, so that `wait` needs nothing else."""
    return f"{cell_id}_{handle}"


def parted(given: str) -> tuple[str, str]:
    """The cell's own id, and the handle, which may be empty."""
    cell_id, _, handle = given.partition("_")
    return (cell_id, handle) if handle.startswith("conv_") else (given, "")
