"""JSON Schema to types.

A type may admit more than its schema does, but never less: the dispatcher validates calls.
Each subschema is read where it stands, and the target of a `$ref` once, as a named type.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from codemode._core.schema.document import (
    EVERY_KIND,
    REFERENCES,
    BadSchemaError,
    Document,
    Kinds,
    common,
    declared_kinds,
    evident_kinds,
    kind_of,
)
from codemode._core.schema.typescript.names import link
from codemode._core.schema.typescript.nodes import (
    ANY_OBJECT,
    BOOLEAN,
    BYTES,
    NEVER,
    NO_NOTE,
    NULL,
    NUMBER,
    OBJECT,
    STRING,
    UNKNOWN,
    Array,
    Field,
    Named,
    Note,
    Tuple,
    Type,
    array_of,
    intersection,
    noted,
    object_of,
    split_note,
    union,
)
from codemode._core.schema.typescript.notes import note_on
from codemode._core.schema.typescript.printer import scalar

MAX_DEPTH = 40
MAX_PARTS = 50_000

_PLAIN: dict[str, Type] = {
    "object": ANY_OBJECT,
    "array": Array(UNKNOWN),
    "string": STRING,
    "number": NUMBER,
    "boolean": BOOLEAN,
    "null": NULL,
}
_LIST = (list, tuple)
_COMBINATORS = ("allOf", "anyOf", "oneOf")
# Each of these may bring keys that `properties` does not list.
_CONDITIONALS = ("if", "dependencies", "dependentRequired", "dependentSchemas", "minProperties")


class Reader:
    """Reads one schema. What it cannot read becomes `unknown`, and is listed in `faults`."""

    def __init__(self, root: object, root_name: str, levels: float = math.inf) -> None:
        """The fields of objects are read down to so many `levels`."""
        self.faults: list[str] = []
        self._document = Document(root)
        self._root_name = root_name
        self._named: dict[int, Named] = {}
        self._unread: deque[tuple[Named, object, float]] = deque()
        self._parts, self._levels_left = 0, levels

    def read(self, schema: object, kinds: Kinds = EVERY_KIND) -> Type:
        """The type of the root or a part of it, whose values are known to be of `kinds`."""
        node = self._type(schema, 0, kinds, name=None)
        while self._unread:
            named, target, self._levels_left = self._unread.popleft()
            named.body = self._type(target, 0, name=named.name)
        self.faults += link(list(self._named.values()))
        return self._named.get(id(schema), node) if kinds == EVERY_KIND else node

    def _type(
        self, schema: object, depth: int, kinds: Kinds = EVERY_KIND, name: str | None = ""
    ) -> Type:
        if isinstance(schema, bool):
            return _plain(kinds) if schema else NEVER
        note = NO_NOTE
        try:
            self._count_part(depth)
            if not isinstance(schema, Mapping):
                raise BadSchemaError(f"a value of type {type(schema).__name__} is not a schema")
            note = note_on(schema, name)
            node = self._constrained(schema, depth + 1, kinds)
        except BadSchemaError as error:
            self.faults.append(str(error))
            return noted(UNKNOWN, note)
        return noted(union([node, NULL]) if schema.get("nullable") is True else node, note)

    def _count_part(self, depth: int) -> None:
        self._parts += 1
        if depth > MAX_DEPTH:
            raise BadSchemaError(f"it is nested more than {MAX_DEPTH} deep")
        if self._parts > MAX_PARTS:
            raise BadSchemaError(f"it has more than {MAX_PARTS:,} parts")

    def _constrained(self, schema: Mapping[str, Any], depth: int, kinds: Kinds) -> Type:
        """What all the keywords of `schema` allow together."""
        target = self._document.target(schema)
        if target and self._document.ignores_ref_siblings:
            return self._reference(*target, kinds)
        kinds = common(declared_kinds(schema), kinds)
        for part in _keyword(schema, "allOf", _LIST, ()):
            kinds = common(kinds, evident_kinds(part))
        if target:
            kinds = common(kinds, evident_kinds(target[0]))

        parts = [self._reference(*target, kinds)] if target else []
        parts += self._combined(schema, depth, kinds)
        own = self._own(schema, depth, kinds)
        if not parts:
            return own
        # A part that only repeats these kinds adds nothing to the type, so only its note is kept.
        plain = _plain(kinds)
        informative = (
            noted(UNKNOWN if node == plain else node, note)
            for node, note in map(split_note, [own, *parts])
        )
        node, note = split_note(intersection(informative))
        return noted(plain if node == UNKNOWN else node, note)

    def _reference(self, target: object, name: str, kinds: Kinds) -> Type:
        if isinstance(target, bool):
            return _plain(kinds) if target else NEVER
        if id(target) not in self._named:
            if target is self._document.root:
                title = target.get("title") if isinstance(target, Mapping) else None
                name = title if isinstance(title, str) else self._root_name
            self._named[id(target)] = Named(name, UNKNOWN, _count_choices(target))
            self._unread.append((self._named[id(target)], target, self._levels_left))
        named = self._named[id(target)]
        if set(evident_kinds(target)) <= set(kinds):
            return named
        return intersection([named, _plain(kinds)])

    def _combined(self, schema: Mapping[str, Any], depth: int, kinds: Kinds) -> Iterator[Type]:
        for keyword in _COMBINATORS:
            branches = [self._type(b, depth, kinds) for b in _keyword(schema, keyword, _LIST, ())]
            if keyword == "allOf":
                yield from branches
            elif branches:
                yield union(branches)
        if "if" in schema and "then" in schema and "else" in schema:
            yield union(self._type(schema[branch], depth, kinds) for branch in ("then", "else"))

    def _own(self, schema: Mapping[str, Any], depth: int, kinds: Kinds) -> Type:
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else _keyword(schema, "enum", _LIST, ())
            return union(self._literal(v, depth) for v in values if kind_of(v) in kinds)
        types = [self._of_kind(schema, depth, kind, kinds) for kind in kinds]
        return _plain(kinds) if types == [_PLAIN[kind] for kind in kinds] else union(types)

    def _of_kind(self, schema: Mapping[str, Any], depth: int, kind: str, kinds: Kinds) -> Type:
        if kind == "object":
            return self._object(schema, depth, _lists_its_keys(schema, kinds))
        if kind == "array":
            return self._array(schema, depth)
        return BYTES if kind == "string" and schema.get("format") == "binary" else _PLAIN[kind]

    def _literal(self, value: Any, depth: int) -> Type:
        self._count_part(depth)
        match kind_of(value):
            case "array":
                return Tuple(tuple(self._literal(v, depth + 1) for v in value), len(value), NEVER)
            case "object":
                fields = [Field(k, self._literal(value[k], depth + 1), True) for k in _keys(value)]
                return object_of(fields, NEVER)
        return scalar(value)

    def _array(self, schema: Mapping[str, Any], depth: int) -> Type:
        prefix, rest = _keyword(schema, "prefixItems", _LIST, ()), schema.get("items", True)
        if isinstance(rest, _LIST):  # A tuple, as written before 2020-12.
            prefix, rest = rest, schema.get("additionalItems", True)
        if not prefix:
            return array_of(self._type(rest, depth))
        if isinstance(most := schema.get("maxItems"), int) and 0 <= most <= len(prefix):
            prefix, rest = prefix[:most], False
        fewest = schema.get("minItems")
        items = tuple(self._type(item, depth) for item in prefix)
        return Tuple(
            items, max(fewest, 0) if isinstance(fewest, int) else 0, self._type(rest, depth)
        )

    def _object(self, schema: Mapping[str, Any], depth: int, lists_its_keys: bool) -> Type:
        properties = _keyword(schema, "properties", Mapping, {})
        required = dict.fromkeys(_keys(_keyword(schema, "required", _LIST, ())))
        if properties and self._levels_left <= 0:
            return OBJECT
        self._levels_left -= 1
        try:
            fields = [
                Field(name, self._type(properties[name], depth, name=name), name in required)
                for name in _keys(properties)
            ]
            rest = self._other_keys(schema, depth)
        finally:
            self._levels_left += 1
        fields += (Field(name, UNKNOWN, True) for name in required if name not in properties)
        return object_of(fields, rest or (None if fields and lists_its_keys else UNKNOWN))

    def _other_keys(self, schema: Mapping[str, Any], depth: int) -> Type | None:
        """The type of the keys that `properties` does not list, if the schema gives one."""
        patterns = _keyword(schema, "patternProperties", Mapping, {})
        others = schema.get("additionalProperties")
        is_composed = any(key in schema for key in (*REFERENCES, *_COMBINATORS, *_CONDITIONALS))
        if others is None and not is_composed:
            others = schema.get("unevaluatedProperties")
        if others is None and not patterns:
            return None
        choices = [
            noted(self._type(patterns[key], depth), Note(facts=(f"keys matching {key}",)))
            for key in _keys(patterns)
        ]
        rest = self._type(True if others is None else others, depth)
        if choices and rest == UNKNOWN:  # Kept apart, or `unknown` would swallow the patterns.
            rest = noted(UNKNOWN, Note(facts=("other keys",)))
        return union([*choices, rest])


def _plain(kinds: Kinds) -> Type:
    return UNKNOWN if len(kinds) == len(EVERY_KIND) else union(_PLAIN[kind] for kind in kinds)


def _count_choices(schema: object) -> int:
    match schema:
        case {"oneOf": list() as choices} | {"anyOf": list() as choices}:
            return len(choices) or 1
    return 1


def _lists_its_keys(schema: Mapping[str, Any], kinds: Kinds) -> bool:
    """Whether to leave out the index signature, so that tsc reports a misspelt key."""
    if len(kinds) == len(EVERY_KIND) or any(keyword in schema for keyword in _CONDITIONALS):
        return False
    return "properties" in schema or "type" not in schema


def _keyword(
    schema: Mapping[str, Any], keyword: str, expected: type | tuple[type, ...], default: Any
) -> Any:
    value = schema.get(keyword, default)
    if not isinstance(value, expected):
        raise BadSchemaError(f"{keyword!r} cannot be of type {type(value).__name__}")
    return value


def _keys(names: Sequence[Any] | Mapping[Any, Any]) -> list[str]:
    if not all(isinstance(name, str) for name in names):
        raise BadSchemaError("a property's name is not a string")
    return list(names)
