"""Cuts a large type down to its upper levels, for a declaration that has to fit."""

from collections import deque
from dataclasses import replace

from codemode._core.schema.typescript.nodes import (
    OBJECT,
    Array,
    Intersection,
    Named,
    Note,
    Noted,
    Object,
    Tuple,
    Type,
    Union,
    intersection,
    noted,
    split_note,
    union,
)
from codemode._core.util.text import shorten

_MAX_NOTE_LENGTH = 100


def abridged(root: Type, levels: int, noted_levels: int = -1, *, keep_names: bool = False) -> Type:
    """`root` with `object` for the objects below `levels`, and short notes in `noted_levels`."""
    copies: dict[Named, Named] = {}
    pending: deque[tuple[Named, int]] = deque()

    def visit(node: Type, depth: int) -> Type:
        match node:
            case Named() if not keep_names:
                if node not in copies:
                    if depth >= levels and isinstance(split_note(node.body)[0], Object):
                        return OBJECT
                    copies[node] = replace(node)
                    pending.append((copies[node], depth))
                return copies[node]
            case Noted(inner, note) if depth <= noted_levels:
                prose = [shorten(text.partition("\n")[0], _MAX_NOTE_LENGTH) for text in note.prose]
                facts = tuple(shorten(fact, _MAX_NOTE_LENGTH) for fact in note.facts)
                return noted(visit(inner, depth), Note(tuple(prose[:1]), facts))
            case Noted(inner):
                return visit(inner, depth)
            case Array(item):
                return Array(visit(item, depth))
            case Tuple(items, required, rest):
                return Tuple(tuple(visit(i, depth) for i in items), required, visit(rest, depth))
            case Object(fields, _) if fields and depth >= levels:
                return OBJECT
            case Object(fields, rest):
                kept = (replace(field, type=visit(field.type, depth + 1)) for field in fields)
                return Object(tuple(kept), rest and visit(rest, depth + 1))
            case Union(members):
                return union(visit(member, depth) for member in members)
            case Intersection(members):
                return intersection(visit(member, depth) for member in members)
        return node

    result = visit(root, 0)
    while pending:
        named, depth = pending.popleft()
        named.body = visit(named.body, depth)
    return result
