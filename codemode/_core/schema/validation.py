"""Checks arguments against a tool's JSON Schema, at a cost that is linear in their size.

The schema may be partly broken, and a `$ref` is never fetched. The validator remembers its verdict
on each part of a value, so recursion costs it nothing extra. It cannot be interrupted, though, and
some keywords can be made slow. So large or risky arguments go to a guarded validator, in a thread.
"""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from functools import cached_property, partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import anyio

from codemode._core.schema.compiling import compile_schema
from codemode._core.schema.document import subschemas
from codemode._core.schema.faults import place
from codemode._core.schema.guards import GuardedValidator, can_backtrack
from codemode._core.schema.places import Part, Walker
from codemode._core.tools import values
from codemode._core.tools.tool import InvalidArguments, Schemas, Tool
from codemode._core.util.steps import in_steps

T = TypeVar("T")

_BYTES_STAND_IN = 0.5
_ID = re.compile(r"(?:(?:^|[_.-])ids?|I[dD]s?)$")


class Validation:
    """Checks the calls of one session in the order in which they come, however long one takes."""

    def __init__(self) -> None:
        self._in_line = 0

    @cached_property
    def _line(self) -> anyio.Lock:
        return anyio.Lock(fast_acquire=True)

    def at_once(self, tool: Tool, arguments: Any, wire: bytes = b"") -> Any:
        """Give what `validated` would, or `None` if that has to wait."""
        if self._in_line:
            return None
        checker = _checker_of(tool)
        if checker.accepts_as_is(arguments):
            return dict(arguments)
        return checker.checked(arguments, True, wire) if checker.is_quick(arguments, wire) else None

    async def validated(self, tool: Tool, arguments: Any, wire: bytes = b"") -> Any:
        """Give a copy for the handler, which may then change it without changing the record.

        Their `wire` form, if it is at hand, is quicker to copy from.
        """
        checker = _checker_of(tool)
        is_quick = checker.is_quick(arguments, wire)
        self._in_line += 1
        try:
            async with self._line:
                check = partial(checker.checked, arguments, is_quick, wire)
                return check() if is_quick else await in_steps(check)
        finally:
            self._in_line -= 1


async def walk_schema(tool: Tool, arguments: Any, read: Callable[[Walker], T]) -> T:
    """Read the tool's schema beside arguments that it has accepted."""
    checker = _checker_of(tool)
    work = partial(checker.guarded.walk, read)
    return work() if checker.is_quick(arguments) else await in_steps(work)


def _checker_of(tool: Tool) -> "_Checker":
    if (checker := _checkers.get(tool._schemas)) is None:
        checker = _checkers[tool._schemas] = _Checker(tool)
    return checker


class _Checker:
    def __init__(self, tool: Tool) -> None:
        self._syntax = tool._schemas.regex_syntax
        self._schema, self._plain = compile_schema(tool.name, tool.input_schema, self._syntax)
        nodes = list(subschemas(self._schema))
        patterns = [node["pattern"] for node in nodes if isinstance(node.get("pattern"), str)]
        self._slow_key_patterns = [
            pattern
            for node in nodes
            if isinstance(node.get("patternProperties"), dict)
            for pattern in node["patternProperties"]
            if can_backtrack(pattern)
        ]
        self._backtracks = bool(self._slow_key_patterns) or any(map(can_backtrack, patterns))
        self._has_unique_items = any(node.get("uniqueItems") is True for node in nodes)

    def accepts_as_is(self, arguments: Any) -> bool:
        return (
            not self._backtracks and values.is_flat(arguments) and self._plain.is_valid(arguments)
        )

    def is_quick(self, arguments: Any, wire: bytes = b"") -> bool:
        is_small = (wire and values.is_small_json(wire)) or values.is_small(arguments)
        return is_small and not self._backtracks

    def checked(self, arguments: Any, is_quick: bool, wire: bytes) -> Any:
        try:
            copy, has_bytes, has_big_integer, has_big_float = (
                (values.copy_of(wire), False, False, False)
                if wire and values.is_plain_json(wire)
                else values.to_arguments(arguments, has_steps=not is_quick)
            )
        except values.Unserialisable as error:
            raise InvalidArguments(str(error)) from error
        # JSON Schema has no bytes. They pass for a binary string, or where anything would.
        data = values.map_bytes(copy, lambda data: data.decode("latin-1")) if has_bytes else copy
        # The validator compares integers as floats first, so large ones collide.
        is_safe = is_quick and not (has_big_integer and self._has_unique_items)
        if not (is_safe and self._plain.is_valid(data)):
            self.guarded.check_keys(data, self._slow_key_patterns)
            self.guarded.check(data)
        if has_bytes:
            self._for_bytes.check(values.map_bytes(copy, lambda _: _BYTES_STAND_IN))
        if has_big_float:
            self.guarded.walk(partial(_refuse_rounded_integers, data))
        return copy

    @cached_property
    def guarded(self) -> "GuardedValidator":
        return GuardedValidator(self._schema, self._syntax)

    @cached_property
    def _for_bytes(self) -> "GuardedValidator":
        """For arguments whose bytes have been replaced by `_BYTES_STAND_IN`."""
        schema = values.to_plain(self._schema)
        for node in subschemas(schema):
            if node.get("format") == "binary" and "type" in node:
                kinds = node["type"] if isinstance(node["type"], list) else [node["type"]]
                node["type"] = list({*kinds, "number"})
        return GuardedValidator(schema, self._syntax, has_stand_ins=True)


def _refuse_rounded_integers(arguments: Any, walker: Walker) -> None:
    """Past 2^53 a JavaScript number stands for many integers. It passes only as a float."""
    for path, value, parts in walker.places(arguments):
        if type(value) is not float or abs(value) <= values.MAX_SAFE_INTEGER:
            continue
        kinds = {kind for part in parts for kind in _types_of(part)}
        name = next((key for key in reversed(path) if isinstance(key, str)), "")
        # Many servers declare their ids as plain numbers.
        may_be_integer = "integer" in kinds or _ID.search(name)
        is_round = float(f"{value:.13g}") == value or abs(math.frexp(value)[0]) == 0.5
        is_integer = kinds & {"integer", "number"} == {"integer"}
        if is_integer or (may_be_integer and abs(value) < 2**64 and not is_round):
            raise InvalidArguments(
                f"{place(path)}: {Decimal(repr(value)):f} is past 2^53, where a number is rounded. "
                'Write the exact integer as a BigInt, such as 123n or BigInt("123"), '
                "and never pass it through Number()"
            )


def _types_of(part: Part) -> list[str]:
    return [kind] if isinstance(kind := part.get("type", []), str) else kind


_checkers: WeakKeyDictionary[Schemas, _Checker] = WeakKeyDictionary()
"""By the schemas and not the tool, so that every binding of a method shares one."""
