"""Checks on the calls that a cell made."""

import json
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, Protocol, TypeAlias

from codemode import ToolCall
from codemode._core.tools.values import to_json_data
from codemode._core.util.text import inert

ExpectedCall: TypeAlias = str | tuple[str, Any]

_MAX_VALUE_LENGTH = 500


class HasCalls(Protocol):
    @property
    def calls(self) -> Sequence[ToolCall]: ...


def assert_calls(result: HasCalls, expected: Sequence[ExpectedCall]) -> None:
    """Assert that a cell, or a test's runtime, made just these calls in order, even if refused.

    Each is a tool's name, or `(name, arguments)`. `unittest.mock.ANY` matches any value.
    """
    __tracebackhide__ = True
    if isinstance(expected, str) or not all(map(_is_expected_call, expected)):
        raise TypeError(f"Expected a list of names or (name, arguments) pairs, not {expected!r}.")
    if difference := first_difference(result.calls, expected):
        raise AssertionError(inert(difference))


def first_difference(calls: Sequence[ToolCall], expected: Sequence[ExpectedCall]) -> str | None:
    for number, (call, wanted) in enumerate(zip_longest(calls, expected), 1):
        made = (call.name, call.input) if call else None
        if not same(wanted, call.name if call and isinstance(wanted, str) else made):
            return f"Call {number}: expected {_shown(wanted)}, got {_shown(made)}."
    return None


def same(expected: Any, actual: Any) -> bool:
    """Equality as a cell sees it: `true` is not 1, and a tuple is an array."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        return expected.keys() == actual.keys() and all(
            same(value, actual[key]) for key, value in expected.items()
        )
    if isinstance(expected, list | tuple) and isinstance(actual, list | tuple):
        return len(expected) == len(actual) and all(map(same, expected, actual))
    if isinstance(expected, int | float) and isinstance(expected, bool) != isinstance(actual, bool):
        return False
    return bool(expected == actual)


def _is_expected_call(call: object) -> bool:
    return isinstance(call, str) or (isinstance(call, tuple) and len(call) == 2)


def _shown(call: ExpectedCall | None) -> str:
    if call is None:
        return "no call"
    return call if isinstance(call, str) else f"{call[0]}({brief(call[1])})"


def brief(value: Any) -> str:
    try:
        return cut(json.dumps(to_json_data(value), ensure_ascii=False, default=repr))
    except ValueError:
        return "(a value with an integer too long to print)"


def cut(text: str, length: int = _MAX_VALUE_LENGTH) -> str:
    return text if len(text) <= length else f"{text[:length]}... ({len(text):,} characters)"
