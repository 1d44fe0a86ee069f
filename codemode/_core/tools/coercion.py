"""Turns JSON arguments into a function's own types, in time that is linear in their size.

Left alone, pydantic tries every member of a union at every level of a recursive value, collects
an error for every item, and builds sets from keys that were chosen to collide. Here its core
schema is copied with a guard at each of those places. The copy also refuses what pydantic would
drop or misread: an unknown field, digits for a date, and keys that become one.
"""

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, cast

from pydantic_core import PydanticCustomError, SchemaValidator, ValidationError, core_schema

from codemode._core.tools.tool import InvalidArguments
from codemode._core.tools.values import walk
from codemode._core.util.spelling import nearest
from codemode._core.util.steps import step
from codemode._core.util.tasks import log
from codemode._core.util.text import without_middle

MAX_COLLISIONS = 100
MAX_TRIES_PER_VALUE = 2
MIN_TRIES = 2000

_MAX_FAULTS = 5
_MAX_FAULT_LENGTH = 2000
_EXAMPLES = {"date": "2026-01-31", "datetime": "2026-01-31T09:30:00Z"}
_SETS = ("set", "frozenset")
SEQUENCES = ("list", "tuple", "deque", *_SETS)
MAPPINGS = ("dict", "frozendict", "ordered-dict", "counter")
_OF_ANOTHER_MEMBER = ("missing", "literal_error", "enum", "extra_forbidden", "_type")
RECORDS = ("model-fields", "typed-dict", "dataclass-args")
_NUMERIC = re.compile(r"\s*[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?\s*")
_MAX_EXACT_DIGITS = 15
_SURELY_DISTINCT = range(-(2**60), 2**60)  # Integers that are their own hash.

Node = dict[str, Any]


