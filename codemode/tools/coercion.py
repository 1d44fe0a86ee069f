"""Turns JSON arguments into a function's own types, in time that is linear in their size.

Left alone, pydantic tries every member of a union at every level of a recursive value, collects
an error for every item, and builds sets from keys that were chosen to collide. Here its core
schema is copied with a guard at each of those places.
"""

from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from pydantic_core import PydanticCustomError, SchemaValidator, ValidationError, core_schema

from codemode._util.steps import step
from codemode._util.tasks import log
from codemode._util.text import without_middle
from codemode.tools.tool import InvalidArguments
from codemode.tools.values import walk

MAX_COLLISIONS = 100
MAX_TRIES_PER_VALUE = 2
MIN_TRIES = 2000

_MAX_FAULTS = 5
_MAX_FAULT_LENGTH = 2000
_EXAMPLES = {"date": "2026-01-31", "datetime": "2026-01-31T09:30:00Z"}
_SETS = ("set", "frozenset")
_SEQUENCES = ("list", "tuple", "deque", *_SETS)
_MAPPINGS = ("dict", "frozendict", "ordered-dict", "counter")
_OF_ANOTHER_MEMBER = ("missing", "literal_error", "enum", "extra_forbidden", "_type")
_SURELY_DISTINCT = range(-(2**60), 2**60)  # Integers that are their own hash.

Node = dict[str, Any]


class Coercer:
    def __init__(self, schema: Any) -> None:
        self._schema = schema
        self._refs_in = {node["ref"]: _refs(node) for node in schema.get("definitions", ())}
        self._has_state = any(map(self._needs_state, _nodes(schema)))
        self._recursive_unions = sum(map(self._is_recursive_union, _nodes(schema)))

    def coerce(self, arguments: Any, *, has_steps: bool) -> Any:
        """Steps cost a Python call for each item, so small arguments go without."""
        validator = self._with_steps if has_steps else self._without_steps
        token = self._has_state and _run.set(_Run(arguments, self._recursive_unions))
        try:
            # The JSON Schema has been checked, so lax mode only converts: "2026-01-01" to a date.
            return validator.validate_python(arguments, strict=False)
        except ValidationError as error:
            faults = error.errors(include_url=False)[:_MAX_FAULTS]
            raise InvalidArguments("; ".join(map(_explain, faults))) from error
        finally:
            if token:
                _run.reset(token)

    @cached_property
    def _with_steps(self) -> SchemaValidator:
        return _validator(self._guarded(self._schema, has_steps=True))

    @cached_property
    def _without_steps(self) -> SchemaValidator:
        return _validator(self._guarded(self._schema, has_steps=False))

    def _guarded(self, given: Node, has_steps: bool) -> Any:
        node = _map_children(given, lambda child: self._guarded(child, has_steps))
        kind = node.get("type")
        if kind in _SEQUENCES or kind in _MAPPINGS:
            node["fail_fast"] = True
        if key := _hashed_part(given):
            node[key] = core_schema.no_info_after_validator_function(
                _refuse_collisions, node.get(key) or core_schema.any_schema()
            )
        if self._is_recursive_union(given):
            return _tried_once(node)
        return _map_children(node, _with_step) if has_steps and _is_container(node) else node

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


def _explain(fault: Mapping[str, Any]) -> str:
    example = _EXAMPLES.get(fault["type"].partition("_")[0])
    advice = f' (write it as "{example}")' if example else ""
    text = f"{'.'.join(map(str, _path(fault)))}: {fault['msg']}{advice}"
    return without_middle(text, _MAX_FAULT_LENGTH)


def _hashed_part(node: Node) -> str | None:
    """The key of a set's items or a mapping's keys, unless they are strings, which are salted."""
    kind = node.get("type")
    key = "items_schema" if kind in _SETS else "keys_schema" if kind in _MAPPINGS else None
    implied = "any" if kind in _SETS else "str"
    return key if key and node.get(key, {}).get("type", implied) != "str" else None


def _refuse_collisions(key: Any) -> Any:
    if type(key) is not str and not (type(key) is int and key in _SURELY_DISTINCT):
        _run.get().note_key(key)
    return key


def _is_container(node: Node) -> bool:
    """Whether it can hold more values than the schema has nodes."""
    return node.get("type") in (*_SEQUENCES, *_MAPPINGS, "nullable", "tagged-union")


def _with_step(node: Any) -> Any:
    if node["type"] in ("any", "bool", "int", "float"):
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
