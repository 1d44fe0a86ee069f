"""TypeScript types as values, with constructors that keep them simple and acceptable to tsc."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

# tsc multiplies an intersection of unions out, and refuses one that grows too large.
MAX_COMBINATIONS = 1_000


@dataclass(frozen=True, slots=True)
class Note:
    """What a type cannot say: the author's words, and facts such as bounds and defaults."""

    prose: tuple[str, ...] = ()
    facts: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.prose or self.facts)

    def __str__(self) -> str:
        prose, facts = "\n".join(self.prose), ", ".join(self.facts)
        return f"{prose} ({facts})" if prose and facts else prose or facts

    @staticmethod
    def joining(notes: Sequence["Note"]) -> "Note":
        return Note(
            tuple(dict.fromkeys(text for note in notes for text in note.prose)),
            tuple(dict.fromkeys(fact for note in notes for fact in note.facts)),
        )

    def without_prose_of(self, other: "Note") -> "Note":
        return Note(tuple(text for text in self.prose if text not in other.prose), self.facts)


@dataclass(frozen=True, slots=True)
class Atom:
    """A type with no parts, such as `string` or `"red"`."""

    text: str


@dataclass(frozen=True, slots=True)
class Array:
    item: "Type"


@dataclass(frozen=True, slots=True)
class Tuple:
    items: tuple["Type", ...]
    required: int
    rest: "Type"


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    type: "Type"
    required: bool


@dataclass(frozen=True, slots=True)
class Object:
    fields: tuple[Field, ...] = ()
    rest: "Type | None" = None
    """The type of the index signature, if it has one."""


@dataclass(frozen=True, slots=True)
class Union:
    members: tuple["Type", ...]


@dataclass(frozen=True, slots=True)
class Intersection:
    members: tuple["Type", ...]


@dataclass(frozen=True, slots=True)
class Noted:
    type: "Type"
    note: Note


@dataclass(eq=False, slots=True)
class Named:
    """The target of a `$ref`. Only through these can a type contain itself."""

    name: str
    """As in the schema. A `Namespace` chooses the name that is printed."""
    body: "Type"
    choices: int
    """How many members it has as a union: an estimate, from before the body is read."""
    fingerprint: str = ""
    """The same for equal types of one name, whichever schemas they come from."""


Type: TypeAlias = Atom | Array | Tuple | Object | Union | Intersection | Noted | Named

UNKNOWN = Atom("unknown")
NEVER = Atom("never")
NULL = Atom("null")
STRING = Atom("string")
NUMBER = Atom("number")
BOOLEAN = Atom("boolean")
BYTES = Atom("Uint8Array")
OBJECT = Atom("object")
ANY_OBJECT = Object(rest=UNKNOWN)
NO_NOTE = Note()
_UNDEFINED = Atom("undefined")
_INHERITED = frozenset(
    {
        *("constructor", "hasOwnProperty", "isPrototypeOf", "propertyIsEnumerable"),
        *("toLocaleString", "toString", "valueOf"),
    }
)


def noted(node: Type, note: Note) -> Type:
    if not note:
        return node
    node, own = split_note(node)
    return Noted(node, Note.joining([note, own]) if own else note)


def split_note(node: Type) -> tuple[Type, Note]:
    return (node.type, node.note) if isinstance(node, Noted) else (node, NO_NOTE)


def union(choices: Iterable[Type]) -> Type:
    flat = (m for c in choices for m in (c.members if isinstance(c, Union) else (c,)))
    members = [member for member in dict.fromkeys(flat) if member != NEVER]
    if UNKNOWN in members:
        return UNKNOWN
    if len(members) < 2:
        return members[0] if members else NEVER
    if len(members) == 2 and NULL in members:
        # The note of a nullable value reads best as the note of the whole.
        for member in members:
            if isinstance(member, Noted):
                return noted(union([member.type, NULL]), member.note)
    return Union(tuple(members))


def intersection(parts: Iterable[Type]) -> Type:
    members: dict[Type, None] = {}
    notes, combinations = [], 1
    for part, own in map(split_note, parts):
        notes.append(own)
        choices = _count_choices(part)
        if min(combinations, choices) > 1 and combinations * choices > MAX_COMBINATIONS:
            continue
        combinations *= choices
        members |= dict.fromkeys(part.members if isinstance(part, Intersection) else (part,))
    members.pop(UNKNOWN, None)
    if any(isinstance(member, Object) and member.fields for member in members):
        members.pop(ANY_OBJECT, None)
    note = Note.joining(notes)
    if NEVER in members:
        return noted(NEVER, note)
    if len(members) < 2:
        return noted(next(iter(members), UNKNOWN), note)
    return noted(Intersection(tuple(members)), note)


def _count_choices(node: Type) -> int:
    match node:
        case Named():
            return node.choices
        case Noted(inner):
            return _count_choices(inner)
        case Union(members):
            return sum(map(_count_choices, members))
        case Intersection(members):
            return math.prod(map(_count_choices, members))
    return 1


def aliases(node: Type) -> Iterator[Named]:
    """The named types in `node` that no object or array encloses."""
    match node:
        case Named():
            yield node
        case Noted(inner):
            yield from aliases(inner)
        case Union(members) | Intersection(members):
            for member in members:
                yield from aliases(member)


def references(node: Type) -> Iterator[Named]:
    """The named types that `node` mentions itself, in the order of writing."""
    pending = [node]
    while pending:
        match pending.pop():
            case Named() as named:
                yield named
            case Array(inner) | Noted(inner):
                pending.append(inner)
            case Tuple(items, _, rest):
                pending += (rest, *reversed(items))
            case Object(fields, rest):
                pending += (rest or NEVER, *(field.type for field in reversed(fields)))
            case Union(members) | Intersection(members):
                pending += reversed(members)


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
