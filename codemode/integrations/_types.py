"""Holds a framework's typed tool to its Python types, as a function of our own is held."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter, ValidationError

from codemode._core.tools import values
from codemode._core.tools.coercion import Coercer
from codemode._core.tools.defaults import Defaults
from codemode._core.tools.signature import Signature, _SchemaWriter
from codemode._core.tools.tool import DECIMAL, Completed, InvalidArguments, Schema
from codemode._core.util.steps import run_in_steps


class ArgumentTypes:
    """Refuses what the framework would drop or misread, and finds the defaults that it will use.

    `read` gives the adapter of the tool's arguments. `shown` is the schema that the model has.
    """

    def __init__(self, read: Callable[[], TypeAdapter[Any]], shown: Schema) -> None:
        self._read, self._shown = read, shown

    def with_decimals(self) -> Schema:
        """Give `shown` with its decimals marked. pydantic writes one as any number or string."""
        if not (any(_decimals_in(self._shown)) and self._checks):
            return self._shown
        own = self._checks[0].json_schema(schema_generator=_SchemaWriter)
        names = {name for name, text in _decimals_in(own) if text.get("format") == DECIMAL}
        for name, text in _decimals_in(shown := copy.deepcopy(self._shown)):
            if name in names:
                text.setdefault("format", DECIMAL)
        return shown

    def complete(self, arguments: Any) -> Completed | None:
        """`None` leaves the call to the framework, which has its own ways with a bad one."""
        if self._checks is None:
            return None
        adapter, coercer, defaults = self._checks

        def complete(has_steps: bool) -> Completed:
            return defaults.complete(coercer.coerce(arguments, has_steps=has_steps), arguments)

        try:
            if values.is_small(arguments):
                return complete(False)
            return run_in_steps(lambda: complete(True))
        except InvalidArguments:
            with suppress(ValidationError):
                adapter.validate_python(arguments, strict=False)
                raise
        except Exception:  # A validator may need what only the framework gives it.
            return None
        return None

    @cached_property
    def _checks(self) -> tuple[TypeAdapter[Any], Coercer, Defaults] | None:
        """`None` if the model is shown other fields than the type has."""
        with suppress(TypeError, ValueError, NameError):
            adapter = self._read()
            if _fields(adapter.json_schema()) == _fields(self._shown):
                coercer = Coercer(adapter.core_schema)
                return adapter, coercer, Defaults(coercer.spellings)
        return None


def _fields(schema: Any) -> set[str]:
    if "$ref" in schema:  # A recursive type.
        schema = schema.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {})
    return set(schema.get("properties", ()))


def _decimals_in(schema: Any, field: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Give each string that may be a number instead, with the name of its field."""
    if isinstance(schema, list):
        members = [each for each in schema if isinstance(each, dict)]
        if any(each.get("type") == "number" for each in members):
            yield from ((field, each) for each in members if each.get("type") == "string")
        for each in members:
            yield from _decimals_in(each, field)
    elif isinstance(schema, dict):
        for key, value in schema.items():
            has_fields = key == "properties" and isinstance(value, dict)
            for name, each in value.items() if has_fields else [(field, value)]:
                yield from _decimals_in(each, name)


def with_pinned(given: Any, shown: Any, now: Any) -> Any:
    """Add each default that was `shown` to a person, where a factory would `now` give another."""
    if shown == now or type(given) not in (dict, list):
        return given
    if isinstance(given, list):
        return [*map(with_pinned, given, shown or [{}] * len(given), now or [{}] * len(given))]
    shown, now = shown or {}, now or {}
    kept = {key: with_pinned(item, shown.get(key), now.get(key)) for key, item in given.items()}
    return {key: value for key, value in shown.items() if value != now.get(key)} | kept


def typed_result(function: Any, *, unless: tuple[str, ...]) -> Signature | None:
    """The function's signature, if it declares a result that names none of the types `unless`.

    Those are the framework's own containers, which reach a cell in another shape.
    """
    with suppress(TypeError, ValueError, AttributeError):  # No function of Python's, or has *args.
        annotation = str(inspect.signature(function).return_annotation)
        signature = Signature("", function, {})
        if signature.output is not None and not any(name in annotation for name in unless):
            return signature
    return None


def converted(output: Any, convert: Callable[[Any], Any]) -> Any:
    """Apply `convert` to a result, or to its items. A list of plain rows has nothing to convert."""
    if not isinstance(output, list):
        return convert(output)
    return output if set(map(type, output)) <= {dict, str, int, float} else [*map(convert, output)]
