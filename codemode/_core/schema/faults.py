"""Says where a value breaks its JSON Schema, and what to change.

The validator's own errors cannot be used: it builds all of them, for every member of every union,
each with a copy of its value. Its verdicts are cheap, so this follows them down to the first few
faults, through one member of each union.
"""

import itertools
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from codemode._core.schema.places import NOTHING, Judge, Part, Path, Walker, as_part, each_of
from codemode._core.schema.typescript.declare import type_text
from codemode._core.tools import values
from codemode._core.util.spelling import nearest
from codemode._core.util.steps import stepwise
from codemode._core.util.text import json_start, without_middle

MAX_FAULTS = 5

_MAX_QUOTED = 80
_MAX_FAULT_LENGTH = 400
_MAX_PLACE_LENGTH = 2000
_KINDS = ("type", "enum", "const")
_BOUND = re.compile(
    r"(?:min|max)(?:imum|Length|Items|Properties)|exclusiveM(?:in|ax)imum"
    r"|multipleOf|pattern|uniqueItems|dependentRequired"
)
_OTHER_RULES = (
    *("not", "contains", "minContains", "maxContains", "propertyNames", "dependencies"),
    *("unevaluatedProperties", "unevaluatedItems"),
)


def explain(judge: Judge, value: Any) -> str:
    """The first few faults of a value that the schema refuses."""
    faults: dict[str, None] = {}
    # A keyword of another draft may hold anything, and a `$ref` under an `$id` may not be found.
    with suppress(Exception):
        for fault in itertools.islice(_Search(judge).faults(value), MAX_FAULTS):
            faults[fault] = None
    return "; ".join(faults) or f"the argument: {quote(value)} does not fit the schema"


def quote(value: Any) -> str:
    return json_start(value, _MAX_QUOTED + 1)


def place(path: Path) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:_MAX_QUOTED]}" for step in path)
    return without_middle("".join(steps).removeprefix("."), _MAX_PLACE_LENGTH) or "the argument"


class _Lead(NamedTuple):
    """A value that does not fit `part`, for a reason that is yet to be found."""

    part: Part
    value: Any
    path: Path


