"""Gives an approval rule a `Decimal` where its function takes one, since "250.00" is no number."""

from decimal import Decimal, InvalidOperation
from typing import Any

from codemode._util.steps import stepwise
from codemode.tools.schemas import applying
from codemode.tools.tool import InvalidArguments
from codemode.tools.values import walk

MARK = "x-decimal"


class Decimals:
    """Binding the arguments would find them too, but would run the function's validators."""

    def __init__(self, marked_schema: dict[str, Any]) -> None:
        self._root = marked_schema
        self._has_any = any(type(part) is dict and MARK in part for part in walk(marked_schema))

    def convert(self, arguments: Any) -> Any:
        return self._convert(arguments, [self._root]) if self._has_any else arguments

    def _convert(self, value: Any, schemas: list[Any]) -> Any:
        if not (schemas := applying(schemas, self._root)):
            return value
        if type(value) is dict:
            return {
                name: self._convert(item, [_of_field(schema, name) for schema in schemas])
                for name, item in stepwise(value.items())
            }
        if type(value) is list:
            return [
                self._convert(item, [_of_item(schema, position) for schema in schemas])
                for position, item in enumerate(stepwise(value))
            ]
        if type(value) not in (str, int, float) or not any(MARK in schema for schema in schemas):
            return value
        try:
            if (number := Decimal(str(value))).is_finite():
                return number
        except InvalidOperation:
            pass
        if any(schema.get("type") == "string" for schema in schemas):  # As in `Decimal | str`.
            return value
        raise InvalidArguments(f"expected a finite decimal number, got {str(value)[:40]!r}")


def _of_field(schema: dict[str, Any], name: str) -> Any:
    others = next(iter(schema.get("patternProperties", {}).values()), None)
    return schema.get("properties", {}).get(name, others or schema.get("additionalProperties"))


def _of_item(schema: dict[str, Any], position: int) -> Any:
    first = schema.get("prefixItems", ())
    return first[position] if position < len(first) else schema.get("items")
