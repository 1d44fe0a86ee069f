"""Small tables that we keep among a session's values, and so erase with them. A stored format."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from codemode._core.storage.base import OUR_NOTES, check_version
from codemode._core.storage.sql import Storage

VERSION = 1


@dataclass(frozen=True, slots=True)
class Notes:
    _storage: Storage
    _session_id: str
    _name: str

    async def read(self) -> dict[str, str]:
        return self._parsed(await self._storage.load(self._session_id, self._key))

    async def update(self, change: Callable[[dict[str, str]], dict[str, str]]) -> dict[str, str]:
        """Replace the table, with no other write between, and give it as it was."""
        while True:
            stored = await self._storage.load(self._session_id, self._key)
            if (new := change(old := self._parsed(stored))) == old:
                return old
            values = {self._key: json.dumps([VERSION, new]).encode() if new else b""}
            # A cell must not be able to keep a note out by filling its session's store.
            if await self._storage.store_all(
                self._session_id, values, max_bytes=1 << 60, only_if=(self._key, stored)
            ):
                return old

    @property
    def _key(self) -> str:
        return OUR_NOTES + self._name

    def _parsed(self, stored: bytes) -> dict[str, str]:
        version, table = json.loads(stored) if stored else (VERSION, {})
        check_version(f"The {self._name} of session {self._session_id!r}", version, VERSION)
        return dict(table)