class Coercer:
    def __init__(self, schema: Any) -> None:
        self._schema = schema
        self._refs_in = {node["ref"]: _refs(node) for node in schema.get("definitions", ())}
        self._has_state = any(map(self._needs_state, _nodes(schema)))
        self._recursive_unions = sum(map(self._is_recursive_union, _nodes(schema)))

    @cached_property
    def spellings(self) -> dict[str, list[str]]:
        """By the name of a field or a parameter, the keys that may stand for it."""
        found: dict[str, list[str]] = {}
        for node in _nodes(self._schema):
            for name, field in fields_of(node).items():
                found.setdefault(name, []).extend([*_aliases(name, field), *_shown_as(field)])
        return found

    def coerce(self, arguments: Any, *, has_steps: bool) -> Any:
        """Steps cost a Python call for each item, so small arguments go without."""
        validator = self._with_steps if has_steps else self._without_steps
        token = self._has_state and _run.set(_Run(arguments, self._recursive_unions))
        try:
            # The JSON Schema has been checked, so lax mode only converts: "2026-01-01" to a date.
            return validator.validate_python(arguments, strict=False)
        except ValidationError as error:
            faults = error.errors(include_url=False)[:_MAX_FAULTS]
            told = (self._explain(fault, arguments) for fault in faults)
            raise InvalidArguments("; ".join(told)) from error
        finally:
            if token:
                _run.reset(token)

    def _explain(self, fault: Mapping[str, Any], arguments: Any) -> str:
        path = _path(fault)
        place = ".".join(map(str, path))
        if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            guess = nearest(str(path[-1]), self._fields_beside(path, arguments))
            text = f"{place} is not a known field" + (f" (did you mean {guess}?)" if guess else "")
        else:
            example = _EXAMPLES.get(fault["type"].partition("_")[0])
            text = f"{place}: {fault['msg']}" + (f' (write it as "{example}")' if example else "")
        return without_middle(text, _MAX_FAULT_LENGTH)

    def _fields_beside(self, path: tuple[Any, ...], holder: Any) -> list[str]:
        """The fields of the types that have most of the keys that were given beside this one."""
        for key in path[:-1]:
            with suppress(LookupError, TypeError):  # Some steps name a member of a union.
                holder = holder[key]
        given = set(holder) if isinstance(holder, dict) else set()
        types = [
            {_aliases(*field)[0] for field in fields_of(node).items()}
            for node in _nodes(self._schema)
            if node.get("type") in RECORDS
        ]
        types = [names for names in types if path[-1] not in names]
        most = max((len(names & given) for names in types), default=0)
        return [name for names in types if len(names & given) == most for name in sorted(names)]

    @cached_property
    def _with_steps(self) -> SchemaValidator:
        return _validator(self._guarded(self._schema, has_steps=True))

    @cached_property
    def _without_steps(self) -> SchemaValidator:
        return _validator(self._guarded(self._schema, has_steps=False))

    def _guarded(self, given: Node, has_steps: bool, config: Node | None = None) -> Any:
        config = given.get("config", config)
        node = _map_children(given, lambda child: self._guarded(child, has_steps, config))
        kind = node.get("type")
        if kind in SEQUENCES or kind in MAPPINGS:
            node["fail_fast"] = True
        if key := _hashed_part(given):
            node[key] = core_schema.no_info_after_validator_function(
                _refuse_collisions, node.get(key) or core_schema.any_schema()
            )
        if self._is_recursive_union(given):
            return _tried_once(node)
        node = _map_children(node, _with_step) if has_steps and _is_container(node) else node
        if kind in RECORDS and not (config or {}).get("extra_fields_behavior"):
            node["extra_behavior"] = "allow" if node.get("extra_behavior") == "allow" else "forbid"
        if kind in ("model", "dataclass", "typed-dict"):
            return _taking_own_results(node)
        if kind in MAPPINGS and key:
            wrap = core_schema.no_info_wrap_validator_function
            return wrap(_refuse_merged_keys, cast("Any", node), ref=node.pop("ref", None))
        if kind in _EXAMPLES or kind == "decimal":
            return _after(_refuse_rounded if kind == "decimal" else _refuse_digits, node)
        return node

    def _needs_state(self, node: Node) -> bool:
        return bool(_hashed_part(node)) or self._is_recursive_union(node)

    def _is_recursive_union(self, node: Node) -> bool:
        return node.get("type") == "union" and not self._bottomless.isdisjoint(_refs(node))

    @cached_property
    def _bottomless(self) -> set[str]:
        """The definitions whose references lead to a cycle."""
        left = set(self._refs_in)
        while finite := {ref for ref in left if left.isdisjoint(self._refs_in[ref])}:
            left -= finite
        return left


class _Run:
    """What the guards remember while one call's arguments are coerced."""

    def __init__(self, arguments: Any, unions: int) -> None:
        self._arguments, self._unions = arguments, unions
        self._outcomes: dict[tuple[object, int], tuple[Any, Any, Node | None]] = {}
        self._first_by_hash: dict[int, Any] = {}
        self._others_by_hash: dict[int, list[Any]] = {}

    def try_once(self, union: object, value: Any, validate: Callable[[Any], Any]) -> Any:
        if not (outcome := self._outcomes.get((union, id(value)))):
            step()
            # A validator that copies its input makes every value look new.
            if (tries := len(self._outcomes)) > MIN_TRIES and tries > self._max_tries:
                raise InvalidArguments(
                    f"its unions took over {tries - 1:,} tries to match. Nest it less deeply"
                )
            try:
                outcome = value, validate(value), None  # The value is kept so that its id is.
            except ValidationError as error:
                outcome = value, None, _likeliest_fault(error)
            self._outcomes[union, id(value)] = outcome
        if fault := outcome[2]:
            raise PydanticCustomError(fault["type"], "{msg}", fault)
        return outcome[1]

    @cached_property
    def _max_tries(self) -> int:
        return MAX_TRIES_PER_VALUE * self._unions * sum(1 for _ in walk(self._arguments))

    def note_key(self, key: Any) -> None:
        try:
            code = hash(key)
        except TypeError:
            return  # pydantic reports it.
        if (first := self._first_by_hash.setdefault(code, key)) is key or first == key:
            return
        if key not in (others := self._others_by_hash.setdefault(code, [])):
            others.append(key)
        if len(others) >= MAX_COLLISIONS:
            raise InvalidArguments(
                f"over {MAX_COLLISIONS} items of a set or keys of a dict have the same hash. "
                "Send fewer at a time"
            )


