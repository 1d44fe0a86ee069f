"""Checks arguments against a tool's JSON Schema, at a cost that is linear in their size.

The schema may be partly broken, and a `$ref` is never fetched. The validator remembers its verdict
on each part of a value, so recursion costs it nothing extra. It cannot be interrupted, though, and
some keywords can be made slow. So large or risky arguments go to a guarded validator, in a thread.
"""

import hashlib
import json
import re
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakKeyDictionary

import anyio

from codemode._util.steps import in_steps, step, stepwise
from codemode._util.tasks import log
from codemode.dispatch.faults import explain, quote
from codemode.tools import values
from codemode.tools.tool import InvalidArguments, RegexSyntax, Schema, Schemas, Tool, ToolError

if TYPE_CHECKING:
    from jsonschema_rs import Registry, Validator

MAX_BACKTRACKED_LENGTH = 10_000
MAX_BACKTRACKS = 1 << 17
MAX_PATTERN_SECONDS = 1

_MAX_CHARACTERS_SCANNED = 1 << 27  # In one match. Each backtrack may scan the whole string.
_MAX_STATES_VISITED = 1 << 24  # In one match of a pattern with a large count, as in `.*a.{200}`.
_MAX_KEY_PATTERN_SECONDS = 0.05
_MAX_CANONICAL_LENGTH = 200
_BYTES_STAND_IN = 0.5
_ROOT = "json-schema:///arguments"  # A relative `$id` resolves against it as against the default.
_STEP = "x-codemode-step"
_SCALARS = ("string", "integer", "number", "boolean")
_MAX_REPAIRS = 1000
_MAX_FAULTS_LOGGED = 5
_DATA_KEYWORDS = ("const", "default", "enum", "examples", "$vocabulary")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_ESCAPE_OR_CLASS = re.compile(r"\\[^1-9k]|\[(?:\\.|[^\]\\])*\]", re.DOTALL)
_BACKTRACKING = re.compile(r"\(\?(?:<?[=!]|>|P=|\()|\\[1-9k]|[*+?}]\+")
_INNERMOST_GROUP = re.compile(r"\((\?[=!])?[^()]*\)")
_COUNT = re.compile(r"(\d{1,9}),?\}")


class Validation:
    """Checks the calls of one session in the order in which they come, however long one takes."""

    def __init__(self) -> None:
        self._in_line = 0

    @cached_property
    def _line(self) -> anyio.Lock:
        return anyio.Lock(fast_acquire=True)

    async def validated(self, tool: Tool, arguments: Any) -> Any:
        """Give a copy for the handler, which may then change it without changing the record."""
        if (checker := _checkers.get(tool._schemas)) is None:
            checker = _checkers[tool._schemas] = _Checker(tool)
        if not self._in_line and checker.accepts_as_is(arguments):
            return dict(arguments)
        is_quick = checker.is_quick(arguments)
        if is_quick and not self._in_line:
            return checker.checked(arguments, is_quick)
        self._in_line += 1
        try:
            async with self._line:
                check = partial(checker.checked, arguments, is_quick)
                return check() if is_quick else await in_steps(check)
        finally:
            self._in_line -= 1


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
            if _backtracks(pattern)
        ]
        self._backtracks = bool(self._slow_key_patterns) or any(map(_backtracks, patterns))
        self._has_unique_items = any(node.get("uniqueItems") is True for node in nodes)

    def accepts_as_is(self, arguments: Any) -> bool:
        return (
            not self._backtracks and values.is_flat(arguments) and self._plain.is_valid(arguments)
        )

    def is_quick(self, arguments: Any) -> bool:
        return not self._backtracks and values.is_small(arguments)

    def checked(self, arguments: Any, is_quick: bool) -> Any:
        try:
            copy, has_bytes, has_big_integer = values.to_arguments(
                arguments, has_steps=not is_quick
            )
        except values.Unserialisable as error:
            raise InvalidArguments(str(error)) from error
        # JSON Schema has no bytes. They pass for a binary string, or where anything would.
        data = values.map_bytes(copy, lambda data: data.decode("latin-1")) if has_bytes else copy
        # The validator compares integers as floats first, so large ones collide.
        is_safe = is_quick and not (has_big_integer and self._has_unique_items)
        if not (is_safe and self._plain.is_valid(data)):
            self._check_keys(data)
            self._guarded.check(data)
        if has_bytes:
            self._for_bytes.check(values.map_bytes(copy, lambda _: _BYTES_STAND_IN))
        return copy

    def _check_keys(self, data: Any) -> None:
        """The validator takes no guard for `patternProperties`, so each key is tried beforehand."""
        if not self._slow_key_patterns:
            return
        run = _Run(self._guarded, _MAX_KEY_PATTERN_SECONDS)
        for value in values.walk(data):
            for key in stepwise(value) if type(value) is dict else ():
                for pattern in self._slow_key_patterns:
                    run.matches(pattern, key)

    @cached_property
    def _guarded(self) -> "_GuardedValidator":
        return _GuardedValidator(self._schema, self._syntax)

    @cached_property
    def _for_bytes(self) -> "_GuardedValidator":
        """For arguments whose bytes have been replaced by `_BYTES_STAND_IN`."""
        schema = values.to_plain(self._schema)
        for node in subschemas(schema):
            if node.get("format") == "binary" and "type" in node:
                kinds = node["type"] if isinstance(node["type"], list) else [node["type"]]
                node["type"] = list({*kinds, "number"})
        return _GuardedValidator(schema, self._syntax, has_stand_ins=True)


