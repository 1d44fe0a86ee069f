"""Turns a schema into a strategy whose values nearly always fit it. Callers filter out the rest.

hypothesis-jsonschema refuses recursive schemas, knows no bytes, and may fetch a `$ref`.
"""

import re
from typing import Any

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from codemode.testing.strategies._data import TEXT, json_values
from codemode.testing.strategies._oracle import WRITTEN_REF, Oracle
from codemode.testing.strategies._scalars import ADDRESS_FORMATS, BOUNDS, numbers, strings

_OPTIONAL_DEPTH = 5  # Below it, a value has only what its schema requires.
_MAX_DEPTH = 24
_MAX_STEPS = 50_000
_EXTRA_ITEMS = 8
_HINTS = {
    "object": ("properties", "required", "additionalProperties", "patternProperties"),
    "array": ("items", "prefixItems", "minItems", "contains"),
    "string": ("pattern", "minLength", "maxLength", "format"),
    "number": BOUNDS,
}
# A schema's example of one of these may be somebody's real address.
_ADDRESS = re.compile(r"(?:://|@)(?![\w.-]*\bexample\.(?:com|org|net)\b)")


class Builder:
    def __init__(self, oracle: Oracle) -> None:
        self.obstacles: list[str] = []
        """Why parts of the schema have no values."""
        self._oracle = oracle
        self._built: dict[tuple[int, int], tuple[Any, st.SearchStrategy[Any]]] = {}
        self._steps = 0

    def build(self, node: Any, depth: int = 0) -> st.SearchStrategy[Any]:
        if (id(node), depth) not in self._built:
            try:
                strategy = self._build(node, depth, ())
                strategy.validate()
            except (InvalidArgument, re.error) as error:
                strategy = self._nothing(f"a pattern or a bound is beyond the generator ({error})")
            self._built[id(node), depth] = node, strategy  # Holding the node keeps its id unique.
        return self._built[id(node), depth][1]

    def _nothing(self, obstacle: str) -> st.SearchStrategy[Any]:
        self.obstacles.append(obstacle)
        return st.nothing()

    def _build(self, node: Any, depth: int, followed: tuple[str, ...]) -> st.SearchStrategy[Any]:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            return self._nothing(f"it has over {_MAX_STEPS:,} parts")
        if depth > _MAX_DEPTH:
            return self._nothing(f"it requires nesting over {_MAX_DEPTH} deep")
        if isinstance(node, bool):
            return json_values() if node else st.nothing()
        rest = dict(node)
        if given := _take_examples(rest):
            return self._build(rest, depth, followed) | st.sampled_from(given)

        def along_with(*others: Any, via: tuple[str, ...] = ()) -> st.SearchStrategy[Any]:
            return self._build(_merged(rest, *others), depth, followed + via)

        if rest.get("if") == {"type": "null"} and "else" in rest:  # OpenAPI's `nullable`.
            del rest["if"]
            rest.pop(WRITTEN_REF, None)
            return st.none() | along_with(rest.pop("else"))
        written = rest.pop(WRITTEN_REF, None)
        if ref := rest.pop("$ref", None):
            if ref in followed:
                return self._nothing(f"its $ref {ref!r} leads back to itself")
            return along_with(self._oracle.judge.target({"$ref": ref}), via=(ref,))
        if written:
            return self._nothing(f"its $ref {written!r} is not in the schema, and is never fetched")
        if "allOf" in rest:
            return along_with(*rest.pop("allOf"))
        for keyword in ("anyOf", "oneOf"):
            if keyword in rest:
                return st.one_of([along_with(branch) for branch in rest.pop(keyword)])
        if "if" in rest:
            condition, then, otherwise = (rest.pop(k, True) for k in ("if", "then", "else"))
            return along_with(otherwise) | along_with(condition, then)
        if "const" in rest:
            return st.just(rest["const"])
        if "enum" in rest:
            return st.one_of([st.just(choice) for choice in rest["enum"]])
        hinted = [kind for kind, hints in _HINTS.items() if not rest.keys().isdisjoint(hints)]
        if "type" not in rest and not hinted:
            return json_values()
        return st.one_of([self._typed(kind, rest, depth) for kind in _kinds(rest, hinted)])

    def _typed(self, kind: str, node: dict[str, Any], depth: int) -> st.SearchStrategy[Any]:
        match kind:
            case "object":
                return self._objects(node, depth + 1)
            case "array":
                return self._arrays(node, depth + 1)
            case "string":
                return strings(node)
            case "integer" | "number":
                return numbers(kind, node)
            case _:
                return st.booleans() if kind == "boolean" else st.none()

    def _objects(self, node: dict[str, Any], depth: int) -> st.SearchStrategy[Any]:
        fields, others = node.get("properties", {}), node.get("additionalProperties", True)
        fewest, patterns = int(node.get("minProperties", 0)), node.get("patternProperties", {})
        required = {
            name: self.build(fields.get(name, others), depth) for name in node.get("required", ())
        }
        if any(strategy.is_empty for strategy in required.values()):
            return st.nothing()
        if depth > _OPTIONAL_DEPTH and len(required) >= fewest:
            return st.fixed_dictionaries(required)
        optional = {k: self.build(v, depth) for k, v in fields.items() if k not in required}
        named = st.fixed_dictionaries(
            required, optional={k: v for k, v in optional.items() if not v.is_empty}
        )
        entries = [
            st.tuples(strings({"pattern": pattern}), self.build(schema, depth))
            for pattern, schema in patterns.items()
        ]
        # Where fields are named, others are seldom meant, though JSON Schema allows them.
        if isinstance(others, dict) or ("properties" not in node and not required):
            names = node.get("propertyNames")
            keys = self.build(_merged({"type": "string"}, names), depth) if names else TEXT
            entries.append(st.tuples(keys.map(str), self.build(others, depth)))
        if (entry := st.one_of(entries)).is_empty:
            return named
        missing = 0 if optional else max(0, fewest - len(required))
        unnamed = st.lists(entry, min_size=missing, max_size=fewest + 3, unique_by=lambda e: e[0])
        return st.builds(
            lambda known, more: {k: v for k, v in more if k not in fields} | known, named, unnamed
        )

    def _arrays(self, node: dict[str, Any], depth: int) -> st.SearchStrategy[Any]:
        prefix, items = node.get("prefixItems", []), node.get("items", True)
        if isinstance(items, list):
            prefix, items = items, node.get("additionalItems", True)
        if "contains" in node:
            prefix = [*prefix, _merged(items, node["contains"])]
        fewest = int(node.get("minItems", 0))
        most = fewest if depth > _OPTIONAL_DEPTH else fewest + len(prefix) + _EXTRA_ITEMS
        most = min(most, int(node.get("maxItems", most)))
        head = st.tuples(*(self.build(schema, depth) for schema in prefix[:most])).map(list)
        fewest, most = max(0, fewest - len(prefix)), max(0, most - len(prefix))
        if not most or (item := self.build(items, depth)).is_empty:
            return st.nothing() if fewest else head
        unique_by = repr if node.get("uniqueItems") else None
        tail = st.lists(item, min_size=fewest, max_size=most, unique_by=unique_by)
        if most > 1 and not unique_by:
            tail |= tail.map(lambda items: items[: most - 1] + items[:1])
        return st.builds(lambda first, last: first + last, head, tail) if prefix else tail