_run: ContextVar[_Run] = ContextVar("run")


def _validator(schema: Any) -> SchemaValidator:
    try:
        # There is no public way to stop it from reusing each model's own, unguarded validator.
        return SchemaValidator(schema, _use_prebuilt=False)
    except TypeError:
        log.warning("With this pydantic, the work of checking a model's fields is not bounded.")
        return SchemaValidator(schema)


def _tried_once(union: Any) -> Any:
    """Validate each container against `union` once, however many outer members ask.

    A union prefers the member that set the most fields, and a remembered result would count none.
    So that all members are treated alike, the validation is put off until pydantic has stopped
    counting, which it does when a wrap function returns.
    """
    name, ref = object(), union.pop("ref", None)

    def put_off(value: Any, validate: Callable[[Any], Any]) -> tuple[Any, Any]:
        return (value, validate) if type(value) in (dict, list) else (validate(value), None)

    def finish(pair: tuple[Any, Any]) -> Any:
        return _run.get().try_once(name, *pair) if pair[1] else pair[0]

    inner = core_schema.no_info_wrap_validator_function(put_off, union)
    return core_schema.no_info_after_validator_function(finish, inner, ref=ref)


def _likeliest_fault(error: ValidationError) -> Node:
    """Of a union's faults, the deepest that does not merely say that another member was meant."""
    # The first step of each path names the member.
    faults: list[Node] = [
        {"type": fault["type"], "msg": fault["msg"], "path": _path(fault)[1:]}
        for fault in error.errors(include_url=False)
    ]
    return max(faults, key=lambda f: (not f["type"].endswith(_OF_ANOTHER_MEMBER), len(f["path"])))


def _path(fault: Mapping[str, Any]) -> tuple[Any, ...]:
    context = fault.get("ctx", {})
    return (*fault["loc"], *(context["path"] if context.keys() == {"type", "msg", "path"} else ()))


def fields_of(node: Node) -> dict[str, Node]:
    fields = node.get("fields") if node.get("type") in RECORDS else node.get("arguments_schema")
    if isinstance(fields, list):
        return {field["name"]: field for field in fields}
    return fields if node.get("type") in RECORDS and fields else {}


def _aliases(name: str, field: Node) -> list[str]:
    """The keys that pydantic reads a field from. An alias may be a path, or several."""
    alias = field.get("validation_alias") or field.get("alias") or name
    if isinstance(alias, str):
        return [alias]
    return [path[0] for path in alias] if isinstance(alias[0], list) else alias[:1]


def _shown_as(field: Node) -> list[str]:
    return [field["serialization_alias"]] if "serialization_alias" in field else []


def _after(check: Callable[[Any], Any], node: Any) -> Any:
    return core_schema.no_info_before_validator_function(check, node, ref=node.pop("ref", None))


def _taking_own_results(node: Node) -> Any:
    """Let what a tool gave be sent back: under the names that it had, with its computed fields."""
    record = node
    while record["type"] not in RECORDS:  # Validators may lie between a class and its fields.
        if node.get("root_model") or "schema" not in record:
            return node
        record = record["schema"]
    fields = fields_of(record)
    read = {key for name, field in fields.items() for key in _aliases(name, field)}
    renamed: dict[str, str | None] = {
        each.get("alias", each["property_name"]): None for each in record.get("computed_fields", ())
    }
    for name, field in fields.items():
        key, *_ = *_shown_as(field), name
        if field.get("init") is False:
            renamed[key] = None
        elif key not in read and not isinstance(field.get("validation_alias"), list):
            renamed[key] = _aliases(name, field)[0]
    # Such a class checks its arguments again, with its own validator, which drops what is unknown.
    is_unguarded = node.get("custom_init") and not node["config"].get("extra_fields_behavior")
    known = {*read, *fields, *_init_parameters(node["cls"])} if is_unguarded else None
    return _after(partial(_rename, renamed, known), node) if renamed or known else node


