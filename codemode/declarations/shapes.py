"""Builds the types of values, arrays and objects, within what TypeScript can express."""

import math
from collections.abc import Sequence
from dataclasses import replace

from codemode.declarations.nodes import (
    NEVER,
    NULL,
    NUMBER,
    OBJECT,
    UNKNOWN,
    Array,
    Atom,
    Field,
    Intersection,
    Named,
    Note,
    Noted,
    Object,
    Type,
    Union,
    noted,
    split_note,
    union,
)
from codemode.declarations.text import string_literal

_LARGEST_EXACT_NUMBER = 2**53
_LARGEST_LITERAL = 10**400
_UNDEFINED = Atom("undefined")
_INHERITED = frozenset(
    {
        *("constructor", "hasOwnProperty", "isPrototypeOf", "propertyIsEnumerable"),
        *("toLocaleString", "toString", "valueOf"),
    }
)


def scalar(value: str | float | None) -> Atom:
    match value:
        case None:
            return NULL
        case bool():
            return Atom("true" if value else "false")
        case str():
            return Atom(string_literal(value))
        case int() if abs(value) <= _LARGEST_EXACT_NUMBER:
            return Atom(str(int(value)))
        case int():
            return Atom(f"{int(value)}n" if abs(value) < _LARGEST_LITERAL else "bigint")
    return Atom(repr(float(value)).removesuffix(".0")) if math.isfinite(value) else NUMBER


def array_of(item: Type) -> Type:
    item, note = split_note(item)
    return noted(Array(item), Note(facts=(f"each: {note}",))) if note else Array(item)


def object_of(fields: Sequence[Field], rest: Type | None) -> Object:
    """`rest` is the type of the keys that `fields` doesn't name; `None` leaves it unsaid."""
    fields = [_allow_inherited(field) for field in fields]
    if not fields or rest is None or rest == UNKNOWN:
        return Object(tuple(fields), rest)
    rest, note = split_note(rest)
    if rest == NEVER:
        return Object(tuple(fields))
    # An index signature covers the named fields too.
    choices = [rest, *(_outline(field.type) for field in fields)]
    if not all(field.required for field in fields):
        choices.append(_UNDEFINED)
    return Object(tuple(fields), noted(union(choices), note))


def _allow_inherited(field: Field) -> Field:
    """To tsc, an object without its own `constructor` still has that of `Object`."""
    if field.required or field.name not in _INHERITED:
        return field
    own, note = split_note(field.type)
    return replace(field, type=noted(union([own, Atom(f'Object["{field.name}"]')]), note))


def _outline(node: Type) -> Type:
    """A short type that covers `node`. Repeating it in full would double at every level."""
    match node:
        case Atom() | Named():
            return node
        case Noted(inner):
            return _outline(inner)
        case Union(members):
            return union(map(_outline, members))
        case Intersection():
            return UNKNOWN
    return OBJECT
