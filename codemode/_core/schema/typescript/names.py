"""Named types: finds which are equal, cuts the loops that tsc refuses, and gives each a free name.

A chain of references may be thousands long, so nothing here recurses from one to the next.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from importlib.resources import files
from unicodedata import ucd_3_2_0

from codemode._core.schema.typescript.nodes import (
    UNKNOWN,
    Intersection,
    Named,
    Noted,
    Type,
    Union,
    aliases,
    intersection,
    noted,
    references,
    union,
)
from codemode._core.schema.typescript.printer import Printer

MAX_NAME_LENGTH = 64

# Declared beside the tools, by the description or for the globals of a cell.
_OUR_NAMES = frozenset(
    {"CallToolResult", "ContentBlock", "ToolError", "ALL_TOOLS", "InternalError", "DOMException"}
    | {"Buffer", "BufferEncoding", "TextDecoder", "TextEncoder", "URL", "URLSearchParams"}
)


class Namespace:
    """The named types of one text."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        """By fingerprint."""
        self._stem_counts: dict[str, int] = {}

    def name_of(self, named: Named) -> str:
        return self._names[named.fingerprint]

    def add(self, roots: Iterable[Type]) -> list[Named]:
        """Name what `roots` need, and return the types that are new, each after its parts."""
        added = []
        starts = (named for root in roots for named in references(root))
        for named in depth_first(starts, lambda named: references(named.body), set()):
            if named.fingerprint not in self._names:
                stem = type_name(named.name)
                count = self._stem_counts[stem] = self._stem_counts.get(stem, 0) + 1
                self._names[named.fingerprint] = stem if count == 1 else _numbered(stem, count)
                added.append(named)
        return added

    def undo(self, added: Iterable[Named]) -> None:
        """Undo the last `add`."""
        for named in added:
            del self._names[named.fingerprint]
            self._stem_counts[type_name(named.name)] -= 1


def type_name(wanted: str) -> str:
    """PascalCase, which no reserved word is, with `_` after a name that TypeScript has."""
    kept = "".join(c if _is_portable(c) else " " for c in wanted[:MAX_NAME_LENGTH])
    name = "".join(_capitalize(word) for word in kept.split())
    if not re.match(r"\D", name):
        name = "Type" + name
    return name + "_" if name in _taken_names() else name


def _numbered(stem: str, count: int) -> str:
    # No stem has an underscore inside it, so this is nobody else's name.
    return f"{stem.rstrip('_')}_{count}"


def _capitalize(word: str) -> str:
    first = word[0].upper()
    return first + word[1:] if len(first) == 1 and _is_portable(first) else word


def _is_portable(character: str) -> bool:
    """Whether every version of tsc takes it in an identifier."""
    is_letter = ucd_3_2_0.category(character) in ("Lu", "Ll", "Lo") and character <= "\uffff"
    return is_letter or "0" <= character <= "9"


@cache
def _taken_names() -> frozenset[str]:
    lines = files(__package__).joinpath("lib_names.txt").read_text("ascii").splitlines()
    return _OUR_NAMES.union(*(line.split() for line in lines if not line.startswith("#")))


def link(types: Sequence[Named]) -> list[str]:
    """Finish the named types of one schema, and return the faults found."""
    faults = list(_cut_loops(types))
    for group in _recursive_groups(types):
        _fingerprint(group)
    return faults


def depth_first(
    starts: Iterable[Named], onward: Callable[[Named], Iterable[Named]], seen: set[Named]
) -> Iterator[Named]:
    """Each type not yet `seen`, after those that it leads to."""
    path: list[tuple[Named | None, Iterator[Named]]] = [(None, iter(starts))]
    while path:
        current, successors = path[-1]
        if unseen := next((named for named in successors if named not in seen), None):
            seen.add(unseen)
            path.append((unseen, iter(onward(unseen))))
        else:
            path.pop()
            if current:
                yield current


def _cut_loops(types: Sequence[Named]) -> Iterator[str]:
    """`type A = A[]` is recursion, but `type A = A | string` defines nothing."""
    settled: set[Named] = set()
    for named in depth_first(types, lambda named: aliases(named.body), set()):
        if not settled.issuperset(aliases(named.body)):
            named.body = _only(settled, named.body)
            yield "a $ref leads back to itself"
        settled.add(named)


def _only(settled: set[Named], node: Type) -> Type:
    match node:
        case Named() if node not in settled:
            return UNKNOWN
        case Noted(inner, note):
            return noted(_only(settled, inner), note)
        case Union(members):
            return union(_only(settled, member) for member in members)
        case Intersection(members):
            return intersection(_only(settled, member) for member in members)
    return node


def _recursive_groups(types: Sequence[Named]) -> Iterator[list[Named]]:
    """The strongly connected components, each after those that it uses (Kosaraju)."""
    uses = {named: list(references(named.body)) for named in types}
    users: dict[Named, list[Named]] = {named: [] for named in types}
    for user, used in uses.items():
        for named in used:
            users[named].append(user)
    seen: set[Named] = set()
    for named in reversed(list(depth_first(types, users.__getitem__, set()))):
        if group := list(depth_first([named], uses.__getitem__, seen)):
            yield group


def _fingerprint(group: list[Named]) -> None:
    group.sort(key=lambda named: named.name)
    places = {named: f"#{place}" for place, named in enumerate(group)}
    printer = Printer(lambda named: places.get(named, named.fingerprint))
    text = ascii([(named.name, printer.type(named.body)) for named in group])
    digest = hashlib.sha256(text.encode()).hexdigest()
    for named, place in places.items():
        named.fingerprint = digest + place