_checkers: WeakKeyDictionary[Schemas, _Checker] = WeakKeyDictionary()
"""By the schemas and not the tool, so that every binding of a method shares one."""


class _GuardedValidator:
    """Takes a step at each subschema, and has bounded forms of `pattern` and `uniqueItems`."""

    def __init__(self, schema: Any, syntax: RegexSyntax, *, has_stand_ins: bool = False) -> None:
        import jsonschema_rs

        self.schema, self.syntax, self._has_stand_ins = schema, syntax, has_stand_ins
        draft: Callable[..., Validator] = jsonschema_rs.validator_cls_for(schema)
        self._draft = partial(draft, **_options(syntax))
        self._whole = self._draft(_with_steps(schema), keywords=_GUARDS)
        self._parts: dict[int | str, Validator] = {}
        self._targets: dict[str, Any] = {}

    def check(self, data: Any) -> None:
        token = _run.set(run := _Run(self, MAX_PATTERN_SECONDS))
        try:
            is_valid = self._whole.is_valid(data)
            faults = "" if is_valid or run.refusal else explain(self, data)
        finally:
            _run.reset(token)
        step()  # The validator takes whatever a keyword raises, even to stop it, for a mismatch.
        if faults and self._has_stand_ins:
            where = faults.partition(": ")[0]
            faults = f"{where}: got a Uint8Array where a string is expected"
        if run.refusal or faults:
            raise InvalidArguments(run.refusal or faults)

    def fits(self, part: Any, value: Any) -> bool:
        step()
        if not (validator := self._parts.get(id(part))):
            alone = _with_steps(part)
            for node in subschemas(alone):
                if isinstance(ref := node.get("$ref"), str) and ref.startswith("#"):
                    node["$ref"] = _ROOT + ref
            keywords = _GUARDS | {"$ref": _RememberedRef}
            validator = self._draft(alone, registry=self._registry, keywords=keywords)
            self._parts[id(part)] = validator
        return validator.is_valid(value)

    def target(self, ref: str) -> Any:
        if (ref := ref.removeprefix(_ROOT)) not in self._targets:
            self._targets.setdefault(ref, self._registry.resolver(_ROOT).lookup(ref).contents)
        return self._targets[ref]

    def of_keywords(self, keywords: dict[str, Any]) -> "Validator":
        if not (validator := self._parts.get(text := json.dumps(keywords))):
            validator = self._parts[text] = self._draft(keywords, keywords=_GUARDS)
        return validator

    @cached_property
    def _registry(self) -> "Registry":
        import jsonschema_rs

        return jsonschema_rs.Registry([(_ROOT, self.schema)], retriever=_never_fetch)


