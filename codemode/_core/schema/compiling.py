"""Compiles a tool's JSON Schema, which may be partly broken. A `$ref` is never fetched."""

import json
import re
from typing import TYPE_CHECKING, Any

from codemode._core.schema.document import subschemas
from codemode._core.tools import values
from codemode._core.tools.tool import RegexSyntax, Schema, ToolError
from codemode._core.util.tasks import log

if TYPE_CHECKING:
    from jsonschema_rs import Validator

__all__ = ["MAX_BACKTRACKS", "compile_schema", "subschemas", "validator_options"]

MAX_BACKTRACKS = 1 << 17

_MAX_REPAIRS = 1000
_MAX_FAULTS_LOGGED = 5
_BOUND = re.compile("min|max|exclusiveM|multipleOf")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,30})(?:\.[0-9]{1,30})?")


def validator_options(syntax: RegexSyntax, backtracks: int = MAX_BACKTRACKS) -> dict[str, Any]:
    import jsonschema_rs

    patterns = jsonschema_rs.FancyRegexOptions(backtrack_limit=backtracks, syntax=syntax)
    return {"offline": True, "validate_formats": False, "pattern_options": patterns}


def compile_schema(
    tool_name: str, given: Schema, syntax: RegexSyntax = "ecma262", *, is_strict: bool = False
) -> tuple[Any, "Validator"]:
    """Give the schema as it is enforced, and its validator.

    Servers in the wild ship invalid keywords and dangling references. Such a keyword is dropped, as
    its type is `unknown` in the declarations, and the rest of the schema still holds.
    With `is_strict`, it is refused.
    """
    faults: list[str] = []
    try:
        schema, validator = _compile_with_repairs(given, syntax, faults)
    except ValueError as error:
        reason = str(error).partition("\n")[0][:200]
        raise ToolError(
            f"{tool_name} cannot be called: its schema is invalid ({reason})"
        ) from error
    if faults:
        reasons = "; ".join(list(dict.fromkeys(faults))[:_MAX_FAULTS_LOGGED])
        if is_strict:
            raise ToolError(f"The input_schema of {tool_name} is invalid: {reasons}.")
        log.warning("Part of the input schema of tool %r is not enforced: %s", tool_name, reasons)
    return schema, validator


def _compile_with_repairs(
    given: Schema, syntax: RegexSyntax, faults: list[str]
) -> tuple[Any, "Validator"]:
    import jsonschema_rs  # Slow to load, and cells that call no tool never need it.

    schema = values.to_plain(given)
    _honour_nullable(schema)
    while len(faults) <= _MAX_REPAIRS:
        try:
            return schema, jsonschema_rs.validator_for(schema, **validator_options(syntax))
        except jsonschema_rs.ValidationError as fault:
            if not _repair(schema, fault.instance_path, fault.message):
                raise
            faults.append(fault.message[:200])
    raise ValueError(f"it has over {_MAX_REPAIRS:,} faults")


def _honour_nullable(schema: Any) -> None:
    """OpenAPI's way to allow null, which the declarations show as `| null`."""
    for node in subschemas(schema):
        if node.get("nullable") is not True:
            continue
        if isinstance(kind := node.get("type"), str) and kind != "null":
            node["type"] = [kind, "null"]
        if isinstance(node.get("enum"), list) and None not in node["enum"]:
            node["enum"].append(None)
        applied = {key: node.pop(key) for key in ("$ref", "allOf", "anyOf", "oneOf") if key in node}
        if applied:
            node["if"], node["else"] = {"type": "null"}, applied


def _repair(schema: Any, path: list[str | int], message: str) -> bool:
    """Drop the keyword that the fault lies in, and say whether there was one."""
    if path:
        return _drop_keyword(schema, path)
    if "meta-schema" in message:
        return any([node.pop("$schema", None) for node in subschemas(schema)])  # noqa: C419
    culprits = [
        node
        for node in subschemas(schema)
        if isinstance(ref := node.get("$ref"), str) and _is_blamed(ref, message)
    ]
    for node in culprits:
        del node["$ref"]
    return bool(culprits)


def _is_blamed(ref: str, message: str) -> bool:
    document, _, fragment = ref.partition("#")
    if document:
        return f"{document.lstrip('./')}'" in message
    return f"'{fragment}'" in message or f"'{ref}'" in message


def _drop_keyword(schema: Any, path: list[str | int]) -> bool:
    holder, key, node = None, "", schema
    for token in path:
        if isinstance(node, dict) and str(token) in node:
            holder, key = node, str(token)
            node = node[key]
        elif isinstance(node, list) and isinstance(token, int) and token < len(node):
            node = node[token]
        else:
            return False
    if holder is None:
        return False
    # Older drafts' forms, and a bound that is written in quotes, keep their meaning.
    if key == "items" and isinstance(holder[key], list) and "prefixItems" not in holder:
        holder["prefixItems"], holder["items"] = holder[key], holder.pop("additionalItems", True)
    elif holder[key] is True and key in ("exclusiveMinimum", "exclusiveMaximum"):
        holder[key] = holder.get(key.removeprefix("exclusive").lower())
    elif _BOUND.match(key) and _NUMBER.fullmatch(text := str(node)) and isinstance(node, str):
        holder[key] = json.loads(text)
    elif len(path) > 1 and path[-2] == "properties" and holder[key] is not True:
        holder[key] = True
    else:
        del holder[key]
    return True
