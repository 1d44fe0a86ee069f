"""Finds the parts of a JSON Schema that bear on one place in a value."""

import operator
from contextlib import suppress
from functools import reduce
from typing import Any


def applying(schemas: list[Any], root: Any) -> list[dict[str, Any]]:
    """These schemas, with all that they refer to or combine, each once."""
    found: dict[int, dict[str, Any]] = {}
    pending = list(schemas)
    for schema in pending:
        if not isinstance(schema, dict) or id(schema) in found:
            continue
        found[id(schema)] = schema
        for branches in map(schema.get, ("allOf", "anyOf", "oneOf")):
            pending += branches if isinstance(branches, list) else ()
        if isinstance(ref := schema.get("$ref"), str) and ref.startswith("#"):
            with suppress(LookupError, TypeError):
                pending.append(reduce(operator.getitem, ref.split("/")[1:], root))
    return list(found.values())
