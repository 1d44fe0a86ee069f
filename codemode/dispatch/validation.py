"""Checks arguments against a tool's JSON Schema, and says what to change."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from codemode.catalog.names import nearest
from codemode.declarations import type_text
from codemode.dispatch.compiling import BYTES_STAND_IN, compile_for_bytes, compile_schema
from codemode.tools import values
from codemode.tools.tool import InvalidArguments, Tool

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError, Validator

_MAX_FAULTS = 5
_MAX_QUOTED = 80
_MAX_FAULT_LENGTH = 400


def validated(tool: Tool, arguments: Any) -> Any:
    """Give a copy for the handler, which may then change it without changing the record."""
    try:
        copy, has_bytes = values.to_arguments(arguments)
    except values.Unserialisable as error:
        raise InvalidArguments(str(error)) from error
    if (checker := tool._schemas.checker) is None:
        checker = tool._schemas.checker = _Checker(tool)
    if has_bytes:
        checker.check_with_bytes(copy)
    else:
        checker.check(copy)
    return copy


class _Checker:
    def __init__(self, tool: Tool) -> None:
        self._schema, self._validator = compile_schema(tool.name, tool.input_schema)

    def check(self, arguments: Any) -> None:
        if not self._validator.is_valid(arguments):
            errors = itertools.islice(self._validator.iter_errors(arguments), _MAX_FAULTS)
            faults = dict.fromkeys(itertools.islice(self._explain_all(errors), _MAX_FAULTS))
            raise InvalidArguments("; ".join(fault[:_MAX_FAULT_LENGTH] for fault in faults))

    def check_with_bytes(self, arguments: Any) -> None:
        """JSON Schema has no bytes. They pass for a binary string, or where anything would."""
        self.check(values.map_bytes(arguments, lambda data: data.decode("latin-1")))
        with_stand_ins = values.map_bytes(arguments, lambda _: BYTES_STAND_IN)
        for error in self._for_bytes.iter_errors(with_stand_ins):
            raise InvalidArguments(
                f"{_place(error.instance_path)}: got a Uint8Array where a string is expected"
            )

    @cached_property
    def _for_bytes(self) -> "Validator":
        return compile_for_bytes(self._schema)

    def _explain_all(self, errors: Iterable["ValidationError"]) -> Iterator[str]:
        for error in errors:
            yield from self._explain(error)

    def _explain(self, error: "ValidationError") -> Iterator[str]:
        path, keyword, details = error.instance_path, error.kind.name, error.kind.as_dict()
        holder = self._holder_of(error)
        fields = holder.get("properties", {})
        if keyword == "required":
            name = details["property"]
            expected = f" (expected {self._type(fields[name])})" if name in fields else ""
            yield f"{_place([*path, name])} is missing{expected}"
        elif keyword in ("additionalProperties", "unevaluatedProperties"):
            for name in details["unexpected"][:_MAX_FAULTS]:
                guess = nearest(name, fields)
                advice = f" (did you mean {guess}?)" if guess else ""
                yield f"{_place([*path, name])} is not a known field{advice}"
        elif branch := _only_branch_of_right_type(error, details.get("context", [])):
            yield from self._explain_all(branch)
        elif keyword == "falseSchema":
            yield f"{_place(path)} is not allowed"
        elif holder and (keyword in ("type", "enum", "const") or _fits_no_branch(details)):
            yield f"{_place(path)}: expected {self._type(holder)}, got {_quote(error.instance)}"
        else:
            message = error.message
            if len(message) > _MAX_FAULT_LENGTH // 2:  # It quotes the whole value.
                message = f"{message[:_MAX_QUOTED]}…{message[-_MAX_QUOTED:]}"
            yield f"{_place(path)}: {message}"

    def _holder_of(self, error: "ValidationError") -> Mapping[str, Any]:
        """The subschema whose keyword failed, if it can be reached from the root."""
        schema: Any = self._schema
        with suppress(LookupError, TypeError, ValueError):
            for step in error.schema_path[:-1]:
                schema = schema[int(step)] if isinstance(schema, list) else schema[str(step)]
            if isinstance(schema, dict):
                return schema
        return {}

    def _type(self, schema: Any) -> str:
        is_integer = isinstance(schema, dict) and schema.get("type") == "integer"
        text = type_text(schema, self._schema)
        return "an integer number" if is_integer and text == "number" else text


def _fits_no_branch(details: Mapping[str, Any]) -> bool:
    """True of a failed `anyOf`, and of a `oneOf` unless it failed by matching twice."""
    return all(details.get("context") or [False])


def _only_branch_of_right_type(
    error: "ValidationError", branches: list[list["ValidationError"]]
) -> list["ValidationError"]:
    """In a union, the faults of the one member that the value was evidently meant to be."""
    depth = len(error.instance_path)

    def rules_out(fault: "ValidationError") -> bool:
        if len(fault.instance_path) == depth:
            return fault.kind.name in ("type", "enum", "const")
        return fault.kind.name == "const" and len(fault.instance_path) == depth + 1

    plausible = [branch for branch in branches if not any(map(rules_out, branch))]
    return plausible[0] if len(plausible) == 1 else []


def _place(path: list[str | int]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:_MAX_QUOTED]}" for step in path)
    return "".join(steps).removeprefix(".") or "the argument"


def _quote(value: Any) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
    except ValueError:
        return "a number too long to show"
    return text if len(text) <= _MAX_QUOTED else text[:_MAX_QUOTED] + "…"
