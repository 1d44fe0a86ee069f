"""What a session has read, and the approval rule that goes by it."""

import json
from dataclasses import dataclass
from typing import Any

import anyio

from codemode._core.catalog.catalog import Catalog
from codemode._core.catalog.patterns import restricting
from codemode._core.storage.base import OUR_IDS, StorageError, check_version
from codemode._core.storage.notes import VERSION, Notes
from codemode._core.storage.sql import Storage
from codemode._core.tools.tool import ToolContext, scope_of
from codemode._core.util.spelling import nearest

_KEEP_SECONDS = 400 * 24 * 3600


class Reads:
    """For each tool that the session has had a result from, the last run of a cell that had one.

    Every tool is noted, since any rule may call `after`. The run tells a grant of a later read.
    """

    def __init__(self, storage: Storage, session_id: str, name: str = "reads") -> None:
        self._storage, self._log = storage, (session_id, OUR_IDS + name)
        self.is_durable = storage.is_durable
        self._runs = Notes(storage, session_id, name)
        self._saved: dict[str, str | None] = {}
        self._saving: anyio.Lock | None = None

    async def all(self) -> dict[str, str]:
        return dict.fromkeys(await self._names(), "") | await self._runs.read()

    async def note(self, name: str, run: str | None) -> None:
        """With no `run`, no tool has a rule yet. It is noted only for one that a restart brings."""
        # One that is noted already keeps its place in line, so that calls start in order.
        if self._saved.get(name, "?") == run and not (self._saving and self._saving.locked()):
            return
        self._saving = self._saving or anyio.Lock(fast_acquire=True)
        async with self._saving:
            if self._saved.get(name, "?") != run:
                await self.save(name, run)
                self._saved[name] = run

    def forget(self) -> None:
        """The session was erased."""
        self._saved.clear()

    async def save(self, name: str, run: str | None = None) -> None:
        """The names are in a log, since a conversation may outlast its session's values."""
        if run:
            await self._runs.update(lambda reads: reads | {name: run})
        while name not in (names := await self._names()):
            line = json.dumps([VERSION, name])
            if await self._storage.append(
                *self._log, len(names), [line], state="free", keep_seconds=_KEEP_SECONDS
            ):
                return

    async def _names(self) -> list[str]:
        log = await self._storage.read(*self._log)
        entries = list(map(json.loads, log.entries if log else ()))
        for version, _ in entries:
            check_version(f"The reads of session {self._log[0]!r}", version, VERSION)
        return [name for _, name in entries]


class Cause(str):
    """Why `after` asks, in words for a person, with the reads that count."""

    reads: dict[str, str]


@dataclass(frozen=True, slots=True)
class After:
    patterns: tuple[str, ...]

    async def __call__(self, arguments: Any, ctx: ToolContext) -> Any:
        scope = scope_of(ctx)
        try:
            reads = await scope.reads() if scope.reads else {}
        except StorageError:
            return _cause("What this session has read could not be looked up.", {"": "unknown"})
        if found := {name: run for name, run in reads.items() if restricting(self.patterns, name)}:
            return _cause(f"This session has read from {', '.join(sorted(found))}.", found)
        if scope.is_past_known:
            return False
        return _cause(f"This conversation may have read from {', '.join(self.patterns)}.", {})


def after(*patterns: str) -> After:
    """Make an approval rule: ask once the session has had a result from a tool that matches.

    It guards against prompt injection, as in `tool(send_mail, approval=after("web__*"))`.
    """
    if not patterns or not all(isinstance(each, str) and each for each in patterns):
        raise TypeError('after takes names of tools, or patterns: after("fetch", "mail__*").')
    return After(patterns)


def check_patterns(catalog: Catalog, *, may_grow: bool) -> None:
    """Refuse a pattern that can match nothing. With `may_grow`, sessions may add providers."""
    rules = [rule for rule in catalog.approval_rules() if isinstance(rule, After)]
    names = catalog.every_name() if rules else []
    for pattern in dict.fromkeys(pattern for rule in rules for pattern in rule.patterns):
        may_come = catalog.may_come(pattern) or (may_grow and "__" in pattern)
        if not (may_come or any(restricting([pattern], name) for name in names)):
            guess = nearest(pattern, names)
            advice = f"Did you mean {guess!r}?" if guess else 'For a server, write "server__*".'
            raise ValueError(f"after({pattern!r}) matches no tool, so it would never ask. {advice}")


def _cause(text: str, reads: dict[str, str]) -> Cause:
    cause = Cause(text)
    cause.reads = reads
    return cause
