"""A session's kept variables, among its stored values. guest/variables/ is the other half.

Variables that share objects are stored as one *bundle*, which the host never parses. An index says
which bundle has each variable. A cell's changes and the new index are written in one step, and
only if the index is still the one that they were merged with.
"""

import json
import os
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from codemode._core.sandbox.protocol import (
    DropVariable,
    KeepBundle,
    KeepVariable,
    KeptAll,
    ListVariables,
    LoadVariable,
    ProtocolError,
    VariableChange,
)
from codemode._core.storage.base import (
    OUR_KEYS,
    StorageError,
    StorageFull,
    StoreFull,
    check_version,
    cost_of,
)
from codemode._core.storage.sql import Storage

VERSION = 2
"""Of the index and of the bundles."""
MAX_VARIABLES = 2000
"""In a session. Past it, those that were assigned longest ago are forgotten."""

_INDEX = OUR_KEYS + "index"
_MAX_TEXT_LENGTH = 256
_NO_ROOM = (
    "too much data for the room that the session had left (max_store_bytes). "
    "To make room, `delete` other variables"
)


def stored_key(key: str) -> str:
    """Where a key of `store` and `load` is kept, so that it is none of ours."""
    return OUR_KEYS + key if key.startswith(OUR_KEYS) else key


def names_in(listing: bytes) -> set[str]:
    """Of the answer to `ListVariables`."""
    return {name for name, _ in json.loads(listing)}


class _Entry(NamedTuple):
    bundle: str = ""
    is_const: bool = False
    lost: str = ""
    """With no bundle: what it held that could not be kept."""
    assignment: str = "0"
    """It changes when the variable is assigned, and not when its object is changed."""


@dataclass(slots=True)
class _Snapshot:
    """What a worker has said of its variables at one moment."""

    bundles: dict[str, bytes] = field(default_factory=dict)
    variables: dict[str, tuple[KeepVariable | DropVariable, str]] = field(default_factory=dict)
    """Each with the id of its bundle."""
    last_bundle: str = ""
    size: int = 0
    is_overfull: bool = False


class Variables:
    """One cell's dealings with the variables of its session."""

    def __init__(self, storage: Storage, session_id: str, max_bytes: int) -> None:
        self._storage, self._session_id, self._max_bytes = storage, session_id, max_bytes
        self._index: dict[str, _Entry] | None = None
        self._by_bundle: dict[str, dict[str, str]] = {}
        self._incoming = _Snapshot()
        self._snapshot: _Snapshot | None = None

    @property
    def has_snapshot(self) -> bool:
        return self._snapshot is not None

    @property
    def has_changes(self) -> bool:
        return bool(self._snapshot and self._snapshot.variables)

    async def answer(self, question: ListVariables | LoadVariable) -> bytes:
        index = await self._read_index() if self._index is None else self._index
        if isinstance(question, ListVariables):
            return json.dumps([[name, entry.is_const] for name, entry in index.items()]).encode()
        while (entry := index.get(question.name, _Entry())).bundle:
            if bundle := await self._load(OUR_KEYS + entry.bundle):
                names = self._by_bundle[entry.bundle]
                head = json.dumps({"key": entry.bundle, "names": [*names], "assignments": names})
                return b'%b,"bundle":%b}' % (head[:-1].encode(), bundle)
            # Another cell has replaced it since the index was read.
            if index == (index := await self._read_index()):
                raise StorageError(f"The value of the variable {question.name!r} is missing.")
        return json.dumps({"lost": entry.lost}).encode()

    async def _read_index(self) -> dict[str, _Entry]:
        """Once for a cell, as a rule, or reading n variables would cost n²."""
        self._index, self._by_bundle = _parse(await self._load(_INDEX)), defaultdict(dict)
        for name, entry in self._index.items():
            self._by_bundle[entry.bundle][name] = entry.assignment
        return self._index

    def hear(self, change: VariableChange) -> None:
        incoming = self._incoming
        if isinstance(change, KeptAll):
            self._snapshot, self._incoming = incoming, _Snapshot()
        elif isinstance(change, KeepBundle):
            incoming.last_bundle = id = os.urandom(8).hex()
            if incoming.size + (cost := cost_of(id, change.value)) <= self._max_bytes:
                incoming.bundles[id] = change.value
                incoming.size += cost
        elif any(isinstance(text, str) and len(text) > 2 * _MAX_TEXT_LENGTH for text in change):
            raise ProtocolError("a variable with too long a name")
        elif change.name in incoming.variables or len(incoming.variables) < MAX_VARIABLES:
            incoming.variables[change.name] = change, incoming.last_bundle
        else:
            incoming.is_overfull = True

    async def commit(self) -> None:
        """Write the last snapshot. If it does not fit, its largest bundles are given up."""
        assert self._snapshot
        bundles = self._snapshot.bundles
        while True:
            try:
                if await self._try_to_write(self._snapshot):
                    return
            except (StoreFull, StorageFull):
                if not bundles:
                    raise
                # A share at a time, so that a few tries are enough however many there are.
                to_free = sum(map(len, bundles.values())) / 4
                for id in sorted(bundles, key=lambda id: len(bundles[id]), reverse=True):
                    if (to_free := to_free - len(bundles.pop(id))) <= 0:
                        break

    async def _try_to_write(self, snapshot: _Snapshot) -> bool:
        stored = await self._load(_INDEX)
        before = _parse(stored)
        after = _merged(before, snapshot)
        old, new = ({entry.bundle for entry in index.values()} - {""} for index in (before, after))
        changes = {OUR_KEYS + id: snapshot.bundles.get(id, b"") for id in old ^ new}
        changes[_INDEX] = index = _write(after)
        # That a variable is lost must be written even so, or its old value would pass for the new.
        max_bytes = self._max_bytes + (0 if new - old else cost_of(_INDEX, index))
        return await self._storage.store_all(
            self._session_id, changes, max_bytes=max_bytes, only_if=(_INDEX, stored)
        )

    async def _load(self, key: str) -> bytes:
        return await self._storage.load(self._session_id, key)


def _merged(before: dict[str, _Entry], snapshot: _Snapshot) -> dict[str, _Entry]:
    # Of a cell that assigned too many, any that went unheard may have changed.
    index = {} if snapshot.is_overfull else dict(before)
    for name, (change, bundle) in snapshot.variables.items():
        if isinstance(change, DropVariable):
            index.pop(name, None)
            if change.reason:
                index[name] = _Entry(lost=change.reason)
        elif (
            change.read_from
            and index.get(name, _Entry(assignment="")).assignment != change.read_from
        ):
            pass  # Another cell has assigned or deleted it, and this one has only the old value.
        elif not change.unchanged_in:
            index.pop(name, None)
            kept = _Entry(bundle, change.is_const, "", change.read_from or bundle)
            index[name] = kept if bundle in snapshot.bundles else _Entry(lost=_NO_ROOM)
        elif bundle in snapshot.bundles and index.get(name, _Entry()).bundle == change.unchanged_in:
            index[name] = index[name]._replace(bundle=bundle, is_const=change.is_const)
    return dict(list(index.items())[-MAX_VARIABLES:])


def _write(index: dict[str, _Entry]) -> bytes:
    stored = {"version": VERSION, "variables": index}
    return json.dumps(stored, separators=(",", ":")).encode() if index else b""


def _parse(stored: bytes) -> dict[str, _Entry]:
    if not stored:
        return {}
    try:
        index = json.loads(stored)
        check_version("The index of the session's variables", index["version"], VERSION)
        return {name: _Entry(*entry) for name, entry in index["variables"].items()}
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise StorageError("The index of the session's variables is corrupt.") from error