def _init_parameters(cls: type) -> Collection[str]:
    return inspect.signature(cls).parameters.keys()


def _rename(renamed: dict[str, str | None], known: set[str] | None, given: Any) -> Any:
    if type(given) is not dict:
        return given
    given = dict(given)
    for old, new in renamed.items():
        if old in given and new not in given:
            value = given.pop(old)
            given |= {new: value} if new else {}
    if known and (unknown := given.keys() - known):
        guess = nearest(name := min(unknown), known)
        raise ValueError(
            f"{name} is not a known field" + (f" (did you mean {guess}?)" * bool(guess))
        )
    return given


def _refuse_digits(given: Any) -> Any:
    """pydantic would count them as seconds since 1970."""
    if isinstance(given, str) and _NUMERIC.fullmatch(given):
        raise PydanticCustomError(
            "datetime_parsing", "Input should be an ISO date, not only digits"
        )
    return given


def _refuse_rounded(given: Any) -> Any:
    if isinstance(given, float) and float(f"{given:.{_MAX_EXACT_DIGITS}g}") != given:
        raise ValueError(f"{given} has been rounded. Compute it with Decimal, or send a string")
    return given


def _refuse_merged_keys(given: Any, validate: Callable[[Any], Any]) -> Any:
    if len(mapping := validate(given)) < len(given):
        raise ValueError("two of its keys stand for the same value")
    return mapping


def _hashed_part(node: Node) -> str | None:
    """The key of a set's items or a mapping's keys, unless they are strings, which are salted."""
    kind = node.get("type")
    key = "items_schema" if kind in _SETS else "keys_schema" if kind in MAPPINGS else None
    implied = "any" if kind in _SETS else "str"
    return key if key and node.get(key, {}).get("type", implied) != "str" else None


def _refuse_collisions(key: Any) -> Any:
    if type(key) is not str and not (type(key) is int and key in _SURELY_DISTINCT):
        _run.get().note_key(key)
    return key


def _is_container(node: Node) -> bool:
    """Whether it can hold more values than the schema has nodes."""
    return node.get("type") in (*SEQUENCES, *MAPPINGS, "nullable", "tagged-union")


def _with_step(node: Any) -> Any:
    if node["type"] in ("any", "bool", "int", "float") or node == {"type": "str"}:
        return node  # Even millions of these take a moment.
    return core_schema.no_info_before_validator_function(_after_step, node)


def _after_step(value: Any) -> Any:
    step()
    return value


def _map_children(node: Node, change: Callable[[Node], Any]) -> Node:
    """Copy a node, with `change` applied to each schema or field that it holds."""

    def mapped(child: Any) -> Any:
        if isinstance(child, list | tuple):  # A member of a union may be paired with a label.
            return type(child)(map(mapped, child))
        return change(child) if isinstance(child, dict) else child

    copy = dict(node)
    for key, child in node.items():
        if key in ("fields", "choices") and isinstance(child, dict):
            copy[key] = {name: mapped(each) for name, each in child.items()}
        elif key in ("fields", "choices", "steps", "definitions") or key.endswith("schema"):
            copy[key] = mapped(child)
    return copy


def _refs(schema: Node) -> set[str]:
    return {node["schema_ref"] for node in _nodes(schema) if "schema_ref" in node}


def _nodes(node: Node) -> Iterator[Node]:
    yield node
    children: list[Node] = []
    _map_children(node, children.append)
    for child in children:
        yield from _nodes(child)