def _with_steps(schema: Any) -> Any:
    marked = values.to_plain(schema)
    nodes = list(subschemas(marked))
    # An object has only so many named fields, so the step of the object covers the simple ones.
    covered = {
        id(field)
        for node in nodes
        if isinstance(node.get("properties"), dict)
        for field in node["properties"].values()
        if isinstance(field, dict) and field.get("type") in _SCALARS
    }
    for node in nodes:
        if id(node) not in covered:
            node[_STEP] = []
    return marked


def _never_fetch(uri: str) -> NoReturn:
    raise LookupError(uri)


class _Run:
    """What the guards remember while one call's arguments are checked."""

    def __init__(self, validator: _GuardedValidator, pattern_seconds: float) -> None:
        self._validator, self._pattern_seconds = validator, pattern_seconds
        self._verdicts: dict[tuple[str, int], bool] = {}
        self._digests: dict[int, str] = {}
        self.refusal = ""

    def fits_target(self, ref: str, value: Any) -> bool:
        """The search for a fault asks at every level, and would judge the lower ones each time."""
        if type(value) not in (dict, list):
            return self._validator.fits(self._validator.target(ref), value)
        if (key := (ref, id(value))) not in self._verdicts:
            self._verdicts[key] = True  # The reference may lead back here.
            self._verdicts[key] = self._validator.fits(self._validator.target(ref), value)
        return self._verdicts[key]

    def canonical(self, value: Any) -> str:
        """The same text for values that JSON Schema holds equal. Text has a salted hash."""
        if type(value) is int or (type(value) is float and value.is_integer()):
            return hex(int(value))
        if type(value) not in (dict, list):
            return repr(value)
        if digest := self._digests.get(id(value)):
            return digest
        if type(value) is list:
            text = f"[{','.join(map(self.canonical, stepwise(value)))}]"
        else:
            fields = [f"{key!r}:{self.canonical(value[key])}" for key in stepwise(value)]
            text = f"{{{','.join(sorted(fields))}}}"
        if len(text) > _MAX_CANONICAL_LENGTH:  # Or each outer array would go through it again.
            text = self._digests[id(value)] = "#" + hashlib.sha256(text.encode()).hexdigest()
        return text

    def matches(self, pattern: str, text: str) -> bool:
        from jsonschema_rs import ValidationErrorKind

        if self.refusal:
            raise InvalidArguments(self.refusal)
        step()
        syntax = self._validator.syntax
        if len(text) > (limit := _longest_for(pattern)):
            self._refuse(pattern, text, f"it has over {limit:,} characters")
        if not _backtracks(pattern):
            return _matcher(pattern, syntax, MAX_BACKTRACKS).is_valid(text)
        backtracks = min(MAX_BACKTRACKS, 2 * _MAX_CHARACTERS_SCANNED >> len(text).bit_length())
        matcher, began = _matcher(pattern, syntax, backtracks), time.thread_time()
        error = next(matcher.iter_errors(text), None)
        self._pattern_seconds -= time.thread_time() - began
        if error and isinstance(error.kind, ValidationErrorKind.BacktrackLimitExceeded):
            self._refuse(pattern, text, f"it took over {backtracks:,} backtracks")
        if self._pattern_seconds < 0:
            self._refuse(pattern, text, "the strings before it took too long")
        return error is None

    def _refuse(self, pattern: str, text: str, reason: str) -> NoReturn:
        self.refusal = (
            f"{quote(text[:100])} cannot be checked against the pattern {quote(pattern)}, "
            f"since {reason}. Send shorter or fewer strings"
        )
        raise InvalidArguments(self.refusal)


_run: ContextVar[_Run] = ContextVar("run")