class _Search(Walker):
    def __init__(self, judge: Judge) -> None:
        super().__init__(judge)
        self._misfits: dict[tuple[int, int], float] = {}

    def faults(self, value: Any) -> Iterator[str]:
        """Depth first, and without recursion, since a deep value would use up Python's stack."""
        seen: set[tuple[int, Path]] = set()  # `allOf` may lead to one subschema many times.
        stack = [self._examine(as_part(self.judge.schema), value, ())]
        while stack:
            found = next(stack[-1], None)
            if found is None:
                stack.pop()
            elif isinstance(found, str):
                yield found
            elif (key := (id(found.part), found.path)) not in seen:
                seen.add(key)
                stack.append(self._examine(*found))

    def _examine(self, part: Part, value: Any, path: Path) -> Iterator[str | _Lead]:
        if part is NOTHING:
            yield f"{place(path)} is not allowed"
        elif not self._has_kind(part, value):
            yield self._mismatch(part, value, path)
        else:
            own = self._own_faults(part, value, path)
            found = itertools.chain(own, self._leads(part, value, path))
            if first := next(found, None):
                yield first
                yield from found
            else:
                yield from self._last_resort(part, value, path)

    def _own_faults(self, part: Part, value: Any, path: Path) -> Iterator[str]:
        fields = part.get("properties", {})
        for name in _missing(part, value):
            expected = f" (expected {self._type(fields[name])})" if name in fields else ""
            yield f"{place((*path, name))} is missing{expected}"
        if part.get("additionalProperties") is False and isinstance(value, dict):
            yield from _unknown_fields(self.additional(part, value), fields, path)
        bounds = {key: bound for key, bound in part.items() if _BOUND.fullmatch(key)}
        if not bounds or (validator := self.judge.of_keywords(bounds)).is_valid(value):
            return
        if isinstance(value, list | dict) and not values.is_small(value):
            yield _breach(bounds, value, path)
            return
        for error in validator.iter_errors(value):
            yield f"{place(path)}: {without_middle(error.message, _MAX_FAULT_LENGTH // 2)}"

    def _leads(self, part: Part, value: Any, path: Path) -> Iterator[str | _Lead]:
        for child, item, key in self.children(part, value):
            if not self.fits(child, item):
                yield _Lead(as_part(child), item, (*path, key))
        for other in self.conjuncts(part, value):
            if not self.fits(other, value):
                yield _Lead(other, value, path)
        for keyword in ("anyOf", "oneOf"):
            members = each_of(part, keyword)
            matches = sum(self.fits(member, value) for member in members)
            if members and not matches:
                meant = self._meant(members, value)
                yield _Lead(meant, value, path) if meant else self._mismatch(part, value, path)
            elif keyword == "oneOf" and matches > 1:
                yield f"{place(path)}: {quote(value)} fits more than one of the schemas in oneOf"

    def _last_resort(self, part: Part, value: Any, path: Path) -> Iterator[str]:
        if part.get("unevaluatedProperties") is False and isinstance(value, dict):
            parts = self.in_place([part], value)
            fields = {name for each in parts for name in each.get("properties", ())}
            if unknown := [name for name in stepwise(value) if name not in fields]:
                yield from _unknown_fields(unknown, fields, path)
                return
        rules = {key: part[key] for key in _OTHER_RULES if key in part}
        yield _breach(rules, value, path) if rules else self._mismatch(part, value, path)

    def _meant(self, members: list[Part], value: Any) -> Part | None:
        """The member of a union that the value was evidently meant to be."""
        misfits = [self._misfit(member, value) for member in members]
        least = min(misfits)
        # Of members that all look right from here, any leads to a fault further down.
        is_clear = misfits.count(least) == 1 or least < 0
        return members[misfits.index(least)] if is_clear and least < math.inf else None

    def _misfit(self, part: Part, value: Any) -> float:
        """How unlike `part` the value looks: 1 for each missing field, -1 for each that fits."""
        key = id(part), id(value)
        if key not in self._misfits:
            self._misfits[key] = 0  # A reference may lead back here.
            unions = filter(None, (each_of(part, "anyOf"), each_of(part, "oneOf")))
            self._misfits[key] = (
                self._own_misfit(part, value)
                + sum(self._misfit(other, value) for other in self.conjuncts(part, value))
                + sum(min(self._misfit(member, value) for member in union) for union in unions)
            )
        return self._misfits[key]

    def _own_misfit(self, part: Part, value: Any) -> float:
        if part is NOTHING or not self._has_kind(part, value):
            return math.inf
        misfit = len(_missing(part, value))
        for name, field in part.get("properties", {}).items() if isinstance(value, dict) else ():
            if name not in value:
                continue
            if isinstance(value[name], list | dict) or self.fits(field, value[name]):
                misfit -= 1
            elif _is_tag(self.followed(as_part(field))):
                return math.inf
        return misfit

    def _has_kind(self, part: Part, value: Any) -> bool:
        kinds = {key: part[key] for key in _KINDS if key in part}
        return not kinds or self.judge.of_keywords(kinds).is_valid(value)

    def _mismatch(self, part: Part, value: Any, path: Path) -> str:
        return f"{place(path)}: expected {self._type(part)}, got {quote(value)}"

    def _type(self, schema: Any) -> str:
        is_integer = isinstance(schema, dict) and schema.get("type") == "integer"
        text = type_text(schema, self.judge.schema)
        return "an integer number" if is_integer and text == "number" else text


def _is_tag(field: Part) -> bool:
    return "const" in field or len(field.get("enum", ())) == 1


def _missing(part: Part, value: Any) -> list[str]:
    required = part.get("required", ()) if isinstance(value, dict) else ()
    return [name for name in required if name not in value]


def _unknown_fields(names: Iterable[str], fields: Collection[str], path: Path) -> Iterator[str]:
    for name in names:
        advice = f" (did you mean {guess}?)" if (guess := nearest(name, fields)) else ""
        yield f"{place((*path, name))} is not a known field{advice}"


def _breach(rules: Part, value: Any, path: Path) -> str:
    text = without_middle(json.dumps(rules, ensure_ascii=False), _MAX_FAULT_LENGTH)
    return f"{place(path)}: {quote(value)} does not meet {text}"
