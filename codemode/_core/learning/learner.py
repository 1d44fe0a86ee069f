"""What a runtime has learned of results, who may see it, and how it reaches storage."""

import hashlib
import json
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any, Literal, TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary

import anyio
from pydantic import TypeAdapter, ValidationError

from codemode._core.learning.keys import Evidence
from codemode._core.learning.shapes import Shape, as_schema, as_type, infer, merge, says_little
from codemode._core.sandbox.protocol import has_tag
from codemode._core.schema.typescript.declare import (
    declares_result,
    result_text,
    with_observed_result,
)
from codemode._core.storage.base import OUR_IDS, StorageError, StoreFull
from codemode._core.storage.sql import Storage
from codemode._core.tools.tool import Tool
from codemode._core.tools.values import size_of, well_formed
from codemode._core.util.steps import in_steps, offload, stepwise
from codemode._core.util.tasks import Tasks, log

LearnTypes: TypeAlias = bool | Literal["shared"]

MAX_TOOLS = 1000
MAX_STORED_BYTES = 1 << 20
MAX_NOTES = 5
MAX_SESSIONS_TOLD = 10_000
REFRESH_SECONDS = 60
STORAGE_SECONDS = 2

_KEY = "types-1"  # The number is the version of the format.
_EVERYONE = "everyone"
_MAX_DEFINITION_READ = 4000

_Stored: TypeAlias = dict[str, tuple[str, Shape]]
"""By a tool's name: the digest of its definition, and its results' shape. The newest is last."""


class _Learned:
    """It never changes: a result that teaches something gives a new one."""

    def __init__(self, digest: str, shape: Shape) -> None:
        self.digest, self.shape = digest, shape
        self._shown: Tool | None = None

    def shown(self, tool: Tool) -> Tool:
        """Any tool of this definition is declared alike, so one copy serves for all."""
        self._shown = self._shown or with_observed_result(tool, as_type(self.shape))
        return self._shown

    def admits(self, value: Any, wire: bytes) -> bool:
        """It may say no wrongly. A schema knows nothing of bytes and bigints, which have tags."""
        return not has_tag(wire) and self._is_valid(value)

    @cached_property
    def _is_valid(self) -> Callable[[Any], bool]:
        """Native code, since every result passes through it."""
        import jsonschema_rs  # Slow to load.

        return jsonschema_rs.Draft7Validator(as_schema(self.shape)).is_valid


class _Scope:
    """The types that one session sees, or a group that shares them."""

    def __init__(self, storage: Storage | None, name: str) -> None:
        self._storage, self._id = storage, f"{OUR_IDS}learned types:{name}"
        self.learned: dict[str, _Learned] = {}
        self._is_save_due = False
        self._turn: anyio.Lock | None = None
        self._fresh_until = 0.0

    def add(self, name: str, digest: str, shape: Shape, tasks: Tasks) -> None:
        if self._merge(name, digest, shape) and self._storage and not self._is_save_due:
            self._is_save_due = True
            tasks.spawn(partial(self._save, self._storage))

    async def refresh(self) -> None:
        """Take up what earlier runtimes and other replicas have learned."""
        if self._storage and time.monotonic() >= self._fresh_until:
            with suppress(StorageError), anyio.move_on_after(STORAGE_SECONDS):
                async with self._lock():
                    if time.monotonic() >= self._fresh_until:
                        self._fresh_until = time.monotonic() + REFRESH_SECONDS
                        await self._load(self._storage)

    async def erase(self) -> None:
        async with self._lock():
            self.learned.clear()
            if self._storage:
                await self._storage.delete(self._id)

    def _merge(self, name: str, digest: str, shape: Shape) -> bool:
        old = self.learned.get(name)
        if old and old.digest == digest and (shape := merge(old.shape, shape)) == old.shape:
            return False
        self.learned.pop(name, None)
        self.learned[name] = _Learned(digest, shape)
        if len(self.learned) > MAX_TOOLS:
            del self.learned[next(iter(self.learned))]
        return True

    async def _load(self, storage: Storage) -> None:
        if not (wire := await storage.load(self._id, _KEY)):
            return
        try:
            stored = await in_steps(lambda: _reader().validate_json(wire))
        except ValidationError:
            log.warning("Stored result types could not be read, and will be learned again.")
            return
        for name, (digest, shape) in stored.items():
            ours = self.learned.get(name)
            if ours is None or (ours.digest == digest and ours.shape != shape):
                self._merge(name, digest, shape)

    async def _save(self, storage: Storage) -> None:
        """If two replicas save at once, one's news waits for its next save."""
        try:
            async with self._lock():
                self._is_save_due = False
                await self._load(storage)
                if learned := list(self.learned.items()):
                    wire = await in_steps(lambda: _written(learned))
                    await storage.store_all(self._id, {_KEY: wire}, max_bytes=2 * MAX_STORED_BYTES)
        except (StorageError, StoreFull) as error:
            log.warning("Learned result types were not saved: %s", error)
        except anyio.get_cancelled_exc_class():
            self._is_save_due = False
            raise

    def _lock(self) -> anyio.Lock:
        self._turn = self._turn or anyio.Lock()
        return self._turn


