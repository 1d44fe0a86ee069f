"""Finds the parts of a JSON Schema that apply to each place in a value."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from codemode._core.util.steps import step, stepwise

if TYPE_CHECKING:
    from jsonschema_rs import Validator

Path = tuple[str | int, ...]
Part = dict[str, Any]
"""A subschema. `as_part` writes `true` and `false` as one too."""

ANYTHING: Part = {}
NOTHING: Part = {"not": {}}


class Judge(Protocol):
    """Gives verdicts on the parts of one schema."""

    schema: Any

    def fits(self, part: Any, value: Any) -> bool: ...

    def target(self, part: Part) -> Any:
        """What a part's `$ref` names."""

    def of_keywords(self, keywords: Part) -> "Validator":
        """A validator for keywords that refer to nothing else."""


class Walker:
    def __init__(self, judge: Judge) -> None:
        self.judge, self.fits = judge, judge.fits

    def places(
        self, value: Any, *, every_member: bool = False
    ) -> Iterator[tuple[Path, Any, list[Part]]]:
        """Each place, the outer ones first, with its value and the parts that apply to it."""
        pending: list[tuple[Path, Any, list[Any]]] = [((), value, [self.judge.schema])]
        for path, item, starts in pending:  # It grows as we go.
            step()
            parts = self.in_place(starts, item, every_member=every_member)
            yield path, item, parts
            if type(item) in (dict, list):
                inner: dict[Any, list[Any]] = {
                    key: [] for key in (item if type(item) is dict else range(len(item)))
                }
                for part in parts:
                    for child, _, key in self.children(part, item):
                        inner[key].append(child)
                pending += (((*path, key), item[key], each) for key, each in inner.items())

    def in_place(
        self, starts: Iterable[Any], value: Any, *, every_member: bool = False
    ) -> list[Part]:
        """These parts, and all that they apply in place: of a union, the members that fit."""
        found, pending = {}, list(map(as_part, starts))
        for part in pending:
            if id(part) not in found:
                found[id(part)] = part
                pending += self.conjuncts(part, value)
                members = *each_of(part, "anyOf"), *each_of(part, "oneOf")
                pending += (m for m in members if every_member or self.fits(m, value))
        return list(found.values())

    def children(self, part: Part, value: Any) -> Iterator[tuple[Any, Any, str | int]]:
        """Each field or item, with a subschema that it must fit."""
        if isinstance(value, dict):
            for name, child in part.get("properties", {}).items():
                if name in value:
                    yield child, value[name], name
            for pattern, child in part.get("patternProperties", {}).items():
                for name in filter(self._matcher(pattern), value):
                    yield child, value[name], name
            if isinstance(child := part.get("additionalProperties"), dict):
                for name in self.additional(part, value):
                    yield child, value[name], name
        elif isinstance(value, list):
            is_old_style = isinstance(part.get("items"), list)
            first, rest = ("items", "additionalItems") if is_old_style else ("prefixItems", "items")
            others = itertools.repeat(part[rest]) if rest in part else ()
            yield from zip(itertools.chain(part.get(first, ()), others), value, itertools.count())

    def additional(self, part: Part, value: dict[str, Any]) -> Iterator[str]:
        fields = part.get("properties", ())
        matchers = list(map(self._matcher, part.get("patternProperties", ())))
        for name in stepwise(value):
            if name not in fields and not any(matches(name) for matches in matchers):
                yield name

    def conjuncts(self, part: Part, value: Any) -> Iterator[Part]:
        """The other subschemas that the same value must fit."""
        if "$ref" in part:
            yield self.followed(part)
        yield from each_of(part, "allOf")
        if "if" in part:
            yield as_part(part.get("then" if self.fits(part["if"], value) else "else", True))
        if isinstance(value, dict):
            dependents = part.get("dependentSchemas", {}).items()
            yield from (as_part(dependent) for name, dependent in dependents if name in value)

    def followed(self, part: Part) -> Part:
        return as_part(self.judge.target(part)) if "$ref" in part else part

    def left_out(self, parts: list[Part], value: Any) -> Iterator[tuple[str, Any]]:
        """The name and the default of each field that an object leaves out."""
        for part in parts if type(value) is dict else ():
            for name, field in part.get("properties", {}).items():
                if name not in value:
                    declared = self.in_place([field], {}, every_member=True)
                    yield from ((name, each["default"]) for each in declared if "default" in each)

    def _matcher(self, pattern: str) -> Callable[[str], bool]:
        return self.judge.of_keywords({"pattern": pattern}).is_valid


def as_part(schema: Any) -> Part:
    return schema if isinstance(schema, dict) else ANYTHING if schema else NOTHING


def each_of(part: Part, keyword: str) -> list[Part]:
    return list(map(as_part, part.get(keyword, ())))
