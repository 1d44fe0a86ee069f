"""Finishes the named types of one schema: cuts the loops that tsc refuses, and fingerprints them.

A chain of references may be thousands long, so nothing here recurses from one to the next.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from codemode.declarations.nodes import (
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
from codemode.declarations.printer import Printer


def link(types: Sequence[Named]) -> list[str]:
    """Returns the faults found."""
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