class Learner:
    def __init__(self, storage: Storage, mode: LearnTypes) -> None:
        if not (isinstance(mode, bool) or mode == "shared"):
            raise ValueError(f'learn_types is True, False or "shared", not {mode!r:.100}.')
        self._storage, self._mode = storage, mode
        self.restart()

    def restart(self) -> None:
        """Forget work under way, as a forked copy of the host must."""
        self._tasks = Tasks()
        self._scopes = WeakValueDictionary[str, _Scope]()
        self._told = OrderedDict[str, set[str]]()
        self.shared: ObservedTypes | None = None
        """What every session sees, if the host lets them share."""
        if self._mode == "shared":
            self.shared = ObservedTypes(self._scope(_EVERYONE), self._tasks, set())

    def for_session(
        self, id: str, *, is_anonymous: bool, group: str | None
    ) -> "ObservedTypes | None":
        if not self._mode:
            return None
        if group is not None:
            scope = self._scope(f"group {group}")
        elif self._mode == "shared":
            scope = self._scope(_EVERYONE)
        else:
            scope = self._scope(f"session {id}", is_stored=not is_anonymous)
        told = self._told.pop(id, set())
        if not is_anonymous:
            self._told[id] = told
            if len(self._told) > MAX_SESSIONS_TOLD:
                self._told.popitem(last=False)
        return ObservedTypes(scope, self._tasks, told)

    async def forget(self, session_id: str) -> None:
        """What the session shared with others stays."""
        self._told.pop(session_id, set()).clear()
        if self._mode:
            await self._scope(f"session {session_id}").erase()

    async def aclose(self) -> None:
        if self._tasks:
            with anyio.move_on_after(STORAGE_SECONDS, shield=True):
                await self._tasks.join()
            await self._tasks.aclose()

    def _scope(self, name: str, *, is_stored: bool = True) -> _Scope:
        return self._scopes.setdefault(name, _Scope(self._storage if is_stored else None, name))


class ObservedTypes:
    """One session's view."""

    def __init__(self, scope: _Scope, tasks: Tasks, told: set[str]) -> None:
        self._scope, self._tasks, self._told = scope, tasks, told
        self._untold: dict[str, Tool] = {}

    async def refresh(self) -> None:
        await self._scope.refresh()

    async def observe(self, tool: Tool, arguments: Any, result: Any, wire: bytes) -> None:
        """Count a use of the tool, and learn from its result if that is news."""
        if not (digest := _digest_of(tool)):
            return
        if digest not in self._told:
            self._untold[tool.name] = tool
        learned = self._scope.learned.get(tool.name)
        if learned and learned.digest == digest and learned.admits(result, wire):
            return

        def shape() -> Shape:
            definition = f"{tool.name} {tool.description[:_MAX_DEFINITION_READ]}"
            return infer(result, Evidence(definition, arguments))

        try:  # The tool has run, so nothing here may keep its result from the cell.
            with anyio.CancelScope(shield=True):
                found = await offload(shape, size_of([arguments, result]))
            self._scope.add(tool.name, digest, found, self._tasks)
        except Exception:
            log.exception("Nothing was learned from a result of %r", tool.name)

    def shown(self, tool: Tool) -> Tool:
        """The tool as it is to be declared, which is itself if nothing is known of its results."""
        return learned.shown(tool) if (learned := self._of(tool)) else tool

    def all_shown(self, tools: Mapping[str, Tool]) -> dict[str, Tool]:
        return {name: self.shown(tool) for name, tool in tools.items()}

    def notes(self, names: Iterable[str], cell_name: Callable[[Tool], str]) -> list[str]:
        """For those of these tools that the session has now used for the first time."""
        lines: list[str] = []
        for name in names if self._untold else ():
            if (tool := self._untold.pop(name, None)) and (learned := self._of(tool)):
                if says_little(learned.shape) or learned.digest in self._told:
                    continue
                if len(self._told) < MAX_TOOLS:
                    self._told.add(learned.digest)
                    text = result_text(as_type(learned.shape))
                    lines.append(f"Note: {cell_name(tool)} was observed to return {text}")
                if len(lines) == MAX_NOTES:
                    break
        return list(map(well_formed, lines))

    def _of(self, tool: Tool) -> _Learned | None:
        learned = self._scope.learned.get(tool.name)
        return learned if learned and learned.digest == _digest_of(tool) else None


_digests = WeakKeyDictionary[Tool, str]()


def _digest_of(tool: Tool) -> str:
    """Of its definition. It is empty if that declares a result, which leaves nothing to learn."""
    if (digest := _digests.get(tool)) is None:
        digest = ""
        if not declares_result(tool):
            definition = [tool.name, tool.description, tool.input_schema, tool.output_schema]
            with suppress(TypeError, ValueError, RecursionError):  # Its schema is not JSON.
                text = json.dumps(definition, sort_keys=True, default=dict)
                digest = hashlib.blake2b(text.encode(), digest_size=12).hexdigest()
        _digests[tool] = digest
    return digest


def _written(learned: list[tuple[str, _Learned]]) -> bytes:
    """As many of the newest as fit."""
    members, room = [], MAX_STORED_BYTES
    for name, each in stepwise(learned[::-1]):
        entry = {well_formed(name): [each.digest, each.shape]}
        member = json.dumps(entry, separators=(",", ":"))[1:-1]
        if (room := room - len(member) - 1) > 0:
            members.append(member)
    return f"{{{','.join(reversed(members))}}}".encode()


@cache
def _reader() -> TypeAdapter[_Stored]:
    return TypeAdapter(_Stored)
