"""The defaults of a typed function's call, found by comparing its arguments with what they became.

A schema cannot tell them: it lacks what a `default_factory` gives, and which member of a union won.
"""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from pydantic import BaseModel, RootModel, TypeAdapter

from codemode._core.tools.tool import Completed
from codemode._core.tools.values import Unserialisable, to_plain
from codemode._core.util.steps import step


class _Place(NamedTuple):
    key: str | int
    """Among the plain arguments."""
    name: Any
    """In the object that they became."""
    value: Any
    is_given: bool


class Defaults:
    def __init__(self, spellings: Mapping[str, Sequence[str]]) -> None:
        """`spellings` has the keys that may stand for a field's name, the declared one first."""
        self._spellings = spellings

    def complete(self, bound: Any, given: Any) -> Completed:
        """The arguments stay plain data, but for a `Decimal` wherever the function gets one."""
        if isinstance(bound, Decimal):
            return Completed(bound, {})
        arguments = given.copy() if type(given) in (dict, list) else given
        defaults: dict[Any, Any] = {}
        for key, _, value, is_given in self._places(bound, given):
            if is_given:
                arguments[key], inner = self.complete(value, given[key])
                defaults |= {key: inner} if inner else {}
                continue
            with suppress(Unserialisable):  # A sentinel, say.
                defaults[key] = to_plain(value)
                arguments[key] = self.complete(value, to_plain(value)).arguments
        return Completed(arguments, shaped_like(given, defaults))

    def pin(self, bound: Any, given: Any, shown: Any) -> None:
        """Put back each default that was shown, where a factory has now given another."""
        shown = dict(enumerate(shown)) if isinstance(shown, list) else shown
        if not (shown and isinstance(shown, dict)):
            return
        bound = bound.root if isinstance(bound, RootModel) else bound
        for key, name, value, is_given in list(self._places(bound, given)):
            if is_given:
                self.pin(value, given[key], shown.get(key))
            elif key in shown and to_plain(value) != shown[key]:
                pinned = TypeAdapter(type(value)).validate_python(shown[key])
                if isinstance(bound, dict):
                    bound[name] = pinned
                else:  # Past a frozen class's guard, and without counting as set.
                    object.__setattr__(bound, name, pinned)

    def _places(self, bound: Any, given: Any) -> Iterator[_Place]:
        step()
        bound = bound.root if isinstance(bound, RootModel) else bound
        if type(given) is list and isinstance(bound, list | tuple | deque):
            if len(bound) == len(given):
                yield from (_Place(at, at, item, True) for at, item in enumerate(bound))
        elif type(given) is dict:
            for name, value in _fields(bound, given).items():
                keys = self._keys(bound, name)
                if found := [key for key in (*keys, name) if key in given]:
                    yield _Place(found[0], name, value, True)
                elif name not in getattr(bound, "model_fields_set", ()):  # Else a validator set it.
                    yield _Place(keys[0], name, value, False)

    def _keys(self, bound: Any, name: str) -> Sequence[str]:
        if not isinstance(bound, BaseModel):
            return self._spellings.get(name, [name])
        alias = type(bound).model_fields[name].validation_alias
        others = self._spellings.get(name, [name])
        return [alias or name, *others] if isinstance(alias, str | None) else others


def _fields(bound: Any, given: dict[str, Any]) -> Mapping[str, Any]:
    if isinstance(bound, BaseModel):
        return {name: getattr(bound, name) for name in type(bound).model_fields}
    if dataclasses.is_dataclass(bound):
        return {f.name: getattr(bound, f.name) for f in dataclasses.fields(bound) if f.init}
    if not isinstance(bound, Mapping):
        return {}
    is_keyed_by_text = all(type(key) is str for key in bound)
    return bound if is_keyed_by_text else dict(zip(given, bound.values(), strict=False))


def shaped_like(given: Any, defaults: dict[Any, Any]) -> Any:
    """Those of an array's items are a list, with `{}` for an item that relies on none."""
    if defaults and type(given) is list:
        return [defaults.get(at, {}) for at in range(len(given))]
    return defaults


def with_defaults(given: Any, defaults: Any) -> Any:
    """Give the arguments with each default in its place."""
    if not defaults or type(given) is not type(defaults) or type(given) not in (dict, list):
        return given
    if type(given) is list:
        return [*map(with_defaults, given, defaults), *given[len(defaults) :]]
    return defaults | {key: with_defaults(item, defaults.get(key)) for key, item in given.items()}