def _take_examples(node: dict[str, Any]) -> list[Any]:
    """Remove the schema's own examples and default, and give them, in other letter cases too."""
    listed = node.pop("examples", None)
    found = [*(listed if isinstance(listed, list) else ())]
    found += [node.pop(keyword) for keyword in ("example", "default") if keyword in node]
    if node.get("format") in ADDRESS_FORMATS or "enum" in node:
        return []
    found = [each for each in found if each is not None and not _ADDRESS.search(repr(each))]
    texts = [each for each in found if isinstance(each, str) and "format" not in node]
    return found + [text.swapcase() for text in texts]


def _kinds(node: dict[str, Any], otherwise: list[str]) -> list[str]:
    kinds = node.get("type", otherwise)
    return [kinds] if isinstance(kinds, str) else list(kinds)


def _merged(*parts: Any) -> Any:
    """Roughly the schema that all of the parts describe."""
    if any(part is False for part in parts):
        return False
    whole: dict[str, Any] = {}
    for part in parts:
        for keyword, value in part.items() if isinstance(part, dict) else ():
            if keyword not in whole:
                whole[keyword] = value
            elif keyword in ("required", "allOf"):
                whole[keyword] = [*whole[keyword], *value]
            elif keyword == "properties":
                ours = whole[keyword]
                shared = {k: {"allOf": [ours[k], v]} for k, v in value.items() if k in ours}
                whole[keyword] = ours | value | shared
            elif keyword == "type":
                ours, theirs = _kinds(whole, []), _kinds(part, [])
                whole[keyword] = [k for k in ours + theirs if _allows(ours, k) & _allows(theirs, k)]
            elif keyword in ("$ref", "anyOf", "oneOf"):
                whole["allOf"] = [*whole.get("allOf", ()), {keyword: value}]
            elif keyword.startswith(("min", "max")):
                whole[keyword] = (max if keyword.startswith("min") else min)(whole[keyword], value)
    return whole


def _allows(kinds: list[str], kind: str) -> bool:
    return kind in kinds or (kind == "integer" and "number" in kinds)
