"""The keywords that TypeScript has no type for, as a short note."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from codemode._core.schema.typescript.nodes import Note
from codemode._core.schema.typescript.printer import tidy
from codemode._core.tools.values import MAX_SAFE_INTEGER
from codemode._core.util.text import json_start, shorten

MAX_FACT_LENGTH = 400

_FLAGS = frozenset({"deprecated", "readOnly", "writeOnly", "uniqueItems"})
_WORDS = frozenset({"format", "pattern", "contentEncoding", "contentMediaType"})
_BOUNDS = {"minimum": ">=", "maximum": "<=", "exclusiveMinimum": ">", "exclusiveMaximum": "<"}
_SIZES = frozenset(
    {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
)
_VALUES = _SIZES | {
    *("default", "example", "examples", "multipleOf", "contains", "minContains", "maxContains"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
    *("not", "if", "then", "else"),
}
_STATED_DEFAULT = re.compile(r"""[Dd]efault(?:s to| is|:) ['"`]?([\w.-]*\w)['"`]?(?:\)|\.?$|\. )""")
_PUNCTUATION = re.compile(r"[\W_]+")


def note_on(schema: Mapping[str, Any], name: str | None) -> Note:
    """`name` is what the type is called where it stands. With `None`, no title is shown."""
    prose, facts = tuple(_prose(schema, name)), tuple(_facts(schema))
    # "integer" joins a comment that exists, but is not worth the tokens of a new one.
    if (prose or facts) and _is_integer(schema):
        facts = ("integer", *facts)
    return Note(prose, facts)


def _prose(schema: Mapping[str, Any], name: str | None) -> Iterator[str]:
    title, description = (_text(schema.get(keyword)) for keyword in ("title", "description"))
    if title and name is not None and _letters(title) not in _letters(f"{name} {description}"):
        yield title
    if description and not (name and _letters(description) == _letters(name)):
        yield description


def _facts(schema: Mapping[str, Any]) -> Iterator[str]:
    for keyword, value in schema.items():
        if keyword in _FLAGS and value is True:
            yield keyword
        elif keyword in _WORDS and isinstance(value, str):
            if (keyword, value) != ("format", "binary"):
                yield f"{keyword}: {shorten(value, MAX_FACT_LENGTH)}"
        elif keyword in _BOUNDS:
            yield from _bound(schema, keyword)
        elif keyword in _VALUES and not _is_redundant(schema, keyword):
            yield f"{keyword}: {_json(value)}"


def _bound(schema: Mapping[str, Any], keyword: str) -> Iterator[str]:
    value = schema[keyword]
    # Zod bounds every integer by the largest safe one.
    if isinstance(value, bool) or value in (MAX_SAFE_INTEGER, -MAX_SAFE_INTEGER):
        return
    exclusive = f"exclusive{keyword.title()}"  # In draft 4, a flag beside the bound.
    yield f"{_BOUNDS[exclusive if schema.get(exclusive) is True else keyword]} {_json(value)}"


def _is_redundant(schema: Mapping[str, Any], keyword: str) -> bool:
    value = schema[keyword]
    if keyword in ("minItems", "maxItems") and isinstance(schema.get("prefixItems"), list):
        return bool(value == len(schema["prefixItems"]))
    if keyword == "default" and isinstance(value, str | int | float):
        stated = _STATED_DEFAULT.search(_text(schema.get("description")))
        return stated is not None and stated[1] == _json(value).strip('"')
    if keyword == "propertyNames":
        return bool(value == {"type": "string"})
    return value is None or (keyword in ("minLength", "minItems") and value == 0)


def _is_integer(schema: Mapping[str, Any]) -> bool:
    match schema:
        case {"type": "integer" | ["integer", "null"] | ["null", "integer"]}:
            return True
        case {"anyOf": [{"type": "integer"}, {"type": "null"}]}:
            return True
    return False


def _json(value: object) -> str:
    return json_start(value, MAX_FACT_LENGTH)


def _text(value: object) -> str:
    return tidy(value) if isinstance(value, str) else ""


def _letters(text: str) -> str:
    return _PUNCTUATION.sub("", text).casefold()
