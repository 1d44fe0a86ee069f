"""What a document's schema is made of: the schemas that it combines, its fields and subtypes."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import quote

from codemode._core.util.spelling import letters
from codemode.openapi.document import OBJECT, Document, OpenAPIError, is_true

COMBINATORS = ("allOf", "anyOf", "oneOf")

_MAX_PARTS = 200


class Composition:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._found: dict[tuple[int, tuple[str, ...]], list[Any]] = {}
        """Each list holds its node, so that the id stays its own."""

    def properties(self, node: Any) -> dict[str, Any]:
        """Give the fields of an object, with those of all that it refers to or combines."""
        found = (part.get("properties") for part in self.parts(node))
        return {str(k): v for each in found if isinstance(each, Mapping) for k, v in each.items()}

    def is_text(self, node: Any) -> bool:
        return any(part.get("type") == "string" for part in self.parts(node, ("allOf",)))

    def is_binary(self, node: Any, *, or_items: bool = False) -> bool:
        parts = self.parts(node, (*COMBINATORS, "items") if or_items else COMBINATORS)
        return any(map(is_binary_schema, parts))

    def parts(self, node: Any, through: tuple[str, ...] = COMBINATORS) -> list[Any]:
        """List the schema, and those that it leads to by `$ref` and the keywords `through`."""
        if not isinstance(node, OBJECT):
            return []
        if not node.keys().isdisjoint(through):
            return self._search(node, through)
        if "$ref" not in node:
            return [node]
        try:
            return [node, *self._search(self._document.target(node["$ref"]), through)]
        except OpenAPIError:  # The conversion reports it.
            return [node]

    def _search(self, node: Any, through: tuple[str, ...]) -> list[Any]:
        if (key := (id(node), through)) in self._found:
            return self._found[key]
        nodes, found = [node], dict[int, Any]()
        while nodes and len(found) < _MAX_PARTS:
            if isinstance(node := nodes.pop(), OBJECT) and id(node) not in found:
                found[id(node)] = node
                for inner in filter(None, map(node.get, through)):
                    nodes += inner if isinstance(inner, list) else [inner]
                if "$ref" in node:
                    with suppress(OpenAPIError):
                        nodes.append(self._document.target(node["$ref"]))
        return self._found.setdefault(key, list(found.values()))

    def merges(self, node: Any) -> bool:
        """Say whether a schema's fields come from several schemas."""
        if node.keys().isdisjoint(COMBINATORS) or not ("allOf" in node or _names_fields(node)):
            return False
        named = sum(map(_names_fields, self.parts(node, ("allOf",))))
        return named > 1 or (named == 1 and sum("properties" in p for p in self.parts(node)) > 1)

    def stray_names(self, node: Any) -> set[str]:
        """Find the names in `required` that are plainly mistakes.

        Those are the ones that a closed type lacks, and other spellings of a type's fields.
        """
        parts = self.parts(node, ("allOf",))
        lists = (part["required"] for part in parts if isinstance(part.get("required"), list))
        if not (required := {str(name) for names in lists for name in names}):
            return required
        known = self.properties(node)
        if not (strays := required - known.keys()) or any("patternProperties" in p for p in parts):
            return set()
        if any(part.get("additionalProperties") is False for part in parts):
            return strays
        spellings = set(map(letters, known))
        return {name for name in strays if letters(name) in spellings}

    def flagged_fields(self, node: Any, flag: str) -> set[str]:
        return {
            name
            for part in self.parts(node, ("allOf",))
            if isinstance(part.get("properties"), OBJECT)
            for name, schema in part["properties"].items()
            for each in self.parts(schema, ("allOf",))
            if flag in each and is_true(each[flag])
        }

    def with_subtypes(self, base: Any) -> Any:
        """Widen a type that has a discriminator to any of its subtypes."""
        parts = self.parts(base, ("allOf",))
        told = next((part["discriminator"] for part in parts if part.get("discriminator")), None)
        if not told or "oneOf" in base or "anyOf" in base:
            return base
        told = told if isinstance(told, OBJECT) else {"propertyName": told}  # Swagger 2.0.
        mapping = told["mapping"] if isinstance(told.get("mapping"), OBJECT) else {}
        subtypes = {id(node): ref for ref, node in self._heirs.get(id(base), ())}
        values: dict[int, list[str]] = defaultdict(list)
        for value, name in mapping.items():
            ref = name if re.search("[/#]", str(name)) else f"#/components/schemas/{name}"
            with suppress(OpenAPIError):
                values[id(node := self._document.target(ref))].append(str(value))
                if (
                    "discriminator" in base
                    and isinstance(node, OBJECT)
                    and "discriminator" not in node
                ):
                    subtypes[id(node)] = ref
        choices = []
        for key, ref in subtypes.items():
            # With no mapping, servers often use other values than the names of the types.
            usual = {"description": f'Usually "{ref.rpartition("/")[2]}".'}
            tag = {"enum": values[key]} if values[key] else usual
            fields = {str(told.get("propertyName")): tag}
            choices.append({"$ref": ref, "type": "object", "properties": fields})
        return {"anyOf": [*choices, base]} if choices else base

    @cached_property
    def _heirs(self) -> dict[int, list[tuple[str, Any]]]:
        """The named types that extend each schema by `allOf`, at any remove, by its id."""
        heirs = defaultdict(list)
        for home in ("#/components/schemas", "#/definitions"):
            with suppress(OpenAPIError):
                named = self._document.target(home)
                for name, node in named.items() if isinstance(named, OBJECT) else ():
                    ref = f"{home}/{quote(str(name).replace('~', '~0').replace('/', '~1'))}"
                    for parent in self.parts(node, ("allOf",))[1:]:
                        heirs[id(parent)].append((ref, node))
        return heirs

    def parent(self, node: Any, branch: Any) -> Any:
        """Narrow a subtype's branch for its parent to that type's fields, less its subtypes."""
        if not (isinstance(branch, OBJECT) and "$ref" in branch):
            return branch
        lists_it = any(part is node for part in self.parts(branch))
        if not (lists_it or any("discriminator" in p for p in self.parts(branch, ("allOf",)))):
            return branch
        parent = self._document.target(branch["$ref"])
        if not self._extends(node, parent) or self._extends(parent, node):
            return branch
        own = {k: v for k, v in parent.items() if not (lists_it and k in ("oneOf", "anyOf"))}
        if isinstance(own.get("allOf"), list):
            own["allOf"] = [self.parent(parent, each) for each in own["allOf"]]
        return own

    def _extends(self, node: Any, parent: Any) -> bool:
        return any(heir is node for _, heir in self._heirs.get(id(parent), ()))


def _names_fields(node: Mapping[str, Any]) -> bool:
    return "properties" in node or "required" in node


def is_binary_schema(node: Mapping[str, Any]) -> bool:
    if node.get("format") in ("binary", "file") or node.get("type") == "file":
        return True
    is_raw = node.get("contentMediaType") and "contentEncoding" not in node
    return bool(is_raw and not re.search("json|xml|^text/", str(node["contentMediaType"])))