class _Keyword:
    def __init__(self, parent: Any, setting: Any, path: Any) -> None:
        self._setting = setting


class _Step(_Keyword):
    def validate(self, value: Any) -> None:
        step()


class _Pattern(_Keyword):
    def validate(self, value: Any) -> None:
        if type(value) is str and not _run.get().matches(self._setting, value):
            raise ValueError(f'{quote(value[:100])} does not match "{self._setting}"')


class _UniqueItems(_Keyword):
    def validate(self, value: Any) -> None:
        applies = self._setting is True and type(value) is list
        if applies and len(set(map(_run.get().canonical, stepwise(value)))) < len(value):
            raise ValueError(f"{quote(value)} has non-unique elements")


class _RememberedRef(_Keyword):
    def validate(self, value: Any) -> None:
        if not _run.get().fits_target(self._setting, value):
            raise ValueError


_GUARDS: dict[str, Any] = {_STEP: _Step, "pattern": _Pattern, "uniqueItems": _UniqueItems}


@lru_cache(maxsize=1024)
def _backtracks(pattern: str) -> bool:
    """Whether matching may take more than linear time.

    Only lookarounds and backreferences can cause that. Lookaheads that follow a leading `^` run
    once each, so they do not count.
    """
    bare = _ESCAPE_OR_CLASS.sub("x", pattern)
    outline, changes = bare, 1
    while changes:  # Each outermost group becomes one character: NUL for a lookahead.
        outline, changes = _INNERMOST_GROUP.subn(lambda m: "\0" if m[1] else "x", outline)
    leading = re.match(r"\^(\0*)[^|]*\Z", outline)
    harmless = len(leading[1]) if leading else 0
    return len(_BACKTRACKING.findall(bare)) > harmless


@lru_cache(maxsize=1024)
def _longest_for(pattern: str) -> float:
    """The length of the longest string that is matched against `pattern`."""
    if _backtracks(pattern):
        return MAX_BACKTRACKED_LENGTH
    bare = _ESCAPE_OR_CLASS.sub("x", pattern)
    count = max(map(int, _COUNT.findall(bare)), default=0)
    # A count that may begin at any place is followed from all of them at once.
    can_overlap = not bare.startswith("^") or "*" in bare or "+" in bare
    if count > 8 and can_overlap:
        return max(MAX_BACKTRACKED_LENGTH, _MAX_STATES_VISITED // count)
    return float("inf")


@lru_cache(maxsize=1024)
def _matcher(pattern: str, syntax: RegexSyntax, backtracks: int) -> "Validator":
    import jsonschema_rs

    return jsonschema_rs.validator_for({"pattern": pattern}, **_options(syntax, backtracks))


def _options(syntax: RegexSyntax, backtracks: int = MAX_BACKTRACKS) -> dict[str, Any]:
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
            return schema, jsonschema_rs.validator_for(schema, **_options(syntax))
        except jsonschema_rs.ValidationError as fault:
            if not _repair(schema, fault.instance_path, fault.message):
                raise
            faults.append(fault.message[:200])
    raise ValueError(f"it has over {_MAX_REPAIRS:,} faults")


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in list(schema.items()):
            if keyword in _SCHEMA_MAPS and isinstance(value, dict):
                yield from subschemas(list(value.values()))
            elif keyword not in _DATA_KEYWORDS:
                yield from subschemas(value)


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
    # Older drafts' forms, in a schema that names no draft, keep their meaning.
    if key == "items" and isinstance(holder[key], list) and "prefixItems" not in holder:
        holder["prefixItems"], holder["items"] = holder[key], holder.pop("additionalItems", True)
    elif holder[key] is True and key in ("exclusiveMinimum", "exclusiveMaximum"):
        holder[key] = holder.get(key.removeprefix("exclusive").lower())
    elif len(path) > 1 and path[-2] == "properties" and holder[key] is not True:
        holder[key] = True
    else:
        del holder[key]
    return True
