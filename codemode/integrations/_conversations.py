"""Gives each of a framework's conversations a session, the same in every turn and process."""

import hashlib
import re
import secrets
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from codemode import Block, TextBlock
from codemode._core.formats.neutral import as_list, get

_PLAIN_ID = re.compile(r"(?!@)[ -~]{1,200}")
"""A key that is its own session id. Any other is hashed, since storage cannot list a longer one."""
_UNNAMED = re.compile("@[0-9a-f]{24}")
_NAMED = re.compile(r".*\nConversation ([0-9a-f]{24})$", re.MULTILINE)
"""A stored format. No cell or tool can write the second line of an output."""


def _new_name() -> str:
    return secrets.token_hex(12)


@dataclass(frozen=True)
class Unnamed:
    """The key of a conversation that has no id. Its outputs carry a name to its later turns."""

    name: str = field(default_factory=_new_name)

    def added_to(self, content: Sequence[Block]) -> list[Block]:
        first, *others = content
        assert isinstance(first, TextBlock)
        status, newline, rest = first.text.partition("\n")
        return [TextBlock(f"{status}\nConversation {self.name}{newline}{rest}"), *others]


def named_in(outputs: Iterable[Any]) -> Unnamed | None:
    """Find the conversation that the last of these outputs of `exec` and `wait` belongs to."""
    for output in reversed(list(outputs)):
        text = output if isinstance(output, str) else get(next(iter(as_list(output)), {}), "text")
        if found := _NAMED.match(text or ""):
            return Unnamed(found[1])
    return None


def has_earlier_turns(roles: Iterable[str]) -> bool:
    """Whether a history opens with more than one request, which may be all that a summary left.

    `roles` are those of its messages, up to the first output of `exec` or `wait`. That output
    would have named what was stored before it, but only if no other has been dropped.
    """
    spoken = [role for role in roles if role not in ("system", "developer")]
    return spoken[:1] not in ([], ["user"]) or spoken.count("user") > 1


class SessionIds:
    def __init__(self, *, has_storage: bool) -> None:
        self._has_storage = has_storage
        self._local = defaultdict[Hashable, str](_new_name)
        self._runs: dict[int, Hashable] = {}

    def of(self, key: Hashable) -> str:
        if isinstance(key, Unnamed):
            return f"@{key.name}"
        if isinstance(key, str) and _PLAIN_ID.fullmatch(key):
            return str.__str__(key)
        if (text := _canonical(key)) is not None:
            return "@" + hashlib.sha256(text.encode()).hexdigest()
        if self._has_storage:
            raise TypeError(
                "With storage, a conversation's id is a str, an int, a UUID or a tuple of "
                f"them, not {type(key).__name__}."
            )
        return f"@{self._local[key]}"

    def is_unnamed(self, id: str) -> bool:
        return bool(_UNNAMED.fullmatch(id)) and id[1:] not in self._local.values()

    def for_run(self, run: object, choose: Callable[[], Hashable]) -> Hashable:
        """Give the key that was chosen at the run's first call. Any object can stand for a run."""
        if id(run) not in self._runs:
            self._runs[id(run)] = choose()
            weakref.finalize(run, self._runs.pop, id(run))
        return self._runs[id(run)]


def _canonical(key: Hashable) -> str | None:
    """This is a stored format: equal keys give the same text, and no others do."""
    if isinstance(key, tuple):
        parts = [_canonical(part) for part in key]
        return None if None in parts else ascii(parts)
    if isinstance(key, str):
        return ascii(str.__str__(key))
    if isinstance(key, int):
        return hex(key)
    return key.urn if isinstance(key, UUID) else None


class Identity:
    """A key for one object. It holds the object, so that no other can come to have its id."""

    def __init__(self, of: object) -> None:
        self._of = of

    def __hash__(self) -> int:
        return id(self._of)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other._of is self._of
